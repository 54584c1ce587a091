"""A shard's access to the prefix store. No failure of the store reaches the caller: it reads as a miss."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

from shards.protocol.options import ShardOptions
from shards.store.entries import Entry, decode, encode
from shards.store.folder import FolderStorage
from shards.store.host import HostMemory

log = logging.getLogger("lapstrake")
Result = TypeVar("Result")

MAX_QUEUED_BYTES = 512 << 20  # of writes. Beyond it they are dropped, so that a slow store never holds up a step.
REST_SECONDS = 10.0  # for which a store that has failed is left alone
READERS = 2
GPU_HOST_CACHE_GIB = 4.0
GIB = 1 << 30


class Storage(Protocol):
    name: str

    def get(self, keys: list[str]) -> list[bytes | None]: ...

    def has(self, keys: list[str]) -> list[bool]: ...

    def put(self, items: dict[str, bytes]) -> None: ...


class NoStorage:
    """For a shard that has only host memory."""

    name = "in host memory"

    def get(self, keys: list[str]) -> list[bytes | None]:
        return [None] * len(keys)

    def has(self, keys: list[str]) -> list[bool]:
        return [False] * len(keys)

    def put(self, items: dict[str, bytes]) -> None:
        pass


def open_storage(location: str, capacity: int, timeout: float) -> Storage:
    if "://" not in location:
        return FolderStorage(location, capacity)
    from shards.store.server import ServerStorage  # loads the Redis client

    return ServerStorage(location, capacity, timeout)


class CircuitBreaker:
    """After a failure, calls are skipped for a while. An outage is logged at its start and at its end."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._failed_at = -math.inf

    def call(self, work: Callable[[], Result]) -> Result | None:
        if time.monotonic() < self._failed_at + REST_SECONDS:
            return None
        was_failing = self._failed_at > -math.inf
        try:
            result = work()
        except Exception as error:
            if not was_failing:
                log.warning("%s failed, so prefixes are recomputed: %r", self._what, error)
            self._failed_at = time.monotonic()
            return None
        if was_failing:
            log.info("%s works again", self._what)
            self._failed_at = -math.inf
        return result


class StoreClient:
    """Reads have a deadline, and writes go on behind the caller. Threads may share it."""

    def __init__(self, storage: Storage, timeout: float, host_bytes: int = 0) -> None:
        self._storage = storage
        self._host = HostMemory(host_bytes)
        self._timeout = timeout
        # Apart, since a full disk can still be read.
        self._reading = CircuitBreaker(f"Reading the prefix store {storage.name}")
        self._writing = CircuitBreaker(f"Writing to the prefix store {storage.name}")
        self._readers = ThreadPoolExecutor(READERS, "store-read")  # a call into a hung mount never returns
        self._writer = ThreadPoolExecutor(1, "store-write")
        self._queued_bytes = 0
        self._queue_changed = threading.Condition()

    def read(self, body_bytes: dict[str, int]) -> dict[str, Entry]:
        """The sound entries among these keys, each of which must have the given size."""
        entries = self._host.get(list(body_bytes))
        missing = [key for key in body_bytes if key not in entries]
        found = self._with_deadline(partial(self._storage.get, missing)) if missing else None
        decoded = {key: decode(key, data, body_bytes[key]) for key, data in zip(missing, found or ())}
        stored = {key: entry for key, entry in decoded.items() if entry is not None}
        self._host.put(stored)
        return entries | stored

    def has(self, keys: list[str]) -> list[bool]:
        stored = self._with_deadline(partial(self._storage.has, keys)) or [False] * len(keys)
        held = self._host.get(keys)
        return [is_stored or key in held for key, is_stored in zip(keys, stored)]

    def _with_deadline(self, work: Callable[[], Result]) -> Result | None:
        def wait() -> Result:
            future = self._readers.submit(work)
            try:
                return future.result(self._timeout)
            finally:
                future.cancel()

        return self._reading.call(wait)

    def write(self, entries: dict[str, Entry]) -> None:
        """Returns at once."""
        size = sum(len(entry.body) for entry in entries.values())
        with self._queue_changed:
            if self._queued_bytes > MAX_QUEUED_BYTES:
                return
            self._queued_bytes += size
        self._writer.submit(self._put, entries, size)

    def _put(self, entries: dict[str, Entry], size: int) -> None:
        self._host.put(entries)
        self._writing.call(lambda: self._storage.put({key: encode(key, entry) for key, entry in entries.items()}))
        with self._queue_changed:
            self._queued_bytes -= size
            self._queue_changed.notify_all()

    def flush(self) -> None:
        """Waits for the queued writes, but no longer than for a read."""
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: not self._queued_bytes, self._timeout)


def open_client(options: ShardOptions) -> StoreClient | None:
    """None for a shard with neither a store nor host memory for one."""
    host_gib = options.host_cache_gib
    if host_gib is None:
        host_gib = GPU_HOST_CACHE_GIB if options.prefix_store and options.device == "cuda" else 0.0
    if not (options.prefix_store or host_gib):
        return None
    storage: Storage = NoStorage()
    if options.prefix_store:
        storage = open_storage(options.prefix_store, int(options.prefix_store_gib * GIB), options.hang_timeout_s)
    return StoreClient(storage, options.hang_timeout_s, host_bytes=int(host_gib * GIB))
