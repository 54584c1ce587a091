"""Reads the slices of tensors on several threads, ahead of the one thread that converts and copies them."""

import mmap
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import torch
from torch import Tensor

from shards.checkpoint.progress import Progress

AHEAD_BYTES = 128 << 20  # the most that has been read and not yet taken
AHEAD_SHARE = 16  # and no more than one part in this many of the whole
LEAST_BYTES = 64 << 10  # a smaller piece is read sooner than it is handed to a thread


class Piece(NamedTuple):
    key: str
    start: int  # in bytes, from the start of the tensor
    size: int


Read = Callable[[Piece, Tensor], Tensor]  # fills uint8 [size], and returns it


def buffer_for(piece: Piece) -> Tensor:
    """A large one is a mapping of its own. On the heap it would leave a resident hole between the weights."""
    if piece.size < LEAST_BYTES:
        return torch.empty(piece.size, dtype=torch.uint8)
    return torch.frombuffer(mmap.mmap(-1, piece.size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


class ReadAhead:
    def __init__(self, pieces: Sequence[Piece], read: Read, pool: Executor, label: str) -> None:
        """`pieces` are in the order in which they are expected to be taken."""
        pieces = [piece for piece in pieces if piece.size >= LEAST_BYTES]
        total = sum(piece.size for piece in pieces)
        self._read = read
        self._pool = pool
        self._waiting = deque(pieces)
        self._reading: deque[tuple[Piece, Future[Tensor]]] = deque()
        self._expected = set(pieces)
        self._room = min(AHEAD_BYTES, total // AHEAD_SHARE)
        self._progress = Progress(label, total)
        self._passed = 0
        self._refill()

    def take(self, wanted: Piece) -> Tensor:
        """Expected pieces before it are dropped. One that is not expected is read on the spot."""
        while wanted in self._expected:
            piece, future = self._reading.popleft()
            self._expected.discard(piece)
            self._room += piece.size
            self._passed += piece.size
            self._refill()
            if piece == wanted:
                data = future.result()
                self._progress.set("", self._passed)
                return data
            future.cancel()
        return self._read(wanted, buffer_for(wanted))

    def _refill(self) -> None:
        while self._waiting and (self._waiting[0].size <= self._room or not self._reading):
            piece = self._waiting.popleft()
            self._room -= piece.size
            self._reading.append((piece, self._pool.submit(self._read, piece, buffer_for(piece))))
