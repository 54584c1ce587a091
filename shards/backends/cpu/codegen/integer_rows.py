"""A single token's integer sums, with the weights read row by row as they are stored.

For one token, transposing the codes costs about as much as multiplying them. So here a lane is a 32-bit word of a row,
and only the sums are transposed. Integer sums are exact, so they equal those of any other batch.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import count, islice

from llvmlite import ir

from shards.backends.cpu.codegen import integer_dot
from shards.backends.cpu.codegen.emitter import I32, I64, INTS, VECTOR_BYTES, Emitter
from shards.backends.cpu.codegen.grouped_format import GroupedFormat
from shards.backends.cpu.codegen.integer_dot import CODES
from shards.backends.cpu.codegen.integer_weights import unpack_to_shorts
from shards.backends.cpu.jit import LANES

PREFETCH_BYTES = 4096  # the distance, where the codes are read in the order of their addresses


def step_columns(format: GroupedFormat) -> int:
    """How many columns `span_sums` covers."""
    return max(format.span, 8 * VECTOR_BYTES // format.bits)


def deinterleave(e: Emitter, format: GroupedFormat, token: ir.Value, width: ir.Value) -> ir.Value:
    """Copies a token's values to the stack, in the order in which the codes of whole vectors are unpacked."""
    num_vectors = 16 // format.bits  # a vector of codes unpacks to so many
    size = e.b.mul(width, I64(2))
    values = e.scratch(size)
    with e.loop(0, size, num_vectors * VECTOR_BYTES) as (offset, _):
        pairs = e.load(e.b.add(token, offset), ir.VectorType(I32, num_vectors * LANES))
        for i in range(num_vectors):
            vector = e.shuffle(pairs, pairs, list(range(i, num_vectors * LANES, num_vectors)))
            e.store(e.at(e.b.add(values, offset), i, VECTOR_BYTES), vector)
    return values


def sum_words(
    e: Emitter, format: GroupedFormat, row: ir.Value, stride: ir.Value, values: ir.Value, prefetch: Callable[[], None]
) -> Iterator[ir.Value]:
    """For one row after another, a step's sums by lane. It calls `prefetch` for each vector of codes that it reads."""
    step = step_columns(format)
    vectors = [e.load(e.at(values, offset, 1), CODES) for offset in range(0, 2 * step, VECTOR_BYTES)]
    while True:
        total = e.accumulator(INTS)
        remaining = iter(vectors)
        for offset in range(0, step * format.bits // 8, VECTOR_BYTES):
            prefetch()
            for codes in unpack_to_shorts(e, format, e.load(e.at(row, offset, 1), CODES)):
                integer_dot.accumulate(e, [total], codes, [next(remaining)])
        sums = e.b.load(total)
        row = e.opaque(e.b.add(row, stride))
        yield sums


def store_word_sums(
    e: Emitter, format: GroupedFormat, rows: ir.Value, stride: ir.Value, values: ir.Value, out: ir.Value
) -> None:
    """`sum_words` for all steps of LANES rows, in the order of their addresses. out: [steps, rows, LANES]."""
    step = step_columns(format)
    step_bytes = step * format.bits // 8
    with e.loop(0, I64(LANES)) as (row, _), e.loop(0, stride, step_bytes) as (offset, number):
        codes = e.b.add(e.at(rows, row, stride), offset)
        ahead = (e.at(codes, distance, 1) for distance in count(PREFETCH_BYTES, VECTOR_BYTES))
        sums = sum_words(e, format, codes, stride, e.at(values, number, 2 * step), lambda: e.prefetch(next(ahead)))
        e.store(e.at(out, e.at(row, number, LANES), VECTOR_BYTES), next(sums))


def load_word_sums(e: Emitter, stored: ir.Value, number: ir.Value) -> Iterator[ir.Value]:
    """Those of the step with this number."""
    return (e.load(e.at(stored, e.at(I64(row), number, LANES), VECTOR_BYTES), INTS) for row in range(LANES))


def span_sums(e: Emitter, format: GroupedFormat, word_sums: Iterator[ir.Value]) -> list[ir.Value]:
    """For each span of a step, the sums of LANES rows."""
    # Four rows at a time, so that few sums are live. A span may be half a quad.
    parts_per_quad = 2 if format.span < format.quad_columns else 1
    by_rows = []
    for _ in range(0, LANES, 4):
        four = list(islice(word_sums, 4))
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
