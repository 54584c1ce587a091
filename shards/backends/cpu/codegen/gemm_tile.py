"""The GEMM microkernel: a register tile of a few weight rows by a few tokens, vectorised along K.

Accumulation is in float32, in an order that depends on K alone. That makes it batch invariant: a token's result has
the same bits in any batch. The activation layout selects the K loop: float32 FMAs, bfloat16 dot products, or int16.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from llvmlite import ir

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.activation_layouts import INT_GROUP, INT_GROUP_BYTES
from shards.backends.cpu.codegen.emitter import BITS, F32, FLOATS, I8, I16, I32, I64, Emitter
from shards.backends.cpu.jit import LANES

# Weight rows per tile, by its tokens: as many accumulators as the registers hold (16 on AVX2, 32 on AVX-512).
TILE_ROWS = {1: 4, 2: 4, 3: 4, 4: 3} if LANES == 8 else dict.fromkeys(range(1, 7), 4)
TILE_TOKENS = max(TILE_ROWS)
PREFETCH_BYTES = 8192  # the least prefetch distance
LONG_ROW_BYTES = 2048  # with longer rows, a tile, the next one and their tokens overflow the L1 cache
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)

Weights = TypeVar("Weights")  # one step of a weight row, in registers
Activations = TypeVar("Activations")  # one step of a token, in registers


class _Bfloat(ir.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


BFLOATS = ir.VectorType(_Bfloat(), 2 * LANES)


class Arguments(NamedTuple):
    """The microkernel's, all int64. Arrays are addresses, and strides are bytes from one row to the next."""

    w: ir.Value  # [num_rows, K]
    num_rows: ir.Value
    w_stride: ir.Value
    scales: ir.Value  # [num_rows, K / group]
    scales_stride: ir.Value
    group: ir.Value
    x: ir.Value  # packed activations
    x_stride: ir.Value
    index: ir.Value  # int64 [num_tokens]: rows of x
    num_tokens: ir.Value
    out: ir.Value  # float32 [num_tokens, num_rows]
    out_stride: ir.Value
    pass_index: ir.Value  # which of `num_passes` calls with this w
    num_passes: ir.Value


class RegisterTile(NamedTuple):
    e: Emitter
    format: str
    rows: list[ir.Value]  # the address of each weight row
    scales: list[ir.Value]  # the address of each row's scales
    tokens: list[ir.Value]  # the address of each token
    accumulators: list[list[ir.Value]]  # [token][row]
    l1_ahead: ir.Value  # the address of the weights that the next tiles read
    l1_share: ir.Value  # 1, or 0 to leave the L1 cache to the hardware's prefetcher
    l2_ahead: ir.Value  # the address of this tile's share of the next block of weights
    l2_share: ir.Value  # the size of that share, in 256ths of the tile's own weights

    def prefetch(self, step: ir.Value, row_bytes: int) -> None:
        """Prefetches sequentially, at the rate at which the tile consumes weights: `row_bytes` a row and step.

        Where the tokens need several passes over a block of weights, each pass also brings a part of the next block
        into L2, so that memory never stands idle.
        """
        e = self.e
        b = e.b
        size = len(self.rows) * row_bytes
        l1_stride = b.mul(self.l1_share, I64(size))
        for line in range(0, size, 64):
            e.prefetch(e.at(b.add(self.l1_ahead, I64(line)), step, l1_stride))
        if len(self.tokens) >= (TILE_TOKENS + 1) // 2:  # a tile has fewer tokens only if there is a single pass
            stride = b.lshr(e.at(I64(255), self.l2_share, size), I64(8))
            for line in range(0, size // 2, 64):
                e.prefetch(e.at(b.add(self.l2_ahead, I64(line)), step, stride), into_l1=False)

    def outer_product(
        self,
        load_row: Callable[[int], Weights],
        load_token: Callable[[int], Activations],
        accumulate: Callable[[ir.Value, Weights, Activations], None],
    ) -> None:
        """Emits one step along K for every (row, token). The operands of the smaller side stay in registers."""
        rows = range(len(self.rows))
        tokens = range(len(self.tokens))
        if len(tokens) < len(rows):
            pairs = [(r, t) for r in rows for t in tokens]
        else:
            pairs = [(r, t) for t in tokens for r in rows]
        weights: dict[int, Weights] = {}
        activations: dict[int, Activations] = {}
        for r, t in pairs:
            if r not in weights:
                weights[r] = load_row(r)
            if t not in activations:
                activations[t] = load_token(t)
            accumulate(self.accumulators[t][r], weights[r], activations[t])


def _float32(tile: RegisterTile, width: ir.Value, group: ir.Value) -> None:
    """The K loop for unquantised weights, which are widened to float32 in registers."""
    e = tile.e
    step_bytes = LANES * BITS[tile.format] // 8
    with e.loop(0, e.b.udiv(width, I64(LANES))) as (step, _):
        tile.prefetch(step, step_bytes)
        tile.outer_product(
            load_row=lambda r: e.load_as_floats(tile.format, e.at(tile.rows[r], step, step_bytes)),
            load_token=lambda t: e.load(e.at(tile.tokens[t], step, 4 * LANES), FLOATS),
            accumulate=e.fma,
        )


def _deinterleaved(tile: RegisterTile, width: ir.Value, group: ir.Value) -> None:
    """The K loop for bfloat16 without VDPBF16PS.

    A 32-bit word holds two weights. A shift makes a float32 of the even one, and a mask of the odd one.
    """
    e = tile.e
    b = e.b

    def load_row(r: int, step: ir.Value, odd: int) -> ir.Value:
        words = e.load(e.at(tile.rows[r], step, 4 * LANES), INTS)
        bits = b.and_(words, INTS([-0x10000] * LANES)) if odd else b.shl(words, INTS([16] * LANES))
        return b.bitcast(bits, FLOATS)

    def load_token(t: int, step: ir.Value, odd: int) -> ir.Value:
        start = e.at(tile.tokens[t], step, 8 * LANES)
        return e.load(e.at(start, odd, 4 * LANES), FLOATS)

    with e.loop(0, b.udiv(width, I64(2 * LANES))) as (step, _):
        tile.prefetch(step, 4 * LANES)
        for odd in (0, 1):
            tile.outer_product(partial(load_row, step=step, odd=odd), partial(load_token, step=step, odd=odd), e.fma)


def _bfloat16(tile: RegisterTile, width: ir.Value, group: ir.Value) -> None:
    """The K loop for bfloat16 with VDPBF16PS."""
    e = tile.e
    b = e.b

    def accumulate(total: ir.Value, row: ir.Value, token: ir.Value) -> None:
        b.store(e.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, b.load(total), row, token), total)

    with e.loop(0, b.udiv(width, I64(2 * LANES))) as (step, _):
        tile.prefetch(step, 64)
        tile.outer_product(
            load_row=lambda r: e.load(e.at(tile.rows[r], step, 64), BFLOATS),
            load_token=lambda t: e.load(e.at(tile.tokens[t], step, 64), BFLOATS),
            accumulate=accumulate,
        )


