"""The inner loop of every matrix product: a tile of weight rows against a few tokens.

Sums are float32, in an order that depends on the row's length alone, so a token's result is the same bits in any
batch. The tokens' form chooses the arithmetic: float32, pairs of bfloat16, or whole numbers.
"""

from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.activation_layouts import INT_GROUP, WHOLE_BYTES
from shards.backends.cpu.codegen.emitter import BITS, F32, FLOATS, I8, I16, I32, I64, Emitter
from shards.backends.cpu.jit import LANES

# Weight rows per tile, by its tokens: as many sums as the registers hold (16 on AVX2, 32 on AVX-512).
TILE_ROWS = {1: 4, 2: 4, 3: 4, 4: 3} if LANES == 8 else dict.fromkeys(range(1, 7), 4)
TILE_TOKENS = max(TILE_ROWS)
LEAD_BYTES = 8192  # the least by which prefetching runs ahead
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


BFLOATS = ir.VectorType(_Bfloat(), 2 * LANES)


class Tile(NamedTuple):
    """Addresses, and the variables sums[token][row]."""

    e: Emitter
    format: str
    rows: list[Any]
    scales: list[Any]
    tokens: list[Any]
    sums: list[list[Any]]
    ahead: Any  # weights that come soon
    later: Any  # this tile's share of the next block of weights
    pace: Any  # the size of that share, in 256ths of the tile's own

    def prefetch(self, step: Any, row_bytes: int) -> None:
        """Front to back, at the rate at which the tile's own are used.

        Where tokens take several turns over a block, each turn fetches a part of the next, so memory never stands idle.
        """
        e = self.e
        b = self.e.b
        size = len(self.rows) * row_bytes
        for line in range(0, size, 64):
            e.prefetch(e.at(b.add(self.ahead, I64(line)), step, size))
        if len(self.tokens) >= (TILE_TOKENS + 1) // 2:  # fewer only come in a lone turn
            stride = b.lshr(e.at(I64(255), self.pace, size), I64(8))
            for line in range(0, size // 2, 64):
                e.prefetch(e.at(b.add(self.later, I64(line)), step, stride), near=False)

    def multiply(self, row: Any, token: Any, add: Any) -> None:
        """Calls add(sum, row(r), token(t)) for all pairs. Whichever side is smaller stays in registers."""
        rows = range(len(self.rows))
        tokens = range(len(self.tokens))
        pairs = (
            [(r, t) for r in rows for t in tokens]
            if len(tokens) < len(rows)
            else [(r, t) for t in tokens for r in rows]
        )
        weights: dict[int, Any] = {}
        values: dict[int, Any] = {}
        for r, t in pairs:
            if r not in weights:
                weights[r] = row(r)
            if t not in values:
                values[t] = token(t)
            add(self.sums[t][r], weights[r], values[t])


def _floats(tile: Tile, width: Any, group: Any) -> None:
    e = tile.e
    b = tile.e.b
    format = tile.format
    size = LANES * BITS[format] // 8
    steps = b.udiv(width, I64(LANES))

    def sweep(first: Any, end: Any, factors: list[Any] | None) -> None:
        with e.loop(first, end) as (step, _):

            def row(r: int) -> Any:
                vector = e.weights(format, e.at(tile.rows[r], step, size))
                return b.fmul(vector, factors[r]) if factors else vector

            tile.prefetch(step, size)
            tile.multiply(row, lambda t: e.load(e.at(tile.tokens[t], step, 4 * LANES), FLOATS), e.add_product)

    if BITS[format] > 8:
        return sweep(0, steps, None)
    span = b.udiv(group, I64(LANES))
    with e.loop(0, b.udiv(b.add(steps, b.sub(span, I64(1))), span)) as (number, _):
        first = b.mul(number, span)
        end = e.call("llvm.smin.i64", I64, b.add(first, span), steps)
        sweep(first, end, [e.scale(format, scales, number) for scales in tile.scales])


def _deinterleaved(tile: Tile, width: Any, group: Any) -> None:
    """bfloat16 without its instruction. A word holds two weights, and one operation makes a float32 of either."""
    e = tile.e
    b = tile.e.b

    def row(r: int, step: Any, odd: int) -> Any:
        words = e.load(e.at(tile.rows[r], step, 4 * LANES), INTS)
        return b.bitcast(b.and_(words, INTS([-0x10000] * LANES)) if odd else b.shl(words, INTS([16] * LANES)), FLOATS)

    def token(t: int, step: Any, odd: int) -> Any:
        return e.load(e.at(e.at(tile.tokens[t], step, 8 * LANES), odd, 4 * LANES), FLOATS)

    with e.loop(0, b.udiv(width, I64(2 * LANES))) as (step, _):
        tile.prefetch(step, 4 * LANES)
        for odd in (0, 1):
            tile.multiply(partial(row, step=step, odd=odd), partial(token, step=step, odd=odd), e.add_product)


def _bfloat_pairs(tile: Tile, width: Any, group: Any) -> None:
    e = tile.e
    b = tile.e.b

    def add(total: Any, row: Any, token: Any) -> None:
        b.store(e.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, b.load(total), row, token), total)

    with e.loop(0, b.udiv(width, I64(2 * LANES))) as (step, _):
        tile.prefetch(step, 64)
        tile.multiply(
            lambda r: e.load(e.at(tile.rows[r], step, 64), BFLOATS),
            lambda t: e.load(e.at(tile.tokens[t], step, 64), BFLOATS),
            add,
        )


