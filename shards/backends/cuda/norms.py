"""Fused add and RMSNorm, in float32. The add also takes the weighted sum of a MoE block's experts."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.pdl import pdl_enabled, pdl_wait

TILE_ELEMENTS = 2048  # that one program takes, unless a single head is wider


class Norm(NamedTuple):
    """Over each run of `width` columns. It multiplies by `offset + weight`, which repeats along a row."""

    weight: Tensor
    eps: float
    offset: float
    width: int


class BlockOutput(NamedTuple):
    """A block's output, not yet summed: dense * sigmoid(dense_gate), plus each token's weighted expert outputs."""

    dense: Tensor | None = None  # [T, n]
    dense_gate: Tensor | None = None  # [T, 1]
    expert_outputs: Tensor | None = None  # [T * top_k, n]
    expert_weights: Tensor | None = None  # float32 [T, top_k]


def head_tile(heads: int, width: int) -> tuple[int, int]:
    """The heads that one program takes, and their padded width."""
    block_d = triton.next_power_of_2(width)
    block_heads = min(triton.next_power_of_2(heads), max(1, TILE_ELEMENTS // block_d))
    return block_heads, block_d


@triton.jit
def _rms_norm(
    x: tl.tensor,  # [T, HEADS * WIDTH], strided
    out: tl.tensor,
    weight: tl.tensor,  # [WEIGHT_HEADS * WIDTH], or None for the add alone
    dense: tl.tensor,  # this and the next three: see `BlockOutput`
    dense_gate: tl.tensor,
    expert_outputs: tl.tensor,
    expert_weights: tl.tensor,
    gate: tl.tensor,  # like x, or None
    eps: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    SILU_GATE: tl.constexpr,
    WEIGHT_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: (token, tile of heads)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    index = head * WIDTH + column
    mask = (head < HEADS) & (column < WIDTH)
    value = tl.load(x + token * STRIDE + index, mask, 0.0).to(tl.float32)
    if weight is not None:
        factors = offset + tl.load(weight + head % WEIGHT_HEADS * WIDTH + column, mask, 0.0).to(tl.float32)
    if dense is not None or expert_outputs is not None:
        added = tl.zeros((BLOCK_HEADS, BLOCK_D), tl.float32)
        if dense is not None:
            added = tl.load(dense + token * (HEADS * WIDTH) + index, mask, 0.0).to(tl.float32)
        if dense_gate is not None:
            added *= tl.sigmoid(tl.load(dense_gate + token).to(tl.float32))
        for k in tl.static_range(TOP_K):
            output = tl.load(expert_outputs + (token * TOP_K + k) * (HEADS * WIDTH) + index, mask, 0.0)
            added += tl.load(expert_weights + token * TOP_K + k) * output.to(tl.float32)
        value += scale * added
        tl.debug_barrier()  # threads may share an element: all must read it before any overwrites it
        tl.store(x + token * STRIDE + index, value, mask)
    if weight is not None:
        value *= tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None] * factors
        if gate is not None:
            z = tl.load(gate + token * GATE_STRIDE + index, mask, 0.0).to(tl.float32)
            value *= z * tl.sigmoid(z) if SILU_GATE else tl.sigmoid(z)
        tl.store(out + token * (HEADS * WIDTH) + index, value, mask)


def rms_norm(
    x: Tensor,
    norm: Norm | None,
    added: BlockOutput | None = None,
    scale: float = 1.0,
    gate: Tensor | None = None,
    silu_gate: bool = True,
) -> Tensor:
    """Normalises [T, n] by rows, or by heads. Without a norm, the result is x itself.

    Before the norm, `scale * added` is added to x in place. After it, the result is multiplied by SiLU of `gate`, or
    by its sigmoid.
    """
    out = x.new_empty(x.shape) if norm else x
    weight, eps, offset, width = norm or (None, 0.0, 0.0, x.shape[1])
    added = added or BlockOutput()
    heads = x.shape[1] // width
    block_heads, block_d = head_tile(heads, width)
    _rms_norm[len(x), triton.cdiv(heads, block_heads)](
        x=x,
        out=out,
        weight=weight,
        dense=added.dense,
        dense_gate=added.dense_gate,
        expert_outputs=added.expert_outputs,
        expert_weights=added.expert_weights,
        gate=gate,
        eps=eps,
        offset=offset,
        scale=scale,
        TOP_K=0 if added.expert_weights is None else added.expert_weights.shape[1],
        STRIDE=x.stride(0),
        GATE_STRIDE=0 if gate is None else gate.stride(0),
        SILU_GATE=silu_gate,
        WEIGHT_HEADS=1 if weight is None else len(weight) // width,
        HEADS=heads,
        WIDTH=width,
        BLOCK_HEADS=block_heads,
        BLOCK_D=block_d,
        num_warps=min(16, max(4, block_heads * block_d // 256)),
        launch_pdl=pdl_enabled(),
    )
    return out
