"""Claims a worker's cores, GPU and working memory."""

import ctypes
import math
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from shards.protocol.errors import SetupError
from shards.protocol.options import ShardOptions

# Parameters of mallopt, from glibc's malloc.h.
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
MADV_COLLAPSE = 25  # since Linux 6.1; an older kernel refuses it
HUGE_PAGE = 2 << 20
COLLAPSE_SECONDS = 2.0  # at most: the kernel may have to compact memory


def claim(options: ShardOptions, gpus: str) -> tuple[int, str]:
    """Returns the number of threads, and a name that is equal for workers that compete for the same hardware.

    Call this before torch or Numba is imported.
    """
    if options.cpu_affinity:
        _pin(options)
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    usable = min(len(cores), _cgroup_cpu_limit())
    threads = options.threads or usable
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[name] = str(threads)
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # idle threads would spin on the cores that the next hop needs
    if options.uses_cores and threads == len(cores):  # or threads that wake together start out on one core
        os.environ.setdefault("OMP_PROC_BIND", "true")
    host = socket.gethostname()
    if options.uses_cores and threads >= usable:  # it takes all its cores, so any other worker on them competes with it
        return threads, f"{host}/cpu/{','.join(map(str, cores))}"
    if options.device == "cuda":
        return threads, f"{host}/gpu/{gpus}"
    return threads, f"{host}/pid/{os.getpid()}"


def keep_freed_memory() -> None:
    """Makes malloc keep freed memory, or each layer would page-fault its activations in again.

    Call this after loading, whose scratch memory should return to the system.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
        mallopt(M_TOP_PAD, 64 << 20)  # a whole heap of a thread's arena, so that no heap is unmapped


def collapse_into_huge_pages() -> None:
    """Moves small weights and Python's heap to huge pages, which numpy requests only for arrays of 4 MiB or more.

    Each step streams enough weights to empty the TLB. Call this after loading.
    """
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    deadline = time.monotonic() + COLLAPSE_SECONDS
    regions = psutil.Process().memory_maps(grouped=False)
    for region in sorted(regions, key=lambda region: region.size):
        if region.path not in ("[anon]", "[heap]") or region.rss < region.size / 2:  # it would fill the gaps
            continue
        start, end = (int(address, 16) for address in region.addr.split("-"))
        for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
            if time.monotonic() > deadline:
                return
            madvise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), MADV_COLLAPSE)


def _pin(options: ShardOptions) -> None:
    try:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), options.cpu_affinity)
    except (OSError, AttributeError):
        cores = list(options.cpu_affinity)
        raise SetupError(
            f"The shard {options.name} cannot be pinned to cores {cores}: change `cpu_affinity`."
        ) from None


def _cgroup_cpu_limit() -> int:
    """The cores that a container may use."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return 1 << 30
