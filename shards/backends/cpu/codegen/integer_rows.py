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
from shards.backends.cpu.jit import LANES


def step_columns(format: GroupedFormat) -> int:
    """How many columns `span_sums` covers."""
    return max(format.span, 8 * VECTOR_BYTES // format.bits)


def deinterleave(e: Emitter, format: GroupedFormat, token: ir.Value, width: ir.Value) -> ir.Value:
    """Copies a token's values to the stack, in the order in which the codes of whole vectors are unpacked."""
    count = 16 // format.bits  # a vector of codes unpacks to so many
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

    # Four rows at a time, so that few sums are live. A span may be half a quad.
    parts_per_quad = 2 if format.span < format.quad_columns else 1
    by_rows = []
    for _ in range(0, LANES, 4):
        four = []
        for _ in range(4):
            four.append(word_sums(row))
            row = e.opaque(e.b.add(row, stride))
        # For the first half of each quad, and for the second: lane i has that half's sum in row i.
        halves = e.evens_and_odds(e.add_neighbours(*four[:2]), e.add_neighbours(*four[2:]))
        by_rows.append(halves if parts_per_quad == 2 else [e.b.add(*halves)])
    by_part = [_transpose_quads(e, list(vectors)) for vectors in zip(*by_rows)]
    parts = [part for quad in zip(*by_part) for part in quad]
    parts_per_span = max(1, format.span // format.quad_columns)
    return [reduce(e.b.add, parts[i : i + parts_per_span]) for i in range(0, len(parts), parts_per_span)]


def _transpose_quads(e: Emitter, vectors: list[ir.Value]) -> list[ir.Value]:
    """Quad j of vector i becomes quad i of vector j."""
    evens = [quad + lane for quad in range(0, 2 * LANES, 8) for lane in range(4)]
    odds = [lane + 4 for lane in evens]
    for _ in range(len(vectors).bit_length() - 1):
        vectors = [e.shuffle(x, y, lanes) for lanes in (evens, odds) for x, y in zip(vectors[::2], vectors[1::2])]
    return vectors
