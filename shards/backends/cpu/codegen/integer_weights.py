"""Unpacks quantised weights for integer products.

A lane holds two int16 codes of its row, or four bytes for SDOT. `integer_activations` orders the columns to match.
"""

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import BYTES, SHORTS, Emitter, constant
from shards.backends.cpu.codegen.grouped_format import GroupedFormat
from shards.backends.cpu.codegen.integer_dot import on_halves
from shards.backends.cpu.jit import IS_ARM, LANES, USE_SDOT
from shards.backends.cpu.kernel_cache import FEATURES

DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
MAX_HIGH_BYTE_SPAN = 16  # products with doubled E2M1 codes in the high byte of an int16 that an int32 can sum
BYTE_SHUFFLE, SHUFFLE_FEATURE = {16: ("avx512.pshuf.b.512", "+avx512bw"), 8: ("avx2.pshuf.b", "+avx2")}[LANES]


def _uses_high_byte(format: GroupedFormat) -> bool:
    """Whether E2M1 codes are left 256 times too large, which saves a shift."""
    return not USE_SDOT and format.span <= MAX_HIGH_BYTE_SPAN


def code_factor(format: GroupedFormat) -> float:
    """The power of two that unpacking leaves out."""
    if format.codes != "e2m1":
        return 1.0
    return 1 / 512 if _uses_high_byte(format) else 1 / 2


def unpack_to_bytes(e: Emitter, format: GroupedFormat, stored: ir.Value) -> list[ir.Value]:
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
