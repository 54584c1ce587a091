"""Attention's two microkernels: a product with gathered pages of the cache, and a step of the online softmax.

Each is compiled once for a cache format and called by its address, so that `paged_attention` is compiled once for all
formats. A sum runs in one order whatever the shape of its tile, which makes attention batch-invariant.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from shards.backends.cpu.codegen.emitter import BITS, F32, FLOATS, I8, I32, I64, INTS, Emitter, Lowering, constant
from shards.backends.cpu.codegen.prefetch import INTO_L1, LINE
from shards.backends.cpu.jit import LANES, c_function
from shards.protocol.messages import BLOCK

KEY_TILE = 128  # keys in one step of the online softmax
TILE_PAGES = KEY_TILE // BLOCK
GROUP = BLOCK  # adjacent columns: a page's keys, or a part of a value
# Register tiles, as groups by rows. With these few rows, a product reads the cache directly.
DIRECT_GROUPS = (
    {1: 4, 2: 4, 3: 4, 4: 4, 5: 4, 6: 4, 7: 2, 8: 2} if LANES == 16 else {1: 2, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1}
)
# With more, it first packs a panel of columns as float32, and then passes over that for every PANEL_ROWS rows.
PANEL_GROUPS = 4 if LANES == 16 else 1
PANEL_ROWS = 6

HEADROOM = 8.0  # how far a score may pass the softmax's shift before that is raised
LEAST_EXPONENT = -60.0  # smaller weights are 0, since denormal numbers are slow
EXP2_SERIES = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274)  # minimax on [-0.5, 0.5]


class Product(NamedTuple):
    """out = p @ M, or out += p @ M. All fields are int64, strides are in bytes, and lists are addresses of int64s.

    Row k of M's column group c is GROUP elements from `cache + row_offsets[k] + groups[c] * group_stride` on.
    """

    p: int  # float32 [height, depth]
    p_stride: int
    height: int
    depth: int
    cache: int
    row_offsets: int
    groups: int
    num_groups: int
    group_stride: int
    out: int  # float32 [height, num_groups * GROUP]
    out_stride: int
    accumulate: int
    ahead_cache: int
    ahead: int  # a list of that cache's pages, to prefetch
    num_ahead: int
    page_bytes: int
    panel: int  # scratch, float32 [depth, PANEL_GROUPS * GROUP]


class Softmax(NamedTuple):
    """Turns a tile of scores into weights, 2 ** (score - shift), and adds those to each row's denominator.

    Where a row's shift is raised, its state is scaled down. Shifts are whole numbers, so that this rounds nothing.
    """

    scores: int  # float32 [height, KEY_TILE]
    height: int
    ends: int  # a list: row r sees the `window` positions before ends[r]
    window: int
    start: int  # the position of the tile's first key
    state: int  # float32 rows: the numerator's `value_width` columns, the denominator and the shift
    state_stride: int
    value_width: int
    scales: int  # of an int8 cache, float32 [pages, 2, BLOCK]: for each page, the keys' and then the values'
    pages: int  # a list of the tile's
    ahead: int  # and of the next tile's


class Prefetcher:
    """Fetches the next product's pages in step with this one's arithmetic, so that memory and the core are both busy.

    A page is too short for the hardware prefetcher, and a burst of prefetches would stall the core. The pages take
    turns, since several streams are read faster than one.
    """

    def __init__(self, e: Emitter, a: Product) -> None:
        self.e = e
        self.a = a
        self.turn = e.variable(I64(0))
        self.cursor = e.variable(a.ahead_cache)  # how far all pages have got, as if in page 0
        self.end = e.b.add(a.ahead_cache, a.page_bytes)

    def advance(self, nbytes: int, into_l1: bool) -> None:
        e, b, a = self.e, self.e.b, self.a
        turn = b.load(self.turn)
        cursor = b.load(self.cursor)
        start = e.at(cursor, e.load(e.at(a.ahead, turn, 8), I64), a.page_bytes)
        for offset in range(0, nbytes, LINE):
            e.prefetch(e.at(start, offset, 1), into_l1)
        b.store(b.add(turn, I64(1)), self.turn)
        with b.if_then(b.icmp_signed("==", b.load(self.turn), a.num_ahead), likely=False):
            b.store(I64(0), self.turn)
            b.store(e.call("llvm.umin.i64", I64, e.at(cursor, nbytes, 1), self.end), self.cursor)

    def finish(self) -> None:
        """What is left where the next product is the larger."""
        e, a = self.e, self.a
        with e.loop(e.b.load(self.cursor), self.end, LINE) as (cursor, _), e.loop(0, a.num_ahead) as (turn, _):
            e.prefetch(e.at(cursor, e.load(e.at(a.ahead, turn, 8), I64), a.page_bytes), into_l1=False)


class ProductEmitter:
    """With `transposing`, M's columns are rows in the cache: group c is the page `groups[c]`, as [GROUP, depth]."""

    def __init__(self, e: Emitter, a: Product, format: str, transposing: bool) -> None:
        self.e = e
        self.a = a
        self.format = format
        self.itemsize = BITS[format] // 8
        self.transposing = transposing
        self.prefetcher = Prefetcher(e, a)

    def emit(self) -> None:
        e, a = self.e, self.a
        most_direct = 0 if self.transposing else len(DIRECT_GROUPS)
        e.specialize(
            a.height,
            most_direct,
            lambda height: e.in_tiles(a.num_groups, DIRECT_GROUPS[height], partial(self._direct, height)),
        )
        with e.b.if_then(e.b.icmp_signed(">", a.height, I64(most_direct))):
            e.in_tiles(a.num_groups, PANEL_GROUPS, self._through_panel)
        self.prefetcher.finish()

    def _direct(self, height: int, first_group: ir.Value, num_groups: int) -> None:
        starts = self._group_starts(first_group, num_groups)

        def read_row(k: ir.Value) -> list[ir.Value]:
            self.prefetcher.advance(num_groups * GROUP * self.itemsize, into_l1=INTO_L1)
            return self._cached_row(starts, k)

        self._tile(I64(0), height, first_group, num_groups, read_row)

    def _through_panel(self, first_group: ir.Value, num_groups: int) -> None:
        e, b, a = self.e, self.e.b, self.a
        stride = 4 * GROUP * num_groups
        pack = self._pack_transposed if self.transposing else self._pack
        pack(self._group_starts(first_group, num_groups), stride)

        def read_row(k: ir.Value) -> list[ir.Value]:
            row = e.at(a.panel, k, stride)
            return [e.load(e.at(row, column, 4), FLOATS) for column in range(0, GROUP * num_groups, LANES)]

        num_lines = b.udiv(b.mul(a.depth, I64(num_groups * GROUP * self.itemsize)), I64(LINE))
        num_passes = e.cdiv(a.height, PANEL_ROWS)
        with e.loop(0, a.height, PANEL_ROWS) as (row, number):
            with cgutils.for_range_slice(b, number, num_lines, num_passes):  # this pass's share of the lines
                self.prefetcher.advance(LINE, into_l1=False)
            height = e.min(b.sub(a.height, row), PANEL_ROWS)
            e.specialize(height, PANEL_ROWS, lambda rows: self._tile(row, rows, first_group, num_groups, read_row))

    def _tile(
        self,
        first_row: ir.Value,
        height: int,
        first_group: ir.Value,
        num_groups: int,
        read_row: Callable[[ir.Value], list[ir.Value]],
    ) -> None:
        """One register tile of `out`, summed in the order of k."""
        e, b, a = self.e, self.e.b, self.a
        p = e.at(a.p, first_row, a.p_stride)
        corner = e.at(e.at(a.out, first_row, a.out_stride), first_group, 4 * GROUP)
        targets = [e.at(corner, column, 4) for column in range(0, GROUP * num_groups, LANES)]
        tile = [[(e.at(target, row, a.out_stride), e.accumulator()) for target in targets] for row in range(height)]
        cells = [cell for row in tile for cell in row]
        with b.if_then(b.icmp_signed("!=", a.accumulate, I64(0))):
            for target, accumulator in cells:
                b.store(e.load(target, FLOATS), accumulator)
        with e.loop(0, a.depth) as (k, _):
            vectors = read_row(k)
            for row in range(height):
                weight = e.broadcast(e.load(e.at(e.at(p, row, a.p_stride), k, 4), F32))
                for (_, accumulator), vector in zip(tile[row], vectors):
                    e.fma(accumulator, weight, vector)
        for target, accumulator in cells:
            e.store(target, b.load(accumulator))

    def _pack(self, starts: list[ir.Value], stride: int) -> None:
        e, a = self.e, self.a
        with e.loop(0, a.depth) as (k, _):
            for i, vector in enumerate(self._cached_row(starts, k)):
                e.store(e.at(e.at(a.panel, k, stride), i, 4 * LANES), vector)

    def _pack_transposed(self, starts: list[ir.Value], stride: int) -> None:
        e, a = self.e, self.a
        key_bytes = e.b.mul(a.depth, I64(self.itemsize))
        for group, start in enumerate(starts):
            with e.loop(0, I64(GROUP), LANES) as (key, _), e.loop(0, a.depth, LANES) as (k, _):
                source = e.at(e.at(start, key, key_bytes), k, self.itemsize)
                target = e.at(e.at(e.at(a.panel, k, stride), group, 4 * GROUP), key, 4)
                square = [self._widened(e.at(source, i, key_bytes)) for i in range(LANES)]
                for i, vector in enumerate(_transposed(e, square)):
                    e.store(e.at(target, i, stride), vector)

    def _group_starts(self, first: ir.Value, count: int) -> list[ir.Value]:
        e, a = self.e, self.a
        entries = e.at(a.groups, first, 8)
        return [e.at(a.cache, e.load(e.at(entries, i, 8), I64), a.group_stride) for i in range(count)]

    def _cached_row(self, starts: list[ir.Value], k: ir.Value) -> list[ir.Value]:
        e = self.e
        offset = e.load(e.at(self.a.row_offsets, k, 8), I64)
        lanes = range(0, GROUP, LANES)
        return [self._widened(e.at(e.b.add(start, offset), lane, self.itemsize)) for start in starts for lane in lanes]

    def _widened(self, address: ir.Value) -> ir.Value:
        if self.format == "int8":
            return self.e.b.sitofp(self.e.load(address, ir.VectorType(I8, LANES)), FLOATS)
        return self.e.load_as_floats(self.format, address)