def _int16(tile: Tile, width: Any, group: Any) -> None:
    """A group is 4 runs of 32 columns. Lane l sums columns 2l and 2l + 1 of each run: see `Packed` for int4."""
    e = tile.e
    b = tile.e.b
    small = tile.format == "int4"
    size = INT_GROUP * BITS[tile.format] // 8
    wide = ir.VectorType(I32, 2 * LANES)

    def dot(rows: list[Any], tokens: list[Any]) -> Any:
        """LLVM knows this pattern as one instruction per run."""
        total = INTS([0] * LANES)
        for row, token in zip(rows, tokens):
            products = b.mul(b.sext(row, wide), b.sext(token, wide))
            even, odd = (e.pick(products, products, list(range(at, 2 * LANES, 2))) for at in (0, 1))
            total = b.add(total, b.add(even, odd))
        return b.sitofp(total, FLOATS)

    def row(r: int, step: Any, column: int) -> tuple[list[Any], Any, Any]:
        start = e.at(tile.rows[r], step, size)
        if not small:
            codes = [e.load(e.at(start, 32 * run + column, 1), ir.VectorType(I8, 2 * LANES)) for run in range(4)]
            return [b.sext(each, SHORTS) for each in codes], e.splat(e.load(e.at(tile.scales[r], step, 4), F32)), None
        words = e.load(e.at(start, column, 2), SHORTS)
        four = e.load(e.at(tile.scales[r], step, 16), ir.VectorType(I32, 4))
        codes = [b.and_(b.lshr(words, SHORTS([4 * run] * 2 * LANES)), SHORTS([15] * 2 * LANES)) for run in range(4)]
        both = e.pick(four, four, [(column + 2 * lane) // 8 for lane in range(LANES)])
        scale = b.and_(both, INTS([-0x10000] * LANES))
        least = b.shl(both, INTS([16] * LANES))
        return codes, b.bitcast(scale, FLOATS), b.bitcast(least, FLOATS)

    def token(t: int, step: Any, column: int) -> tuple[list[Any], Any]:
        start = e.at(tile.tokens[t], step, WHOLE_BYTES)
        values = [e.load(e.at(start, 32 * run + column, 2), SHORTS) for run in range(4)]
        return values, e.load(e.at(start, INT_GROUP + column, 2), FLOATS) if small else None

    def add(total: Any, row: tuple[list[Any], Any, Any], token: tuple[list[Any], Any]) -> None:
        e.add_product(total, dot(row[0], token[0]), row[1])
        if small:
            e.add_product(total, token[1], row[2])

    scale_bytes = len(tile.rows) * (16 if small else 4)
    with e.loop(0, b.udiv(width, I64(INT_GROUP))) as (step, _):
        tile.prefetch(step, size)
        e.prefetch(e.at(b.add(tile.scales[-1], I64(LEAD_BYTES // 4)), step, scale_bytes))
        for column in range(0, 32, 2 * LANES):
            tile.multiply(lambda r, at=column: row(r, step, at), lambda t, at=column: token(t, step, at), add)


SWEEPS = {
    layouts.FLOAT32: _floats,
    layouts.DEINTERLEAVED: _deinterleaved,
    layouts.BFLOAT16: _bfloat_pairs,
    layouts.INT16: _int16,
}


def emit(e: Emitter, format: str, form: int, args: Any) -> None:
    """The body of a function that `dots.dots` can call: all rows of w, tile by tile."""
    b = e.b
    sweep = SWEEPS[form]
    w, rows, w_row, scales, scale_row, group, x, x_row, index, count, out, out_row, turn, turns = args
    pace = b.select(b.icmp_signed(">", turns, I64(1)), b.udiv(I64(256), turns), I64(0))
    width = b.udiv(b.mul(w_row, I64(8)), I64(BITS[format]))

    def tile(row: Any, height: int, addresses: list[Any]) -> None:
        numbers = [b.add(row, I64(r)) for r in range(height)]
        starts = [e.at(w, number, w_row) for number in numbers]
        scale_rows = [e.at(scales, number, scale_row) for number in numbers]
        sums = [[e.zeros() for _ in starts] for _ in addresses]
        ahead = b.add(starts[0], e.call("llvm.smax.i64", I64, b.mul(I64(height), w_row), I64(LEAD_BYTES)))
        later = b.add(e.at(w, rows, w_row), b.lshr(b.mul(b.mul(e.at(row, turn, rows), w_row), pace), I64(8)))
        sweep(Tile(e, format, starts, scale_rows, addresses, sums, ahead, later, pace), width, group)
        for token, token_sums in enumerate(sums):
            for number, total in zip(numbers, e.totals([b.load(total) for total in token_sums])):
                e.store(e.at(e.at(out, token, out_row), number, 4), total)

    def all_rows(count: int) -> None:
        addresses = [e.at(x, e.load(e.at(index, token, 8), I64), x_row) for token in range(count)]
        height = 2 if sweep is _int16 and count > 2 else TILE_ROWS[count]  # an unpacked row takes six registers
        whole = b.sub(rows, b.urem(rows, I64(height)))
        with e.loop(0, whole, height) as (row, _):
            tile(row, height, addresses)
        with e.loop(whole, rows) as (row, _):
            tile(row, 1, addresses)

    e.cases(count, TILE_TOKENS, all_rows)
