"""MLA for prompts: the latents are expanded to each head's keys and values, which are far narrower than a latent.

A long context would not fit once expanded. So it goes in segments, and each softmax is carried between them.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch, DeviceExpansionPlan
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.split_kv import AttentionGeometry
from shards.backends.cuda.tiles import MIN_BLOCK, TILE_BYTES, block_for, softmax_step
from shards.model.spec import MlaSpec
from shards.protocol.messages import BLOCK

SEGMENT_BYTES = 128 << 20  # of expanded keys and values


def with_expansion(geometry: AttentionGeometry, spec: MlaSpec) -> AttentionGeometry:
    """The geometry under which prompts are expanded, if that can ever be cheaper."""
    head_width = len(spec.kv_up) // spec.num_heads  # a key's and a value's
    saved_per_pair = 2 * spec.rank - head_width
    widest = block_for(max(spec.nope_dim, head_width - spec.nope_dim))
    if geometry.window or saved_per_pair <= 0 or widest > 256:
        return geometry
    return geometry._replace(
        expanded_tokens=MIN_BLOCK if spec.kv_up.itemsize == 4 else min(128, TILE_BYTES // (2 * widest)),
        pairs_per_expansion=spec.rank * head_width // saved_per_pair,
    )


@triton.jit(do_not_specialize=["segment_start", "segment_end"])
def _attend_expanded(
    queries: tl.tensor,  # [T, HEADS, NOPE + ROPE], whose rotary columns are not read
    queries_rope: tl.tensor,  # [T, HEADS, ROPE]
    latents: tl.tensor,  # [segment, RANK + ROPE]
    expanded: tl.tensor,  # [segment, HEADS, NOPE + VALUE]
    out: tl.tensor,  # [T, HEADS, VALUE]
    carried_out: tl.tensor,  # like `out`, not normalised
    carried_stats: tl.tensor,  # [T, HEADS, 2]: the softmax's maximum and denominator
    tiles: tl.tensor,  # see `ExpansionPlan`
    positions: tl.tensor,
    scale: tl.tensor,
    segment_start: tl.tensor,
    segment_end: tl.tensor,
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries
    BLOCK_N: tl.constexpr,  # keys
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Grid: (tile, head)."""
    pdl_wait()
    tile = tiles + tl.program_id(0) * 3
    head = tl.program_id(1)
    end_token = tl.load(tile + 1)
    first_key = tl.load(tile + 2)
    if end_token == 0:  # a padding tile
        return
    end_key = first_key + tl.load(positions + end_token - 1) + 1
    if (end_key <= segment_start) | (first_key >= segment_end):
        return
    token = tl.load(tile) + tl.arange(0, BLOCK_M)
    token_mask = token < end_token
    token = tl.minimum(token, end_token - 1).to(tl.int64)  # padding repeats the last token, and is not stored
    own = token * HEADS + head
    last_visible = first_key + tl.load(positions + token)
    nope = tl.arange(0, BLOCK_NOPE)[None, :]
    value = tl.arange(0, BLOCK_VALUE)[None, :]
    q = tl.load(queries + token[:, None] * Q_STRIDE + head * (NOPE + ROPE) + nope, nope < NOPE, 0.0)
    if ROPE > 0:
        rope = tl.arange(0, BLOCK_ROPE)[None, :]
        q_rope = tl.load(queries_rope + own[:, None] * ROPE + rope, rope < ROPE, 0.0)

    continues = token_mask & (first_key < segment_start)
    row_max = tl.load(carried_stats + 2 * own, continues, -1e30)
    row_sum = tl.load(carried_stats + 2 * own + 1, continues, 0.0)
    acc = tl.load(carried_out + own[:, None] * VALUE + value, continues[:, None] & (value < VALUE), 0.0)
    stop = tl.minimum(end_key, segment_end)
    for start in range(tl.maximum(first_key, segment_start), stop, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        key_mask = (key < stop)[:, None]
        row = (key - segment_start)[:, None]
        source = expanded + (row * HEADS + head) * (NOPE + VALUE)
        scores = tl.dot(q, tl.trans(tl.load(source + nope, key_mask & (nope < NOPE), 0.0)), input_precision="ieee")
        if ROPE > 0:
            k_rope = tl.load(latents + row * (RANK + ROPE) + RANK + rope, key_mask & (rope < ROPE), 0.0)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        v = tl.load(source + NOPE + value, key_mask & (value < VALUE), 0.0)
        visible = key[None, :] <= tl.minimum(last_visible, stop - 1)[:, None]
        scores = tl.where(visible, scores * scale, float("-inf"))
        row_max, row_sum, acc = softmax_step(scores, v, row_max, row_sum, acc)

    out_mask = token_mask[:, None] & (value < VALUE)
    if end_key <= segment_end:
        tl.store(out + own[:, None] * VALUE + value, acc / row_sum[:, None], out_mask)
    else:
        tl.debug_barrier()  # every thread has read the carried softmax before any overwrites it
        tl.store(carried_out + own[:, None] * VALUE + value, acc, out_mask)
        tl.store(carried_stats + 2 * own, row_max, token_mask)
        tl.store(carried_stats + 2 * own + 1, row_sum, token_mask)


def attend_prompts(
    q: Tensor, q_rope: Tensor, cache: Tensor, spec: MlaSpec, plan: DeviceExpansionPlan, batch: DeviceBatch, out: Tensor
) -> None:
    """Fills in the rows of `out` [T, heads, value width] that belong to the plan's requests.

    q: [T, heads, nope + rope]; q_rope: its last columns, rotated; cache: [pages, 1, BLOCK, rank + rope].
    """
    tokens, heads, value_width = out.shape
    is_float32 = q.itemsize == 4
    bytes_per_key = (block_for(spec.nope_dim) + block_for(value_width)) * q.itemsize
    segment_pages = max(1, SEGMENT_BYTES // (BLOCK * len(spec.kv_up) * q.itemsize))
    carried_tokens = tokens if len(plan.pages) > segment_pages else 1
    carried_out = q.new_empty((carried_tokens, heads, value_width), dtype=torch.float32)
    carried_stats = q.new_empty((carried_tokens, heads, 2), dtype=torch.float32)
    for first_page in range(0, len(plan.pages), segment_pages):
        latents = cache.index_select(0, plan.pages[first_page : first_page + segment_pages]).flatten(0, 2)
        _attend_expanded[len(plan.tiles), heads](
            queries=q,
            queries_rope=q_rope if spec.rope_dim else None,
            latents=latents,
            expanded=F.linear(latents[:, : spec.rank], spec.kv_up),
            out=out,
            carried_out=carried_out,
            carried_stats=carried_stats,
            tiles=plan.tiles,
            positions=batch.positions,
            scale=spec.scale,
            segment_start=first_page * BLOCK,
            segment_end=first_page * BLOCK + len(latents),
            Q_STRIDE=q.stride(0),
            HEADS=heads,
            RANK=spec.rank,
            NOPE=spec.nope_dim,
            ROPE=spec.rope_dim,
            VALUE=value_width,
            BLOCK_M=plan.tile_tokens,
            BLOCK_N=MIN_BLOCK if is_float32 else min(64, TILE_BYTES // triton.next_power_of_2(bytes_per_key)),
            BLOCK_NOPE=block_for(spec.nope_dim),
            BLOCK_ROPE=block_for(spec.rope_dim),
            BLOCK_VALUE=block_for(value_width),
            num_warps=4 if is_float32 else 8,
            num_stages=1 if is_float32 else 2,
            launch_pdl=pdl_enabled(),
        )
