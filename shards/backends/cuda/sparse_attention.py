"""The kernels that read a request's cache entries by number: an indexer's scores, and attention to what it chose."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.tiles import MIN_BLOCK, block_for, keys_per_tile, softmax_step
from shards.protocol.messages import BLOCK


class Entries(NamedTuple):
    """A cache in which an entry stands for `group` positions, and lies in the page of the last of them."""

    keys: Tensor  # [pages, heads, BLOCK / group, width + rope_width]
    values: Tensor | None  # likewise. None: they are the keys, less their rotary columns.
    rope_width: int = 0
    group: int = 1
    ring: int = 0


class Softmax(NamedTuple):
    """Attention so far, which further entries can extend."""

    out: Tensor  # [T, heads, width]
    log_sums: Tensor  # float32 [T, heads]: the logarithms of its denominators


@triton.jit
def _rows_of(
    entry: tl.tensor,
    mask: tl.tensor,
    head: tl.tensor,
    block_tables: tl.tensor,
    table_start: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Where entries lie in a cache that is flattened to rows."""
    last = (entry + 1) * GROUP - 1
    if RING > 0:
        page = table_start + last // PAGE % RING
    else:
        page = tl.load(block_tables + table_start + last // PAGE, mask, 0)
    return (page.to(tl.int64) * HEADS + head) * ((PAGE + GROUP - 1) // GROUP) + last % PAGE // GROUP


@triton.jit(do_not_specialize=["num_chosen"])
def _attend_chosen(
    queries: tl.tensor,  # [T, KV_HEADS * HEADS, WIDTH + ROPE_WIDTH]
    keys: tl.tensor,
    values: tl.tensor,
    chosen: tl.tensor,  # [T, LISTS, num_chosen]
    out: tl.tensor,
    log_sums: tl.tensor,
    block_tables: tl.tensor,
    table_starts: tl.tensor,
    positions: tl.tensor,
    num_chosen: tl.tensor,
    scale: tl.tensor,
    EXTENDS: tl.constexpr,  # `out` and `log_sums` hold an earlier part of the softmax
    LISTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,  # for each KV head
    WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Grid: (token, KV head, tile of its query heads)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    head = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = (token * KV_HEADS + kv_head) * HEADS + tl.minimum(head, HEADS - 1)
    column = tl.arange(0, BLOCK_D)[None, :]
    query = queries + row[:, None] * (WIDTH + ROPE_WIDTH)
    q = tl.load(query + column, column < WIDTH, 0.0)
    if ROPE_WIDTH > 0:
        rope_column = tl.arange(0, BLOCK_ROPE)[None, :]
        q_rope = tl.load(query + WIDTH + rope_column, rope_column < ROPE_WIDTH, 0.0)
    if EXTENDS:
        row_max = tl.load(log_sums + row)
        acc = tl.load(out + row[:, None] * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    else:
        row_max = tl.full((BLOCK_M,), -1e30, tl.float32)
        acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    row_sum = tl.full((BLOCK_M,), 1.0, tl.float32)

    table_start = tl.load(table_starts + token)
    count = (tl.load(positions + token) + 1) // GROUP
    own = chosen + (token * LISTS + kv_head % LISTS) * num_chosen
    for start in range(0, num_chosen, BLOCK_N):
        number = start + tl.arange(0, BLOCK_N)
        entry = tl.load(own + number, number < num_chosen, -1)
        mask = (entry >= 0) & (entry < count)
        rows = _rows_of(entry, mask, kv_head, block_tables, table_start, KV_HEADS, GROUP, RING, PAGE)
        offset = rows[:, None] * (WIDTH + ROPE_WIDTH)
        k = tl.load(keys + offset + column, mask[:, None] & (column < WIDTH), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if ROPE_WIDTH > 0:
            k_rope = tl.load(keys + offset + WIDTH + rope_column, mask[:, None] & (rope_column < ROPE_WIDTH), 0.0)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        v = k if values is None else tl.load(values + offset + column, mask[:, None] & (column < WIDTH), 0.0)
        scores = tl.where(mask[None, :], scores * scale, float("-inf"))
        row_max, row_sum, acc = softmax_step(scores, v, row_max, row_sum, acc)

    tl.debug_barrier()  # every thread has read the earlier part before any overwrites it
    tl.store(out + row[:, None] * WIDTH + column, acc / row_sum[:, None], (head < HEADS)[:, None] & (column < WIDTH))
    tl.store(log_sums + row, row_max + tl.log(row_sum), head < HEADS)


def attend_chosen(
    q: Tensor, entries: Entries, chosen: Tensor, batch: DeviceBatch, scale: float, earlier: Softmax | None = None
) -> Softmax:
    """q: [T, heads, width + rope_width]. `earlier` is extended in place.

    chosen: int32 [T, 1 or KV heads, k]. An entry that is negative, or that the token does not see, stands for none.
    """
    tokens, heads, _ = q.shape
    kv_heads = entries.keys.shape[1]
    width = q.shape[2] - entries.rope_width
    softmax = earlier or Softmax(q.new_empty((tokens, heads, width)), q.new_empty((tokens, heads), dtype=torch.float32))
    bytes_per_key = block_for(width) * q.itemsize * (1 if entries.values is None else 2)
    _attend_chosen[tokens, kv_heads, triton.cdiv(heads // kv_heads, MIN_BLOCK)](
        queries=q.contiguous(),
        keys=entries.keys,
        values=entries.values,
        chosen=chosen.contiguous(),
        out=softmax.out,
        log_sums=softmax.log_sums,
        block_tables=batch.block_tables,
        table_starts=batch.table_starts(entries.ring),
        positions=batch.positions,
        num_chosen=chosen.shape[2],
        scale=scale,
        EXTENDS=earlier is not None,
        LISTS=chosen.shape[1],
        KV_HEADS=kv_heads,
        HEADS=heads // kv_heads,
        WIDTH=width,
        ROPE_WIDTH=entries.rope_width,
        GROUP=entries.group,
        RING=entries.ring,
        PAGE=BLOCK,
        BLOCK_M=MIN_BLOCK,
        BLOCK_N=keys_per_tile(bytes_per_key, q.itemsize),
        BLOCK_D=block_for(width),
        BLOCK_ROPE=block_for(entries.rope_width),
        num_stages=1 if q.itemsize == 4 else 2,
        launch_pdl=pdl_enabled(),
    )
    return softmax


@triton.jit(do_not_specialize=["first_token", "num_entries"])
def _score_entries(
    queries: tl.tensor,  # [T, HEADS * WIDTH]
    weights: tl.tensor,  # [T, HEADS], or None for ones
    keys: tl.tensor,
    out: tl.tensor,  # [tokens of this launch, HEADS if BY_HEAD else 1, num_entries]
    block_tables: tl.tensor,
    table_starts: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    num_entries: tl.tensor,
    BY_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: (token, tile of entries). It writes only the scores of entries that the token sees."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    count = (tl.load(positions + token) + 1) // GROUP
    if tl.program_id(1) * BLOCK_N >= count:
        return
    entry = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = entry < count
    head = tl.arange(0, BLOCK_H)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(queries + (token * HEADS + head) * WIDTH + column, (head < HEADS) & (column < WIDTH), 0.0)
    rows = _rows_of(entry, mask, 0, block_tables, tl.load(table_starts + token), 1, GROUP, 0, PAGE)
    k = tl.load(keys + rows[:, None] * WIDTH + column, mask[:, None] & (column < WIDTH), 0.0)
    products = tl.dot(q, tl.trans(k), input_precision="ieee")
    if BY_HEAD:
        tl.store(out + (row * HEADS + head) * num_entries + entry[None, :], products, (head < HEADS) & mask[None, :])
    else:
        products = tl.maximum(products, 0.0)
        if weights is not None:
            products *= tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32)
        tl.store(out + row * num_entries + entry, tl.sum(products, 0), mask)


def score_entries(
    q: Tensor, weights: Tensor | None, entries: Entries, tokens: range, count: int, by_head: bool, batch: DeviceBatch
) -> Tensor:
    """float32 [tokens, heads or 1, count]: each head's products, or the weighted sum of their ReLUs; -inf if unseen."""
    width = entries.keys.shape[3]
    heads = q.shape[1] // width
    out = q.new_full((len(tokens), heads if by_head else 1, count), -torch.inf, dtype=torch.float32)
    block_n = keys_per_tile(block_for(width) * q.itemsize, q.itemsize)
    _score_entries[len(tokens), triton.cdiv(count, block_n)](
        queries=q,
        weights=weights,
        keys=entries.keys,
        out=out,
        block_tables=batch.block_tables,
        table_starts=batch.table_starts(0),
        positions=batch.positions,
        first_token=tokens.start,
        num_entries=count,
        BY_HEAD=by_head,
        HEADS=heads,
        WIDTH=width,
        GROUP=entries.group,
        PAGE=BLOCK,
        BLOCK_H=block_for(heads),
        BLOCK_N=block_n,
        BLOCK_D=block_for(width),
        launch_pdl=pdl_enabled(),
    )
    return out
