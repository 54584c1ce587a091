"""Work stealing: a thread runs its own share of the tasks in order, which prefetching relies on, then the others'."""

import numpy as np

from shards.backends.cpu.codegen.intrinsics import atomic_increment
from shards.backends.cpu.codegen.prefetch import LINE
from shards.backends.cpu.jit import kernel

Array = np.ndarray
NEXT, END = range(2)  # the columns of a share


@kernel()
def share_out(num_tasks: int, threads: int) -> Array:
    """A row for each thread, padded against false sharing."""
    shares = np.empty((threads, 2 * LINE // 8), np.int64)
    for thread in range(threads):
        shares[thread, NEXT] = num_tasks * thread // threads
        shares[thread, END] = num_tasks * (thread + 1) // threads
    return shares


@kernel(inline=True, borrows=True)
def claim(shares: Array, thread: int) -> tuple[int, int]:
    """A task and the end of its share. The task is -1 when none is left."""
    owner = thread
    for _ in range(len(shares)):
        end = shares[owner, END]
        if shares[owner, NEXT] < end:  # a plain read, so that a finished share's cache line stays shared
            task = atomic_increment(shares[owner])
            if task < end:
                return task, end
        owner = owner + 1 if owner + 1 < len(shares) else 0
    return -1, 0
