"""Packs activations into the layout that the GEMM microkernel reads for a weight format.

Each token's row starts on a cache line, so that no vector load straddles two.
"""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import downcast
from shards.backends.cpu.jit import LANES, MIN_PARALLEL_SIZE, cdiv, kernel

Array = np.ndarray
f32 = np.float32

FLOAT32 = 0
DEINTERLEAVED = 1  # float32: of each 2 * LANES columns first the even ones, then the odd ones
BFLOAT16 = 2
INT16 = 3  # for each INT_GROUP columns, their int16 values and then 16 float32 sums: see `gemm_tile._int16`
# int16 for weights in the checkpoint's order, of which a 16-bit word holds 2 or 4: see `_deal_row`.
INT16_PAIRS = 4
INT16_QUADS = 5

STEP_WORDS = 32  # of a row of weights, which one step of those two layouts multiplies
INT_GROUP = 128  # columns of int8 and int4 that are summed exactly before they are scaled
INT_GROUP_BYTES = 2 * INT_GROUP + 64  # of one group in the INT16 layout


@kernel()
def aligned(size: int) -> Array:
    """Bytes that start on a cache line."""
    memory = np.empty(size + 64, np.uint8)
    padding = -np.int64(memory.ctypes.data) % 64
    return memory[padding : padding + size]


@kernel()
def _int16_scale(x: Array) -> np.float32:
    """Dynamic per-token quantisation: the largest magnitude becomes 32,767."""
    bits = x.view(np.int32)
    absmax = np.int32(0x0D000000)  # about 4e-31, so that a row of zeros causes no division by zero
    for i in range(len(x)):  # magnitudes order like their bits, and a maximum of integers vectorises
        absmax = max(absmax, np.int32(bits[i] & 0x7FFFFFFF))
    return np.int32(absmax).view(f32) / f32(32767)


@kernel()
def _quantize_row(x: Array, out: Array) -> np.float32:
    """Returns the dequantisation scale."""
    scale = _int16_scale(x)
    inverse = f32(1) / scale
    for group in range(len(x) // INT_GROUP):
        source = x[group * INT_GROUP :]
        target = out[group * INT_GROUP_BYTES : (group + 1) * INT_GROUP_BYTES]
        values = target.view(np.int16)
        sums = target[2 * INT_GROUP :].view(f32)  # int4 multiplies these by its offset
        for i in range(INT_GROUP):
            values[i] = np.int32(np.rint(source[i] * inverse))
        for lane in range(16):
            total = np.int32(0)
            for column in range(2 * lane, INT_GROUP, 32):
                total = np.int32(total + values[column] + values[column + 1])
            sums[lane] = total
    return scale


@kernel()
def _deal_row(x: Array, runs: int, out: Array) -> np.float32:
    """Deals each step's columns out to `runs` runs, so that run n meets code n of every word. Returns the scale.

    The last step ends with the row. Where it then overlaps the step before, it holds zeros.
    """
    scale = _int16_scale(x)
    inverse = f32(1) / scale
    values = out.view(np.int16)
    for start in range(0, len(x), runs * STEP_WORDS):
        first = min(start, len(x) - runs * STEP_WORDS)
        source = x[first:]
        target = values[start:]
        for word in range(STEP_WORDS):
            factor = inverse if word * runs >= start - first else f32(0)
            for run in range(runs):
                target[run * STEP_WORDS + word] = np.int32(np.rint(source[word * runs + run] * factor))
    return scale


@kernel()
def _pack_row(x: Array, layout: int, out: Array) -> np.float32:
    floats = out.view(f32)
    bfloats = out.view(np.uint16)
    if layout == INT16:
        return _quantize_row(x, out)
    if layout == INT16_PAIRS:
        return _deal_row(x, 2, out)
    if layout == INT16_QUADS:
        return _deal_row(x, 4, out)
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
    return f32(1)


@kernel(parallel=True)
def pack(x: Array, layout: int) -> tuple[Array, Array]:
    """float32 [T, columns] -> bytes [T, row_bytes], and the scale [T] by which to multiply each token's results."""
    count, columns = x.shape
    if layout == INT16:
        row_bytes = columns // INT_GROUP * INT_GROUP_BYTES
    elif layout > INT16:
        row_bytes = cdiv(columns, 4 * STEP_WORDS) * 8 * STEP_WORDS
    elif layout == BFLOAT16:
        row_bytes = columns * 2
    else:
        row_bytes = columns * 4
    out = aligned(count * row_bytes).reshape(count, row_bytes)
    scales = np.empty(count, f32)
    if x.size < MIN_PARALLEL_SIZE:
        for token in range(count):
            scales[token] = _pack_row(x[token], layout, out[token])
    else:
        for token in prange(count):
            scales[token] = _pack_row(x[token], layout, out[token])
    return out, scales
