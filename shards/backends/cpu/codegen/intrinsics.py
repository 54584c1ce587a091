"""Numba intrinsics: the small inner loops that Numba would not vectorise, and operations that it lacks."""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from shards.backends.cpu.codegen.emitter import BITS, F16, F32, FLOATS, FORMATS, I16, I32, I64, Emitter, Lowering
from shards.backends.cpu.jit import LANES

# The register tile of `weighted_sum`: SUM_ROWS rows by SUM_GROUPS groups of SUM_COLUMNS columns.
SUM_ROWS = 6
SUM_COLUMNS = 16
SUM_GROUPS = 4 if LANES == 16 else 1  # as many accumulators as the registers hold


@intrinsic
def weighted_sum(
    typing: Context,
    p: types.Array,
    v: types.Array,
    rows: types.Array,
    columns: types.Array,
    out: types.Array,
    accumulate: types.Boolean,
) -> Lowering:
    """out = p @ M, or out += p @ M, for up to SUM_ROWS rows of p. M is gathered from v, so it can span cache pages.

    `rows` and `columns` are offsets into v, in elements: column group c of row k is the SUM_COLUMNS elements from
    rows[k] + columns[c] on. Sums run in the order of k.
    """
    format = FORMATS[str(v.dtype)]
    itemsize = BITS[format] // 8

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        e = Emitter(context, b)
        p, v, rows, columns, out = map(e.array, signature.args[:5], args[:5])
        accumulate = args[5]

        def emit_tile(height: int, first_group: ir.Value, num_groups: int) -> None:
            sources = []  # for each vector of a row: its address in v, less the row's offset
            targets = []  # and its address in the first row of out
            for i in range(num_groups):
                group = b.add(first_group, I64(i))
                start = e.at(v.address, e.load(e.at(columns.address, group, 8), I64), itemsize)
                for lane in range(0, SUM_COLUMNS, LANES):
                    sources.append(e.at(start, lane, itemsize))
                    targets.append(e.at(e.at(out.address, group, 4 * SUM_COLUMNS), lane, 4))
            tile = [[(e.at(target, row, out.stride), e.accumulator()) for target in targets] for row in range(height)]
            cells = [cell for row in tile for cell in row]
            with b.if_then(accumulate):
                for target, accumulator in cells:
                    b.store(e.load(target, FLOATS), accumulator)
            with e.loop(0, rows.shape[0]) as (k, _):
                offset = e.load(e.at(rows.address, k, 8), I64)
                values = [e.load_as_floats(format, e.at(source, offset, itemsize)) for source in sources]
                for row in range(height):
                    weight = e.broadcast(e.load(e.at(e.at(p.address, row, p.stride), k, 4), F32))
                    for (_, accumulator), value in zip(tile[row], values):
                        e.fma(accumulator, weight, value)
            for target, accumulator in cells:
                e.store(target, b.load(accumulator))

        def emit_all_columns(height: int) -> None:
            e.in_tiles(columns.shape[0], SUM_GROUPS, partial(emit_tile, height))

        e.specialize(p.shape[0], SUM_ROWS, emit_all_columns)

    return types.void(p, v, rows, columns, out, types.boolean), generate


@intrinsic
def prefetch(typing: Context, array: types.Array, first: types.Integer, count: types.Integer) -> Lowering:
    """Prefetches `count` elements of the flat array, from `first` on, into the L1 cache."""
    itemsize = array.dtype.bitwidth // 8

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        e = Emitter(context, b)
        array, first, count = args
        start = e.at(e.array(signature.args[0], array).address, first, itemsize)
        with e.loop(start, e.at(start, count, itemsize), 64) as (address, _):
            e.prefetch(address)

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def downcast(typing: Context, value: types.Float, like: types.Array) -> Lowering:
    """A float32 as an element of `like`, rounded to nearest even."""
    format = FORMATS[str(like.dtype)]

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        value = args[0]
        if format == "float32":
            return value
        if format == "float16":
            return b.bitcast(b.fptrunc(value, F16), I16)
        bits = b.bitcast(value, I32)
        odd = b.and_(b.lshr(bits, I32(16)), I32(1))
        rounded = b.add(bits, b.add(I32(0x7FFF), odd))
        return b.trunc(b.lshr(rounded, I32(16)), I16)

    return like.dtype(types.float32, like), generate


@intrinsic
def exp(typing: Context, x: types.Float) -> Lowering:
    """e^x to float32's precision, with x clamped to [-80, 80]. Unlike libm's, it vectorises.

    Range reduction to x = n ln 2 + r, then a Taylor polynomial for e^r.
    """

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        e = Emitter(context, b)
        x = args[0]
        x = b.select(b.fcmp_ordered("<", x, F32(-80.0)), F32(-80.0), x)
        x = b.select(b.fcmp_ordered(">", x, F32(80.0)), F32(80.0), x)
        n = e.call("llvm.rint.f32", F32, b.fmul(x, F32(1.4426950408889634)))
        for part in (0.693359375, -2.1219444005469057e-4):  # ln 2, the first part short enough to multiply exactly
            x = e.call("llvm.fmuladd.f32", F32, n, F32(-part), x)
        series = F32(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = e.call("llvm.fmuladd.f32", F32, series, x, F32(1 / factorial))
        power = b.shl(b.bitcast(b.fadd(n, F32(2.0**23 + 127)), I32), I32(23))  # the sum's low bits are n + 127
        return b.fmul(series, b.bitcast(power, F32))

    return types.float32(types.float32), generate


@intrinsic
def row_max(typing: Context, row: types.Array) -> Lowering:
    """The maximum of a contiguous float32 row whose length is a multiple of LANES."""

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        e = Emitter(context, b)
        row = e.array(signature.args[0], args[0])
        best = cgutils.alloca_once_value(b, e.load(row.address, FLOATS))
        with e.loop(LANES, row.shape[0], LANES) as (i, _):
            new = e.load(e.at(row.address, i, 4), FLOATS)
            old = b.load(best)
            b.store(b.select(b.fcmp_ordered(">", new, old), new, old), best)
        return e.call(f"llvm.vector.reduce.fmax.v{LANES}f32", F32, b.load(best))

    return types.float32(row), generate


@intrinsic
def atomic_increment(typing: Context, counter: types.Array) -> Lowering:
    """Adds 1 to counter[0], and returns its old value.

    Threads claim their tasks with this as they go (dynamic scheduling), so a preempted thread holds up little.
    """

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        address = Emitter(context, b).array(signature.args[0], args[0]).address
        return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")

    return types.int64(counter), generate
