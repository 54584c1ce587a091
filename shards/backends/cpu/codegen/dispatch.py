"""Kernels reach the tile loop through its address. So it is compiled once for each format, and they for none."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shards.backends.cpu.codegen import gemm_tile
from shards.backends.cpu.codegen.emitter import I64, Emitter
from shards.backends.cpu.jit import native

ARGUMENTS = 14  # of `tiles.emit`


@intrinsic(prefer_literal=True)
def _tiles(typing: Any, format: Any, form: Any, args: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, given: Any) -> None:
        values = [b.extract_value(given[2], at) for at in range(ARGUMENTS)]
        gemm_tile.emit(Emitter(context, b), format.literal_value, form.literal_value, values)

    return types.void(format, form, args), generate


@cache
def _compiled(format: str, form: int) -> Any:
    def loop(a, b, c, d, e, f, g, h, i, j, k, m, n, o):  # type: ignore[no-untyped-def]
        _tiles(format, form, (a, b, c, d, e, f, g, h, i, j, k, m, n, o))

    return native(loop, f"{format}_{form}", types.void(*[types.int64] * ARGUMENTS))


def tile_loop(format: str, form: int) -> int:
    """The address for weights of this format, and tokens in this form."""
    return _compiled(format, form).address


@intrinsic
def dots(typing: Any, loop: Any, w: Any, scales: Any, group: Any, x: Any, index: Any, out: Any, turn: Any) -> Any:
    """out[t, r] = w[r] . x[index[t]], for up to TILE_TOKENS tokens. The rows of w follow each other without a gap.

    `turn` is (i, n) for the i-th of n calls with this w. It only steers prefetching.
    """

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        e = Emitter(context, b)
        arrays = (e.array(signature.args[at], args[at]) for at in (1, 2, 4, 5, 6))
        (w, (rows, size), _), (scales, _, scale_row), (x, _, x_row), (index, (count,), _), (out, _, out_row) = arrays
        w_row = b.mul(size, I64(signature.args[1].dtype.bitwidth // 8))
        function = b.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * ARGUMENTS).as_pointer())
        turns = [b.extract_value(args[7], at) for at in (0, 1)]
        b.call(function, [w, rows, w_row, scales, scale_row, args[3], x, x_row, index, count, out, out_row, *turns])

    return types.void(types.int64, w, scales, types.int64, x, index, out, types.UniTuple(types.int64, 2)), generate
