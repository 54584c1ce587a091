"""Runs a module that keeps a request's state on one request at a time."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shards.backends.batch import Batch


class Piece(NamedTuple):
    """Consecutive tokens of one request."""

    rows: slice  # in the batch
    first: int  # position
    end: int
    blocks: np.ndarray  # the request's block table
    slot: int


def pieces(batch: Batch, max_pairs: int | None = None) -> Iterator[Piece]:
    """Each request's tokens, in several pieces where tokens times context would exceed `max_pairs`."""
    for (rows, length), blocks, slot in zip(batch.segments(), batch.blocks, batch.states.tolist()):
        size = max(1, max_pairs // length) if max_pairs else length
        shift = length - rows.stop  # from a row to its position
        for start in range(rows.start, rows.stop, size):
            stop = min(start + size, rows.stop)
            yield Piece(slice(start, stop), start + shift, stop + shift, blocks, slot)


def named_arguments(forward: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, without the mask, the cache and those that the module only passes on."""
    arguments = inspect.signature(forward).bind(*args, **kwargs).arguments
    return {name: value for name, value in arguments.items() if name not in ("kwargs", "attention_mask", "cache")}


def rows_of(arguments: dict[str, Any], rows: slice) -> dict[str, Any]:
    """Tensors are [1, T, ...], alone or in a tuple."""

    def cut(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        return value[:, rows] if isinstance(value, Tensor) else value

    return {name: cut(value) for name, value in arguments.items()}
