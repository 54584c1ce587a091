"""Matrix products of float32 tokens with stored weights: one matrix, or each token's experts."""

import numpy as np
from numba import prange

from shards.cpu.jit import kernel
from shards.cpu.simd import TILE_TOKENS, dots, take

Array = np.ndarray
TASK_BYTES = 192 << 10  # of weights: they stay in the L2 cache while all their tokens pass
ROW_MULTIPLE = 12  # of every tile height


@kernel()
def _tasks(
    w: Array, scales: Array, group: int, bias: Array, x: Array, index: Array, bounds: Array, out: Array,
    active: Array, height: int, counter: Array,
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
        if bias.size:
            for token in range(bounds[expert], stop):
                for row in range(first, end):
                    out[token, row] += bias[expert, row]


@kernel(parallel=True)
def grouped(
    w: Array, scales: Array, group: int, bias: Array, x: Array, index: Array, bounds: Array, threads: int
) -> Array:
    """out[i] = w[e] @ x[index[i]] + bias[e], for i in bounds[e]:bounds[e + 1]. w: [experts, rows, columns]."""
    out = np.empty((len(index), w.shape[1]), np.float32)
    active, count = np.empty(len(w), np.int64), 0
    for expert in range(len(w)):
        active[count] = expert
        count += bounds[expert + 1] > bounds[expert]
    shared = -(-w.shape[1] * count // (2 * threads))  # low enough for every thread to get work
    height = max(1, min(TASK_BYTES // w.strides[1], shared) // ROW_MULTIPLE) * ROW_MULTIPLE
    counter, chosen = np.zeros(1, np.int64), active[:count]
    for _ in prange(threads):
        _tasks(w, scales, group, bias, x, index, bounds, out, chosen, height, counter)
    return out


@kernel()
def linear(w: Array, scales: Array, group: int, bias: Array, x: Array, threads: int) -> Array:
    """[T, columns] -> [T, rows], with w as one expert that every token chose."""
    return grouped(w, scales, group, bias, x, np.arange(len(x)), np.array([0, len(x)]), threads)
