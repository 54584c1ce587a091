"""The grouped GEMM over all experts, with the activation fused into its epilogue.

fp8 and mxfp4 weights are dequantised in registers; activations keep their dtype (W8A16, W4A16).
M counts choices (see `ExpertChoices`), N output columns, and K input columns.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.routing import UNSORTED_TOKENS, ExpertChoices
from shards.model.spec import Activation

MIN_BLOCK_K = 16  # the least K that tl.dot takes


class TileConfig(NamedTuple):
    block_m: int  # choices
    block_n: int
    block_k: int
    num_stages: int
    swap_ab: bool = False  # weights are the left operand, which Hopper's WGMMA can take from registers


TILES = {  # for unsorted tokens, and for sorted ones: among the fastest on an H200
    "plain": (TileConfig(UNSORTED_TOKENS, 64, 128, num_stages=4), TileConfig(64, 128, 64, num_stages=4)),
    "fp8": (TileConfig(UNSORTED_TOKENS, 32, 128, num_stages=3), TileConfig(64, 64, 128, num_stages=3, swap_ab=True)),
    "mxfp4": (TileConfig(UNSORTED_TOKENS, 64, 256, num_stages=3), TileConfig(64, 128, 64, num_stages=4)),
}
# float32 does without tensor cores, which would round it to tf32.
FLOAT32_TILE = TileConfig(UNSORTED_TOKENS, 64, 32, num_stages=3)


class ExpertMatrices(NamedTuple):
    """One matrix [N, K] for each expert."""

    format: str  # "plain", or that of a `QuantizedWeight`
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor | None
    group: int  # columns that share a scale; 0 where the whole row does
    bias: Tensor | None


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """For sm_80, which has no fp8 conversion. An e4m3's bits, moved into a float16, are exactly its value / 2^8."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)


