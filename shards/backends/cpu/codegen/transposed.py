"""Reads codes and scales, which are stored by row, so that a lane is a row."""

from collections.abc import Callable

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import F32, FLOATS, I8, I32, I64, INTS, Emitter, constant
from shards.backends.cpu.codegen.grouped_format import SCALE_TYPES, SHIFTED, GroupedFormat, decode_scales
from shards.backends.cpu.jit import LANES, USE_SDOT


class Rows:
    """A matrix that is read LANES rows at a time. The rows that fill no vector are read from a padded copy."""

    def __init__(self, e: Emitter, base: ir.Value, stride: ir.Value, num_rows: ir.Value) -> None:
        self.e = e
        self.base = base
        self.stride = stride
        rest = e.b.urem(num_rows, I64(LANES))
        self.tail_row = e.b.sub(num_rows, rest)
        self.tail = e.scratch(e.b.mul(stride, I64(LANES)))
        e.copy(self.tail, e.at(base, self.tail_row, stride), e.b.mul(rest, stride))

    def addresses(self, first: ir.Value) -> list[ir.Value]:
        """Of LANES rows. Those beyond the last hold anything."""
        e = self.e
        is_whole = e.b.icmp_signed("<", first, self.tail_row)
        start = e.b.select(is_whole, e.at(self.base, first, self.stride), self.tail)
        return [e.at(start, lane, self.stride) for lane in range(LANES)]


def load_columns(
    e: Emitter,
    rows: list[ir.Value],
    offset: ir.Value,
    element: ir.IntType,
    count: int,
    widen: Callable[[ir.Value], ir.Value] = lambda vector: vector,
) -> list[ir.Value]:
    """1 or 4 elements of each row, from byte `offset` on, as that many vectors. `widen` makes them 32 bits wide."""

    def joined(some_rows: list[ir.Value]) -> ir.Value:
        if len(some_rows) == 1:
            return e.load(e.b.add(some_rows[0], offset), ir.VectorType(element, count))
        half = len(some_rows) // 2
        return e.shuffle(joined(some_rows[:half]), joined(some_rows[half:]), list(range(len(some_rows) * count)))

    if count == 1:
        return [widen(joined(rows))]
    # The loads cross the 128-bit quads, which leaves a cheap 4 x 4 transpose within each.
    a, b, c, d = (widen(joined(rows[i::4])) for i in range(4))
    columns = []
    for low in (0, 2):
        ab, cd = (e.shuffle_quads(x, y, low, LANES + low, low + 1, LANES + low + 1) for x, y in ((a, b), (c, d)))
        columns += [e.shuffle_quads(ab, cd, i, i + 1, LANES + i, LANES + i + 1) for i in (0, 2)]
    return columns


def load_scales(
    e: Emitter, format: GroupedFormat, rows: list[ir.Value], first: ir.Value, count: int, num_groups: ir.Value
) -> list[list[ir.Value]]:
    """For each of 1 or 4 groups, in float32: its scales, and its offsets if the format has them. See `load_factors`."""
    b = e.b
    scales = load_columns(
        e,
        rows,
        offset=b.mul(first, I64(format.scale_bytes)),
        element=SCALE_TYPES[format.scales],
        count=count,
        widen=lambda stored: decode_scales(e, format.scales, stored),
    )
    if format.scales == "pairs":
        pairs = [b.bitcast(each, INTS) for each in scales]
        halves = [(b.and_(pair, constant(INTS, -0x10000)), b.shl(pair, constant(INTS, 16))) for pair in pairs]
        return [[b.bitcast(half, FLOATS) for half in both] for both in halves]
    if not format.has_offsets:
        return [[scale] for scale in scales]
    zeros = [constant(FLOATS, 2.0 ** (format.bits - 1))] * count
    if format.zero_points:
        offset = e.at(first, num_groups, format.scale_bytes)
        zeros = load_columns(e, rows, offset, I8, count, lambda stored: b.uitofp(stored, FLOATS))
    if USE_SDOT and format.codes == "uint8":  # as its codes
        zeros = [b.fsub(zero, constant(FLOATS, 128.0)) for zero in zeros]
    return [[scale, b.fneg(b.fmul(zero, scale))] for scale, zero in zip(scales, zeros)]


def load_factors(
    e: Emitter, format: GroupedFormat, rows: list[ir.Value], num_groups: ir.Value, code_factor: float
) -> ir.Value:
    """What a row's sum still lacks: the row's own scale, and the powers of two that decoding left out."""
    factors = e.broadcast(F32(code_factor * SHIFTED.get(format.scales, 1.0)))
    if not format.row_scales:
        return factors
    (stored,) = load_columns(e, rows, format.row_scale_offset(e, num_groups), I32, 1)
    return e.b.fmul(factors, e.b.bitcast(stored, FLOATS))
