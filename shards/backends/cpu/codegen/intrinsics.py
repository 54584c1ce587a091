"""The small inner loops that Numba would not vectorise by itself."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shards.backends.cpu.codegen.emitter import BITS, F16, F32, FLOATS, FORMATS, I16, I32, I64, Emitter
from shards.backends.cpu.jit import LANES

BLEND_ROWS = 6
BLEND_COLUMNS = 16
BLEND_GROUPS = 4 if LANES == 16 else 1  # of BLEND_COLUMNS at a time: as many sums as the registers hold


@intrinsic
def weighted_sum(typing: Any, p: Any, v: Any, rows: Any, columns: Any, out: Any, add: Any) -> Any:
    """out (+)= p @ M, for up to BLEND_ROWS rows of p. M lies scattered in v, so that it can span cache pages.

    Its row k holds, for each c, the BLEND_COLUMNS elements from rows[k] + columns[c] on. Sums run in the order of k.
    """
    format = FORMATS[str(v.dtype)]
    size = BITS[format] // 8

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        e = Emitter(context, b)
        arrays = map(e.array, signature.args[:5], args[:5])
        (p, (height, _), p_row), (v, _, _), (rows, (depth,), _), (columns, (groups,), _), (out, _, out_row) = arrays

        def tile(count: int, first: Any, wide: int) -> None:
            starts = []
            places = []
            for group in (b.add(first, I64(at)) for at in range(wide)):
                start = e.at(v, e.load(e.at(columns, group, 8), I64), size)
                for lane in range(0, BLEND_COLUMNS, LANES):
                    starts.append(e.at(start, lane, size))
                    places.append(e.at(e.at(out, group, 4 * BLEND_COLUMNS), lane, 4))
            sums = [[(e.at(place, row, out_row), e.zeros()) for place in places] for row in range(count)]
            with b.if_then(args[5]):
                for place, total in (pair for row in sums for pair in row):
                    b.store(e.load(place, FLOATS), total)
            with e.loop(0, depth) as (at, _):
                offset = e.load(e.at(rows, at, 8), I64)
                values = [e.weights(format, e.at(start, offset, size)) for start in starts]
                for row in range(count):
                    weight = e.splat(e.load(e.at(e.at(p, row, p_row), at, 4), F32))
                    for (_, total), value in zip(sums[row], values):
                        e.add_product(total, weight, value)
            for place, total in (pair for row in sums for pair in row):
                e.store(place, b.load(total))

        def all_columns(count: int) -> None:
            whole = b.sub(groups, b.urem(groups, I64(BLEND_GROUPS)))
            with e.loop(0, whole, BLEND_GROUPS) as (first, _):
                tile(count, first, BLEND_GROUPS)
            with e.loop(whole, groups) as (first, _):
                tile(count, first, 1)

        e.cases(height, BLEND_ROWS, all_columns)

    return types.void(p, v, rows, columns, out, types.boolean), generate


@intrinsic
def fetch(typing: Any, v: Any, first: Any, count: Any) -> Any:
    """Asks for some elements to be brought into the CPU's cache."""
    size = v.dtype.bitwidth // 8

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        e = Emitter(context, b)
        start = e.at(e.array(signature.args[0], args[0])[0], args[1], size)
        with e.loop(start, e.at(start, args[2], size), 64) as (address, _):
            e.prefetch(address)

    return types.void(v, types.int64, types.int64), generate


@intrinsic
def narrow(typing: Any, value: Any, like: Any) -> Any:
    """A float32 as an element of `like`, rounded to nearest even."""
    format = FORMATS[str(like.dtype)]

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if format != "bfloat16":
            return args[0] if format == "float32" else b.bitcast(b.fptrunc(args[0], F16), I16)
        bits = b.bitcast(args[0], I32)
        rounded = b.add(bits, b.add(I32(0x7FFF), b.and_(b.lshr(bits, I32(16)), I32(1))))
        return b.trunc(b.lshr(rounded, I32(16)), I16)

    return like.dtype(types.float32, like), generate


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """e^x to float32's precision, clamped to its range. Unlike libm's, it vectorises."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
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
def largest(typing: Any, values: Any) -> Any:
    """The maximum of a contiguous float32 row whose length is a multiple of LANES."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        e = Emitter(context, b)
        address, (count,), _ = e.array(signature.args[0], args[0])
        best = cgutils.alloca_once_value(b, e.load(address, FLOATS))
        with e.loop(LANES, count, LANES) as (at, _):
            new = e.load(e.at(address, at, 4), FLOATS)
            old = b.load(best)
            b.store(b.select(b.fcmp_ordered(">", new, old), new, old), best)
        return e.call(f"llvm.vector.reduce.fmax.v{LANES}f32", F32, b.load(best))

    return types.float32(values), generate


@intrinsic
def take(typing: Any, counter: Any) -> Any:
    """The next task's number. Threads take tasks as they go, so one that is interrupted holds up little."""

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        address = Emitter(context, b).array(signature.args[0], args[0])[0]
        return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")

    return types.int64(counter), generate
