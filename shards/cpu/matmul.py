"""Matrix products of float32 tokens with stored weights: one matrix, or each token's experts."""

from typing import Any

import numpy as np
from numba import prange
from numba.extending import overload

from shards.cpu.dots import TILE_TOKENS, dots
from shards.cpu.jit import kernel
from shards.cpu.simd import narrow, take

Array = np.ndarray
F = np.float32
TASK_BYTES = 192 << 10  # of weights: they stay in the L2 cache while all their tokens pass
ROW_MULTIPLE = 12  # of every tile height


@kernel()
def _as_bfloat16(x: Array) -> tuple[Array, Array]:
    out = np.empty(x.shape, np.uint16)
    for token in range(len(x)):
        for i in range(x.shape[1]):
            out[token, i] = narrow(x[token, i], out)
    return out, np.empty(0, F)


@kernel()
def _as_int16(x: Array) -> tuple[Array, Array]:
    """Each token's largest value becomes 32,767. Also returns what to multiply its results by."""
    out, factors, bits = np.empty(x.shape, np.int16), np.empty(len(x), F), x.view(np.int32)
    peaks = factors.view(np.int32)  # magnitudes order like their bits, and a maximum of integers vectorises
    for token in range(len(x)):
        peak = np.int32(0x0D000000)  # about 4e-31, so that a row of zeros divides
        for i in range(x.shape[1]):
            peak = max(peak, np.int32(bits[token, i] & 0x7FFFFFFF))
        peaks[token] = peak
        factors[token] /= F(32767)
        scale = F(1) / factors[token]
        for i in range(x.shape[1]):
            out[token, i] = np.int32(np.rint(x[token, i] * scale))
    return out, factors


def _convert(x: Array, like: Array) -> tuple[Array, Array]:
    raise NotImplementedError  # only kernels call it, and they get the version below


@overload(_convert, strict=False)
def _convert_by_type(x: Any, like: Any) -> Any:
    if str(like.dtype) == "float32":
        return lambda x, like: (x, like)
    convert = _as_bfloat16 if str(like.dtype) == "uint16" else _as_int16
    return lambda x, like: convert(x)


@kernel()
def _tasks(
    w: Array, scales: Array, group: int, bias: Array, x: Array, factors: Array, index: Array, bounds: Array,
    out: Array, active: Array, height: int, counter: Array,
) -> None:  # fmt: skip
    rows = w.shape[1]
    pieces = -(-rows // height)
    while True:
        task = take(counter)
        if task >= len(active) * pieces:
            return
        expert, first = active[task // pieces], task % pieces * height
        end = min(first + height, rows)
        block, block_scales = w[expert, first:end], scales[min(expert, len(scales) - 1), first:end]
        token, stop = bounds[expert], bounds[expert + 1]
        for tiles in range(-(-(stop - token) // TILE_TOKENS), 0, -1):
            count = -(-(stop - token) // tiles)  # even tiles: a last one of a single token would waste the registers
            dots(block, block_scales, group, x, index[token : token + count], out[token : token + count, first:end])
            token += count
        for token in range(bounds[expert], stop if factors.size or bias.size else 0):
            results = out[token, first:end]
            if factors.size:
                for row in range(len(results)):
                    results[row] *= factors[index[token]]
            if bias.size:
                for row in range(len(results)):
                    results[row] += bias[expert, first + row]


@kernel(parallel=True)
def grouped(
    w: Array, scales: Array, group: int, bias: Array, like: Array, threads: int, x: Array, index: Array, bounds: Array
) -> Array:
    """out[i] = w[e] @ x[index[i]] + bias[e], for i in bounds[e]:bounds[e + 1]. w: [experts, rows, columns].

    The tokens are first converted to the dtype of `like`, an empty array.
    """
    out, (tokens, factors) = np.empty((len(index), w.shape[1]), F), _convert(x, like)
    active, count = np.empty(len(w), np.int64), 0
    for expert in range(len(w)):
        active[count] = expert
        count += bounds[expert + 1] > bounds[expert]
    shared = -(-w.shape[1] * count // (2 * threads))  # low enough for every thread to get work
    height = max(1, min(TASK_BYTES // w.strides[1], shared) // ROW_MULTIPLE) * ROW_MULTIPLE
    counter, chosen = np.zeros(1, np.int64), active[:count]
    for _ in prange(threads):
        _tasks(w, scales, group, bias, tokens, factors, index, bounds, out, chosen, height, counter)
    return out


@kernel()
def linear(w: Array, scales: Array, group: int, bias: Array, like: Array, threads: int, x: Array) -> Array:
    """[T, columns] -> [T, rows], with w as one expert that every token chose."""
    return grouped(w, scales, group, bias, like, threads, x, np.arange(len(x)), np.array([0, len(x)]))
