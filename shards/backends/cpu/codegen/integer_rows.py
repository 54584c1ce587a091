"""A single token's integer sums, with the weights read row by row as they are stored.

For one token, transposing the codes costs about as much as multiplying them. So here a lane is a 32-bit word of a row,
and only the sums are transposed. Integer sums are exact, so they equal those of any other batch.
"""

from collections.abc import Callable
from functools import reduce

from llvmlite import ir

from shards.backends.cpu.codegen import integer_dot
from shards.backends.cpu.codegen.emitter import I32, I64, INTS, VECTOR_BYTES, Emitter
from shards.backends.cpu.codegen.grouped_format import GroupedFormat
from shards.backends.cpu.codegen.integer_dot import CODES
from shards.backends.cpu.codegen.integer_weights import unpack_to_shorts
from shards.backends.cpu.jit import LANES, USE_SDOT


def step_columns(format: GroupedFormat) -> int:
    """How many columns `span_sums` covers, or 0 for a format that it does not serve."""
    if USE_SDOT or format.span < format.quad_columns:
        return 0
    return max(format.span, 8 * VECTOR_BYTES // format.bits)


def deinterleave(e: Emitter, format: GroupedFormat, token: ir.Value, width: ir.Value) -> ir.Value:
    """Copies a token's values to the stack, in the order in which the codes of whole vectors are unpacked."""
    count = 16 // format.bits  # vectors that one of codes unpacks to
    size = e.b.mul(width, I64(2))
    values = e.scratch(size)
    with e.loop(0, size, count * VECTOR_BYTES) as (offset, _):
        pairs = e.load(e.b.add(token, offset), ir.VectorType(I32, count * LANES))
        for i in range(count):
            vector = e.shuffle(pairs, pairs, list(range(i, count * LANES, count)))
            e.store(e.at(e.b.add(values, offset), i, VECTOR_BYTES), vector)
    return values


def span_sums(
    e: Emitter, format: GroupedFormat, row: ir.Value, stride: ir.Value, values: ir.Value, prefetch: Callable[[], None]
) -> list[ir.Value]:
    """For each span of a step, the sums of LANES rows. It calls `prefetch` for each vector of codes that it reads."""
    step = step_columns(format)
    vectors = [e.load(e.at(values, offset, 1), CODES) for offset in range(0, 2 * step, VECTOR_BYTES)]

    def word_sums(row: ir.Value) -> ir.Value:
        total = e.accumulator(INTS)
        remaining = iter(vectors)
        for offset in range(0, step * format.bits // 8, VECTOR_BYTES):
            prefetch()
            for codes in unpack_to_shorts(e, format, e.load(e.at(row, offset, 1), CODES)):
                integer_dot.accumulate(e, [total], codes, [next(remaining)])
        return e.b.load(total)

    by_rows = []
    for _ in range(0, LANES, 4):  # four rows at a time, so that few sums are live
        four = []
        for _ in range(4):
            four.append(word_sums(row))
            row = e.opaque(e.b.add(row, stride))
        by_rows.append(_sum_quads(e, four))
    by_quad = _transpose_quads(e, by_rows)
    quads_per_span = format.span // format.quad_columns
    return [reduce(e.b.add, by_quad[i : i + quads_per_span]) for i in range(0, len(by_quad), quads_per_span)]


def _sum_quads(e: Emitter, four: list[ir.Value]) -> ir.Value:
    """Lane i of each quad is the sum of that quad in vector i."""

    def add_halves(x: ir.Value, y: ir.Value, *pattern: int) -> ir.Value:
        return e.b.add(e.shuffle_quads(x, y, *pattern), e.shuffle_quads(x, y, *(lane + 2 for lane in pattern)))

    pairs = [add_halves(four[i], four[i + 1], 0, LANES, 1, LANES + 1) for i in (0, 2)]
    return add_halves(pairs[0], pairs[1], 0, 1, LANES, LANES + 1)


def _transpose_quads(e: Emitter, vectors: list[ir.Value]) -> list[ir.Value]:
    """Quad j of vector i becomes quad i of vector j."""
    evens = [quad + lane for quad in range(0, 2 * LANES, 8) for lane in range(4)]
    odds = [lane + 4 for lane in evens]
    for _ in range(len(vectors).bit_length() - 1):
        vectors = [e.shuffle(x, y, lanes) for lanes in (evens, odds) for x, y in zip(vectors[::2], vectors[1::2])]
    return vectors
