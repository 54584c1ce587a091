"""Packs activations into the layout that the GEMM microkernel reads for a weight format.

Each token's row starts on a cache line, so that no vector load straddles two.
"""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import downcast
from shards.backends.cpu.jit import LANES, MIN_PARALLEL_SIZE, kernel

Array = np.ndarray
f32 = np.float32

FLOAT32 = 0
DEINTERLEAVED = 1  # float32: of each 2 * LANES columns first the even ones, then the odd ones
BFLOAT16 = 2
# In int16, which `integer_activations` packs: for 8-bit codes, for a checkpoint's 4-bit codes, and for `Int4Weight`.
INT16_FOR_BYTES = 3
INT16_FOR_NIBBLES = 4
INT16_FOR_INT4 = 5


@kernel(inline=True)
def is_int16(layout: int) -> bool:
    return layout >= INT16_FOR_BYTES


@kernel()
def aligned(size: int) -> Array:
    """Bytes that start on a cache line."""
    memory = np.empty(size + 64, np.uint8)
    padding = -np.int64(memory.ctypes.data) % 64
    return memory[padding : padding + size]


@kernel()
def _pack_row(x: Array, layout: int, out: Array) -> None:
    floats = out.view(f32)
    bfloats = out.view(np.uint16)
    if layout == BFLOAT16:
        for i in range(len(x)):
            bfloats[i] = downcast(x[i], bfloats)
    elif layout == DEINTERLEAVED:
        for first in range(0, len(x), 2 * LANES):
            source = x[first:]
            target = floats[first:]
            for i in range(LANES):
                target[i] = source[2 * i]
                target[LANES + i] = source[2 * i + 1]
    else:
        for i in range(len(x)):
            floats[i] = x[i]


@kernel(parallel=True)
def pack(x: Array, layout: int) -> Array:
    """float32 [T, columns] -> bytes [T, row_bytes], in a floating-point layout."""
    count, columns = x.shape
    row_bytes = columns * (2 if layout == BFLOAT16 else 4)
    out = aligned(count * row_bytes).reshape(count, row_bytes)
    if x.size < MIN_PARALLEL_SIZE:
        for token in range(count):
            _pack_row(x[token], layout, out[token])
    else:
        for token in prange(count):
            _pack_row(x[token], layout, out[token])
    return out
