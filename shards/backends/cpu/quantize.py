"""Converts weights to int8 or int4 as they are loaded. `Packed` describes both formats."""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.activation_layouts import INT_GROUP
from shards.backends.cpu.codegen.intrinsics import narrow
from shards.backends.cpu.jit import kernel

Array = np.ndarray
F = np.float32
FITS = 4  # rounds of least squares


@kernel(parallel=True)
def to_int8(w: Array, codes: Array, scales: Array) -> None:
    for row in prange(len(w)):
        for group in range(scales.shape[1]):
            values = w[row, group * INT_GROUP :]
            out = codes[row, group * INT_GROUP :]
            peak = F(1e-30)
            for i in range(INT_GROUP):
                peak = max(peak, abs(values[i]))
            scales[row, group] = peak / F(127)
            for i in range(INT_GROUP):
                out[i] = np.int32(np.rint(values[i] * (F(127) / peak)))


@kernel(inline=True)
def _code(value: np.float32, least: np.float32, inverse: np.float32) -> np.float32:
    return min(max(np.rint((value - least) * inverse), F(0)), F(15))


@kernel()
def _fit(values: Array) -> tuple[np.float32, np.float32]:
    """The scale and least value of 16 even steps. Starts from the extremes, then takes turns rounding and fitting."""
    least = values[0]
    most = values[0]
    total = F(0)
    count = F(len(values))
    for value in values:
        least = min(least, value)
        most = max(most, value)
        total = total + value
    scale = max((most - least) / F(15), F(1e-30))
    for _ in range(FITS):
        codes = F(0)
        squares = F(0)
        products = F(0)
        inverse = F(1) / scale
        for i in range(len(values)):
            code = _code(values[i], least, inverse)
            codes = codes + code
            squares = squares + code * code
            products = products + code * values[i]
        if count * squares > codes * codes:
            scale = max((count * products - codes * total) / (count * squares - codes * codes), F(1e-30))
            least = (total - scale * codes) / count
    return scale, least


@kernel()
def _int4_row(w: Array, words: Array, scales: Array) -> None:
    values = np.empty(32, F)
    halves = scales.view(np.uint16)
    wide = np.empty(2, np.uint32)
    rounded = wide.view(F)
    for group in range(len(scales)):
        block = group // 4
        column = group % 4 * 8
        for i in range(32):
            values[i] = w[block * INT_GROUP + i // 8 * 32 + column + i % 8]
        scale, least = _fit(values)
        halves[2 * group], halves[2 * group + 1] = narrow(least, halves), narrow(scale, halves)
        wide[0] = np.uint32(halves[2 * group]) << 16
        wide[1] = np.uint32(halves[2 * group + 1]) << 16
        least = rounded[0]
        inverse = F(1) / rounded[1]
        for i in range(32):
            values[i] = _code(values[i], least, inverse)
        for i in range(8):
            word = values[i] + F(16) * values[8 + i] + F(256) * values[16 + i] + F(4096) * values[24 + i]
            words[block * 32 + column + i] = np.int32(word)


@kernel(parallel=True)
def to_int4(w: Array, codes: Array, scales: Array) -> None:
    words = codes.view(np.uint16)
    for row in prange(len(w)):
        _int4_row(w[row], words[row], scales[row])
