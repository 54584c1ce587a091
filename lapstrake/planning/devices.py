"""The devices that a plan may use, as the command line names them."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from shards.protocol.errors import SetupError
from shards.runtime.memory import GIB, gpu_budget

MIB = 2**20
UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}
CUDA_CONTEXT_BYTES = 3 * GIB // 4  # gone before a shard asks how much is free
PROCESS_BYTES = 2 * GIB  # on the CPU: the worker with torch, its replica, and the node's share of Ray
ASSUMED_BANDWIDTH = {"gpu": 1000 * 10**9, "cpu": 50 * 10**9}  # bytes a second
MOST_DEVICES = 256
BYTES = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([mgt]i?b)"
PATTERN = rf"(?:([1-9][0-9]{{0,2}})x)?(?:(cpu|gpu):)?{BYTES}(?::{BYTES}/s)?(?:@(.*))?"


class Device(NamedTuple):
    kind: str  # "gpu" or "cpu"
    size: int
    machine: str
    known_bandwidth: int | None = None  # of its memory, in bytes a second

    @property
    def is_gpu(self) -> bool:
        return self.kind == "gpu"

    @property
    def bandwidth(self) -> int:
        return self.known_bandwidth or ASSUMED_BANDWIDTH[self.kind]

    def usable(self, gpu_memory_utilization: float) -> int:
        """For weights and cache. It is not positive where the device cannot even start a shard."""
        if self.is_gpu:
            return gpu_budget(self.size - CUDA_CONTEXT_BYTES, gpu_memory_utilization)
        return self.size - PROCESS_BYTES


class HostMemory(NamedTuple):
    """A GPU's part of its machine's memory, for experts."""

    room: float  # infinite where no CPU of that machine is among the devices
    bandwidth: int


def host_memory(devices: Sequence[Device], machine: str) -> HostMemory:
    """The GPUs of a machine take equal parts."""
    cpus = [device for device in devices if device.machine == machine and not device.is_gpu]
    if not cpus:
        return HostMemory(math.inf, ASSUMED_BANDWIDTH["cpu"])
    num_gpus = sum(device.machine == machine and device.is_gpu for device in devices)
    room = sum(cpu.size for cpu in cpus) // num_gpus - PROCESS_BYTES
    return HostMemory(max(0, room), max(cpu.bandwidth for cpu in cpus))


def read_devices(texts: Sequence[str]) -> list[Device]:
    devices = on_machines([device for text in texts for device in _read(text)])
    if len(devices) > MOST_DEVICES:
        raise SetupError(f"A plan takes at most {MOST_DEVICES} devices, not {len(devices)}: plan several services.")
    first_gpus: dict[str, Device] = {}
    for device in devices:
        if device.is_gpu and first_gpus.setdefault(device.machine, device) != device:
            raise SetupError(
                f"The GPUs of {device.machine} differ in size or speed, and Ray hands out any of a node's GPUs: "
                "give them all the least, or start a Ray node for each kind and name each as a machine."
            )
    return devices


def on_machines(devices: Sequence[Device]) -> list[Device]:
    """A device that names no machine gets one of its own."""
    taken = {device.machine for device in devices}
    candidates = (f"machine-{number + 1}" for number in range(2 * len(devices)))
    fresh = (name for name in candidates if name not in taken)
    return [device._replace(machine=device.machine or next(fresh)) for device in devices]


def _read(text: str) -> list[Device]:
    match = re.fullmatch(PATTERN, text.strip(), re.IGNORECASE | re.ASCII)
    size = match and _bytes(match[3], match[4])
    bandwidth = _bytes(match[5], match[6]) if match and match[5] else None
    if not match or not size or bandwidth == 0:
        raise SetupError(
            f"The device {text!r} is not understood: write 24GiB, cpu:64GiB, 80GB:3350GB/s or 4x80GB@MACHINE."
        )
    count, kind, machine = match[1], match[2], match[7]
    if machine is not None and not re.fullmatch(r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", machine):
        raise SetupError(
            f"The machine name {machine!r} cannot be a label: use up to 24 small letters, digits and hyphens, "
            "a letter first."
        )
    return [Device((kind or "gpu").lower(), size, machine or "", bandwidth)] * int(count or 1)


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * UNITS[unit.lower()])


def by_machine(devices: Sequence[Device]) -> list[list[int]]:
    """For each machine, the indices of its devices."""
    groups: dict[str, list[int]] = {}
    for index, device in enumerate(devices):
        groups.setdefault(device.machine, []).append(index)
    return list(groups.values())


def name_of(devices: Sequence[Device], index: int) -> str:
    """As in a-gpu1. It is also the name of the device's shard."""
    device = devices[index]
    number = sum((other.kind, other.machine) == (device.kind, device.machine) for other in devices[:index])
    return f"{device.machine}-{device.kind}{number}"


def amount(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"
