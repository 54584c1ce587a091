"""Paged attention with a running softmax, for prefill and decode alike. `tiling` says who does what."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.split_kv import PROGRAMS, Geometry
from shards.model.cache import PagedCache
from shards.protocol.messages import BLOCK

FEW_ROWS = 16  # the smallest matrix product
MAX_WIDTH = 512  # wider heads leave no room in shared memory
TILE_BYTES = 32 << 10  # of a tile's queries, and of the keys and values of one turn of its loop
MERGED = 8192  # sums in one turn of the merge


def geometry_of(cache: PagedCache, heads: int) -> Geometry:
    key_heads = cache.keys.shape[1]
    size = cache.keys.itemsize
    rows = min(64, TILE_BYTES // (triton.next_power_of_2(cache.values.shape[-1]) * size))
    # float32 does without tensor cores, which would round it to tf32, and gains nothing from large tiles.
    return Geometry(
        key_heads, heads // key_heads, cache.window, cache.ring, (FEW_ROWS,) if size == 4 else (FEW_ROWS, rows)
    )


@triton.jit
def _attend(
    queries: tl.tensor, tails: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    sums: tl.tensor, stats: tl.tensor, parts: tl.tensor, blocks: tl.tensor, positions: tl.tensor, scale: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, TAIL: tl.constexpr, WINDOW: tl.constexpr, RING: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, TAIL_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    part = parts + tl.program_id(0) * 6
    key_head = tl.program_id(1)
    end_row = tl.load(part + 1)
    first_key = tl.load(part + 2)
    end_key = tl.load(part + 3)
    first_page = tl.load(part + 4)
    slot = tl.load(part + 5)
    row = tl.load(part) + tl.arange(0, ROWS)
    if end_row == 0:
        return
    real = row < end_row
    row = tl.minimum(row, end_row - 1)  # padding repeats the last row, and is not stored
    token = (row // GROUP).to(tl.int64)
    head = (key_head * GROUP + row % GROUP).to(tl.int64)
    flat = token * (KEY_HEADS * GROUP) + head
    position = tl.load(positions + token)
    column = tl.arange(0, COLUMNS)[None, :]
    q = tl.load(queries + (token * token_stride + head * head_stride)[:, None] + column, column < WIDTH, 0.0)
    if TAIL > 0:
        tail = tl.arange(0, TAIL_COLUMNS)[None, :]
        q_tail = tl.load(tails + flat[:, None] * TAIL + tail, tail < TAIL, 0.0)

    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite: a row may see no key in a turn, or in a whole part
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(first_key, end_key, KEYS):
        key = at + tl.arange(0, KEYS)
        held = key < end_key
        page = first_page + key // PAGE % RING if RING > 0 else tl.load(blocks + first_page + key // PAGE, held, 0)
        offset = (((page.to(tl.int64) * KEY_HEADS + key_head) * PAGE + key % PAGE) * (WIDTH + TAIL))[:, None]
        k = tl.load(keys + offset + column, held[:, None] & (column < WIDTH), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL > 0:
            k_tail = tl.load(keys + offset + WIDTH + tail, held[:, None] & (tail < TAIL), 0.0)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
            v = k
        else:
            v = tl.load(values + offset + column, held[:, None] & (column < WIDTH), 0.0)
        age = position[:, None] - key[None, :]
        seen = held[None, :] & (age >= 0)
        if WINDOW > 0:
            seen &= age < WINDOW
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp(peak - new_peak)
        shares = tl.exp(scores - new_peak[:, None])
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    if slot < 0:
        if sinks is not None:  # one more key, with a fixed score and a value of zero
            total += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
        tl.store(out + flat[:, None] * WIDTH + column, mixed / total[:, None], real[:, None] & (column < WIDTH))
    else:
        kept = (slot * KEY_HEADS + key_head) * ROWS + tl.arange(0, ROWS)
        tl.store(sums + kept[:, None] * WIDTH + column, mixed, real[:, None] & (column < WIDTH))
        tl.store(stats + 2 * kept, peak, real)
        tl.store(stats + 2 * kept + 1, total, real)


@triton.jit
def _merge(
    sums: tl.tensor, stats: tl.tensor, sinks: tl.tensor, out: tl.tensor, merges: tl.tensor, KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, MOST: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    merge = merges + tl.program_id(0) * 4
    key_head = tl.program_id(1)
    rank = tl.program_id(2)
    rows = tl.num_programs(2)
    row = tl.load(merge) + rank
    count = tl.load(merge + 3)
    if row < tl.load(merge + 1):
        first = (tl.load(merge + 2) * KEY_HEADS + key_head) * rows + rank
        step = KEY_HEADS * rows
        every = tl.arange(0, MOST)
        column = tl.arange(0, COLUMNS)
        peaks = tl.load(stats + 2 * (first + every * step), every < count, -1e30)
        peak = tl.max(peaks, 0)
        total = tl.sum(tl.load(stats + 2 * (first + every * step) + 1, every < count, 0.0) * tl.exp(peaks - peak), 0)
        mixed = tl.zeros((COLUMNS,), tl.float32)
        for at in range(0, count, PARTS):
            part = at + tl.arange(0, PARTS)[:, None]
            fade = tl.exp(tl.load(stats + 2 * (first + part * step), part < count, -1e30) - peak)
            live = (part < count) & (column[None, :] < WIDTH)
            mixed += tl.sum(fade * tl.load(sums + (first + part * step) * WIDTH + column[None, :], live, 0.0), 0)
        head = key_head * GROUP + row % GROUP
        if sinks is not None:
            total += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
        flat = (row // GROUP).to(tl.int64) * (KEY_HEADS * GROUP) + head
        tl.store(out + flat * WIDTH + column, mixed / total, column < WIDTH)


def attend(
    q: Tensor, cache: PagedCache, geometry: Geometry, step: DeviceBatch, scale: float, sinks: Tensor | None = None,
    tails: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """[T, heads, width] -> the same shape. The step's own keys are in the cache already.

    With `tails` [T, heads, tail], a key is that much wider than a query, and its first `width` columns are the value.
    """
    width = q.shape[2]
    tail = 0 if tails is None else tails.shape[2]
    columns, tail_columns = (max(16, triton.next_power_of_2(n)) for n in (width, tail))
    keys = min(64, max(16, TILE_BYTES // (columns * q.itemsize * (1 if tail else 2))))
    out = q.new_empty(q.shape)
    (key_heads, group, window, ring, _) = geometry
    for rows, parts, merges in step.launches(geometry):
        # What each part leaves for the merge: its sum of values, and its peak score and sum of shares.
        slots = min(len(parts), 2 * -(-PROGRAMS // key_heads)) if len(merges) else 1
        sums, stats = (q.new_empty((slots, key_heads, rows, n), dtype=torch.float32) for n in (width, 2))
        _attend[len(parts), key_heads](
            q, tails, cache.keys, cache.values, sinks, out, sums, stats, parts, step.blocks, step.positions, scale,
            q.stride(0), q.stride(1), key_heads, group, width, tail, window, ring, BLOCK, rows,
            16 if q.itemsize == 4 else keys, columns, tail_columns, num_warps=8 if rows * columns > 8192 else 4,
            num_stages=1 if q.itemsize == 4 else 2, launch_pdl=pdl_enabled(),
        )  # fmt: skip
        if len(merges):
            _merge[len(merges), key_heads, rows](
                sums, stats, sinks, out, merges, key_heads, group, width, PROGRAMS, min(128, MERGED // columns),
                columns, launch_pdl=pdl_enabled(),
            )  # fmt: skip
    return out
