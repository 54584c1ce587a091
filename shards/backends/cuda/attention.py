"""Paged attention with an online softmax, for prefill and decode alike. `split_kv` plans what each program does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.split_kv import TARGET_PROGRAMS, AttentionGeometry
from shards.backends.cuda.tiles import MIN_BLOCK, TILE_BYTES, block_for, keys_per_tile, softmax_step
from shards.model.cache import PagedCache
from shards.protocol.messages import BLOCK, cdiv

MAX_WIDTH = 512  # wider heads leave no room in shared memory
MERGE_ELEMENTS = 8192  # of partial outputs, in one iteration of the merge


def geometry_of(cache: PagedCache, heads: int) -> AttentionGeometry:
    kv_heads = cache.keys.shape[1]
    itemsize = (cache.decoded_dtype or cache.keys.dtype).itemsize
    large = min(64, TILE_BYTES // (triton.next_power_of_2(cache.values.shape[-1]) * itemsize))
    return AttentionGeometry(
        kv_heads=kv_heads,
        group=heads // kv_heads,
        window=cache.window,
        ring=cache.ring,
        # float32 does without tensor cores, which would round it to tf32, and gains nothing from large tiles.
        tile_rows=(MIN_BLOCK,) if itemsize == 4 else (MIN_BLOCK, large),
    )


@triton.jit
def _attend(
    queries: tl.tensor,  # [T, heads, WIDTH], strided
    queries_rope: tl.tensor,  # [T, heads, ROPE_WIDTH] for MLA, else None
    keys: tl.tensor,  # [pages, KV_HEADS, PAGE, WIDTH + ROPE_WIDTH]
    values: tl.tensor,  # likewise; MLA reads its values from `keys`
    scales: tl.tensor,  # [pages, KV_HEADS, 2, PAGE] for an int8 cache, else None
    sinks: tl.tensor,  # [heads], or None
    out: tl.tensor,  # [T, heads, WIDTH]
    partial_out: tl.tensor,  # [slots, KV_HEADS, BLOCK_M, WIDTH], not normalised
    partial_stats: tl.tensor,  # [slots, KV_HEADS, BLOCK_M, 2]: the softmax's maximum and denominator
    splits: tl.tensor,  # see `SplitPlan`
    block_tables: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # query rows
    BLOCK_N: tl.constexpr,  # keys
    BLOCK_D: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Grid: (split, KV head)."""
    pdl_wait()
    split = splits + tl.program_id(0) * 6
    kv_head = tl.program_id(1)
    end_row = tl.load(split + 1)
    first_key = tl.load(split + 2)
    end_key = tl.load(split + 3)
    table_start = tl.load(split + 4)
    slot = tl.load(split + 5)
    row = tl.load(split) + tl.arange(0, BLOCK_M)
    if end_row == 0:  # a padding split
        return
    row_mask = row < end_row
    row = tl.minimum(row, end_row - 1)  # padding repeats the last row, and is not stored
    token = (row // GROUP).to(tl.int64)
    head = (kv_head * GROUP + row % GROUP).to(tl.int64)
    out_row = token * (KV_HEADS * GROUP) + head
    position = tl.load(positions + token)
    column = tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(queries + (token * token_stride + head * head_stride)[:, None] + column, column < WIDTH, 0.0)
    if ROPE_WIDTH > 0:
        rope_column = tl.arange(0, BLOCK_ROPE)[None, :]
        q_rope = tl.load(queries_rope + out_row[:, None] * ROPE_WIDTH + rope_column, rope_column < ROPE_WIDTH, 0.0)

    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite: a row may see no key in a tile, or in a whole split
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(first_key, end_key, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        key_mask = key < end_key
        if RING > 0:
            page = table_start + key // PAGE % RING
        else:
            page = tl.load(block_tables + table_start + key // PAGE, key_mask, 0)
        offset = (((page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + key % PAGE) * (WIDTH + ROPE_WIDTH))[:, None]
        k = tl.load(keys + offset + column, key_mask[:, None] & (column < WIDTH), 0.0)
        if scales is not None:
            k = k.to(tl.float32).to(q.dtype)  # the codes fit every dtype exactly
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if ROPE_WIDTH > 0:
            k_rope = tl.load(keys + offset + WIDTH + rope_column, key_mask[:, None] & (rope_column < ROPE_WIDTH), 0.0)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
            v = k
        else:
            v = tl.load(values + offset + column, key_mask[:, None] & (column < WIDTH), 0.0)
        if scales is not None:
            key_scales = scales + (page.to(tl.int64) * KV_HEADS + kv_head) * (2 * PAGE) + key % PAGE
            scores *= tl.load(key_scales, key_mask, 0.0)[None, :]
            v = (v.to(tl.float32) * tl.load(key_scales + PAGE, key_mask, 0.0)[:, None]).to(q.dtype)
        distance = position[:, None] - key[None, :]
        visible = key_mask[None, :] & (distance >= 0)
        if WINDOW > 0:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores * scale, float("-inf"))
        row_max, row_sum, acc = softmax_step(scores, v, row_max, row_sum, acc)

    if slot < 0:
        if sinks is not None:  # one more key, with a fixed score and a value of zero
            row_sum += tl.exp(tl.load(sinks + head).to(tl.float32) - row_max)
        tl.store(out + out_row[:, None] * WIDTH + column, acc / row_sum[:, None], row_mask[:, None] & (column < WIDTH))
    else:
        partial_row = (slot * KV_HEADS + kv_head) * BLOCK_M + tl.arange(0, BLOCK_M)
        tl.store(partial_out + partial_row[:, None] * WIDTH + column, acc, row_mask[:, None] & (column < WIDTH))
        tl.store(partial_stats + 2 * partial_row, row_max, row_mask)
        tl.store(partial_stats + 2 * partial_row + 1, row_sum, row_mask)


@triton.jit
def _merge(
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,  # see `SplitPlan`
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Split-KV's reduction: rescales the splits to their common maximum. Grid: (merge, KV head, row of the tile)."""
    pdl_wait()
    merge = merges + tl.program_id(0) * 4
    kv_head = tl.program_id(1)
    tile_row = tl.program_id(2)
    tile_rows = tl.num_programs(2)
    row = tl.load(merge) + tile_row
    num_splits = tl.load(merge + 3)
    if row < tl.load(merge + 1):
        first = (tl.load(merge + 2) * KV_HEADS + kv_head) * tile_rows + tile_row
        stride = KV_HEADS * tile_rows  # rows from one slot to the next
        splits = tl.arange(0, MAX_SPLITS)
        column = tl.arange(0, BLOCK_D)
        maxes = tl.load(partial_stats + 2 * (first + splits * stride), splits < num_splits, -1e30)
        row_max = tl.max(maxes, 0)
        sums = tl.load(partial_stats + 2 * (first + splits * stride) + 1, splits < num_splits, 0.0)
        row_sum = tl.sum(sums * tl.exp(maxes - row_max), 0)
        acc = tl.zeros((BLOCK_D,), tl.float32)
        for start in range(0, num_splits, BLOCK_SPLITS):
            split = start + tl.arange(0, BLOCK_SPLITS)[:, None]
            split_max = tl.load(partial_stats + 2 * (first + split * stride), split < num_splits, -1e30)
            rescale = tl.exp(split_max - row_max)
            mask = (split < num_splits) & (column[None, :] < WIDTH)
            split_out = tl.load(partial_out + (first + split * stride) * WIDTH + column[None, :], mask, 0.0)
            acc += tl.sum(rescale * split_out, 0)
        head = kv_head * GROUP + row % GROUP
        if sinks is not None:
            row_sum += tl.exp(tl.load(sinks + head).to(tl.float32) - row_max)
        out_row = (row // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(out + out_row * WIDTH + column, acc / row_sum, column < WIDTH)


def attend(
    q: Tensor,
    cache: PagedCache,
    geometry: AttentionGeometry,
    batch: DeviceBatch,
    scale: float,
    sinks: Tensor | None = None,
    q_rope: Tensor | None = None,
) -> Tensor:
    """[T, heads, width] -> the same shape. The batch's own keys are in the cache already.

    MLA passes `q_rope` [T, heads, rope_width]. A cached key is then the latent, which is also the value, followed
    by `rope_width` rotary columns.
    """
    width = q.shape[2]
    rope_width = 0 if q_rope is None else q_rope.shape[2]
    is_float32 = q.itemsize == 4
    block_d = block_for(width)
    block_rope = block_for(rope_width)
    bytes_per_key = block_d * q.itemsize * (1 if rope_width else 2)
    block_n = keys_per_tile(bytes_per_key, q.itemsize)
    kv_heads = geometry.kv_heads
    out = q.new_empty(q.shape)
    for tile_rows, splits, merges in batch.split_plans(geometry):
        num_slots = min(len(splits), 2 * cdiv(TARGET_PROGRAMS, kv_heads)) if len(merges) else 1
        partial_out = q.new_empty((num_slots, kv_heads, tile_rows, width), dtype=torch.float32)
        partial_stats = q.new_empty((num_slots, kv_heads, tile_rows, 2), dtype=torch.float32)
        _attend[len(splits), kv_heads](
            queries=q,
            queries_rope=q_rope,
            keys=cache.keys,
            values=cache.values,
            scales=cache.scales,
            sinks=sinks,
            out=out,
            partial_out=partial_out,
            partial_stats=partial_stats,
            splits=splits,
            block_tables=batch.block_tables,
            positions=batch.positions,
            scale=scale,
            token_stride=q.stride(0),
            head_stride=q.stride(1),
            KV_HEADS=kv_heads,
            GROUP=geometry.group,
            WIDTH=width,
            ROPE_WIDTH=rope_width,
            WINDOW=geometry.window,
            RING=geometry.ring,
            PAGE=BLOCK,
            BLOCK_M=tile_rows,
            BLOCK_N=block_n,
            BLOCK_D=block_d,
            BLOCK_ROPE=block_rope,
            num_warps=8 if tile_rows * block_d > 8192 else 4,
            num_stages=1 if is_float32 else 2,
            launch_pdl=pdl_enabled(),
        )
        if len(merges):
            _merge[len(merges), kv_heads, tile_rows](
                partial_out=partial_out,
                partial_stats=partial_stats,
                sinks=sinks,
                out=out,
                merges=merges,
                KV_HEADS=kv_heads,
                GROUP=geometry.group,
                WIDTH=width,
                MAX_SPLITS=TARGET_PROGRAMS,
                BLOCK_SPLITS=min(128, MERGE_ELEMENTS // block_d),
                BLOCK_D=block_d,
                launch_pdl=pdl_enabled(),
            )
    return out
