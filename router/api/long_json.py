"""JSON that is written a slice at a time, so that a large answer is never held whole and never holds the GIL long."""

import base64
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

EAGER_ENTRIES = 64  # a shorter array is made at once
BATCH_ENTRIES = 2048
SLICE_CHARACTERS = 256 << 10
SLICE_SECONDS = 0.005


class Long:
    """Stands for a value inside an answer. Its text is made as it is written, which can happen once."""

    def __init__(self, text: Iterator[str]) -> None:
        self.text = text


class _HoldsLong(Exception):
    pass


def _not_plain(value: Any) -> None:
    raise _HoldsLong if isinstance(value, Long) else TypeError(f"{type(value).__name__} is not JSON")


_encode = json.JSONEncoder(separators=(",", ":"), default=_not_plain).encode


def fragments(value: Any) -> Iterator[str]:
    """The value's JSON. What holds no `Long` is one call of the fast encoder."""
    if isinstance(value, Long):
        return value.text
    try:
        return iter([_encode(value)])
    except _HoldsLong:
        return _object(value) if isinstance(value, dict) else _array(value)


def dumps(value: Any) -> str:
    return "".join(fragments(value))


def take_slice(text: Iterator[str]) -> tuple[str, bool]:
    """The next few fragments, and whether they were the last."""
    taken = []
    size = 0
    deadline = time.perf_counter() + SLICE_SECONDS
    for fragment in text:
        taken.append(fragment)
        size += len(fragment)
        if size >= SLICE_CHARACTERS or time.perf_counter() > deadline:
            return "".join(taken), False
    return "".join(taken), True


def _object(fields: dict[str, Any]) -> Iterator[str]:
    yield "{"
    for at, (key, value) in enumerate(fields.items()):
        yield ("," if at else "") + _encode(key) + ":"
        yield from fragments(value)
    yield "}"


def _array(values: Iterable[Any]) -> Iterator[str]:
    yield "["
    for at, value in enumerate(values):
        if at:
            yield ","
        yield from fragments(value)
    yield "]"


def one_by_one(values: Iterable[Any]) -> Long:
    """An array of large values. Each is written before the next is made."""
    return Long(_array(values))


def array(items: Sequence[Any], convert: Callable[[Any], Any] | None = None, weight: int = 1) -> list[Any] | Long:
    """An array of the items that are there now, each converted to about `weight` small entries."""
    count = len(items)
    step = max(1, BATCH_ENTRIES // weight)

    def batch(start: int, end: int) -> list[Any]:
        return list(map(convert, items[start:end]) if convert else items[start:end])

    def text() -> Iterator[str]:
        for start in range(0, count, step):
            yield ("," if start else "[") + _encode(batch(start, min(start + step, count)))[1:-1]
        yield "]"

    return batch(0, count) if count <= 1 or count * weight <= EAGER_ENTRIES else Long(text())


def in_base64(parts: Iterable[bytes]) -> Long:
    """A string that encodes the joined parts."""

    def text() -> Iterator[str]:
        yield '"'
        rest = b""  # base64 takes three bytes at a time
        for part in parts:
            data = rest + part
            whole = len(data) - len(data) % 3
            yield base64.b64encode(data[:whole]).decode()
            rest = data[whole:]
        yield base64.b64encode(rest).decode() + '"'

    return Long(text())
