"""Rotary positions for queries and keys, with each head's norm before them and the way into the cache after."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.norms import Norm, tile_of
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.model.cache import PagedCache
from shards.protocol.messages import BLOCK


class Rotation(NamedTuple):
    """The leading columns of each head are normalised, and 2 * pairs turned. Those come out as two halves."""

    query_norm: Norm | None = None
    key_norm: Norm | None = None  # has the same eps and offset
    first: int = 0  # the first turned column of a key
    interleaved: bool = False  # a pair goes in as neighbours
    rotary: bool = True  # False for NoPE: no column is rotated


@triton.jit
def _turned(
    source: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, column: tl.tensor, live: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, NORMED: tl.constexpr, FIRST: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """source: [heads, 1] pointers; column: [1, columns]."""
    turns = (column >= FIRST) & (column < FIRST + 2 * PAIRS)
    second = column >= FIRST + PAIRS
    pair = column - FIRST - tl.where(second, PAIRS, 0)
    if INTERLEAVED:
        own_at = tl.where(turns, FIRST + 2 * pair + second.to(tl.int32), column)
        other_at = own_at + tl.where(second, -1, 1)
    else:
        own_at = column
        other_at = column + tl.where(second, -PAIRS, PAIRS)
    own = tl.load(source + own_at, live, 0.0).to(tl.float32)
    other = tl.load(source + other_at, live & turns, 0.0).to(tl.float32)
    cosine = tl.load(cos + pair, turns, 1.0)
    sine = tl.load(sin + pair, turns, 0.0)
    if weight is not None:  # over the first NORMED columns, which hold all of the turned ones or none
        normed = column < NORMED
        own_weight = offset + tl.load(weight + own_at, normed, 0.0).to(tl.float32)
        other_weight = offset + tl.load(weight + other_at, normed & turns, 0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(tl.where(normed, own * own, 0.0), 1) / NORMED + eps)[:, None]
        own *= tl.where(normed, factor * own_weight, 1.0)
        other *= tl.where(normed, factor * other_weight, 1.0)
    return own * cosine + tl.where(second, other, -other) * sine


@triton.jit
def _rotate(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, out: tl.tensor,
    keys: tl.tensor, values: tl.tensor, places: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, Q_STRIDE: tl.constexpr, Q_HEAD_STRIDE: tl.constexpr, Q_HEADS: tl.constexpr,
    Q_WIDTH: tl.constexpr, Q_ROWS: tl.constexpr, Q_COLUMNS: tl.constexpr, K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    NORMED: tl.constexpr, FIRST: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first programs take its keys, and the others its queries."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    cos = cos + token * PAIRS
    sin = sin + token * PAIRS
    if tile * ROWS < HEADS:
        head = tile * ROWS + tl.arange(0, ROWS)[:, None]
        column = tl.arange(0, COLUMNS)[None, :]
        live = (head < HEADS) & (column < WIDTH)
        place = tl.load(places + token).to(tl.int64)
        target = ((place // PAGE * HEADS + head) * PAGE + place % PAGE) * WIDTH + column
        source = k + token * K_STRIDE + head * WIDTH
        key = _turned(source, k_weight, cos, sin, column, live, eps, offset, NORMED, FIRST, PAIRS, INTERLEAVED)
        if v is not None:
            tl.store(values + target, tl.load(v + token * V_STRIDE + head * WIDTH + column, live), live & (place >= 0))
        tl.store(keys + target, key, live & (place >= 0))
    else:
        q_head = (tile - (HEADS + ROWS - 1) // ROWS) * Q_ROWS + tl.arange(0, Q_ROWS)[:, None]
        q_column = tl.arange(0, Q_COLUMNS)[None, :]
        q_live = (q_head < Q_HEADS) & (q_column < Q_WIDTH)
        q_source = q + token * Q_STRIDE + q_head * Q_HEAD_STRIDE
        query = _turned(q_source, q_weight, cos, sin, q_column, q_live, eps, offset, Q_WIDTH, 0, PAIRS, INTERLEAVED)
        tl.store(out + (token * Q_HEADS + q_head) * Q_WIDTH + q_column, query, q_live)


def rotate(q: Tensor, k: Tensor, v: Tensor | None, rotation: Rotation, cache: PagedCache, step: DeviceBatch) -> Tensor:
    """Returns the turned q [T, heads, width]. The turned k, and v, both [T, key heads * width], go to the cache."""
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    (_, heads, _, width) = cache.keys.shape
    (q_rows, q_columns) = tile_of(*q.shape[1:])
    (rows, columns) = tile_of(heads, width)
    pairs = step.cos.shape[1] if rotation.rotary else 0
    k_weight, eps, offset = rotation.key_norm or (None, 0.0, 0.0)
    _rotate[len(q), triton.cdiv(heads, rows) + triton.cdiv(q.shape[1], q_rows)](
        q, k, v, rotation.query_norm and rotation.query_norm.weight, k_weight, out, cache.keys, cache.values,
        step.places(cache.ring), step.cos, step.sin, eps, offset, *q.stride()[:2], *q.shape[1:], q_rows, q_columns,
        k.stride(0), 0 if v is None else v.stride(0), heads, width, rows, columns,
        0 if k_weight is None else len(k_weight), rotation.first, pairs, rotation.interleaved, BLOCK,
        num_warps=8, launch_pdl=pdl_enabled(),
    )  # fmt: skip
    return out
