"""The grouped GEMM over all experts, with the activation fused into its epilogue.

Quantised weights are decoded in registers; activations keep their dtype (W8A16, W4A16). A quantised linear layer is
the case of one expert. M counts choices (see `ExpertChoices`), N output columns, and K input columns.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from shards.backends.cuda.dequantize import from_e4m3, load_grouped, load_int4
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


# For unsorted tokens, and for sorted ones. The first three are among the fastest on an H200.
PLAIN_TILES = TileConfig(UNSORTED_TOKENS, 64, 128, num_stages=4), TileConfig(64, 128, 64, num_stages=4)
BYTE_TILES = TileConfig(UNSORTED_TOKENS, 32, 128, num_stages=3), TileConfig(64, 64, 128, num_stages=3, swap_ab=True)
MXFP4_TILES = TileConfig(UNSORTED_TOKENS, 64, 256, num_stages=3), TileConfig(64, 128, 64, num_stages=4)
DECODED_TILES = TileConfig(UNSORTED_TOKENS, 32, 128, num_stages=3), TileConfig(64, 64, 64, num_stages=3)
TILES = {  # by `_method`
    "plain": PLAIN_TILES,
    "scaled product": BYTE_TILES,
    "mxfp4": MXFP4_TILES,
    "int4": DECODED_TILES,
    "grouped": DECODED_TILES,
}
QUANTIZED_FORMATS = ("e4m3", "e2m1", "uint8", "uint4", "int8", "int4")
BYTE_SCALES = {torch.uint8: "e8m0", torch.float8_e4m3fn: "e4m3"}
# float32 does without tensor cores, which would round it to tf32.
FLOAT32_TILE = TileConfig(UNSORTED_TOKENS, 64, 32, num_stages=3)


class ExpertMatrices(NamedTuple):
    """One matrix [N, K] for each expert. The tensors are [E, N, ...], and may be views of some rows of larger ones."""

    format: str  # "plain", or the `name` of a `QuantizedWeight`
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor | None
    group: int  # columns that share a scale; 0 where the whole row does
    bias: Tensor | None
    zero_points: Tensor | None = None  # this and the next two: see `Packed`
    row_scales: Tensor | None = None
    columns: Tensor | None = None  # [E, K]: its `order`


def _method(weights: ExpertMatrices) -> str:
    """How the kernel reads these weights. All but the last are shortcuts for a format."""
    if weights.scales is None or weights.format == "int4":
        return weights.format
    if weights.format in ("e4m3", "int8") and weights.scales.dtype == torch.float32:
        return "scaled product"  # one scale covers all of BLOCK_K, so it is applied to the product
    if weights.format == "e2m1" and weights.scales.dtype == torch.uint8 and weights.group == 32:
        return "mxfp4"
    return "grouped"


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
    x: tl.tensor,  # [num_choices / CHOICES_PER_ROW, K]
    codes: tl.tensor,  # this and the next five: see `ExpertMatrices`
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_scales: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,  # [num_choices, N / 2] if GATED, else [num_choices, N]
    ids: tl.tensor,  # this and the next two: see `ExpertChoices`. None for one matrix, which every row of x chose.
    order: tl.tensor,
    counts: tl.tensor,
    num_choices: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERT_ROWS: tl.constexpr,  # from one expert's first row to the next one's
    CODES_STRIDE: tl.constexpr,  # this and the next: from row to row
    SCALES_STRIDE: tl.constexpr,
    SCALES_BYTES: tl.constexpr,  # the stride of the rows that also hold zero points and row scales
    COLUMNS_STRIDE: tl.constexpr,  # from expert to expert
    METHOD: tl.constexpr,
    FORMAT: tl.constexpr,  # this and the next three: see `load_grouped`
    SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,  # of x
    ACTIVATED: tl.constexpr,
    GATED: tl.constexpr,  # this and the next five: see `Activation`
    ALTERNATING: tl.constexpr,
    ALPHA: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,  # 0: none
    CLAMPS_AFTER: tl.constexpr,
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
    if ids is None:
        expert = tl.program_id(1) * 0
        choice = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
        choice = tl.where(choice < num_choices, choice, -1)
    elif order is None:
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
    row = expert.to(tl.int64) * EXPERT_ROWS + n
    row_codes = codes + row[:, None] * CODES_STRIDE
    source = x + choice // CHOICES_PER_ROW * K
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32) if SWAP_AB else tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        if columns is None:
            inputs = tl.load(source + k, row_mask & (k < K), 0.0)
        else:
            inputs = tl.load(source + tl.load(columns + expert * COLUMNS_STRIDE + k, k < K, 0), row_mask & (k < K), 0.0)
        if METHOD == "plain":
            acc = _dot(inputs, tl.load(row_codes + k, k < K, 0), acc, SWAP_AB)
        elif METHOD == "scaled product":
            weight = tl.load(row_codes + k, k < K, 0)
            factors = tl.load(scales + row * SCALES_STRIDE + start // GROUP)
            if FORMAT == "int8":
                product = _dot(inputs, weight.to(tl.float32), None, SWAP_AB)
            elif cuda_capability_geq(9, 0):
                product = _dot(inputs, weight.to(tl.float8e4nv, bitcast=True), None, SWAP_AB)
            else:
                product = _dot(inputs, from_e4m3(weight), None, SWAP_AB)
                factors *= 256.0
            acc += product * (factors[:, None] if SWAP_AB else factors[None, :])
        elif METHOD == "int4":
            acc = _dot(inputs, load_int4(row_codes, scales + row[:, None] * SCALES_STRIDE, start), acc, SWAP_AB)
        elif METHOD == "mxfp4" and cuda_capability_geq(9, 0) and inputs.dtype == tl.bfloat16:  # Triton's own is faster
            byte = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
            group = start // 32 + tl.arange(0, BLOCK_K // 32)[None, :]
            nibbles = tl.load(row_codes + byte, byte < K // 2, 0)
            exponents = tl.load(scales + row[:, None] * SCALES_STRIDE + group, group < K // 32, 0)
            acc = tl.dot_scaled(inputs, None, "bf16", tl.trans(nibbles), exponents, "e2m1", acc, fast_math=True)
        else:
            group_scales = scales + row[:, None] * SCALES_STRIDE
            zeros = None if zero_points is None else zero_points + row[:, None] * SCALES_BYTES
            weight = load_grouped(row_codes, group_scales, zeros, start, K, FORMAT, SCALES, GROUP, RUN, BLOCK_K)
            acc = _dot(inputs, weight, acc, SWAP_AB)
    if SWAP_AB:
        acc = tl.trans(acc)
    if row_scales is not None:
        acc *= tl.load(row_scales + row * (SCALES_BYTES // 4))[None, :]
    if bias is not None:
        acc += tl.load(bias + row).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, BLOCK_N // 2, 2)))
        if LIMIT > 0:
            gate = gate if CLAMPS_AFTER else tl.minimum(gate, LIMIT)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        out_column = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        target = out + choice * (N // 2) + out_column
        activated = gate * tl.sigmoid(gate * (ALPHA + CUBIC * gate * gate) if CUBIC != 0 else ALPHA * gate)
        if CLAMPS_AFTER:
            activated = tl.minimum(activated, LIMIT)
        tl.store(target, activated * (up + UP_OFFSET), row_mask & (out_column < N // 2))
    else:
        if ACTIVATED:
            acc = tl.where(acc < 0, 0.0, acc * acc)
        tl.store(out + choice * N + column[None, :], acc, row_mask & (column[None, :] < N))


def grouped_gemm(
    x: Tensor, weights: ExpertMatrices, choices: ExpertChoices | None, activation: Activation | None = None
) -> Tensor:
    """A row for each choice: its expert's matrix times a row of x, which has one for each token or for each choice.

    Without `choices` there is one matrix, for every row of x.
    """
    experts, n, k = weights.shape
    ids, order, counts = choices or (None, None, None)
    num_choices, top_k = (len(x), 1) if ids is None else (ids.numel(), ids.shape[1])
    is_many = len(x) > UNSORTED_TOKENS if ids is None else order is not None
    method = _method(weights)
    tile = FLOAT32_TILE if x.itemsize == 4 else TILES[method][is_many]
    run = math.gcd(tile.block_k, weights.group)
    block_k = {"scaled product": run, "int4": 128}.get(method, tile.block_k)
    alpha, cubic, limit, up_offset, alternating, gated, clamps_after = activation or Activation(gated=False)
    out = x.new_empty((num_choices, n // 2 if gated else n))
    full_tiles = num_choices // tile.block_m if is_many else 0
    max_tiles = min(num_choices, full_tiles + experts)  # each expert may end in a partial tile
    codes = weights.codes
    scales = weights.scales
    scale_format = "float" if scales is None else BYTE_SCALES.get(scales.dtype, "float")
    _grouped_gemm[triton.cdiv(n, tile.block_n), max_tiles](
        x=x,
        codes=codes,
        scales=scales if scales is None or scale_format == "float" else scales.view(torch.uint8),
        zero_points=weights.zero_points,
        row_scales=weights.row_scales,
        columns=weights.columns,
        bias=weights.bias,
        out=out,
        ids=ids,
        order=order,
        counts=counts,
        num_choices=num_choices,
        E=experts,
        N=n,
        K=k,
        EXPERT_ROWS=codes.stride(0) // codes.stride(1),
        CODES_STRIDE=codes.stride(1),
        SCALES_STRIDE=0 if scales is None else scales.stride(1),
        SCALES_BYTES=0 if scales is None else scales.stride(1) * scales.itemsize,
        COLUMNS_STRIDE=0 if weights.columns is None else weights.columns.stride(0),
        METHOD=method,
        FORMAT=weights.format,
        SCALES=scale_format,
        GROUP=weights.group or k,
        RUN=run,
        TOP_K=top_k,
        CHOICES_PER_ROW=num_choices // len(x),
        ACTIVATED=activation is not None,
        GATED=gated,
        ALTERNATING=alternating,
        ALPHA=alpha,
        CUBIC=cubic,
        LIMIT=limit if math.isfinite(limit) else 0.0,
        CLAMPS_AFTER=clamps_after,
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
