"""Copies between the host and a GPU that make neither wait for the other. On a CPU they copy nothing.

They go through page-locked memory from torch's caching allocator, which reuses a block only once its copies are done.
"""

import time
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

SMALL_BYTES = 64 << 10
SMALL_BLOCKS = 16  # of each size, that a step may have in use at once
LARGE_BLOCKS = 3


def is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory for a copy to or from `device`."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def reserve(largest_bytes: int, device: torch.device) -> None:
    """Fills the allocator's cache, which has a list for each power of two. Locking new pages stalls a step."""
    for exponent in range((largest_bytes - 1).bit_length() + 1):
        size = 1 << exponent
        count = SMALL_BLOCKS if size <= SMALL_BYTES else LARGE_BLOCKS
        held = [empty([size], torch.uint8, device) for _ in range(count)]
        held.clear()


def upload(source: Tensor, device: torch.device) -> Tensor:
    """Queues the copy behind the device's work so far. `source` is on the host, and is free again at once."""
    if not is_asynchronous(device):
        return source.to(device)
    return empty(source.shape, source.dtype, device).copy_(source).to(device, non_blocking=True)


def to_device(values: ArrayLike, like: Tensor, dtype: DTypeLike = np.int64) -> Tensor:
    """Indexing a GPU's tensor with a list would wait for the GPU, and with this it does not."""
    return upload(torch.from_numpy(np.asarray(values, dtype)), like.device)


class Downloads:
    """A step's results on their way to the host. They take a stream of their own, beside the work that follows them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_asynchronous = is_asynchronous(device)
        self._sources: list[Tensor] = []  # held, or the allocator would give their memory to later kernels
        self._fills: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, source: Tensor) -> np.ndarray:
        """The array is valid after `wait`. Until then `source` must not be written to."""
        if not self.is_asynchronous:
            return source.numpy()
        source = source.contiguous()  # so that the copy needs no kernel, and no memory on its stream
        self._sources.append(source)
        target = empty(source.shape, source.dtype, self.device)
        stream = _copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return target.numpy()

    def fill(self, target: np.ndarray, source: Tensor) -> None:
        """`add`, into an array that exists."""
        self._fills.append((target, self.add(source)))

    def wait(self) -> None:
        """Also for all else that was queued, so that its time and its faults belong to this step."""
        if self.is_asynchronous:
            torch.cuda.current_stream(self.device).synchronize()
            _copy_stream(self.device).synchronize()
        for target, arrived in self._fills:
            target[:] = arrived
        self._fills.clear()
        self._sources.clear()


class Stopwatch:
    """Times the work that is queued between its creation and `stop`, by the clock of the device that does it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self._mark()

    def stop(self) -> None:
        self._mark()

    @property
    def seconds(self) -> float:
        """Once that work has been waited for."""
        if self._events:
            return self._events[0].elapsed_time(self._events[1]) / 1000
        return self._times[1] - self._times[0]

    def _mark(self) -> None:
        if is_asynchronous(self._device):
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._times.append(time.perf_counter())


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
