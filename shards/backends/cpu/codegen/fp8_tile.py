"""FP8 products for `panel_tile`, by VDPBF16PS. E4M3 fits no int16, but a bfloat16 holds it exactly.

Other CPUs take `grouped_tile`. In float32, transposing the codes costs a single token more than it saves.
"""

import numpy as np
from llvmlite import ir

from shards.backends.cpu.codegen.emitter import BFLOATS, BYTES, I32, constant
from shards.backends.cpu.codegen.panel_tile import PanelKernel, Sum
from shards.backends.cpu.jit import LANES


def _bfloat16_bytes() -> np.ndarray:
    """[2, 128]: the low and the high byte of each positive code's bfloat16."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    return values.astype("<f4").view(np.int8).reshape(128, 4)[:, 2:].T


class Fp8Kernel(PanelKernel):
    codes_type = BFLOATS

    def _unpack_word(self, word: ir.Value) -> list[ir.Value]:
        """By a table for each byte of the result. VPERMI2B ignores a code's sign."""
        e = self.e
        b = self.b
        codes = b.bitcast(word, BYTES)
        low, high = (
            e.call("llvm.x86.avx512.vpermi2var.qi.512", BYTES, BYTES(table[:64]), codes, BYTES(table[64:]))
            for table in _bfloat16_bytes().tolist()
        )
        high = b.or_(high, b.and_(codes, constant(BYTES, -0x80)))

        def pair(first: int) -> ir.Value:
            lanes = [4 * row + first + i + source for row in range(LANES) for i in (0, 1) for source in (0, 4 * LANES)]
            return b.bitcast(e.shuffle(low, high, lanes), BFLOATS)

        return [pair(0), pair(2)]

    def _load_values(self, address: ir.Value) -> list[ir.Value]:
        return [self.b.bitcast(self.e.broadcast(self.e.load(address, I32)), BFLOATS)]

    def _new_sum(self) -> Sum:
        return [self.e.accumulator()]

    def _accumulate(self, total: Sum, codes: ir.Value, values: list[ir.Value]) -> None:
        self.e.bfloat16_dot(total[0], codes, values[0])

    def _to_floats(self, chains: list[Sum]) -> ir.Value:
        return self.b.load(chains[0][0])
