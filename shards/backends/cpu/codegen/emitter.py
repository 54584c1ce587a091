"""What the inner loops are written with: portable LLVM vectors. An array's dtype names its format: see FORMATS."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from shards.backends.cpu.jit import LANES

FORMATS = {
    "float32": "float32", "uint16": "bfloat16", "int16": "float16", "uint8": "fp8", "uint32": "mxfp4",
    "int8": "int8", "int32": "int4",
}  # fmt: skip
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "fp8": 8, "mxfp4": 4, "int8": 8, "int4": 4}

I8, I16, I32, I64, F16, F32 = (*map(ir.IntType, (8, 16, 32, 64)), ir.HalfType(), ir.FloatType())
FLOATS = ir.VectorType(F32, LANES)


class Emitter:
    """LLVM's builder, with addresses as plain integers."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.b = builder

    def array(self, kind: Any, value: Any) -> tuple[Any, list[Any], Any]:
        """Its address, its shape, and the bytes from one row to the next."""
        array = self.context.make_array(kind)(self.context, self.b, value)
        shape = cgutils.unpack_tuple(self.b, array.shape)
        strides = cgutils.unpack_tuple(self.b, array.strides)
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

    def zeros(self) -> Any:
        """A variable for a running sum."""
        return cgutils.alloca_once_value(self.b, FLOATS([0.0] * LANES))

    def add_product(self, total: Any, a: Any, b: Any) -> None:
        self.b.store(self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, self.b.load(total)), total)

    def prefetch(self, address: Any, near: bool = True) -> None:
        """Into the L1 cache, or only into L2."""
        pointer = self.b.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3 if near else 2), I32(1))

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
        b = self.b
        quads = []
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
