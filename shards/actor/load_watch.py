"""Tells a load that hangs from one that is slow. Loading has no deadline, since a download may take hours."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from shards.checkpoint.threads import THREAD_NAME

PROGRESS_BYTES = 1 << 20  # more than Ray's own threads read and write meanwhile


class LoadWatch:
    """A load progresses while one of its threads computes, or while the process moves data."""

    def __init__(self) -> None:
        self._cpu_clock: int | None = None  # of the loading thread
        self._cpu_seconds = 0.0
        self._bytes = 0
        self._progress_at = 0.0

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._progress_at = time.monotonic()
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            yield
        finally:
            self._cpu_clock = None

    @property
    def is_loading(self) -> bool:
        return self._cpu_clock is not None

    def idle_seconds(self) -> float:
        """For another thread: how long the load has made no progress; 0 while there is none."""
        clock = self._cpu_clock
        if clock is None:
            return 0.0
        cpu_seconds = time.clock_gettime(clock) + _io_threads_seconds()
        counters = psutil.Process().io_counters()
        moved = counters.read_chars + counters.write_chars
        if cpu_seconds != self._cpu_seconds or moved - self._bytes > PROGRESS_BYTES:
            self._progress_at = time.monotonic()
            self._cpu_seconds = cpu_seconds
            self._bytes = moved
        return time.monotonic() - self._progress_at


def _io_threads_seconds() -> float:
    """Their CPU time. One that waits for another shard to download a file polls its lock, and so counts as busy."""
    ids = {thread.native_id for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME)}
    return sum(thread.user_time + thread.system_time for thread in psutil.Process().threads() if thread.id in ids)
