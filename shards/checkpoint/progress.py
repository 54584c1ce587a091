"""A progress bar with the time left, as lines of the log. A command at a terminal draws each over the one before."""

import logging
import threading
import time
from collections.abc import Callable

from tqdm import tqdm

log = logging.getLogger("lapstrake")
LEAST_SECONDS = 1.0  # between two lines
MOST_SECONDS = 30.0  # sooner than this, a line needs another per cent
FORMAT = "{desc}: {percentage:3.0f}%|{bar:20}| {n_fmt}B of {total_fmt}B, {rate_fmt}, {remaining} left"


class Progress:
    """In bytes, over parts that advance on any thread. What ends within a second logs nothing."""

    def __init__(self, label: str, total: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._label = label
        self._total = total
        self._clock = clock
        self._began = clock()
        self._parts: dict[str, int] = {}
        self._logged_at = self._began
        self._logged_percent: int | None = None
        self._lock = threading.Lock()

    def set(self, part: str, nbytes: int) -> None:
        with self._lock:
            self._parts[part] = nbytes
            done = min(sum(self._parts.values()), self._total)
            if self._total and self._is_due(100 * done // self._total):
                self._log(done)

    def _is_due(self, percent: int) -> bool:
        waited = self._clock() - self._logged_at
        if percent == self._logged_percent:
            return waited >= MOST_SECONDS
        return waited >= LEAST_SECONDS or (percent == 100 and self._logged_percent is not None)

    def _log(self, done: int) -> None:
        self._logged_at = self._clock()
        self._logged_percent = 100 * done // self._total
        line = tqdm.format_meter(
            n=done,
            total=self._total,
            elapsed=self._logged_at - self._began,
            prefix=self._label,
            unit="B",
            unit_scale=True,
            ascii=" #",
            bar_format=FORMAT,
        )
        log.info("%s", line)
