"""The threads that download and read a checkpoint. Importing this module loads no torch."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

IO_THREADS = 8  # they mostly wait, for a network or a disk
THREAD_NAME = "lapstrake-io"


@contextmanager
def io_threads() -> Iterator[ThreadPoolExecutor]:
    """At the end of the block, work that has not begun is dropped."""
    pool = ThreadPoolExecutor(IO_THREADS, THREAD_NAME, initializer=_unbind)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _unbind() -> None:
    """OpenMP binds a worker's loading thread to one core, and its children would inherit that."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))
