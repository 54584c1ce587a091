"""The inner loops, written as portable LLVM vectors. No instruction here belongs to one CPU.

A weight array's dtype names its format: see FORMATS. Products are float32, and each is summed in an order that
depends on its length alone, so a token's result is the same bits in any batch.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shards.cpu.jit import LANES

FORMATS = {"float32": "float32", "uint16": "bfloat16", "int16": "float16", "uint8": "fp8", "uint32": "mxfp4"}
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "fp8": 8, "mxfp4": 4}
# Weight rows per tile, by its tokens: as many sums as the registers hold (16 on AVX2, 32 on AVX-512).
TILE_ROWS = {1: 4, 2: 4, 3: 4, 4: 3} if LANES == 8 else dict.fromkeys(range(1, 7), 4)
TILE_TOKENS = max(TILE_ROWS)
BLEND_ROWS, BLEND_COLUMNS = 6, 16
PREFETCH_TILES = 1

I8, I16, I32, I64, F16, F32 = (*map(ir.IntType, (8, 16, 32, 64)), ir.HalfType(), ir.FloatType())
FLOATS = ir.VectorType(F32, LANES)


class Emitter:
    """LLVM's builder, with addresses as plain integers."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.b = context, builder

    def array(self, kind: Any, value: Any) -> tuple[Any, list[Any], Any]:
        """Its address, its shape, and the bytes from one row to the next."""
        array = self.context.make_array(kind)(self.context, self.b, value)
        shape, strides = cgutils.unpack_tuple(self.b, array.shape), cgutils.unpack_tuple(self.b, array.strides)
        return self.b.ptrtoint(array.data, I64), shape, strides[0]

    def at(self, base: Any, index: Any, stride: Any) -> Any:
        index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.b.add(base, self.b.mul(index, stride))

    def load(self, address: Any, kind: Any) -> Any:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, address: Any, value: Any) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)

    def pick(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.b.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))

    def splat(self, value: Any) -> Any:
        one = self.b.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0))
        return self.pick(one, one, [0] * LANES)

    def add_product(self, total: Any, a: Any, b: Any) -> None:
        self.b.store(self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, self.b.load(total)), total)

    def prefetch(self, address: Any) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.b.inttoptr(address, I8.as_pointer()), I32(0), I32(3), I32(1))

    def weights(self, format: str, address: Any) -> Any:
        """LANES stored values as float32. The small floats pass through float16, and come out 2^-8 or 2^-14 times."""
        b = self.b

        def lanes(kind: Any, *values: int) -> Any:
            vector = ir.VectorType(kind, LANES)
            return vector(list(values) * (LANES // len(values))) if values else vector

        if format == "float32":
            return self.load(address, FLOATS)
        if format == "bfloat16":
            return b.bitcast(b.shl(b.zext(self.load(address, lanes(I16)), lanes(I32)), lanes(I32, 16)), FLOATS)
        if format == "float16":
            half = self.load(address, lanes(I16))
        elif format == "fp8":
            half = b.and_(b.shl(b.sext(self.load(address, lanes(I8)), lanes(I16)), lanes(I16, 7)), lanes(I16, -0x4001))
        else:
            pairs = self.load(address, ir.VectorType(I8, LANES // 2))
            twice = b.zext(self.pick(pairs, pairs, [lane // 2 for lane in range(LANES)]), lanes(I16))
            on_top = b.and_(b.mul(twice, lanes(I16, 1 << 12, 1 << 8)), lanes(I16, -0x1000))
            half = b.and_(b.ashr(on_top, lanes(I16, 3)), lanes(I16, -0x7200))
        return b.fpext(b.bitcast(half, lanes(F16)), FLOATS)

    def scale(self, format: str, row: Any, group: Any) -> Any:
        """What to multiply `weights` by."""
        if format == "fp8":
            return self.splat(self.b.fmul(self.load(self.at(row, group, 4), F32), F32(2.0**8)))
        exponent = self.b.zext(self.load(self.at(row, group, 1), I8), I32)
        return self.splat(self.b.fmul(self.b.bitcast(self.b.shl(exponent, I32(23)), F32), F32(2.0**14)))

    def totals(self, vectors: list[Any]) -> list[Any]:
        """The sum of each vector's lanes. Two vectors are folded at a time, within 128-bit quads first."""
        b, quads = self.b, []
        within = [[quad + side + lane for side in (0, LANES) for lane in (0, 2)] for quad in range(0, LANES, 4)]
        evens = [lane for quad in within for lane in quad]

        def fold(x: Any, y: Any) -> Any:
            return b.fadd(self.pick(x, y, evens), self.pick(x, y, [lane + 1 for lane in evens]))

        for first in range(0, len(vectors), 4):
            four = (vectors[first : first + 4] * 4)[:4]
            vector = fold(fold(*four[:2]), fold(*four[2:]))
            while (half := vector.type.count // 2) >= 4:
                low, high = (self.pick(vector, vector, list(range(at, at + half))) for at in (0, half))
                vector = b.fadd(low, high)
            quads += [b.extract_element(vector, I32(lane)) for lane in range(4)]
        return quads[: len(vectors)]

    def cases(self, count: Any, most: int, emit: Callable[[int], None]) -> None:
        """Emits code for each count up to `most`, so that each keeps its sums in registers."""
        for value in range(1, most + 1):
            with self.b.if_then(self.b.icmp_signed("==", count, I64(value))):
                emit(value)

    def loop(self, start: Any, stop: Any, step: int = 1) -> Any:
        return cgutils.for_range_slice(self.b, I64(start) if isinstance(start, int) else start, stop, I64(step))


@intrinsic
def dots(typing: Any, w: Any, scales: Any, group: Any, x: Any, index: Any, out: Any) -> Any:
    """out[t, r] = w[r] . x[index[t]], for up to TILE_TOKENS tokens. Rows are contiguous, and a multiple of LANES."""
    format = FORMATS[str(w.dtype)]
    step_bytes = LANES * BITS[format] // 8

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        e = Emitter(context, b)
        (
            (w, (rows, _), w_row),
            (scales, _, scale_row),
            (x, (_, width), x_row),
            (index, (tokens,), _),
            (out, _, out_row),
        ) = (e.array(signature.args[at], args[at]) for at in (0, 1, 3, 4, 5))

        def tile(row: Any, height: int, inputs: list[Any]) -> None:
            numbers = [b.add(row, I64(r)) for r in range(height)]
            starts = [e.at(w, number, w_row) for number in numbers]
            sums = [[cgutils.alloca_once_value(b, FLOATS([0.0] * LANES)) for _ in starts] for _ in inputs]
            ahead = e.at(starts[0], height * PREFETCH_TILES, w_row)

            def sweep(first: Any, end: Any, factors: list[Any] | None) -> None:
                with e.loop(first, end) as (step, _):
                    for line in range(0, height * step_bytes, 64):
                        e.prefetch(e.at(b.add(ahead, I64(line)), step, height * step_bytes))
                    # Whichever side is smaller stays in registers.
                    held = len(inputs) < height
                    values = [e.load(e.at(start, step, 4 * LANES), FLOATS) for start in inputs] if held else []
                    vectors = []
                    for r, start in enumerate(starts):
                        vector = e.weights(format, e.at(start, step, step_bytes))
                        vectors.append(b.fmul(vector, factors[r]) if factors else vector)
                        for value, token_sums in zip(values, sums):
                            e.add_product(token_sums[r], vectors[r], value)
                    for start, token_sums in zip([] if held else inputs, sums):
                        value = e.load(e.at(start, step, 4 * LANES), FLOATS)
                        for vector, total in zip(vectors, token_sums):
                            e.add_product(total, vector, value)

            steps = b.udiv(width, I64(LANES))
            if BITS[format] > 8:
                sweep(0, steps, None)
            else:
                span = b.udiv(args[2], I64(LANES))
                with e.loop(0, b.udiv(b.add(steps, b.sub(span, I64(1))), span)) as (number, _):
                    first = b.mul(number, span)
                    end = e.call("llvm.smin.i64", I64, b.add(first, span), steps)
                    sweep(first, end, [e.scale(format, e.at(scales, r, scale_row), number) for r in numbers])
            for token, token_sums in enumerate(sums):
                for number, total in zip(numbers, e.totals([b.load(total) for total in token_sums])):
                    e.store(e.at(e.at(out, token, out_row), number, 4), total)

        def all_rows(count: int) -> None:
            inputs = [e.at(x, e.load(e.at(index, token, 8), I64), x_row) for token in range(count)]
            whole = b.sub(rows, b.urem(rows, I64(TILE_ROWS[count])))
            with e.loop(0, whole, TILE_ROWS[count]) as (row, _):
                tile(row, TILE_ROWS[count], inputs)
            with e.loop(whole, rows) as (row, _):
                tile(row, 1, inputs)

        e.cases(tokens, TILE_TOKENS, all_rows)

    return types.void(w, scales, types.int64, x, index, out), generate


@intrinsic
def blend(typing: Any, p: Any, v: Any, out: Any) -> Any:
    """out += p @ v, for up to BLEND_ROWS rows of p. out's width is a multiple of BLEND_COLUMNS, and may be under v's."""
    format = FORMATS[str(v.dtype)]

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        e = Emitter(context, b)
        (p, (rows, depth), p_row), (v, _, v_row), (out, (_, width), out_row) = map(e.array, signature.args, args)

        def all_columns(count: int) -> None:
            with e.loop(0, width, BLEND_COLUMNS) as (first, _):
                columns = [b.add(first, I64(lane)) for lane in range(0, BLEND_COLUMNS, LANES)]
                places = [[e.at(e.at(out, row, out_row), column, 4) for column in columns] for row in range(count)]
                sums = [[cgutils.alloca_once_value(b, e.load(place, FLOATS)) for place in row] for row in places]
                with e.loop(0, depth) as (at, _):
                    values = [e.weights(format, e.at(e.at(v, at, v_row), c, BITS[format] // 8)) for c in columns]
                    for row in range(count):
                        weight = e.splat(e.load(e.at(e.at(p, row, p_row), at, 4), F32))
                        for total, value in zip(sums[row], values):
                            e.add_product(total, weight, value)
                for place, total in zip(sum(places, []), sum(sums, [])):
                    e.store(place, b.load(total))

        e.cases(rows, BLEND_ROWS, all_columns)

    return types.void(p, v, out), generate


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
        e, x = Emitter(context, b), args[0]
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
            new, old = e.load(e.at(address, at, 4), FLOATS), b.load(best)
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
