"""How much memory a shard may use, and how much of it goes to the cache."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from shards.protocol.errors import SetupError
from shards.protocol.options import GPU_MEMORY_UTILIZATION, ShardOptions

GIB = 2**30
# A CPU shard's default cache is the smaller of these two, since other shards may use the same memory.
CPU_CACHE_BYTES = 4 * GIB
CPU_CACHE_SHARE = 0.25  # of what the weights leave free
GPU_WORKSPACE_BYTES = GIB  # for activations, cuBLAS and CUDA graphs


class Needs(NamedTuple):
    """The bytes that a shard needs in order to start."""

    total: int  # its weights, and `cache_gib` or else the cache of one short request
    experts: int  # of that, the routed experts
    on_host: int  # of those, what a GPU shard keeps in host memory


def free_bytes(device: torch.device, gpu_share: float = 1.0, utilization: float = GPU_MEMORY_UTILIZATION) -> int:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        pool = free
        if gpu_share < 1:
            card = torch.cuda.get_device_properties(device).uuid
            pool = shared_pool(Path(tempfile.gettempdir()) / f"lapstrake-{os.getuid()}-gpu-{card}", free)
        return gpu_budget(min(free, pool * gpu_share), utilization)
    free = psutil.virtual_memory().available
    try:  # a container's own limit
        group = Path("/sys/fs/cgroup")
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free, int((group / "memory.max").read_text()) - int(stats["anon"]))
    except (OSError, ValueError, KeyError):
        return free


def gpu_budget(available: float, utilization: float = GPU_MEMORY_UTILIZATION) -> int:
    """What weights and cache may take of a shard's part of a card."""
    return max(0, int(available * utilization) - GPU_WORKSPACE_BYTES)


def shared_pool(record: Path, free: int) -> int:
    """The bytes that the shards on one card divide: what was free before the first of them took any.

    Shares of the card's size would overflow beside another program. Shares of what is free now would depend on
    who came first. The first shard therefore writes its figure to the file `record`, and that figure is valid while
    any shard holds a shared lock on the file.
    """
    descriptor = os.open(record, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)  # stays open until the process ends
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pass  # another shard came first
    else:
        os.pwrite(descriptor, free.to_bytes(8), 0)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return max(free, int.from_bytes(os.pread(descriptor, 8, 0)))


def why_too_large(options: ShardOptions, needs: Needs, budget: int) -> str | None:
    """Why a shard does not fit its part of a card, as a clause."""
    needed = needs.total - needs.on_host
    if needed < budget:
        return None
    part = "the GPU" if options.gpu_share == 1 else f"its {options.gpu_share:g} of the GPU"
    reason = f"its weights and cache need {needed / GIB:.2f} GiB, and {part} has room for {budget / GIB:.2f}"
    if needs.total - needs.experts < budget:
        reason += f" (enough with `experts: cpu`, which takes {needs.experts / GIB:.2f} GiB of host memory)"
    return reason


def require_host_room(options: ShardOptions, host_bytes: int) -> None:
    """For the experts of a GPU shard. On the CPU it would need yet more, so this is no reason to fall back."""
    free = free_bytes(torch.device("cpu"))
    if host_bytes and host_bytes >= free:
        raise SetupError(
            f"The shard {options.name} needs {host_bytes / GIB:.2f} GiB of host memory for its experts, but "
            f"{free / GIB:.2f} GiB is free: give it fewer layers, or set `experts` to a smaller number."
        )


def cache_budget(options: ShardOptions, weight_bytes: int, free: int, on_gpu: bool) -> int:
    wanted = int((options.cache_gib or 0) * GIB)
    if weight_bytes + wanted >= free:
        cache = f" and {wanted / GIB:.2f} GiB of cache" if wanted else ""
        smaller_cache = ", a smaller `cache_gib`" if wanted else ""
        raise SetupError(
            f"The shard {options.name} needs {weight_bytes / GIB:.2f} GiB for weights{cache}, but {free / GIB:.2f} GiB "
            f"is free: give it fewer layers{smaller_cache} or a larger device."
        )
    return wanted or default_cache_bytes(free - weight_bytes, on_gpu)


def default_cache_bytes(spare: int, on_gpu: bool) -> int:
    """`spare` is what the weights leave free."""
    return spare if on_gpu else min(CPU_CACHE_BYTES, int(spare * CPU_CACHE_SHARE))
