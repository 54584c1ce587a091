"""Runs transformers' indexers and compressors over the pooled caches, to learn which keys each token reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.eager.pieces import Arguments, Piece, by_pieces, named_arguments
from shards.model import hf
from shards.model.cache import LayerCache, PooledCache, SlotCache
from shards.protocol.messages import BLOCK

MAX_PAIRS = 1 << 19  # of a query and a position, in one call of an indexer, which holds a score for each in every head


def call_in_pieces(
    forward: Callable[..., Any],
    parts: dict[str, LayerCache],
    batch: Batch,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> list[Any]:
    """Calls an indexer or a compressor as its layer did, but for one piece of a request at a time."""
    arguments = named_arguments(forward, args, kwargs)
    hidden = arguments["hidden_states"]

    def run(piece: Piece, inputs: Arguments) -> object:
        store = hf.PooledStore(partial(_tail, parts, piece, hidden.dtype), partial(_exchange, parts, piece))
        counts = torch.arange(piece.end + 1, device=hidden.device)[None]  # transformers' mask: tokens before each
        return forward(**inputs, attention_mask=counts, cache=store)

    tails = tuple(part.values for name, part in parts.items() if name.endswith("_tail") and isinstance(part, SlotCache))
    return by_pieces(run, arguments, batch, tails, MAX_PAIRS)


def joined(choices: list[Tensor]) -> Tensor:
    """The pieces' choices [n, ..., k] as one int32 tensor, without the columns in which all are -1."""
    width = max(choice.shape[-1] for choice in choices)
    padded = torch.cat([F.pad(choice, (0, width - choice.shape[-1]), value=-1) for choice in choices])
    ordered = padded.int().sort(-1, descending=True).values
    return ordered[..., : int((ordered >= 0).sum(-1).max())].contiguous()


def _tail(parts: dict[str, LayerCache], piece: Piece, dtype: torch.dtype, name: str) -> Tensor | None:
    """transformers adds the new inputs to it, so the rows that they will take must be zero."""
    pool = parts[name]
    tail = parts[f"{name}_tail"]
    assert isinstance(pool, PooledCache) and isinstance(tail, SlotCache)
    if piece.first == 0:
        return None
    rows = tail.values[piece.slot].to(dtype, copy=True)
    rows[len(rows) - pool.group + piece.first % pool.group :] = 0
    return rows[None]


def _exchange(parts: dict[str, LayerCache], piece: Piece, name: str, new: Tensor, tail: Tensor | None) -> Tensor:
    """Stores the groups that the piece completes. Returns all of an indexer's keys, and none of a compressor's."""
    pool = parts[name]
    assert isinstance(pool, PooledCache)
    done = piece.first // pool.group
    complete = piece.end // pool.group
    ends = (np.arange(complete) + 1) * pool.group - 1
    pages = torch.from_numpy(piece.blocks[ends // BLOCK])
    rows = torch.from_numpy(ends % BLOCK // pool.group)
    pool.entries[pages[done:], rows[done:]] = new[0, : complete - done].to(pool.entries.dtype)
    if tail is not None:
        slots = parts[f"{name}_tail"]
        assert isinstance(slots, SlotCache)
        slots.values[piece.slot] = tail[0]
    return pool.entries[pages, rows][None] if name == "index" else new[:, :0]
