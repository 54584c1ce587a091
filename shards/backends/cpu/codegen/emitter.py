"""Helpers that emit portable LLVM vector code. Throughout this package, `e` is an `Emitter` and `b` LLVM's builder."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from shards.backends.cpu.jit import LANES

# An array's dtype names its format, since numpy has no bfloat16. Quantised weights are in `grouped_format`.
FORMATS = {
    "float32": "float32",
    "uint16": "bfloat16",
    "int16": "float16",
    "int8": "int8",
}
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8}


class _Bfloat(ir.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
BFLOATS = ir.VectorType(_Bfloat(), 2 * LANES)
BYTES = ir.VectorType(I8, 4 * LANES)
VECTOR_BYTES = 4 * LANES

Lowering = tuple[Signature, Callable]  # what a Numba intrinsic returns: its signature and its code generator


class ArrayFields(NamedTuple):
    address: ir.Value
    shape: list[ir.Value]
    stride: ir.Value  # bytes from one row to the next


def _int64(value: ir.Value | int) -> ir.Value:
    return I64(value) if isinstance(value, int) else value


def constant(vector_type: ir.Type, *pattern: float) -> ir.Value:
    """A vector that repeats `pattern`."""
    return vector_type(list(pattern) * (vector_type.count // len(pattern)))


class Emitter:
    """LLVM's builder, with addresses as plain integers."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context = context
        self.b = builder

    def array(self, array_type: types.Array, value: ir.Value) -> ArrayFields:
        array = self.context.make_array(array_type)(self.context, self.b, value)
        shape = cgutils.unpack_tuple(self.b, array.shape)
        strides = cgutils.unpack_tuple(self.b, array.strides)
        return ArrayFields(self.b.ptrtoint(array.data, I64), shape, strides[0])

    def at(self, base: ir.Value, index: ir.Value | int, stride: ir.Value | int) -> ir.Value:
        """base + index * stride"""
        return self.b.add(base, self.b.mul(_int64(index), _int64(stride)))

    def cdiv(self, a: ir.Value, b: ir.Value | int) -> ir.Value:
        return self.b.udiv(self.b.add(a, self.b.sub(_int64(b), I64(1))), _int64(b))

    def min(self, a: ir.Value, b: ir.Value | int) -> ir.Value:
        return self.call("llvm.smin.i64", I64, a, _int64(b))

    def max(self, a: ir.Value, b: ir.Value | int) -> ir.Value:
        return self.call("llvm.smax.i64", I64, a, _int64(b))

    def scratch(self, size: ir.Value | int) -> ir.Value:
        """The address of bytes on the stack, which start on a cache line. Not for use inside a loop."""
        memory = self.b.alloca(I8, _int64(size))
        memory.align = 64
        return self.b.ptrtoint(memory, I64)

    def load(self, address: ir.Value, value_type: ir.Type) -> ir.Value:
        return self.b.load(self.b.inttoptr(address, value_type.as_pointer()), align=1)

    def store(self, address: ir.Value, value: ir.Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def copy(self, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
        pointers = (self.b.inttoptr(address, I8.as_pointer()) for address in (target, source))
        cgutils.raw_memcpy(self.b, *pointers, size, 1)

    def store_first(self, address: ir.Value, floats: ir.Value, count: ir.Value) -> None:
        """Stores only the lanes below `count`, which may be any number."""
        b = self.b
        with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                self.store(address, floats)
            with part, self.loop(0, count) as (lane, _):
                self.store(self.at(address, lane, 4), b.extract_element(floats, lane))

    def call(self, name: str, result_type: ir.Type, *args: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(result_type, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, function_type, name), args)

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
        return self.b.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))

    def shuffle_quads(self, a: ir.Value, b: ir.Value, *pattern: int) -> ir.Value:
        """The same four lanes within each 128-bit quad, which is cheap. Those of `b` count from LANES."""
        return self.shuffle(a, b, [quad + lane for quad in range(0, LANES, 4) for lane in pattern])

    def evens_and_odds(self, a: ir.Value, b: ir.Value) -> list[ir.Value]:
        """Within each quad: the even lanes of `a` and then of `b`; and their odd lanes."""
        return [self.shuffle_quads(a, b, i, i + 2, LANES + i, LANES + i + 2) for i in (0, 1)]

    def add_neighbours(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """A horizontal add within each quad, of floats or integers."""
        add = self.b.fadd if a.type == FLOATS else self.b.add
        return add(*self.evens_and_odds(a, b))

    def opaque(self, value: ir.Value) -> ir.Value:
        """An optimisation barrier for an int64. It keeps LLVM from hoisting a chain of addresses, and spilling them."""
        return self.b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value], side_effect=False)

    def scheduling_barrier(self) -> None:
        """LLVM moves no access to memory past it."""
        self.b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        single = self.b.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return self.shuffle(single, single, [0] * LANES)

    def variable(self, value: ir.Value) -> ir.Value:
        """LLVM keeps it in a register."""
        return cgutils.alloca_once_value(self.b, value)

    def accumulator(self, vector_type: ir.Type = FLOATS) -> ir.Value:
        """A variable of zeros."""
        return self.variable(vector_type(None))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def fma(self, accumulator: ir.Value, a: ir.Value, b: ir.Value) -> None:
        """accumulator += a * b"""
        self.b.store(self.multiply_add(a, b, self.b.load(accumulator)), accumulator)

    def bfloat16_dot(self, accumulator: ir.Value, a: ir.Value, b: ir.Value) -> None:
        """VDPBF16PS: each lane of the accumulator gains two products."""
        total = self.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, self.b.load(accumulator), a, b)
        self.b.store(total, accumulator)

    def prefetch(self, address: ir.Value, into_l1: bool = True) -> None:
        """Into the L1 cache, or else only into L2."""
        pointer = self.b.inttoptr(address, I8.as_pointer())
        locality = 3 if into_l1 else 2
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))

    def load_as_floats(self, format: str, address: ir.Value, count: int = LANES) -> ir.Value:
        """`count` stored values as float32."""
        b = self.b
        floats = ir.VectorType(F32, count)
        if format == "float32":
            return self.load(address, floats)
        halves = self.load(address, ir.VectorType(I16, count))
        if format == "float16":
            return b.fpext(b.bitcast(halves, ir.VectorType(F16, count)), floats)
        words = ir.VectorType(I32, count)
        return b.bitcast(b.shl(b.zext(halves, words), words([16] * count)), floats)

    def horizontal_sums(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """The sum of each vector's lanes. Four vectors are reduced together, within 128-bit quads first."""
        b = self.b
        sums = []
        for first in range(0, len(vectors), 4):
            four = (vectors[first : first + 4] * 4)[:4]  # repeated, if fewer are left
            vector = self.add_neighbours(self.add_neighbours(*four[:2]), self.add_neighbours(*four[2:]))
            while vector.type.count > 4:
                half = vector.type.count // 2
                low = self.shuffle(vector, vector, list(range(half)))
                high = self.shuffle(vector, vector, list(range(half, 2 * half)))
                vector = b.fadd(low, high)
            sums += [b.extract_element(vector, I32(lane)) for lane in range(4)]
        return sums[: len(vectors)]

    def specialize(self, count: ir.Value, maximum: int, emit: Callable[[int], None], minimum: int = 1) -> None:
        """Emits a branch for each `count` up to `maximum`, so that each keeps its accumulators in registers."""
        for value in range(minimum, maximum + 1):
            with self.b.if_then(self.b.icmp_signed("==", count, I64(value))):
                emit(value)

    def in_tiles(self, count: ir.Value, size: int, emit: Callable[[ir.Value, int], None]) -> None:
        """Covers range(count) with `emit(first, size)`, and what is left with `emit(first, 1)`."""
        tail = self.b.sub(count, self.b.urem(count, I64(size)))
        with self.loop(0, tail, size) as (first, _):
            emit(first, size)
        with self.loop(tail, count) as (first, _):
            emit(first, 1)

    @contextmanager
    def even_parts(self, count: ir.Value, num_parts: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """A loop over range(count) in parts whose sizes differ by one at most. Gives a part's start and size."""
        b = self.b
        size = b.udiv(count, num_parts)
        num_larger = b.urem(count, num_parts)
        with self.loop(0, num_parts) as (part, _):
            is_larger = b.zext(b.icmp_signed("<", part, num_larger), I64)
            yield self.at(self.min(part, num_larger), part, size), b.add(size, is_larger)

    def loop(
        self, start: ir.Value | int, stop: ir.Value, step: int = 1
    ) -> AbstractContextManager[tuple[ir.Value, ir.Value]]:
        """Gives the loop's variable, and the number of the iteration."""
        return cgutils.for_range_slice(self.b, _int64(start), stop, I64(step))
