"""The forms in which the tile loop takes its tokens. Each row starts a cache line, so that no load straddles two."""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import narrow
from shards.backends.cpu.jit import LANES, PARALLEL_FROM, kernel

Array = np.ndarray
F = np.float32
FLOAT32 = 0
DEINTERLEAVED = 1  # float32: of each 2 * LANES columns first the even ones, then the odd ones
BFLOAT16 = 2
INT16 = 3  # for each WHOLE_GROUP columns, their int16 values and then 16 float32 sums: see `tiles._wholes`
INT_GROUP = 128  # columns of int8 and int4 that are summed exactly before they are scaled
WHOLE_BYTES = 2 * INT_GROUP + 64


@kernel()
def _as_wholes(x: Array, out: Array) -> np.float32:
    """The largest value becomes 32,767."""
    bits, peak = x.view(np.int32), np.int32(0x0D000000)  # about 4e-31, so that a row of zeros divides
    for i in range(len(x)):  # magnitudes order like their bits, and a maximum of integers vectorises
        peak = max(peak, np.int32(bits[i] & 0x7FFFFFFF))
    factor = np.int32(peak).view(F) / F(32767)
    scale = F(1) / factor
    for group in range(len(x) // INT_GROUP):
        source = x[group * INT_GROUP :]
        place = out[group * WHOLE_BYTES : (group + 1) * WHOLE_BYTES]
        values = place.view(np.int16)
        sums = place[2 * INT_GROUP :].view(F)
        for i in range(INT_GROUP):
            values[i] = np.int32(np.rint(source[i] * scale))
        for lane in range(16):
            total = np.int32(0)
            for run in range(2 * lane, INT_GROUP, 32):
                total = np.int32(total + values[run] + values[run + 1])
            sums[lane] = total
    return factor


@kernel()
def _convert_row(x: Array, form: int, out: Array) -> np.float32:
    floats = out.view(F)
    bfloats = out.view(np.uint16)
    if form == INT16:
        return _as_wholes(x, out)
    if form == BFLOAT16:
        for i in range(len(x)):
            bfloats[i] = narrow(x[i], bfloats)
    elif form == DEINTERLEAVED:
        for first in range(0, len(x), 2 * LANES):
            source = x[first:]
            target = floats[first:]
            for i in range(LANES):
                target[i] = source[2 * i]
                target[LANES + i] = source[2 * i + 1]
    else:
        for i in range(len(x)):
            floats[i] = x[i]
    return F(1)


@kernel(parallel=True)
def convert(x: Array, form: int) -> tuple[Array, Array]:
    """float32 [T, columns] -> each token's bytes, and what to multiply its results by."""
    count, columns = x.shape
    size = columns // INT_GROUP * WHOLE_BYTES if form == INT16 else columns * (2 if form == BFLOAT16 else 4)
    memory = np.empty(count * size + 64, np.uint8)
    factors = np.empty(count, F)
    skip = -np.int64(memory.ctypes.data) % 64
    out = memory[skip : skip + count * size].reshape(count, size)
    if x.size < PARALLEL_FROM:
        for token in range(count):
            factors[token] = _convert_row(x[token], form, out[token])
    else:
        for token in prange(count):
            factors[token] = _convert_row(x[token], form, out[token])
    return out, factors
