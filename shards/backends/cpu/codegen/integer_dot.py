"""The CPU's integer dot product. Each 32-bit lane holds codes of one weight row, and all lanes meet the same columns.

On x86 a lane holds two int16 codes. Arm's SDOT takes four signed bytes instead, so there an int16 value has two parts,
low + 256 * high. Each part has an accumulator of its own, and the sums are as exact.
"""

from functools import reduce

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import BYTES, I32, INTS, SHORTS, Emitter, constant
from shards.backends.cpu.jit import IS_ARM, LANES, USE_SDOT, USE_VNNI
from shards.backends.cpu.kernel_cache import FEATURES

CODES, NUM_PARTS = (BYTES, 2) if USE_SDOT else (SHORTS, 1)
LANE_COLUMNS = CODES.count // LANES


def on_halves(e: Emitter, intrinsic: str, *vectors: ir.Value) -> ir.Value:
    """A NEON intrinsic, whose registers hold half a vector. The result has the type of the first operand."""

    def half(vector: ir.Value, which: int) -> ir.Value:
        count = vector.type.count // 2
        return e.shuffle(vector, vector, list(range(which * count, (which + 1) * count)))

    operands = [[half(vector, which) for vector in vectors] for which in (0, 1)]
    low, high = (e.call(f"llvm.aarch64.neon.{intrinsic}", each[0].type, *each) for each in operands)
    return e.shuffle(low, high, list(range(vectors[0].type.count)))


def load_parts(e: Emitter, address: ir.Value) -> list[ir.Value]:
    """LANE_COLUMNS values of a token, in every lane: a vector for each part."""
    if not USE_SDOT:
        return [e.b.bitcast(e.broadcast(e.load(address, I32)), CODES)]
    words = e.load(address, ir.VectorType(I32, NUM_PARTS))  # SDOT picks a word of a register for free
    return [e.b.bitcast(e.shuffle(words, words, [part] * LANES), CODES) for part in range(NUM_PARTS)]


def accumulate(e: Emitter, totals: list[ir.Value], codes: ir.Value, parts: list[ir.Value]) -> None:
    """Adds to the accumulator of each part."""
    for total, values in zip(totals, parts, strict=True):
        e.b.store(_add_dot(e, e.b.load(total), codes, values), total)


def join_parts(e: Emitter, totals: list[ir.Value]) -> ir.Value:
    """The sum that the accumulators of all parts stand for."""
    low, *high = (e.b.load(total) for total in totals)
    return e.b.add(low, e.b.shl(high[0], constant(INTS, 8))) if high else low


def _add_dot(e: Emitter, total: ir.Value, codes: ir.Value, values: ir.Value) -> ir.Value:
    b = e.b
    if USE_VNNI:  # no sum saturates, but LLVM splits the plain instruction in two, which halves the rate
        return e.call(f"llvm.x86.avx512.vpdpwssds.{32 * LANES}", INTS, total, codes, values)
    if USE_SDOT and IS_ARM:
        return on_halves(e, "sdot.v4i32.v16i8", total, codes, values)
    wide = ir.VectorType(I32, CODES.count)  # LLVM makes this PMADDWD on x86, and SMULL on older Arm CPUs
    products = b.mul(b.sext(codes, wide), b.sext(values, wide))
    columns = [e.shuffle(products, products, list(range(i, CODES.count, LANE_COLUMNS))) for i in range(LANE_COLUMNS)]
    total = b.add(total, reduce(b.add, columns))
    if "+avx2" in FEATURES:  # an optimisation barrier: LLVM would regroup the additions, and spill the register tile
        return b.asm(ir.FunctionType(INTS, [INTS]), "", "=v,0", [total], side_effect=False)
    return total
