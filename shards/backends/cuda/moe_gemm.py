"""One matrix product over all experts. Compressed weights are decoded in registers."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.routing import FEW_TOKENS, Choices

MIN_DEPTH = 16  # the smallest matrix product


class Tiles(NamedTuple):
    rows: int  # choices
    columns: int
    depth: int
    stages: int
    swap: bool = False  # weights are the left factor, which Hopper can take from registers


TILES = {  # for a few tokens, and for sorted ones: among the fastest on an H200
    "plain": (Tiles(FEW_TOKENS, 64, 128, 4), Tiles(64, 128, 64, 4)),
    "fp8": (Tiles(FEW_TOKENS, 32, 128, 3), Tiles(64, 64, 128, 3, swap=True)),
    "mxfp4": (Tiles(FEW_TOKENS, 64, 256, 3), Tiles(64, 128, 64, 4)),
}
FLOAT32 = Tiles(FEW_TOKENS, 64, 32, 3)  # without tensor cores, which would round it to tf32


class Stack(NamedTuple):
    """One matrix [rows, columns] for each expert."""

    format: str  # "plain", or that of a `QuantizedWeight`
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
def _sorted_tile(
    order: tl.tensor, counts: tl.tensor, E: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's expert, and its choices (-1: none). Tiles are numbered expert by expert."""
    every = tl.arange(0, EXPERTS)
    tile = tl.program_id(1)
    count = tl.load(counts + every, every < E, 0)
    tiles = (count + (ROWS - 1)) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    rank = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    real = rank < tl.sum(tl.where(every == expert, count, 0), 0)
    return expert, tl.load(order + tl.sum(tl.where(before, count, 0), 0) + rank, real, -1)


@triton.jit
def _unsorted_tile(
    ids: tl.tensor, choices: tl.tensor, E: tl.constexpr, TOP: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Likewise, with a row for each token. A tile stands for an expert or, if choices are fewer, for its first."""
    tile = tl.program_id(1)
    rank = tl.arange(0, RANKS)[None, :]
    number = tl.arange(0, ROWS)[:, None] * TOP + rank
    chosen = tl.load(ids + number, (rank < TOP) & (number < choices), -1)
    expert = tl.where(choices < E, tl.load(ids + tile), tile)
    choice = tl.max(tl.where(chosen == expert, number, -1), 1)
    first = tl.min(tl.where(choice < 0, choices, choice), 0)
    return tl.where(tl.where(choices < E, first == tile, first < choices), expert, E), choice


@triton.jit
def _dot(inputs: tl.tensor, weight: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        total = tl.dot(weight.to(inputs.dtype), tl.trans(inputs), total, input_precision="ieee")
    else:
        total = tl.dot(inputs, tl.trans(weight.to(inputs.dtype)), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["choices"], do_not_specialize_on_alignment=["ids"])
def _multiply(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor, ids: tl.tensor,
    order: tl.tensor, counts: tl.tensor, choices: tl.tensor, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, TOP: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, EXPERTS: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, SWAP: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    if order is None:
        expert, choice = _unsorted_tile(ids, choices, E, TOP, RANKS, ROWS)
    else:
        expert, choice = _sorted_tile(order, counts, E, EXPERTS, ROWS)
    if expert >= E:  # the host does not know the counts, so it launches spare tiles
        return
    real = choice[:, None] >= 0
    choice = choice[:, None].to(tl.int64)

    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    n = tl.minimum(column, N - 1)
    if GATED and LIMIT == 0:  # read gate and up rows in turn, as gpt-oss stores them
        n = n // 2 + n % 2 * (N // 2)
    row = expert.to(tl.int64) * N + n
    source = x + (choice // TOP if GATED else choice) * K
    total = tl.zeros((COLUMNS, ROWS), tl.float32) if SWAP else tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, K, DEPTH):
        k = at + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(source + k, real & (k < K), 0.0)
        if FORMAT == "mxfp4":
            byte = at // 2 + tl.arange(0, DEPTH // 2)[None, :]
            group = at // 32 + tl.arange(0, DEPTH // 32)[None, :]
            nibbles = tl.load(codes + row[:, None] * (K // 2) + byte, byte < K // 2, 0)
            exponents = tl.load(scales + row[:, None] * (K // 32) + group, group < K // 32, 0)
            if cuda_capability_geq(9, 0) and inputs.dtype == tl.bfloat16:  # Triton's own decoding is faster there
                total = tl.dot_scaled(inputs, None, "bf16", tl.trans(nibbles), exponents, "e2m1", total, fast_math=True)
            else:
                total = _dot(inputs, _from_mxfp4(nibbles, exponents), total, SWAP)
        else:
            weight = tl.load(codes + row[:, None] * K + k, k < K, 0)
            if FORMAT == "fp8":  # one scale covers the whole turn, so it can wait until after the product
                factors = tl.load(scales + row * ((K + GROUP - 1) // GROUP) + at // GROUP)
                if cuda_capability_geq(9, 0):
                    product = _dot(inputs, weight.to(tl.float8e4nv, bitcast=True), None, SWAP)
                else:
                    product = _dot(inputs, _from_e4m3(weight), None, SWAP)
                    factors *= 256.0
                total += product * (factors[:, None] if SWAP else factors[None, :])
            else:
                total = _dot(inputs, weight, total, SWAP)
    if SWAP:
        total = tl.trans(total)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        if LIMIT > 0:
            gate = tl.minimum(gate, LIMIT)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1.0
        half = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        tl.store(out + choice * (N // 2) + half, gate * tl.sigmoid(ALPHA * gate) * up, real & (half < N // 2))
    else:
        tl.store(out + choice * N + column[None, :], total, real & (column[None, :] < N))


def multiply(x: Tensor, stack: Stack, chosen: Choices, gating: Gating | None = None) -> Tensor:
    """A row for each choice: its expert's matrix times a row of x, which is the token's if there is gating."""
    (experts, n, k) = stack.shape
    choices = chosen.ids.numel()
    top_k = chosen.ids.shape[1]
    tiles = FLOAT32 if x.itemsize == 4 else TILES[stack.format][chosen.order is not None]
    rows, columns, depth, stages, swap = tiles
    if stack.format == "fp8":
        depth = math.gcd(depth, stack.group)
    out = x.new_empty((choices, n // 2 if gating else n))
    full = 0 if chosen.order is None else choices // rows
    _multiply[triton.cdiv(n, columns), min(choices, full + experts)](
        x, stack.codes, stack.scales, stack.bias, out, *chosen, choices, experts, n, k, stack.format, stack.group or k,
        top_k, gating is not None, *(gating or (1.0, 0.0)), triton.next_power_of_2(experts),
        triton.next_power_of_2(top_k), rows, columns, depth, swap, num_stages=stages, launch_pdl=pdl_enabled(),
    )  # fmt: skip
    return out
