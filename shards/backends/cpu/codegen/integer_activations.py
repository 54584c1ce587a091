"""Rounds each token to int16, for `integer_tile`.

A packed token has its int16 values, a float32 sum of each span of them, and its float32 scale.
For SDOT each four values lie as their four low bytes, then their four high bytes: see `integer_dot`.
"""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.jit import MIN_PARALLEL_SIZE, USE_SDOT, cdiv, kernel

Array = np.ndarray
f32 = np.float32
LARGEST = 127 * 256 + 127 if USE_SDOT else 32767  # SDOT's two bytes are both signed


@kernel(inline=True)
def _int16_scale(x: Array) -> np.float32:
    """Dynamic per-token quantisation: the largest magnitude becomes LARGEST."""
    bits = x.view(np.int32)
    absmax = np.int32(0x0D000000)  # about 4e-31, so that a row of zeros causes no division by zero
    for i in range(len(x)):  # magnitudes order like their bits, and a maximum of integers vectorises
        absmax = max(absmax, np.int32(bits[i] & 0x7FFFFFFF))
    return np.int32(absmax).view(f32) / f32(LARGEST)


@kernel(inline=True)
def _transpose_blocks(source: Array, target: Array, rows: int, columns: int) -> None:
    """Of each run of rows * columns elements. With constant sizes this compiles to shuffles."""
    for block in range(len(source) // (rows * columns)):
        first = block * rows * columns
        for column in range(columns):
            for row in range(rows):
                target[np.uint64(first + column * rows + row)] = source[np.uint64(first + row * columns + column)]


@kernel(inline=True)
def _sum_runs(values: Array, sums: Array, length: int) -> None:
    for run in range(len(values) // length):
        total = np.int32(0)
        for i in range(length):
            total = np.int32(total + values[np.uint64(run * length + i)])
        sums[run] = total


@kernel(inline=True)
def _split_into_bytes(values: Array, out: Array) -> None:
    """value = low + 256 * high"""
    for four in range(len(values) // 4):
        for i in range(4):
            value = values[np.uint64(4 * four + i)]
            out[np.uint64(8 * four + i)] = value & 255
            out[np.uint64(8 * four + 4 + i)] = (value + 128) >> 8


@kernel()
def _pack_rows(x: Array, layout: int, span: int, out: Array) -> None:
    columns = x.shape[1]
    rounded = np.empty(columns, np.int16)
    for token in range(len(x)):
        row = x[token]
        scale = _int16_scale(row)
        inverse = f32(1) / scale
        for i in range(columns):
            rounded[i] = np.int32(np.rint(row[i] * inverse))

        # Two columns are neighbours here if their codes lie 16 bits apart in a word of weights.
        values = out[token, : 2 * columns].view(np.int16)
        if layout == layouts.INT16_FOR_BYTES:
            _transpose_blocks(rounded, values, 2, 2)
        elif layout == layouts.INT16_FOR_NIBBLES:
            _transpose_blocks(rounded, values, 2, 4)
        else:
            _transpose_blocks(rounded.view(np.int32), values.view(np.int32), 4, 16)

        sums = out[token, 2 * columns :].view(f32)
        if span == 16:
            _sum_runs(values, sums, 16)
        elif span == 32:
            _sum_runs(values, sums, 32)
        else:
            _sum_runs(values, sums, span)
        sums[columns // span] = scale

        if USE_SDOT:  # once more, so that neighbours are the columns whose codes lie 8 bits apart
            if layout == layouts.INT16_FOR_BYTES:
                _transpose_blocks(values, rounded, 2, 2)
            else:
                _transpose_blocks(values, rounded, 2, 4)
            _split_into_bytes(rounded, out[token])


@kernel(parallel=True)
def pack(x: Array, layout: int, span: int, threads: int) -> Array:
    """float32 [T, columns] -> bytes [T, row_bytes]"""
    count, columns = x.shape
    lines = cdiv(2 * columns + 4 * (columns // span + 1), 64) | 1  # odd, so that tokens fall into different cache sets
    out = layouts.aligned(count * lines * 64).reshape(count, lines * 64)
    if x.size < MIN_PARALLEL_SIZE:
        _pack_rows(x, layout, span, out)
    else:
        for thread in prange(threads):
            first = count * np.int64(thread) // threads
            end = count * (np.int64(thread) + 1) // threads
            _pack_rows(x[first:end], layout, span, out[first:end])
    return out
