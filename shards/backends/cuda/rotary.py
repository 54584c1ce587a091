"""One fused kernel for the QK norm, the rotary embedding, and the write of keys and values to the paged cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.norms import Norm, head_tile
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.model.cache import PagedCache
from shards.model.spec import Rotary
from shards.protocol.messages import BLOCK


class RopeOptions(NamedTuple):
    """A norm covers the leading columns of each head."""

    rotary: Rotary | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None  # has the same eps and offset


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,  # [heads, 1]: a pointer to each head
    weight: tl.tensor,  # [NORM_WIDTH], or None for no norm
    cos: tl.tensor,
    sin: tl.tensor,
    column: tl.tensor,  # [1, columns] of the output
    mask: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    NORM_WIDTH: tl.constexpr,
    ROPE_START: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    REGROUPED: tl.constexpr,
) -> tl.tensor:
    """Each output column loads its own input, and the other input of its rotary pair."""
    rotated = (column >= ROPE_START) & (column < ROPE_START + 2 * PAIRS)
    if INTERLEAVED and not REGROUPED:
        second = (column - ROPE_START) % 2 == 1
        pair = (column - ROPE_START) // 2
    else:
        second = column >= ROPE_START + PAIRS
        pair = column - ROPE_START - tl.where(second, PAIRS, 0)
    if INTERLEAVED:
        own_column = tl.where(rotated, ROPE_START + 2 * pair + second.to(tl.int32), column)
        other_column = own_column + tl.where(second, -1, 1)
    else:
        own_column = column
        other_column = column + tl.where(second, -PAIRS, PAIRS)
    own = tl.load(source + own_column, mask, 0.0).to(tl.float32)
    other = tl.load(source + other_column, mask & rotated, 0.0).to(tl.float32)
    cosine = tl.load(cos + pair, rotated, 1.0)
    sine = tl.load(sin + pair, rotated, 0.0)
    if weight is not None:  # the first NORM_WIDTH columns hold all of the rotated columns, or none
        normed = column < NORM_WIDTH
        own_weight = offset + tl.load(weight + own_column, normed, 0.0).to(tl.float32)
        other_weight = offset + tl.load(weight + other_column, normed & rotated, 0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(tl.where(normed, own * own, 0.0), 1) / NORM_WIDTH + eps)[:, None]
        own *= tl.where(normed, factor * own_weight, 1.0)
        other *= tl.where(normed, factor * other_weight, 1.0)
    return own * cosine + tl.where(second, other, -other) * sine


@triton.jit
def _quantize(x: tl.tensor, scales: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The int8 codes of float32 [heads, columns]. Each head's scale goes to the pointers `scales` [heads, 1]."""
    not_finite = tl.sum(x * 0.0, 1)  # NaN if any value is NaN, which a maximum would skip
    scale = ((tl.max(tl.abs(x), 1) + not_finite) / 127)[:, None]
    tl.store(scales, scale, mask)
    rounded = (x / scale + 12582912.0) - 12582912.0  # to the nearest even: beside 1.5 * 2**23 no fraction is left
    return tl.where(scale > 0, rounded, 0.0).to(tl.int8)


