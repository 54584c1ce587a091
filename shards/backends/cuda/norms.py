"""RMSNorm, which first adds the previous block's output to the residual stream. Maths is float32."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.pdl import pdl_enabled, pdl_wait

TILE = 2048  # elements that one program takes, unless a single row is wider


class Norm(NamedTuple):
    """Multiplies by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float


class Update(NamedTuple):
    """A block's output, not yet summed: dense * sigmoid(gate), plus each token's weighted outputs."""

    dense: Tensor | None = None  # [T, n]
    gate: Tensor | None = None  # [T, 1]
    outputs: Tensor | None = None  # [T * K, n]
    weights: Tensor | None = None  # float32 [T, K]


def tile_of(heads: int, width: int) -> tuple[int, int]:
    columns = triton.next_power_of_2(width)
    return min(triton.next_power_of_2(heads), max(1, TILE // columns)), columns


@triton.jit
def _rms_norm(
    x: tl.tensor, out: tl.tensor, weight: tl.tensor, dense: tl.tensor, dense_gate: tl.tensor, outputs: tl.tensor,
    weights: tl.tensor, gate: tl.tensor, eps: tl.tensor, offset: tl.tensor, scale: tl.tensor, K: tl.constexpr,
    STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at = head * WIDTH + column
    live = (head < HEADS) & (column < WIDTH)
    value = tl.load(x + token * STRIDE + at, live, 0.0).to(tl.float32)
    factors = offset + tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if dense is not None or outputs is not None:
        update = tl.zeros((ROWS, COLUMNS), tl.float32)
        if dense is not None:
            update = tl.load(dense + token * (HEADS * WIDTH) + at, live, 0.0).to(tl.float32)
        if dense_gate is not None:
            update *= tl.sigmoid(tl.load(dense_gate + token).to(tl.float32))
        for k in tl.static_range(K):
            output = tl.load(outputs + (token * K + k) * (HEADS * WIDTH) + at, live, 0.0)
            update += tl.load(weights + token * K + k) * output.to(tl.float32)
        value += scale * update
        tl.debug_barrier()  # threads may share an element: all read it before one overwrites it
        tl.store(x + token * STRIDE + at, value, live)
    value *= tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None] * factors
    if gate is not None:
        z = tl.load(gate + token * GATE_STRIDE + at, live, 0.0).to(tl.float32)
        value *= z * tl.sigmoid(z)
    tl.store(out + token * (HEADS * WIDTH) + at, value, live)


def rms_norm(
    x: Tensor, norm: Norm, update: Update | None = None, scale: float = 1.0, gate: Tensor | None = None
) -> Tensor:
    """Normalises each run of len(weight) columns of [T, n]: a whole row, or each of its heads.

    Before that, `scale * update` is added to x in place. After it, the result is multiplied by SiLU of `gate`.
    """
    out = x.new_empty(x.shape)
    width = len(norm.weight)
    update = update or Update()
    heads = x.shape[1] // width
    top_k = 0 if update.weights is None else update.weights.shape[1]
    rows, columns = tile_of(heads, width)
    _rms_norm[len(x), triton.cdiv(heads, rows)](
        x, out, norm.weight, *update, gate, norm.eps, norm.offset, scale, top_k, x.stride(0),
        0 if gate is None else gate.stride(0), heads, width, rows, columns,
        num_warps=min(16, max(4, rows * columns // 256)), launch_pdl=pdl_enabled(),
    )  # fmt: skip
    return out