def _transposed(e: Emitter, square: list[ir.Value]) -> list[ir.Value]:
    """Swaps the off-diagonal blocks, for each size of block."""
    square = list(square)
    for size in (1 << bit for bit in range(LANES.bit_length() - 1)):
        upper = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
        lower = [lane + size for lane in upper]
        for row in (row for row in range(LANES) if not row & size):
            pair = square[row], square[row + size]
            square[row] = e.shuffle(*pair, upper)
            square[row + size] = e.shuffle(*pair, lower)
    return square


def _exp2(e: Emitter, x: ir.Value) -> ir.Value:
    """2^x as 2^n times a polynomial of x - n. It is exact for whole numbers, and keeps NaN."""
    b = e.b
    rounder = constant(FLOATS, 2.0**23 + 127)  # added to x, it leaves n + 127 in the low bits
    rounded = b.fadd(x, rounder)
    fraction = b.fsub(x, b.fsub(rounded, rounder))
    series = constant(FLOATS, EXP2_SERIES[-1])
    for coefficient in EXP2_SERIES[-2::-1]:
        series = e.multiply_add(series, fraction, constant(FLOATS, coefficient))
    power = b.bitcast(b.shl(b.bitcast(rounded, INTS), constant(INTS, 23)), FLOATS)
    underflows = b.fcmp_ordered("<", x, constant(FLOATS, LEAST_EXPONENT))
    return b.select(underflows, constant(FLOATS, 0.0), b.fmul(series, power))


