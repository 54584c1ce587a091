"""Weight-only quantisation as weights are loaded. `Int8Weight` and `Int4Weight` describe the formats."""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import downcast
from shards.backends.cpu.jit import kernel

Array = np.ndarray
f32 = np.float32
INT_GROUP = 128  # columns that share a scale in int8, and that are interleaved in int4
FIT_ROUNDS = 4  # of least squares


@kernel(parallel=True)
def to_int8(w: Array, codes: Array, scales: Array) -> None:
    """w, codes: [rows, columns]; scales: [rows, columns / 128]."""
    for row in prange(len(w)):
        for group in range(scales.shape[1]):
            values = w[row, group * INT_GROUP :]
            out = codes[row, group * INT_GROUP :]
            absmax = f32(1e-30)
            for i in range(INT_GROUP):
                absmax = max(absmax, abs(values[i]))
            scales[row, group] = absmax / f32(127)
            for i in range(INT_GROUP):
                out[i] = np.int32(np.rint(values[i] * (f32(127) / absmax)))


@kernel(inline=True)
def _int4_code(value: np.float32, offset: np.float32, inverse: np.float32) -> np.float32:
    return min(max(np.rint((value - offset) * inverse), f32(0)), f32(15))


@kernel()
def _fit_int4(values: Array) -> tuple[np.float32, np.float32]:
    """A group's scale and offset. Starts from min-max, then alternates rounding with a least-squares fit."""
    offset = values[0]
    maximum = values[0]
    total = f32(0)
    count = f32(len(values))
    for value in values:
        offset = min(offset, value)
        maximum = max(maximum, value)
        total = total + value
    scale = max((maximum - offset) / f32(15), f32(1e-30))
    for _ in range(FIT_ROUNDS):
        codes = f32(0)
        squares = f32(0)
        products = f32(0)
        inverse = f32(1) / scale
        for i in range(len(values)):
            code = _int4_code(values[i], offset, inverse)
            codes = codes + code
            squares = squares + code * code
            products = products + code * values[i]
        if count * squares > codes * codes:
            scale = max((count * products - codes * total) / (count * squares - codes * codes), f32(1e-30))
            offset = (total - scale * codes) / count
    return scale, offset


@kernel()
def _int4_row(w: Array, words: Array, scales: Array) -> None:
    values = np.empty(32, f32)
    bfloats = scales.view(np.uint16)
    rounded_bits = np.empty(2, np.uint32)
    rounded = rounded_bits.view(f32)
    for group in range(len(scales)):
        block = group // 4
        column = group % 4 * 8
        for i in range(32):
            values[i] = w[block * INT_GROUP + i // 8 * 32 + column + i % 8]
        scale, offset = _fit_int4(values)
        bfloats[2 * group] = downcast(offset, bfloats)
        bfloats[2 * group + 1] = downcast(scale, bfloats)
        # The codes are chosen for the scale and offset as they are stored.
        rounded_bits[0] = np.uint32(bfloats[2 * group]) << 16
        rounded_bits[1] = np.uint32(bfloats[2 * group + 1]) << 16
        offset = rounded[0]
        inverse = f32(1) / rounded[1]
        for i in range(32):
            values[i] = _int4_code(values[i], offset, inverse)
        for i in range(8):
            word = values[i] + f32(16) * values[8 + i] + f32(256) * values[16 + i] + f32(4096) * values[24 + i]
            words[block * 32 + column + i] = np.int32(word)


@kernel(parallel=True)
def to_int4(w: Array, codes: Array, scales: Array) -> None:
    """w: [rows, columns]; codes: bytes [rows, columns / 2]; scales: int32 [rows, columns / 32]."""
    words = codes.view(np.uint16)
    for row in prange(len(w)):
        _int4_row(w[row], words[row], scales[row])