@triton.jit
def _from_mxfp4(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """[n, k / 2] and [n, k / 32] -> float32 [n, k]. An e2m1's bits, moved into a float16, are the value / 2^14."""
    bits = tl.interleave(codes & 15, codes >> 4).to(tl.uint16)
    values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    factors = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    groups = tl.reshape(values, (scales.shape[0], scales.shape[1], 32))
    return tl.reshape(groups * factors[:, :, None], values.shape)


@triton.jit
def _sorted_tile(
    order: tl.tensor, counts: tl.tensor, E: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's expert, and its choices (-1: none). Tiles are numbered expert by expert."""
    experts = tl.arange(0, BLOCK_E)
    tile = tl.program_id(1)
    count = tl.load(counts + experts, experts < E, 0)
    tiles = (count + (BLOCK_M - 1)) // BLOCK_M
    before = tl.cumsum(tiles, 0) <= tile  # the experts whose tiles all precede this tile
    expert = tl.sum(before.to(tl.int32), 0)
    rank = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = rank < tl.sum(tl.where(experts == expert, count, 0), 0)
    return expert, tl.load(order + tl.sum(tl.where(before, count, 0), 0) + rank, row_mask, -1)


@triton.jit
def _unsorted_tile(
    ids: tl.tensor,
    num_choices: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `_sorted_tile`, with a row for each token. An expert of E or more means that the program has no work.

    There is a tile for each expert. If the choices are fewer than the experts, there is a tile for each choice
    instead, and the first choice of an expert does the work for all the choices of that expert.
    """
    tile = tl.program_id(1)
    rank = tl.arange(0, BLOCK_TOP_K)[None, :]
    number = tl.arange(0, BLOCK_M)[:, None] * TOP_K + rank
    chosen = tl.load(ids + number, (rank < TOP_K) & (number < num_choices), -1)
    expert = tl.where(num_choices < E, tl.load(ids + tile), tile)
    choice = tl.max(tl.where(chosen == expert, number, -1), 1)
    first = tl.min(tl.where(choice < 0, num_choices, choice), 0)
    has_work = tl.where(num_choices < E, first == tile, first < num_choices)
    return tl.where(has_work, expert, E), choice


@triton.jit
def _dot(inputs: tl.tensor, weight: tl.tensor, acc: tl.tensor, SWAP_AB: tl.constexpr) -> tl.tensor:
    if SWAP_AB:
        acc = tl.dot(weight.to(inputs.dtype), tl.trans(inputs), acc, input_precision="ieee")
    else:
        acc = tl.dot(inputs, tl.trans(weight.to(inputs.dtype)), acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["num_choices"], do_not_specialize_on_alignment=["ids"])
def _grouped_gemm(
    x: tl.tensor,  # [T, K] if ACTIVATED, else [num_choices, K]
    codes: tl.tensor,  # [E, N, K]; mxfp4 has two codes a byte
    scales: tl.tensor,  # [E, N, K / GROUP], or None
    bias: tl.tensor,  # [E, N], or None
    out: tl.tensor,  # [num_choices, N / 2] if GATED, else [num_choices, N]
    ids: tl.tensor,  # this and the next two: see `ExpertChoices`
    order: tl.tensor,
    counts: tl.tensor,
    num_choices: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    ACTIVATED: tl.constexpr,
    GATED: tl.constexpr,  # this and the next five: see `Activation`
    ALTERNATING: tl.constexpr,
    ALPHA: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,  # 0: none
    UP_OFFSET: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
) -> None:
    """Grid: (tile of N, tile of M). A tile of M holds choices of one expert."""
    pdl_wait()
    if order is None:
        expert, choice = _unsorted_tile(ids, num_choices, E, TOP_K, BLOCK_TOP_K, BLOCK_M)
    else:
        expert, choice = _sorted_tile(order, counts, E, BLOCK_E, BLOCK_M)
    if expert >= E:  # the host does not know the counts, so it launches spare tiles
        return
    row_mask = choice[:, None] >= 0
    choice = choice[:, None].to(tl.int64)

    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = tl.minimum(column, N - 1)
    if GATED and not ALTERNATING:  # interleave the gate and up rows, as gpt-oss stores them
        n = n // 2 + n % 2 * (N // 2)
    row = expert.to(tl.int64) * N + n
    source = x + (choice // TOP_K if ACTIVATED else choice) * K
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32) if SWAP_AB else tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        inputs = tl.load(source + k, row_mask & (k < K), 0.0)
        if FORMAT == "mxfp4":
            byte = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
            group = start // 32 + tl.arange(0, BLOCK_K // 32)[None, :]
            nibbles = tl.load(codes + row[:, None] * (K // 2) + byte, byte < K // 2, 0)
            exponents = tl.load(scales + row[:, None] * (K // 32) + group, group < K // 32, 0)
            if cuda_capability_geq(9, 0) and inputs.dtype == tl.bfloat16:  # Triton's own decoding is faster there
                acc = tl.dot_scaled(inputs, None, "bf16", tl.trans(nibbles), exponents, "e2m1", acc, fast_math=True)
            else:
                acc = _dot(inputs, _from_mxfp4(nibbles, exponents), acc, SWAP_AB)
        else:
            weight = tl.load(codes + row[:, None] * K + k, k < K, 0)
            if FORMAT == "fp8":  # one scale covers all of BLOCK_K, so it is applied to the product
                factors = tl.load(scales + row * ((K + GROUP - 1) // GROUP) + start // GROUP)
                if cuda_capability_geq(9, 0):
                    product = _dot(inputs, weight.to(tl.float8e4nv, bitcast=True), None, SWAP_AB)
                else:
                    product = _dot(inputs, _from_e4m3(weight), None, SWAP_AB)
                    factors *= 256.0
                acc += product * (factors[:, None] if SWAP_AB else factors[None, :])
            else:
                acc = _dot(inputs, weight, acc, SWAP_AB)
    if SWAP_AB:
        acc = tl.trans(acc)
    if bias is not None:
        acc += tl.load(bias + row).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, BLOCK_N // 2, 2)))
        if LIMIT > 0:
            gate = tl.minimum(gate, LIMIT)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        out_column = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        target = out + choice * (N // 2) + out_column
        activated = gate * tl.sigmoid(gate * (ALPHA + CUBIC * gate * gate) if CUBIC != 0 else ALPHA * gate)
        tl.store(target, activated * (up + UP_OFFSET), row_mask & (out_column < N // 2))
    else:
        if ACTIVATED:
            acc = tl.where(acc < 0, 0.0, acc * acc)
        tl.store(out + choice * N + column[None, :], acc, row_mask & (column[None, :] < N))


def grouped_gemm(
    x: Tensor, weights: ExpertMatrices, choices: ExpertChoices, activation: Activation | None = None
) -> Tensor:
    """A row for each choice: its expert's matrix times a row of x.

    With `activation` this is the gate and up projection, and x has a row for each token.
    Without, it is the down projection, and x has a row for each choice.
    """
    experts, n, k = weights.shape
    num_choices = choices.ids.numel()
    top_k = choices.ids.shape[1]
    is_sorted = choices.order is not None
    tile = FLOAT32_TILE if x.itemsize == 4 else TILES[weights.format][is_sorted]
    block_k = math.gcd(tile.block_k, weights.group) if weights.format == "fp8" else tile.block_k
    alpha, cubic, limit, up_offset, alternating, gated = activation or Activation(gated=False)
    out = x.new_empty((num_choices, n // 2 if gated else n))
    full_tiles = num_choices // tile.block_m if is_sorted else 0
    max_tiles = min(num_choices, full_tiles + experts)  # each expert may end in a partial tile
    _grouped_gemm[triton.cdiv(n, tile.block_n), max_tiles](
        x=x,
        codes=weights.codes,
        scales=weights.scales,
        bias=weights.bias,
        out=out,
        ids=choices.ids,
        order=choices.order,
        counts=choices.counts,
        num_choices=num_choices,
        E=experts,
        N=n,
        K=k,
        FORMAT=weights.format,
        GROUP=weights.group or k,
        TOP_K=top_k,
        ACTIVATED=activation is not None,
        GATED=gated,
        ALTERNATING=alternating,
        ALPHA=alpha,
        CUBIC=cubic,
        LIMIT=limit if math.isfinite(limit) else 0.0,
        UP_OFFSET=up_offset,
        BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_TOP_K=triton.next_power_of_2(top_k),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=block_k,
        SWAP_AB=tile.swap_ab,
        num_stages=tile.num_stages,
        launch_pdl=pdl_enabled(),
    )
    return out
