"""Calls the GEMM microkernel through a function pointer.

The microkernel is compiled once for each weight format and activation layout. Its callers see only an address,
so each of them is compiled once for all formats.
"""

from collections.abc import Sequence
from functools import cache, partial

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from shards.backends.cpu.codegen import gemm_tile, grouped_tile
from shards.backends.cpu.codegen.emitter import BITS, I64, Emitter, Lowering
from shards.backends.cpu.codegen.fp8_tile import Fp8Kernel
from shards.backends.cpu.codegen.gemm_tile import Arguments
from shards.backends.cpu.codegen.grouped_format import GroupedFormat
from shards.backends.cpu.codegen.integer_tile import IntegerKernel
from shards.backends.cpu.jit import c_function

NUM_ARGUMENTS = len(Arguments._fields)


def _emit(e: Emitter, format: str, layout: int, arguments: Arguments) -> None:
    if format in BITS:
        gemm_tile.emit(e, format, BITS[format], layout, gemm_tile.K_LOOPS[layout], arguments)
        return
    grouped = GroupedFormat.named(format)
    if grouped.span:
        kernel = Fp8Kernel if grouped.codes == "e4m3" else IntegerKernel
        kernel(e, grouped, arguments).emit()
    else:
        gemm_tile.emit(e, format, grouped.bits, layout, partial(grouped_tile.k_loop, grouped), arguments)


@intrinsic(prefer_literal=True)
def _emit_microkernel(
    typing: Context, format: types.StringLiteral, layout: types.IntegerLiteral, arguments: types.UniTuple
) -> Lowering:
    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        values = [b.extract_value(args[2], i) for i in range(NUM_ARGUMENTS)]
        _emit(Emitter(context, b), format.literal_value, layout.literal_value, Arguments(*values))

    return types.void(format, layout, arguments), generate


@cache
def _compile(format: str, layout: int) -> CFunc:
    def microkernel(a, b, c, d, e, f, g, h, i, j, k, m, n, o, p):  # type: ignore[no-untyped-def]
        """Takes the fields of `Arguments`, one by one: a C function cannot have *args."""
        _emit_microkernel(format, layout, (a, b, c, d, e, f, g, h, i, j, k, m, n, o, p))

    return c_function(microkernel, f"{format}_{layout}", types.void(*[types.int64] * NUM_ARGUMENTS))


def microkernel_address(format: str, layout: int) -> int:
    """The microkernel for weights of this format, and activations in this layout."""
    address = _compile(format, layout).address
    assert address is not None
    return address


@intrinsic
def run_microkernel(
    typing: Context,
    address: types.Integer,
    w: types.Array,
    scales: types.Array,
    group: types.Integer,
    x: types.Array,
    index: types.Array,
    out: types.Array,
    hints: types.BaseTuple,
) -> Lowering:
    """out[t, r] = w[r] . x[index[t]], for up to TILE_TOKENS tokens, or any number by panels. `w` must be contiguous.

    `hints` only steers prefetching. It is (pass_index, num_passes, rows_ahead) of `Arguments`.
    """

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        e = Emitter(context, b)
        w, scales, x, index, out = (e.array(signature.args[i], args[i]) for i in (1, 2, 4, 5, 6))
        w_stride = b.mul(w.shape[1], I64(signature.args[1].dtype.bitwidth // 8))
        function = b.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * NUM_ARGUMENTS).as_pointer())
        arguments = Arguments(
            w=w.address,
            num_rows=w.shape[0],
            w_stride=w_stride,
            scales=scales.address,
            scales_stride=scales.stride,
            group=args[3],
            x=x.address,
            x_stride=x.stride,
            index=index.address,
            num_tokens=index.shape[0],
            out=out.address,
            out_stride=out.stride,
            pass_index=b.extract_value(args[7], 0),
            num_passes=b.extract_value(args[7], 1),
            rows_ahead=b.extract_value(args[7], 2),
        )
        b.call(function, arguments)

    return types.void(types.int64, w, scales, types.int64, x, index, out, types.UniTuple(types.int64, 3)), generate
