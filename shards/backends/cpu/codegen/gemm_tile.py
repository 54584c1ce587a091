"""The floating-point GEMM microkernel: a register tile of a few weight rows by a few tokens, vectorised along K.

Accumulation is in float32, in an order that depends on K alone. That makes it batch invariant: a token's result has
the same bits in any batch. The activation layout selects the K loop: float32 FMAs or bfloat16 dot products.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from llvmlite import ir

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.emitter import BFLOATS, BITS, FLOATS, I64, INTS, Emitter
from shards.backends.cpu.codegen.prefetch import IN_ADDRESS_ORDER, LINE, Prefetcher
from shards.backends.cpu.jit import IS_AMD, LANES

# Weight rows per tile, by its tokens: as many accumulators as the registers hold (16 on AVX2, 32 on AVX-512).
TILE_ROWS = {1: 4, 2: 4, 3: 4, 4: 3} if LANES == 8 else dict.fromkeys(range(1, 7), 4)
TILE_TOKENS = max(TILE_ROWS)
PREFETCH_BYTES = 8192  # the least prefetch distance
LONG_ROW_BYTES = 2048  # with longer rows, a tile, the next one and their tokens overflow the L1 cache

Weights = TypeVar("Weights")  # one step of a weight row, in registers
Activations = TypeVar("Activations")  # one step of a token, in registers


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
    rows_ahead: ir.Value  # from w to the block that this thread takes next; 0 if there is none, or it is unknown


class RegisterTile(NamedTuple):
    e: Emitter
    format: str
    rows: list[ir.Value]  # the address of each weight row
    scales: list[ir.Value]  # the address of each row's scales
    tokens: list[ir.Value]  # the address of each token
    accumulators: list[list[ir.Value]]  # [token][row]
    l1_prefetcher: Prefetcher
    l2_ahead: ir.Value  # the address of this tile's share of the next block of weights
    l2_share: ir.Value  # the size of that share, in 256ths of the tile's own weights

    def prefetch(self, step: ir.Value, row_bytes: int) -> None:
        """Prefetches at the rate at which the tile consumes weights: `row_bytes` a row and step.

        Where the tokens need several passes over a block of weights, each pass also brings a part of the next block
        into L2, so that memory never stands idle.
        """
        e = self.e
        b = e.b
        size = len(self.rows) * row_bytes
        self.l1_prefetcher.emit(e, step, size)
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

    with e.loop(0, b.udiv(width, I64(2 * LANES))) as (step, _):
        tile.prefetch(step, 64)
        tile.outer_product(
            load_row=lambda r: e.load(e.at(tile.rows[r], step, 64), BFLOATS),
            load_token=lambda t: e.load(e.at(tile.tokens[t], step, 64), BFLOATS),
            accumulate=e.bfloat16_dot,
        )


KLoop = Callable[[RegisterTile, ir.Value, ir.Value], None]  # takes the columns of a row, and of a group
K_LOOPS: dict[int, KLoop] = {
    layouts.FLOAT32: _float32,
    layouts.DEINTERLEAVED: _deinterleaved,
    layouts.BFLOAT16: _bfloat16,
}


def _tile_height(layout: int, num_tokens: int) -> int:
    if IN_ADDRESS_ORDER and num_tokens == 1 and layout == layouts.BFLOAT16:
        return 1  # one chain of dot products keeps up with the memory
    return TILE_ROWS[num_tokens]


def _tile_rows(e: Emitter, num_done: ir.Value, height: int, num_rows: ir.Value) -> list[ir.Value]:
    """The rows of the tile that comes after `num_done` rows."""
    if height == 1 or not IS_AMD:
        return [e.at(num_done, r, 1) for r in range(height)]
    # AMD's own prefetcher loses track of rows that share a page. So each row of a tile walks its own part of the block.
    part_rows = e.b.udiv(num_rows, I64(height))
    return [e.at(e.b.udiv(num_done, I64(height)), r, part_rows) for r in range(height)]


def emit(e: Emitter, format: str, bits: int, layout: int, k_loop: KLoop, args: Arguments) -> None:
    """The body of the function that `dispatch.run_microkernel` calls: all rows of w, tile by tile."""
    b = e.b
    several_passes = b.icmp_signed(">", args.num_passes, I64(1))
    l2_share = b.select(several_passes, b.udiv(I64(256), args.num_passes), I64(0))
    l1_line = I64(LINE)
    if layout == layouts.BFLOAT16:  # long rows would be evicted before their turn, and this loop needs L2's bandwidth
        long_rows = b.icmp_signed(">", args.w_stride, I64(LONG_ROW_BYTES))
        l1_line = b.select(b.and_(several_passes, long_rows), I64(0), l1_line)
    width = b.udiv(b.mul(args.w_stride, I64(8)), I64(bits))
    block_bytes = b.mul(args.num_rows, args.w_stride)
    knows_next = b.icmp_signed(">", args.rows_ahead, I64(0))
    next_block = e.at(args.w, b.select(knows_next, args.rows_ahead, args.num_rows), args.w_stride)
    streams_next = b.and_(knows_next, b.not_(several_passes))

    def emit_tile(first_row: ir.Value, height: int, tokens: list[ir.Value]) -> None:
        row_indices = _tile_rows(e, first_row, height, args.num_rows)
        rows = [e.at(args.w, row, args.w_stride) for row in row_indices]
        scales = [e.at(args.scales, row, args.scales_stride) for row in row_indices]
        accumulators = [[e.accumulator() for _ in rows] for _ in tokens]

        tile_bytes = b.mul(I64(height), args.w_stride)
        done = b.mul(first_row, args.w_stride)
        next_tiles = Prefetcher.in_order(e, b.add(b.add(args.w, done), e.max(tile_bytes, PREFETCH_BYTES)), l1_line)
        streams = Prefetcher.in_streams(e, next_block, block_bytes, done)
        l1_prefetcher = Prefetcher(*(b.select(streams_next, *either) for either in zip(streams, next_tiles)))
        bytes_done = b.mul(e.at(first_row, args.pass_index, args.num_rows), args.w_stride)  # over all passes
        l2_ahead = b.add(next_block, b.lshr(b.mul(bytes_done, l2_share), I64(8)))

        tile = RegisterTile(
            e=e,
            format=format,
            rows=rows,
            scales=scales,
            tokens=tokens,
            accumulators=accumulators,
            l1_prefetcher=l1_prefetcher,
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
        e.in_tiles(args.num_rows, _tile_height(layout, num_tokens), partial(emit_tile, tokens=tokens))

    e.specialize(args.num_tokens, TILE_TOKENS, emit_all_rows)