def int16_dot(e: Emitter, codes: list[ir.Value], values: list[ir.Value]) -> ir.Value:
    """Lane l sums elements 2l and 2l + 1 of every run, in int32. LLVM makes each run one multiply-add (PMADDWD)."""
    b = e.b
    products_type = ir.VectorType(I32, 2 * LANES)
    total = INTS([0] * LANES)
    for code, value in zip(codes, values):
        products = b.mul(b.sext(code, products_type), b.sext(value, products_type))
        even = e.shuffle(products, products, list(range(0, 2 * LANES, 2)))
        odd = e.shuffle(products, products, list(range(1, 2 * LANES, 2)))
        total = b.add(total, b.add(even, odd))
    return b.sitofp(total, FLOATS)


class _IntWeights(NamedTuple):
    """A code q means offset + scale * q."""

    codes: list[ir.Value]  # an int16 vector for each run
    scale: ir.Value
    offset: ir.Value | None  # int4 only


class _IntActivations(NamedTuple):
    values: list[ir.Value]  # an int16 vector for each run
    sums: ir.Value | None  # of each lane's values, to multiply by the weights' offset


def _int16(tile: RegisterTile, width: ir.Value, group: ir.Value) -> None:
    """The K loop for int8 and int4 weights with int16 activations (W8A16, W4A16).

    A step is INT_GROUP columns, as 4 runs of 32. Lane l sums columns 2l and 2l + 1 of each run exactly, in int32.
    `Int4Weight` describes how int4 is packed.
    """
    e = tile.e
    b = e.b
    is_int4 = tile.format == "int4"
    step_bytes = INT_GROUP * BITS[tile.format] // 8

    def load_int8(r: int, step: ir.Value, column: int) -> _IntWeights:
        start = e.at(tile.rows[r], step, step_bytes)
        runs = [e.load(e.at(start, 32 * run + column, 1), ir.VectorType(I8, 2 * LANES)) for run in range(4)]
        codes = [b.sext(run, SHORTS) for run in runs]
        scale = e.broadcast(e.load(e.at(tile.scales[r], step, 4), F32))
        return _IntWeights(codes, scale, offset=None)

    def load_int4(r: int, step: ir.Value, column: int) -> _IntWeights:
        start = e.at(tile.rows[r], step, step_bytes)
        words = e.load(e.at(start, column, 2), SHORTS)
        pairs = e.load(e.at(tile.scales[r], step, 16), ir.VectorType(I32, 4))  # of bfloat16: offset and scale
        codes = [b.and_(b.lshr(words, SHORTS([4 * run] * 2 * LANES)), SHORTS([15] * 2 * LANES)) for run in range(4)]
        lane_pairs = e.shuffle(pairs, pairs, [(column + 2 * lane) // 8 for lane in range(LANES)])
        scale = b.and_(lane_pairs, INTS([-0x10000] * LANES))
        offset = b.shl(lane_pairs, INTS([16] * LANES))
        return _IntWeights(codes, b.bitcast(scale, FLOATS), b.bitcast(offset, FLOATS))

    def load_token(t: int, step: ir.Value, column: int) -> _IntActivations:
        start = e.at(tile.tokens[t], step, INT_GROUP_BYTES)
        values = [e.load(e.at(start, 32 * run + column, 2), SHORTS) for run in range(4)]
        sums = e.load(e.at(start, INT_GROUP + column, 2), FLOATS) if is_int4 else None
        return _IntActivations(values, sums)

    def accumulate(total: ir.Value, row: _IntWeights, token: _IntActivations) -> None:
        e.fma(total, int16_dot(e, row.codes, token.values), row.scale)
        if is_int4:
            e.fma(total, token.sums, row.offset)

    load_row = load_int4 if is_int4 else load_int8
    scale_bytes = len(tile.rows) * (16 if is_int4 else 4)
    with e.loop(0, b.udiv(width, I64(INT_GROUP))) as (step, _):
        tile.prefetch(step, step_bytes)
        e.prefetch(e.at(b.add(tile.scales[-1], I64(PREFETCH_BYTES // 4)), step, scale_bytes))
        for column in range(0, 32, 2 * LANES):
            tile.outer_product(
                load_row=partial(load_row, step=step, column=column),
                load_token=partial(load_token, step=step, column=column),
                accumulate=accumulate,
            )


KLoop = Callable[[RegisterTile, ir.Value, ir.Value], None]  # takes the columns of a row, and of a group
K_LOOPS: dict[int, KLoop] = {
    layouts.FLOAT32: _float32,
    layouts.DEINTERLEAVED: _deinterleaved,
    layouts.BFLOAT16: _bfloat16,
    layouts.INT16: _int16,
}


def emit(e: Emitter, format: str, bits: int, layout: int, k_loop: KLoop, args: Arguments) -> None:
    """The body of the function that `dispatch.run_microkernel` calls: all rows of w, tile by tile."""
    b = e.b
    several_passes = b.icmp_signed(">", args.num_passes, I64(1))
    l2_share = b.select(several_passes, b.udiv(I64(256), args.num_passes), I64(0))
    l1_share = I64(1)
    if layout == layouts.BFLOAT16:  # long rows would be evicted before their turn, and this loop needs L2's bandwidth
        long_rows = b.icmp_signed(">", args.w_stride, I64(LONG_ROW_BYTES))
        l1_share = b.select(b.and_(several_passes, long_rows), I64(0), I64(1))
    width = b.udiv(b.mul(args.w_stride, I64(8)), I64(bits))

    def emit_tile(first_row: ir.Value, height: int, tokens: list[ir.Value]) -> None:
        row_indices = [b.add(first_row, I64(r)) for r in range(height)]
        rows = [e.at(args.w, row, args.w_stride) for row in row_indices]
        scales = [e.at(args.scales, row, args.scales_stride) for row in row_indices]
        accumulators = [[e.accumulator() for _ in rows] for _ in tokens]

        tile_bytes = b.mul(I64(height), args.w_stride)
        l1_ahead = b.add(rows[0], e.call("llvm.smax.i64", I64, tile_bytes, I64(PREFETCH_BYTES)))
        next_block = e.at(args.w, args.num_rows, args.w_stride)
        bytes_done = b.mul(e.at(first_row, args.pass_index, args.num_rows), args.w_stride)  # over all passes
        l2_ahead = b.add(next_block, b.lshr(b.mul(bytes_done, l2_share), I64(8)))

        tile = RegisterTile(
            e=e,
            format=format,
            rows=rows,
            scales=scales,
            tokens=tokens,
            accumulators=accumulators,
            l1_ahead=l1_ahead,
            l1_share=l1_share,
            l2_ahead=l2_ahead,
            l2_share=l2_share,
        )
        k_loop(tile, width, args.group)
        for token, token_accumulators in enumerate(accumulators):
            sums = e.horizontal_sums([b.load(accumulator) for accumulator in token_accumulators])
            for row, total in zip(row_indices, sums):
                e.store(e.at(e.at(args.out, token, args.out_stride), row, 4), total)

    def emit_all_rows(num_tokens: int) -> None:
        tokens = [e.at(args.x, e.load(e.at(args.index, t, 8), I64), args.x_stride) for t in range(num_tokens)]
        height = TILE_ROWS[num_tokens]
        if layout >= layouts.INT16 and num_tokens > 2:
            height = 2  # an unpacked row takes six registers
        e.in_tiles(args.num_rows, height, partial(emit_tile, tokens=tokens))

    e.specialize(args.num_tokens, TILE_TOKENS, emit_all_rows)