@triton.jit
def _rotate_and_cache(
    q: tl.tensor,  # [T, Q_HEADS, Q_WIDTH], strided, or None
    k: tl.tensor,  # [T, KV_HEADS * KV_WIDTH], strided
    v: tl.tensor,  # likewise, or None
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    out: tl.tensor,  # like q, but contiguous
    key_cache: tl.tensor,  # [pages, KV_HEADS, PAGE, KV_WIDTH]
    value_cache: tl.tensor,
    scales: tl.tensor,  # [pages, KV_HEADS, 2, PAGE] for an int8 cache, else None
    slot_mapping: tl.tensor,
    cos: tl.tensor,  # [T, PAIRS]
    sin: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    Q_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    Q_BLOCK_HEADS: tl.constexpr,
    Q_BLOCK_D: tl.constexpr,
    Q_ROPE_START: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    KV_BLOCK_HEADS: tl.constexpr,
    KV_BLOCK_D: tl.constexpr,
    K_NORM_WIDTH: tl.constexpr,
    K_ROPE_START: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    REGROUPED: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Grid: (token, tile of heads). The tiles of KV heads come first, then those of query heads."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    cos = cos + token * PAIRS
    sin = sin + token * PAIRS
    if tile * KV_BLOCK_HEADS < KV_HEADS:
        head = tile * KV_BLOCK_HEADS + tl.arange(0, KV_BLOCK_HEADS)[:, None]
        column = tl.arange(0, KV_BLOCK_D)[None, :]
        mask = (head < KV_HEADS) & (column < KV_WIDTH)
        slot = tl.load(slot_mapping + token).to(tl.int64)
        target = ((slot // PAGE * KV_HEADS + head) * PAGE + slot % PAGE) * KV_WIDTH + column
        source = k + token * K_STRIDE + head * KV_WIDTH
        key = _norm_and_rotate(
            source,
            k_weight,
            cos,
            sin,
            column,
            mask,
            eps,
            offset,
            K_NORM_WIDTH,
            K_ROPE_START,
            PAIRS,
            INTERLEAVED,
            REGROUPED,
        )
        if v is not None:
            value_target = value_cache + target
            value = tl.load(v + token * V_STRIDE + head * KV_WIDTH + column, mask, 0.0)
            if scales is not None:
                key_scales = scales + (slot // PAGE * KV_HEADS + head) * (2 * PAGE) + slot % PAGE
                stored = (head < KV_HEADS) & (slot >= 0)
                key = _quantize(key, key_scales, stored)
                value = _quantize(value.to(tl.float32), key_scales + PAGE, stored)
            tl.store(value_target, value, mask & (slot >= 0))
        tl.store(key_cache + target, key, mask & (slot >= 0))
    elif q is not None:
        q_tile = tile - (KV_HEADS + KV_BLOCK_HEADS - 1) // KV_BLOCK_HEADS
        q_head = q_tile * Q_BLOCK_HEADS + tl.arange(0, Q_BLOCK_HEADS)[:, None]
        q_column = tl.arange(0, Q_BLOCK_D)[None, :]
        q_mask = (q_head < Q_HEADS) & (q_column < Q_WIDTH)
        q_source = q + token * Q_STRIDE + q_head * Q_HEAD_STRIDE
        query = _norm_and_rotate(
            q_source,
            q_weight,
            cos,
            sin,
            q_column,
            q_mask,
            eps,
            offset,
            Q_WIDTH,
            Q_ROPE_START,
            PAIRS,
            INTERLEAVED,
            REGROUPED,
        )
        tl.store(out + (token * Q_HEADS + q_head) * Q_WIDTH + q_column, query, q_mask)


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor | None, options: RopeOptions, cache: PagedCache, batch: DeviceBatch
) -> Tensor:
    """Returns the rotated q [T, heads, width]. The rotated k, and v, both [T, kv_heads * width], go to the cache."""
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    num_tokens, q_heads, q_width = q.shape
    rotary = options.rotary or Rotary(None)
    cos, sin = batch.rope(rotary.name)
    pairs = cos.shape[1] if options.rotary else 0
    _, kv_heads, _, kv_width = cache.keys.shape
    q_block_heads, q_block_d = head_tile(q_heads, max(1, q_width))
    kv_block_heads, kv_block_d = head_tile(kv_heads, kv_width)
    q_weight = options.query_norm.weight if options.query_norm else None
    k_weight, eps, offset, k_norm_width = options.key_norm or (None, 0.0, 0.0, 0)
    num_tiles = triton.cdiv(kv_heads, kv_block_heads) + triton.cdiv(q_heads, q_block_heads)
    _rotate_and_cache[num_tokens, num_tiles](
        q=q if q_width else None,  # MLA may have no rotary columns
        k=k,
        v=v,
        q_weight=q_weight,
        k_weight=k_weight,
        out=out,
        key_cache=cache.keys,
        value_cache=cache.values,
        scales=cache.scales,
        slot_mapping=batch.slot_mapping(cache.ring),
        cos=cos,
        sin=sin,
        eps=eps,
        offset=offset,
        Q_STRIDE=q.stride(0),
        Q_HEAD_STRIDE=q.stride(1),
        Q_HEADS=q_heads,
        Q_WIDTH=q_width,
        Q_BLOCK_HEADS=q_block_heads,
        Q_BLOCK_D=q_block_d,
        Q_ROPE_START=q_width - 2 * pairs if rotary.trailing else 0,
        K_STRIDE=k.stride(0),
        V_STRIDE=0 if v is None else v.stride(0),
        KV_HEADS=kv_heads,
        KV_WIDTH=kv_width,
        KV_BLOCK_HEADS=kv_block_heads,
        KV_BLOCK_D=kv_block_d,
        K_NORM_WIDTH=k_norm_width,
        K_ROPE_START=kv_width - 2 * pairs if rotary.trailing else 0,
        PAIRS=pairs,
        INTERLEAVED=rotary.interleaved,
        REGROUPED=rotary.regrouped,
        PAGE=BLOCK,
        num_warps=8,
        launch_pdl=pdl_enabled(),
    )
    return out


@triton.jit
def _rotate(
    x: tl.tensor,  # [T, HEADS * WIDTH], strided
    weight: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_START: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    REGROUPED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: (token, tile of heads)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    mask = (head < HEADS) & (column < WIDTH)
    source = x + token * STRIDE + head * WIDTH
    cos = cos + token * PAIRS
    sin = sin + token * PAIRS
    rotated = _norm_and_rotate(
        source, weight, cos, sin, column, mask, eps, offset, WIDTH, ROPE_START, PAIRS, INTERLEAVED, REGROUPED
    )
    tl.store(out + (token * HEADS + head) * WIDTH + column, rotated, mask)


def rotate(x: Tensor, width: int, rotary: Rotary, cos: Tensor, sin: Tensor, norm: Norm | None = None) -> Tensor:
    """The norm and the rotation alone, of each head of [T, heads * width]."""
    out = x.new_empty(x.shape)
    heads = x.shape[1] // width
    pairs = cos.shape[1]
    block_heads, block_d = head_tile(heads, width)
    weight, eps, offset, _ = norm or (None, 0.0, 0.0, 0)
    _rotate[len(x), triton.cdiv(heads, block_heads)](
        x=x,
        weight=weight,
        out=out,
        cos=cos,
        sin=sin,
        eps=eps,
        offset=offset,
        STRIDE=x.stride(0),
        HEADS=heads,
        WIDTH=width,
        ROPE_START=width - 2 * pairs if rotary.trailing else 0,
        PAIRS=pairs,
        INTERLEAVED=rotary.interleaved,
        REGROUPED=rotary.regrouped,
        BLOCK_HEADS=block_heads,
        BLOCK_D=block_d,
        launch_pdl=pdl_enabled(),
    )
    return out
