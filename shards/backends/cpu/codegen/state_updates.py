"""The Numba intrinsic that advances Mamba2's state by one token. Its rows are a multiple of 16 wide."""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from shards.backends.cpu.codegen.emitter import F32, FLOATS, I64, Emitter, Lowering
from shards.backends.cpu.jit import LANES

TILE = 4  # rows whose sums stay in registers


def _each(e: Emitter, array_address: ir.Value, index: ir.Value) -> ir.Value:
    return e.broadcast(e.load(e.at(array_address, index, 4), F32))


@intrinsic
def state_space_step(
    typing: Context,
    state: types.Array,
    decay: types.Float,
    dt: types.Float,
    x: types.Array,
    b_in: types.Array,
    c: types.Array,
    out: types.Array,
) -> Lowering:
    """S <- decay * S + dt * x B'; out = S C. Rows do not affect each other."""

    def generate(context: BaseContext, b: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        e = Emitter(context, b)
        state, x, b_in, c, out = (e.array(signature.args[i], args[i]) for i in (0, 3, 4, 5, 6))
        decay, dt = map(e.broadcast, args[1:3])

        def emit_rows(first: ir.Value, count: int) -> None:
            rows = [b.add(first, I64(i)) for i in range(count)]
            steps = [b.fmul(dt, _each(e, x.address, row)) for row in rows]
            results = [e.accumulator() for _ in rows]
            with e.loop(0, state.shape[1], LANES) as (j, _):
                written, read = (e.load(e.at(each.address, j, 4), FLOATS) for each in (b_in, c))
                for total, step, row in zip(results, steps, rows):
                    address = e.at(e.at(state.address, row, state.stride), j, 4)
                    new = e.multiply_add(step, written, b.fmul(decay, e.load(address, FLOATS)))
                    e.store(address, new)
                    e.fma(total, read, new)
            for row, total in zip(rows, e.horizontal_sums([b.load(total) for total in results])):
                e.store(e.at(out.address, row, 4), total)

        e.in_tiles(state.shape[0], TILE, emit_rows)

    return types.void(state, types.float32, types.float32, x, b_in, c, out), generate
