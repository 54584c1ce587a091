"""One matrix product over all experts. Compressed weights are decoded in registers, with integer operations only."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shards.cuda.routing import Sorted

MIN_DEPTH = 16  # the smallest matrix product
CROWDED = 8  # choices for each expert, on average, from which larger tiles are used


class Stack(NamedTuple):
    """One matrix [rows, columns] for each expert."""

    format: str  # "plain", or that of a `Packed`
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor | None
    group: int  # columns that share a scale; 0 where the whole row does
    bias: Tensor | None


class Gating(NamedTuple):
    """SwiGLU. With a limit it is gpt-oss's: gate and up rows alternate, both are clamped, and up gains 1."""

    alpha: float
    limit: float


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Its bits, moved into a float16, are the value / 2^8, subnormals included. sm_80 has no such conversion."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)


@triton.jit
def _from_mxfp4(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """[n, k / 2] and [n, k / 32] -> float32 [n, k]. An e2m1's bits, moved into a float16, are the value / 2^14."""
    bits = tl.interleave(codes & 15, codes >> 4).to(tl.uint16)
    values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    factors = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(tl.reshape(values, (scales.shape[0], scales.shape[1], 32)) * factors[:, :, None], values.shape)


@triton.jit
def _multiply(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor, order: tl.tensor,
    counts: tl.tensor, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    REPEATS: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Tiles are numbered expert by expert. The host does not know the counts, so it launches some spare ones.
    every, tile = tl.arange(0, EXPERTS), tl.program_id(1)
    count = tl.load(counts + every, every < E, 0)
    tiles = (count + (ROWS - 1)) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= E:
        return
    rank = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    real = rank < tl.load(counts + expert)
    choice = tl.load(order + tl.sum(tl.where(before, count, 0), 0) + rank, real, 0).to(tl.int64)[:, None]

    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    n = tl.minimum(column, N - 1)
    if GATED and LIMIT == 0:  # read gate and up rows in turn, as gpt-oss stores them
        n = n // 2 + n % 2 * (N // 2)
    row = expert.to(tl.int64) * N + n
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, K, DEPTH):
        k = at + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + choice // REPEATS * K + k, real[:, None] & (k < K), 0.0)
        if FORMAT == "mxfp4":
            byte, group = at // 2 + tl.arange(0, DEPTH // 2)[None, :], at // 32 + tl.arange(0, DEPTH // 32)[None, :]
            weight = _from_mxfp4(
                tl.load(codes + row[:, None] * (K // 2) + byte, byte < K // 2, 0),
                tl.load(scales + row[:, None] * (K // 32) + group, group < K // 32, 0),
            )
        else:
            weight = tl.load(codes + row[:, None] * K + k, k < K, 0)
        if FORMAT == "fp8":  # one scale covers the whole turn, so it can wait until after the product
            product = tl.dot(inputs, tl.trans(_from_e4m3(weight).to(inputs.dtype)), input_precision="ieee")
            total += product * (256.0 * tl.load(scales + row * ((K + GROUP - 1) // GROUP) + at // GROUP))[None, :]
        else:
            total = tl.dot(inputs, tl.trans(weight.to(inputs.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        if LIMIT > 0:
            gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1.0
        half = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        tl.store(out + choice * (N // 2) + half, gate * tl.sigmoid(ALPHA * gate) * up, real[:, None] & (half < N // 2))
    else:
        tl.store(out + choice * N + column[None, :], total, real[:, None] & (column[None, :] < N))


def multiply(x: Tensor, stack: Stack, chosen: Sorted, gating: Gating | None = None) -> Tensor:
    """A row for each choice: its expert's matrix times its row of x, which has a row per token or per choice."""
    (experts, n, k), choices = stack.shape, len(chosen.order)
    if x.itemsize == 4:  # without tensor cores, which would round it to tf32
        rows, columns, depth = 16, 64, 32
    else:
        rows, columns, depth = (64, 128, 64) if choices >= CROWDED * experts else (16, 64, 128)
    if stack.format == "fp8":
        depth = math.gcd(depth, stack.group)
    out = x.new_empty((choices, n // 2 if gating else n))
    _multiply[triton.cdiv(n, columns), min(choices, choices // rows + experts)](
        x, stack.codes, stack.scales, stack.bias, out, *chosen, experts, n, k, stack.format, stack.group or k,
        choices // len(x), gating is not None, *(gating or (1.0, 0.0)), triton.next_power_of_2(experts), rows, columns,
        depth, num_warps=8 if rows > 16 else 4, num_stages=3,
    )  # fmt: skip
    return out
