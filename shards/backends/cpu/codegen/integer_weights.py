"""Unpacks quantised weights for integer products. They are stored by row, and transposed so that a lane is a row.

A lane holds two int16 codes of its row, or four bytes for SDOT. `integer_activations` orders the columns to match.
"""

from collections.abc import Callable

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import F32, FLOATS, I8, I32, I64, INTS, SHORTS, Emitter, constant
from shards.backends.cpu.codegen.grouped_format import SCALE_TYPES, SHIFTED, GroupedFormat, decode_scales
from shards.backends.cpu.codegen.integer_dot import BYTES, CODES, on_halves
from shards.backends.cpu.jit import IS_ARM, LANES, USE_SDOT
from shards.backends.cpu.kernel_cache import FEATURES

DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
MAX_HIGH_BYTE_SPAN = 16  # products with doubled E2M1 codes in the high byte of an int16 that an int32 can sum
BYTE_SHUFFLE, SHUFFLE_FEATURE = {16: ("avx512.pshuf.b.512", "+avx512bw"), 8: ("avx2.pshuf.b", "+avx2")}[LANES]


def has_offsets(format: GroupedFormat) -> bool:
    """Whether a code q means offset + scale * q, and not just scale * q."""
    return format.codes in ("uint8", "uint4", "int4")


def _uses_high_byte(format: GroupedFormat) -> bool:
    """Whether E2M1 codes are left 256 times too large, which saves a shift."""
    return not USE_SDOT and format.span <= MAX_HIGH_BYTE_SPAN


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


def load_codes(e: Emitter, format: GroupedFormat, rows: list[ir.Value], column: ir.Value) -> list[ir.Value]:
    """The quad that starts at `column`: a vector for each LANE_COLUMNS columns."""
    words = load_columns(e, rows, e.b.udiv(column, I64(8 // format.bits)), I32, 4)
    unpack = _unpack_to_bytes if USE_SDOT else unpack_to_shorts
    return [codes for word in words for codes in unpack(e, format, e.b.bitcast(word, CODES))]


def _unpack_to_bytes(e: Emitter, format: GroupedFormat, stored: ir.Value) -> list[ir.Value]:
    """Vector n has code n of each byte. SDOT's bytes are signed, so a uint8 code becomes 128 less."""
    b = e.b
    if format.bits == 8:
        return [b.xor(stored, constant(BYTES, -128)) if format.codes == "uint8" else stored]
    nibbles = [b.and_(stored, constant(BYTES, 15)), b.lshr(stored, constant(BYTES, 4))]
    return [_doubled_e2m1(e, each) for each in nibbles] if format.codes == "e2m1" else nibbles


def unpack_to_shorts(e: Emitter, format: GroupedFormat, shorts: ir.Value) -> list[ir.Value]:
    """Vector n has code n of each 16 bits."""
    b = e.b
    eight = constant(SHORTS, 8)
    if format.codes == "int8":
        return [b.ashr(b.shl(shorts, eight), eight), b.ashr(shorts, eight)]
    if format.codes == "e2m1":
        nibbles = (b.and_(each, constant(SHORTS, 0x0F0F)) for each in (shorts, b.lshr(shorts, constant(SHORTS, 4))))
        even_and_odd = [b.bitcast(_doubled_e2m1(e, b.bitcast(each, BYTES)), SHORTS) for each in nibbles]
        low_bytes = [b.shl(each, eight) for each in even_and_odd]
        if not _uses_high_byte(format):
            return [b.ashr(each, eight) for each in low_bytes + even_and_odd]
        return low_bytes + [b.and_(each, constant(SHORTS, -0x100)) for each in even_and_odd]
    mask = constant(SHORTS, (1 << format.bits) - 1)
    return [b.and_(b.lshr(shorts, constant(SHORTS, shift)), mask) for shift in range(0, 16, format.bits)]


def _doubled_e2m1(e: Emitter, codes: ir.Value) -> ir.Value:
    """DOUBLED_E2M1 of each byte: by a table where the CPU has one (PSHUFB, TBL), and else by arithmetic."""
    b = e.b
    if IS_ARM:
        return on_halves(e, "tbl1.v16i8", constant(BYTES, *DOUBLED_E2M1), codes)
    if SHUFFLE_FEATURE in FEATURES:
        return e.call(f"llvm.x86.{BYTE_SHUFFLE}", BYTES, constant(BYTES, *DOUBLED_E2M1), codes)
    index = b.and_(codes, constant(BYTES, 7))

    def beyond(limit: int) -> ir.Value:
        return e.call(f"llvm.usub.sat.v{BYTES.count}i8", BYTES, index, constant(BYTES, limit))

    size = b.add(b.add(index, beyond(4)), b.shl(beyond(6), constant(BYTES, 1)))
    return b.select(b.icmp_unsigned(">", codes, constant(BYTES, 7)), b.sub(constant(BYTES, 0), size), size)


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
    if not has_offsets(format):
        return [[scale] for scale in scales]
    zeros = [constant(FLOATS, 2.0 ** (format.bits - 1))] * count
    if format.zero_points:
        offset = e.at(first, num_groups, format.scale_bytes)
        zeros = load_columns(e, rows, offset, I8, count, lambda stored: b.uitofp(stored, FLOATS))
    if USE_SDOT and format.codes == "uint8":  # as its codes
        zeros = [b.fsub(zero, constant(FLOATS, 128.0)) for zero in zeros]
    return [[scale, b.fneg(b.fmul(zero, scale))] for scale, zero in zip(scales, zeros)]


def load_factors(e: Emitter, format: GroupedFormat, rows: list[ir.Value], num_groups: ir.Value) -> ir.Value:
    """What a row's sum still lacks: the row's own scale, and the powers of two that unpacking left out."""
    factor = SHIFTED.get(format.scales, 1.0)
    if format.codes == "e2m1":
        factor /= 512 if _uses_high_byte(format) else 2
    factors = e.broadcast(F32(factor))
    if not format.row_scales:
        return factors
    (stored,) = load_columns(e, rows, format.row_scale_offset(e, num_groups), I32, 1)
    return e.b.fmul(factors, e.b.bitcast(stored, FLOATS))
