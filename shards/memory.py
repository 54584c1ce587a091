"""How much memory a shard may use, and how much of it goes to the cache."""

from pathlib import Path

import psutil
import torch

from shards.errors import SetupError
from shards.options import ShardOptions

GIB = 2**30
CPU_CACHE_BYTES, CPU_CACHE_SHARE = 4 * GIB, 0.25  # the default is the smaller: other shards may use the same memory
GPU_USABLE, GPU_WORKSPACE_BYTES = 0.9, GIB


def free_bytes(device: torch.device, gpu_share: float = 1.0) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return int(min(free, total * gpu_share) * GPU_USABLE) - GPU_WORKSPACE_BYTES
    free = psutil.virtual_memory().available
    try:  # a container's own limit
        group = Path("/sys/fs/cgroup")
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free, int((group / "memory.max").read_text()) - int(stats["anon"]))
    except (OSError, ValueError, KeyError):
        return free


def cache_budget(options: ShardOptions, weight_bytes: int, free: int, on_gpu: bool) -> int:
    wanted = int((options.cache_gib or 0) * GIB)
    if weight_bytes + wanted >= free:
        cache = f" and {wanted / GIB:.2f} GiB of cache" if wanted else ""
        raise SetupError(
            f"The shard {options.name} needs {weight_bytes / GIB:.2f} GiB for weights{cache}, but {free / GIB:.2f} GiB "
            f"is free: give it fewer layers{', a smaller `cache_gib`' if wanted else ''} or a larger device."
        )
    spare = free - weight_bytes
    return wanted or (spare if on_gpu else min(CPU_CACHE_BYTES, int(spare * CPU_CACHE_SHARE)))
