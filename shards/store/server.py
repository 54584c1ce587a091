"""A store in a Redis or Valkey server. It keeps its own bound, so the server may hold other data too."""

import os
import time
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

PREFIX = "lapstrake:prefixes:"
USED_AT = PREFIX + "used-at"  # sorted set: each entry's last use
SIZES = PREFIX + "sizes"  # hash: each entry's bytes, and their sum under "total"
KEYS_PER_READ = 256  # a server answers nobody else during one command

# Atomic, so that several writers keep one bound. Sizes are kept apart since the server may evict entries itself.
PUT_AND_EVICT = """
local entry, used_at, sizes = KEYS[1], KEYS[2], KEYS[3]
local data, now, capacity = ARGV[1], ARGV[2], tonumber(ARGV[3])
local old_size = tonumber(redis.call('HGET', sizes, entry) or 0)
redis.call('SET', entry, data)
redis.call('HSET', sizes, entry, #data)
redis.call('ZADD', used_at, now, entry)
local total = redis.call('HINCRBY', sizes, 'total', #data - old_size)
while total > capacity do
    local oldest = redis.call('ZPOPMIN', used_at)[1]
    if not oldest then
        redis.call('DEL', sizes)
        break
    end
    total = redis.call('HINCRBY', sizes, 'total', 0 - tonumber(redis.call('HGET', sizes, oldest) or 0))
    redis.call('HDEL', sizes, oldest)
    redis.call('DEL', oldest)
end
"""


class ServerStorage:
    """Evicts the least recently used."""

    def __init__(self, url: str, capacity: int, timeout: float) -> None:
        self.name = urlsplit(url).netloc.rpartition("@")[2]  # for the log, so without a password
        self._capacity = capacity
        self._client = redis.Redis.from_url(
            url,
            password=os.environ.get("LAPSTRAKE_PREFIX_STORE_PASSWORD") or None,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=Retry(NoBackoff(), retries=1),  # a pooled connection may have been closed meanwhile
        )
        self._put_and_evict = self._client.register_script(PUT_AND_EVICT)

    def get(self, keys: list[str]) -> list[bytes | None]:
        found: list[bytes | None] = []
        for first in range(0, len(keys), KEYS_PER_READ):
            names = [PREFIX + key for key in keys[first : first + KEYS_PER_READ]]
            pipeline = self._client.pipeline(transaction=False)
            pipeline.mget(names)
            pipeline.zadd(USED_AT, dict.fromkeys(names, time.time()), xx=True)
            values, _ = pipeline.execute(raise_on_error=False)  # a full or read-only server refuses the second
            if isinstance(values, Exception):
                raise values
            found += values
        return found

    def has(self, keys: list[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.exists(PREFIX + key)
        return [bool(count) for count in pipeline.execute()]

    def put(self, items: dict[str, bytes]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for key, data in items.items():
            self._put_and_evict([PREFIX + key, USED_AT, SIZES], [data, time.time(), self._capacity], client=pipeline)
        pipeline.execute()
