"""Who holds a shard's cache blocks or state slots, and which prefixes they still store."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from shards.protocol.messages import Span

Key = tuple[bytes, Span]  # a prefix's digest, and the layers that were run on it


class Entry(NamedTuple):
    number: int
    routed_experts: np.ndarray | None  # the block's routed experts, for all layers


class BlockPool:
    """Each number is held, or cached and evictable, or free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}
        self.cached: dict[Key, Entry] = {}
        self._keys: dict[int, Key] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, oldest first
        self._free: list[int] = []
        self._untouched = 0  # numbers from here on were never used, so their memory is not resident

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def take(self) -> int:
        if not self._free:
            if self._untouched < self.size:
                self._free.append(self._untouched)
                self._untouched += 1
            else:
                self.forget(next(iter(self._idle)))
        number = self._free.pop()
        self.holders[number] = 1
        return number

    def hold(self, number: int) -> int:
        self._idle.pop(number, None)
        self.holders[number] = self.holders.get(number, 0) + 1
        return number

    def release(self, number: int) -> None:
        self.holders[number] -= 1
        if not self.holders[number]:
            del self.holders[number]
            if number in self._keys:
                self._idle[number] = None
            else:
                self._free.append(number)

    def publish(self, number: int, key: Key, rows: np.ndarray | None = None) -> None:
        """Offers a held number to later requests, in place of any other with this key."""
        self.withdraw(key)
        self.cached[key] = Entry(number, rows)
        self._keys[number] = key

    def withdraw(self, key: Key) -> None:
        if key in self.cached:
            self.forget(self.cached[key].number)

    def forget(self, number: int) -> None:
        del self.cached[self._keys.pop(number)]
        if number in self._idle:
            del self._idle[number]
            self._free.append(number)

    def flush(self) -> None:
        for number in list(self._keys):
            self.forget(number)

    def audit(self) -> None:
        """Raises unless every number is in exactly one state."""
        numbers = sorted([*self.holders, *self._idle, *self._free])
        if numbers != list(range(self._untouched)) or len(self._keys) != len(self.cached):
            raise RuntimeError("A pool lost track of its numbers")
