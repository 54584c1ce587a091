"""Runs a module that keeps a request's state on one request at a time."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.drafts import NO_DRAFTS

Arguments = dict[str, Any]  # tensors are [1, T, ...], alone or in a tuple
Result = TypeVar("Result")


class Piece(NamedTuple):
    """Consecutive tokens of one request."""

    rows: slice  # in the batch
    first: int  # position
    end: int
    blocks: np.ndarray  # the request's block table
    slot: int

    def between(self, first: int, end: int) -> "Piece":
        """The part with these positions."""
        shift = self.rows.start - self.first  # from a position to its row
        return self._replace(rows=slice(first + shift, end + shift), first=first, end=end)


def by_pieces(
    run: Callable[[Piece, Arguments], Result],
    arguments: Arguments,
    batch: Batch,
    states: tuple[Tensor, ...],
    max_pairs: int | None = None,
) -> list[Result]:
    """Calls `run` on each request's rows, in several pieces where tokens times context would exceed `max_pairs`.

    `states` are the tensors [slots, ...] that `run` overwrites. Accepted drafts are first run again, for all requests
    and with no result. The step's own drafts leave `states` as they were.
    """
    requests = list(zip(_whole_chunks(batch), (states and batch.drafts) or [NO_DRAFTS] * len(batch.states)))
    key: Hashable = states[0] if states else None
    for chunk, drafts in requests:
        if drafts.accepted:
            accepted = chunk._replace(
                rows=slice(0, drafts.accepted), first=chunk.first - drafts.accepted, end=chunk.first
            )
            run(accepted, _rows_of(drafts.earlier_inputs.pop(key), accepted.rows))

    def run_between(chunk: Piece, first: int, end: int) -> list[Result]:
        size = max(1, max_pairs // chunk.end) if max_pairs else chunk.end
        pieces = [chunk.between(start, min(start + size, end)) for start in range(first, end, size)]
        return [run(piece, _rows_of(arguments, piece.rows)) for piece in pieces]

    results = []
    for chunk, drafts in requests:
        first_draft = chunk.end - drafts.count
        results += run_between(chunk, chunk.first, first_draft)
        if drafts.count:
            drafts.inputs[key] = _rows_of(arguments, chunk.between(first_draft, chunk.end).rows, copy=True)
            before = [state[chunk.slot].clone() for state in states]
            results += run_between(chunk, first_draft, chunk.end)
            for state, values in zip(states, before):
                state[chunk.slot] = values
    return results


def _whole_chunks(batch: Batch) -> Iterator[Piece]:
    for (rows, length), blocks, slot in zip(batch.segments(), batch.blocks, batch.states.tolist()):
        yield Piece(rows, length - (rows.stop - rows.start), length, blocks, slot)


def named_arguments(forward: Callable[..., Any], args: tuple[object, ...], kwargs: Arguments) -> Arguments:
    """A call's arguments by name, without the mask, the cache and those that the module only passes on."""
    arguments = inspect.signature(forward).bind(*args, **kwargs).arguments
    return {name: value for name, value in arguments.items() if name not in ("kwargs", "attention_mask", "cache")}


def _rows_of(arguments: Arguments, rows: slice, copy: bool = False) -> Arguments:
    def cut(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        if not isinstance(value, Tensor):
            return value
        return value[:, rows].clone() if copy else value[:, rows]

    return {name: cut(value) for name, value in arguments.items()}
