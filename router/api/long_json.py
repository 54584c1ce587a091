"""JSON that is written a slice at a time, so that a large response is never held whole and never holds the GIL long."""

import base64
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from router.json_types import Json, JsonValue

Item = TypeVar("Item")

EAGER_ENTRIES = 64  # a shorter array is made at once
BATCH_ENTRIES = 2048
SLICE_CHARACTERS = 256 << 10
SLICE_SECONDS = 0.005


class Long:
    """A lazy JSON value inside a response. Its text is generated while it is written, and can be read only once."""

    def __init__(self, text: Iterator[str]) -> None:
        self.text = text


class _HoldsLong(Exception):
    """Stops the standard encoder at a `Long`."""


def _on_unknown_type(value: object) -> None:
    raise _HoldsLong if isinstance(value, Long) else TypeError(f"{type(value).__name__} is not JSON")


_encode = json.JSONEncoder(separators=(",", ":"), default=_on_unknown_type).encode


def fragments(value: JsonValue) -> Iterator[str]:
    """The value's JSON. A part that holds no `Long` takes one call of the standard library's C encoder."""
    if isinstance(value, Long):
        return value.text
    try:
        return iter([_encode(value)])
    except _HoldsLong:
        return _object(value) if isinstance(value, dict) else _array(value)


def dumps(value: JsonValue) -> str:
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


def _object(fields: Json) -> Iterator[str]:
    yield "{"
    for index, (key, value) in enumerate(fields.items()):
        yield ("," if index else "") + _encode(key) + ":"
        yield from fragments(value)
    yield "}"


def _array(values: Iterable[JsonValue]) -> Iterator[str]:
    yield "["
    for index, value in enumerate(values):
        if index:
            yield ","
        yield from fragments(value)
    yield "]"


def one_by_one(values: Iterable[JsonValue]) -> Long:
    """An array of large values. Each is written before the next is made."""
    return Long(_array(values))


def array(
    items: Sequence[Item], convert: Callable[[Item], JsonValue] | None = None, weight: int = 1
) -> list[JsonValue] | Long:
    """An array of the present items; any appended later are left out. `convert` makes about `weight` values of each."""
    count = len(items)
    step = max(1, BATCH_ENTRIES // weight)

    def batch(start: int, end: int) -> list[JsonValue]:
        return list(map(convert, items[start:end]) if convert else items[start:end])

    def text() -> Iterator[str]:
        for start in range(0, count, step):
            without_brackets = _encode(batch(start, min(start + step, count)))[1:-1]
            yield ("," if start else "[") + without_brackets
        yield "]"

    is_short = count <= 1 or count * weight <= EAGER_ENTRIES
    return batch(0, count) if is_short else Long(text())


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
