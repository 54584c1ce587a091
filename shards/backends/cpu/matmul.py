"""Matrix products of float32 tokens with stored weights: one matrix, or each token's experts."""

from typing import NamedTuple

import numpy as np
from numba import prange

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.dispatch import dots, tile_loop
from shards.backends.cpu.codegen.emitter import FORMATS
from shards.backends.cpu.codegen.gemm_tile import TILE_TOKENS
from shards.backends.cpu.codegen.intrinsics import take
from shards.backends.cpu.jit import BFLOAT_PAIRS, kernel

Array = np.ndarray
F = np.float32
TASK_BYTES = 192 << 10  # of weights: they stay in the L2 cache while all their tokens pass
STREAMED_BYTES = 48 << 10  # where one pass serves all tokens: small, so that the threads end together
ROW_MULTIPLE = 12  # of every tile height


class Matrix(NamedTuple):
    """[experts, rows, columns]; a plain matrix is one expert. Its type is the same whatever its format."""

    loop: int  # the address of its tile loop
    form: int  # of the tokens
    codes: Array  # bytes [experts, rows, ...]
    scales: Array  # likewise, or empty
    group: int  # columns for each scale
    bias: Array  # float32 [experts, rows], or empty
    threads: int


def matrix(codes: Array, scales: Array, group: int, bias: Array, threads: int, exact: bool = False) -> Matrix:
    """The dtype of `codes` names their format. `exact` keeps the tokens in float32, where bfloat16 would be faster."""
    format = FORMATS[str(codes.dtype)]
    form = layouts.FLOAT32
    if format in ("int8", "int4"):
        form = layouts.INT16
    elif format == "bfloat16" and codes.shape[-1] % 32 == 0:
        form = layouts.BFLOAT16 if BFLOAT_PAIRS and not exact else layouts.DEINTERLEAVED
    codes, scales = ((each if each.ndim == 3 else each[None]).view(np.uint8) for each in (codes, scales))
    return Matrix(tile_loop(format, form), form, codes, scales, group, bias, threads)


@kernel(inline=True)
def _task(
    m: Matrix, expert: int, first: int, end: int, x: Array, factors: Array, index: Array, bounds: Array, out: Array
) -> None:
    block = m.codes[expert, first:end]
    scales = m.scales[min(expert, len(m.scales) - 1), first:end]
    token = bounds[expert]
    stop = bounds[expert + 1]
    turns = -(-(stop - token) // TILE_TOKENS)
    for turn in range(turns):
        count = -(-(stop - token) // (turns - turn))  # even tiles: one of a single token would waste the registers
        own = index[token : token + count]
        place = out[token : token + count, first:end]
        dots(m.loop, block, scales, m.group, x, own, place, (turn, turns))
        token += count
    if m.form == layouts.INT16:
        for token in range(bounds[expert], stop):
            results = out[token, first:end]
            factor = factors[index[token]]
            for row in range(len(results)):
                results[row] *= factor
    if m.bias.size:
        for token in range(bounds[expert], stop):
            results = out[token, first:end]
            for row in range(len(results)):
                results[row] += m.bias[expert, first + row]


@kernel()
def _tasks(
    m: Matrix, x: Array, factors: Array, index: Array, bounds: Array, out: Array, active: Array, height: int,
    counters: Array, thread: int,
) -> None:  # fmt: skip
    """Each thread has a run of tasks, whose weights it reads front to back. Then it helps with the others' runs."""
    rows = m.codes.shape[1]
    threads = len(counters)
    pieces = -(-rows // height)
    for turn in range(threads):
        owner = (thread + turn) % threads
        first = len(active) * pieces * owner // threads
        end = len(active) * pieces * (owner + 1) // threads
        while first + counters[owner, 0] < end:  # a mere look at a finished run takes no cache line from the others
            task = first + take(counters[owner])
            if task >= end:
                break
            row = task % pieces * height
            _task(m, active[task // pieces], row, min(row + height, rows), x, factors, index, bounds, out)


@kernel(parallel=True)
def grouped(m: Matrix, x: Array, index: Array, bounds: Array) -> Array:
    """out[i] = m[e] @ x[index[i]] + bias[e], for i in bounds[e]:bounds[e + 1]."""
    loop, form, codes, scales, group, bias, threads = m  # a parallel loop cannot take a tuple that holds arrays
    experts, rows, row_bytes = codes.shape
    out = np.empty((len(index), rows), F)
    (tokens, factors) = layouts.convert(x, form)
    active = np.empty(experts, np.int64)
    count = 0
    for expert in range(experts):
        active[count] = expert
        count += bounds[expert + 1] > bounds[expert]
    size = STREAMED_BYTES if len(x) <= TILE_TOKENS or len(index) <= count * 2 else TASK_BYTES
    shared = -(-rows * count // (2 * threads))  # low enough for every thread to get work
    height = max(1, min(size // row_bytes, shared) // ROW_MULTIPLE) * ROW_MULTIPLE
    counters, chosen = np.zeros((threads, 16), np.int64), active[:count]  # each in a cache line of its own
    for thread in prange(threads):
        own = Matrix(loop, form, codes, scales, group, bias, threads)
        _tasks(own, tokens, factors, index, bounds, out, chosen, height, counters, np.int64(thread))
    return out


@kernel()
def linear(m: Matrix, x: Array) -> Array:
    """[T, columns] -> [T, rows], with m as one expert that every token chose."""
    return grouped(m, x, np.arange(len(x)), np.array([0, len(x)]))
