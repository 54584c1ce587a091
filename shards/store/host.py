"""The tier in front of the prefix store: a shard's entries in host memory, where they outlast the GPU's cache."""

import threading
from collections import OrderedDict

from shards.store.entries import Entry

ENTRY_BYTES = 512  # its key and its Python objects


class HostMemory:
    """Evicts the least recently used. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._nbytes = 0
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, keys: list[str]) -> dict[str, Entry]:
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
            for key in found:
                self._entries.move_to_end(key)
        return found

    def put(self, entries: dict[str, Entry]) -> None:
        if not self._capacity:
            return
        for key, entry in entries.items():
            own = Entry(entry.tag, memoryview(bytes(entry.body)))  # a view would keep its whole batch alive
            with self._lock:
                if replaced := self._entries.pop(key, None):
                    self._nbytes -= _size(replaced)
                self._entries[key] = own
                self._nbytes += _size(own)
                while self._nbytes > self._capacity:
                    self._nbytes -= _size(self._entries.popitem(last=False)[1])


def _size(entry: Entry) -> int:
    return ENTRY_BYTES + len(entry.body)
