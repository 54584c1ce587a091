"""The devices that a plan may use, as the command line names them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shards.protocol.errors import SetupError
from shards.runtime.memory import GIB, GPU_USABLE, GPU_WORKSPACE_BYTES

MIB = 2**20
UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}
CUDA_CONTEXT_BYTES = 3 * GIB // 4  # gone before a shard asks how much is free
PROCESS_BYTES = 2 * GIB  # on the CPU: the worker with torch, its replica, and the node's share of Ray
PATTERN = r"(?:(cpu|gpu):)?([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([mgt]i?b)(?:@(.*))?"


class Device(NamedTuple):
    kind: str  # "gpu" or "cpu"
    size: int
    machine: str

    @property
    def usable(self) -> int:
        """For weights and cache. It is negative where the device cannot even start a shard."""
        if self.kind == "cpu":
            return self.size - PROCESS_BYTES
        return int((self.size - CUDA_CONTEXT_BYTES) * GPU_USABLE) - GPU_WORKSPACE_BYTES


def read_devices(texts: Sequence[str]) -> list[Device]:
    """A device that names no machine gets one of its own."""
    devices = [_read(text) for text in texts]
    taken = {device.machine for device in devices}
    candidates = (f"machine-{number + 1}" for number in range(2 * len(devices)))
    fresh = (name for name in candidates if name not in taken)
    devices = [device._replace(machine=device.machine or next(fresh)) for device in devices]
    sizes: dict[str, int] = {}
    for device in devices:
        if device.kind == "gpu" and sizes.setdefault(device.machine, device.size) != device.size:
            raise SetupError(
                f"The GPUs of {device.machine} differ in size, and Ray hands out any of a node's GPUs: "
                "give them all the smallest size, or start a Ray node for each size and name each as a machine."
            )
    return devices


def _read(text: str) -> Device:
    match = re.fullmatch(PATTERN, text.strip(), re.IGNORECASE | re.ASCII)
    if not match or not float(match[2]):
        raise SetupError(f"The device {text!r} is not understood: write 24GiB, cpu:64GiB or 80GB@MACHINE.")
    kind, amount, unit, machine = match.groups()
    if machine is not None and not re.fullmatch(r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", machine):
        raise SetupError(
            f"The machine name {machine!r} cannot be a label: use up to 24 small letters, digits and hyphens, "
            "a letter first."
        )
    return Device((kind or "gpu").lower(), int(float(amount) * UNITS[unit.lower()]), machine or "")


def by_machine(devices: Sequence[Device]) -> list[list[int]]:
    """For each machine, the indices of its devices."""
    groups: dict[str, list[int]] = {}
    for index, device in enumerate(devices):
        groups.setdefault(device.machine, []).append(index)
    return list(groups.values())


def amount(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"
