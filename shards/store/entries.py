"""The stored format, version 1. docs/prefix-store.md describes it; a change needs a new version."""

import hashlib
import struct
import zlib
from typing import NamedTuple

from shards.protocol.transfers import TAG_BYTES

FORMAT_VERSION = 1
MAGIC = b"LAPS"
HEADER = struct.Struct(f"<4sI{TAG_BYTES}sI")  # magic, format version, tag, CRC-32


class Entry(NamedTuple):
    tag: bytes
    body: memoryview


def key_of(namespace: bytes, digest: bytes, layer: int, kind: str, part: str) -> str:
    """`kind` is the layer's kind of cache, and `part` is "block" or "snapshot"."""
    label = f"{FORMAT_VERSION}/{layer}/{kind}/{part}".encode()
    return hashlib.blake2b(namespace + digest + label, digest_size=20).hexdigest()


def encode(key: str, entry: Entry) -> bytes:
    return HEADER.pack(MAGIC, FORMAT_VERSION, entry.tag, _checksum(key, entry)) + entry.body


def decode(key: str, data: bytes | None, body_bytes: int) -> Entry | None:
    """None for an entry that is missing, torn, of another version, or that belongs under another key."""
    if data is None or len(data) != HEADER.size + body_bytes:
        return None
    magic, version, tag, checksum = HEADER.unpack_from(data)
    entry = Entry(tag, memoryview(data)[HEADER.size :])
    return entry if (magic, version, checksum) == (MAGIC, FORMAT_VERSION, _checksum(key, entry)) else None


def _checksum(key: str, entry: Entry) -> int:
    return zlib.crc32(entry.body, zlib.crc32(key.encode() + entry.tag))