def _folded(vectors: list[ir.Value], combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    while len(vectors) > 1:
        vectors = list(map(combine, vectors[0::2], vectors[1::2]))
    return vectors[0]


def _across_lanes(e: Emitter, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    while half := vector.type.count // 2:
        vector = combine(*(e.shuffle(vector, vector, list(range(first, first + half))) for first in (0, half)))
    return e.b.extract_element(vector, I32(0))


def _tile_scales(e: Emitter, a: Softmax) -> tuple[list[ir.Value], list[ir.Value]]:
    """The vectors of the keys' scales, and of the values'."""
    page_bytes = 2 * BLOCK * 4

    def starts(pages: ir.Value) -> list[ir.Value]:
        return [e.at(a.scales, e.load(e.at(pages, i, 8), I64), page_bytes) for i in range(TILE_PAGES)]

    for page in starts(a.ahead):
        for offset in range(0, page_bytes, LINE):
            e.prefetch(e.at(page, offset, 1), into_l1=False)

    def vectors(first: int) -> list[ir.Value]:
        lanes = range(first, first + BLOCK, LANES)
        return [e.load(e.at(page, lane, 4), FLOATS) for page in starts(a.pages) for lane in lanes]

    return vectors(0), vectors(BLOCK)


def _mask(e: Emitter, a: Softmax, row: ir.Value, scores: ir.Value) -> None:
    """Sets the scores of the keys that this row does not see to -inf."""
    b = e.b
    high = b.sub(e.load(e.at(a.ends, row, 8), I64), a.start)
    low = b.sub(high, a.window)
    with b.if_then(b.or_(b.icmp_signed(">", low, I64(0)), b.icmp_signed("<", high, I64(KEY_TILE))), likely=False):
        lowest, highest = (e.broadcast(b.sitofp(bound, F32)) for bound in (low, high))
        for first in range(0, KEY_TILE, LANES):
            keys = FLOATS([float(key) for key in range(first, first + LANES)])
            seen = b.and_(b.fcmp_ordered(">=", keys, lowest), b.fcmp_ordered("<", keys, highest))
            address = e.at(scores, first, 4)
            e.store(address, b.select(seen, e.load(address, FLOATS), constant(FLOATS, -math.inf)))


def _raise_shift(e: Emitter, a: Softmax, state: ir.Value, scores: list[ir.Value]) -> ir.Value:
    """Returns the row's shift. With the headroom, most tiles need no maximum across lanes and no rescaling."""
    b = e.b

    def larger(x: ir.Value, y: ir.Value) -> ir.Value:
        return b.select(b.fcmp_ordered(">", x, y), x, y)

    sum_address = e.at(state, a.value_width, 4)
    shift_address = e.at(sum_address, 1, 4)
    old = e.load(shift_address, F32)
    largest = _folded(scores, larger)
    too_large = b.fcmp_ordered(">", largest, e.broadcast(b.fadd(old, F32(HEADROOM))))
    with b.if_then(b.icmp_unsigned("!=", b.bitcast(too_large, ir.IntType(LANES)), ir.IntType(LANES)(0))):
        new = e.call("llvm.ceil.f32", F32, _across_lanes(e, largest, larger))
        factor = _exp2(e, e.broadcast(b.fsub(old, new)))
        with e.loop(0, a.value_width, LANES) as (column, _):
            address = e.at(state, column, 4)
            e.store(address, b.fmul(e.load(address, FLOATS), factor))
        e.store(sum_address, b.fmul(e.load(sum_address, F32), b.extract_element(factor, I32(0))))
        e.store(shift_address, new)
    return e.broadcast(e.load(shift_address, F32))


def _emit_softmax(e: Emitter, a: Softmax, scaled: bool) -> None:
    b = e.b
    key_scales, value_scales = _tile_scales(e, a) if scaled else ([], [])
    with e.loop(0, a.height) as (row, _):
        state = e.at(a.state, row, a.state_stride)
        addresses = [e.at(e.at(a.scores, row, 4 * KEY_TILE), key, 4) for key in range(0, KEY_TILE, LANES)]
        for address, scales in zip(addresses, key_scales):
            e.store(address, b.fmul(e.load(address, FLOATS), scales))
        _mask(e, a, row, addresses[0])
        scores = [e.load(address, FLOATS) for address in addresses]
        shift = _raise_shift(e, a, state, scores)
        weights = [_exp2(e, b.fsub(score, shift)) for score in scores]
        sum_address = e.at(state, a.value_width, 4)
        e.store(sum_address, b.fadd(e.load(sum_address, F32), _across_lanes(e, _folded(weights, b.fadd), b.fadd)))
        for address, weight in zip(addresses, map(b.fmul, weights, value_scales) if scaled else weights):
            e.store(address, weight)


@intrinsic(prefer_literal=True)
def _emit(typing: Context, name: types.StringLiteral, format: types.StringLiteral, fields: types.Integer) -> Lowering:
    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        e = Emitter(context, b)

        def read(count: int) -> list[ir.Value]:
            return [e.load(e.at(args[2], i, 8), I64) for i in range(count)]

        if name.literal_value == "softmax":
            _emit_softmax(e, Softmax(*read(len(Softmax._fields))), scaled=format.literal_value == "int8")
        else:
            product = Product(*read(len(Product._fields)))
            ProductEmitter(e, product, format.literal_value, name.literal_value == "transposing_product").emit()

    return types.void(name, format, types.int64), generate


@cache
def _compile(name: str, format: str) -> CFunc:
    def microkernel(fields: int) -> None:
        _emit(name, format, fields)

    return c_function(microkernel, f"{name}_{format}", types.void(types.int64))


def microkernel_address(name: str, format: str) -> int:
    """`name` is "softmax", "product" or "transposing_product"."""
    entry = _compile(name, format).address
    assert entry is not None
    return entry


@intrinsic
def run(typing: Context, microkernel: types.Integer, arguments: types.BaseTuple) -> Lowering:
    """Calls the microkernel at this address with a `Product` or a `Softmax`."""

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        fields = cgutils.alloca_once(b, I64, size=len(arguments))
        for i, (value, kind) in enumerate(zip(cgutils.unpack_tuple(b, args[1]), arguments)):
            b.store(context.cast(b, value, kind, types.int64), b.gep(fields, [I64(i)]))
        function = b.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64]).as_pointer())
        b.call(function, [b.ptrtoint(fields, I64)])

    return types.void(types.int64, arguments), generate


@intrinsic
def address(typing: Context, array: types.Array) -> Lowering:
    """It does not keep the array alive: Numba frees one after the last line that names it."""

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return Emitter(context, b).array(signature.args[0], args[0]).address

    return types.int64(array), generate
