"""Grouped GEMM of float32 activations with stored weights, over threads. A linear layer is the case of one expert.

A task is a block of one expert's weight rows, for all of that expert's tokens. The block stays in the CPU's cache while
the microkernel passes over it, once for each tile of tokens.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen import integer_activations
from shards.backends.cpu.codegen.dispatch import microkernel_address, run_microkernel
from shards.backends.cpu.codegen.emitter import FORMATS
from shards.backends.cpu.codegen.gemm_tile import LONG_ROW_BYTES, TILE_TOKENS
from shards.backends.cpu.codegen.grouped_format import GroupedFormat
from shards.backends.cpu.codegen.panel_tile import PANEL_ROWS
from shards.backends.cpu.jit import LANES, USE_BFLOAT16_DOT, cdiv, kernel
from shards.backends.cpu.work_stealing import claim, share_out

Array = np.ndarray
f32 = np.float32
TASK_BYTES = 192 << 10  # of weights: they stay in the L2 cache for all passes
# Where weights are read once: small, so that the threads end together, but a page for each stream of prefetches.
SINGLE_PASS_TASK_BYTES = 32 << 10
ROW_MULTIPLE = 12  # of the height of every floating-point register tile
SINGLE_PASS_ROW_MULTIPLE = 4  # of those for the fewest tokens
NO_SCALES = np.empty((1, 0, 0), np.float32)
IN_ORDER = np.empty((0, 0, 0), np.int32)


class Matrix(NamedTuple):
    """[experts, rows, columns]; a plain matrix is one expert. Its Numba type is the same whatever its format."""

    microkernel: int  # an address
    layout: int  # in which the microkernel reads activations
    by_panels: bool  # whether it takes any number of tokens at once
    codes: Array  # bytes [experts, rows, ...]
    scales: Array  # likewise, or empty
    group: int  # columns for each scale; by panels, for each sum
    bias: Array  # float32 [experts, rows], or empty
    threads: int
    order: Array  # [experts, parts, columns]: the column of x that each code meets, or empty where they are in order
    parts: Array  # [parts + 1]: the bounds of the rows that share an order


def _bytes_by_expert(array: Array) -> Array:
    return (array if array.ndim == 3 else array[None]).view(np.uint8)


def layout_for(codes: Array, exact: bool) -> int:
    """The fastest activation layout for these weights. `exact` keeps activations in float32."""
    if FORMATS[str(codes.dtype)] != "bfloat16" or codes.shape[-1] % 32:
        return layouts.FLOAT32
    return layouts.BFLOAT16 if USE_BFLOAT16_DOT and not exact else layouts.DEINTERLEAVED


def matrix(codes: Array, bias: Array, threads: int, exact: bool = False) -> Matrix:
    """Unquantised weights, whose dtype names their format."""
    return _matrix(FORMATS[str(codes.dtype)], layout_for(codes, exact), codes, NO_SCALES, 0, bias, threads)


def grouped_matrix(
    format: GroupedFormat, codes: Array, scales: Array, group: int, bias: Array, threads: int, exact: bool = False
) -> Matrix:
    """Quantised weights, with codes and scales as bytes. `exact` keeps activations in float32."""
    if not exact:
        format = format.in_spans(group, columns=codes.shape[-1] * 8 // format.bits)
    weights = _matrix(format.name, _grouped_layout(format), codes, scales, format.span or group, bias, threads)
    return weights._replace(by_panels=format.span > 0)


def _grouped_layout(format: GroupedFormat) -> int:
    if not format.span:
        return layouts.FLOAT32
    if format.codes == "e4m3":
        return layouts.BFLOAT16
    if format.codes == "int4":
        return layouts.INT16_FOR_INT4
    return layouts.INT16_FOR_BYTES if format.bits == 8 else layouts.INT16_FOR_NIBBLES


def _matrix(format: str, layout: int, codes: Array, scales: Array, group: int, bias: Array, threads: int) -> Matrix:
    return Matrix(
        microkernel=microkernel_address(format, layout),
        layout=layout,
        by_panels=False,
        codes=_bytes_by_expert(codes),
        scales=_bytes_by_expert(scales),
        group=group,
        bias=bias,
        threads=threads,
        order=IN_ORDER,
        parts=np.array([0, codes.shape[-2]]),
    )


@kernel()
def _reorder(order: Array, x: Array, index: Array, bounds: Array) -> Array:
    """[parts * len(index), columns]: each token's columns in the order of each part of its expert."""
    experts, parts, columns = order.shape
    out = np.empty((parts * len(index), columns), f32)
    for expert in range(experts):
        for part in range(parts):
            sources = order[expert, part]
            for token in range(bounds[expert], bounds[expert + 1]):
                values = x[index[token]]
                target = out[part * len(index) + token]
                for column in range(columns):
                    target[column] = values[np.uint32(sources[column])]
    return out


@kernel(inline=True, borrows=True)
def _run_task(
    m: Matrix, expert: int, first: int, end: int, rows_ahead: int, x: Array, index: Array, bounds: Array, out: Array
) -> None:
    """Weight rows first:end of one expert, for all of its tokens."""
    block = m.codes[expert, first:end]
    scales = m.scales[min(expert, len(m.scales) - 1), first:end]
    token = bounds[expert]
    stop = bounds[expert + 1]
    num_passes = 1 if m.by_panels else cdiv(stop - token, TILE_TOKENS)
    for pass_index in range(num_passes):
        count = cdiv(stop - token, num_passes - pass_index)  # even tiles: a tile of one token would waste registers
        tokens = index[token : token + count]
        target = out[token : token + count, first:end]
        run_microkernel(m.microkernel, block, scales, m.group, x, tokens, target, (pass_index, num_passes, rows_ahead))
        token += count
    if m.bias.size:
        for token in range(bounds[expert], stop):
            results = out[token, first:end]
            for row in range(len(results)):
                results[row] += m.bias[expert, first + row]


@kernel(borrows=True)
def _run_thread(
    m: Matrix,
    x: Array,  # packed activations
    index: Array,  # for each part in turn, the rows of x
    bounds: Array,
    out: Array,
    active: Array,  # the experts that have tokens
    task_rows: int,
    shares: Array,
    thread: int,
) -> None:
    """A thread's own share of the tasks is contiguous in memory."""
    rows = m.codes.shape[1]
    tasks_per_expert = cdiv(rows, task_rows)
    while True:
        task, end = claim(shares, thread)
        if task < 0:
            return
        expert = active[task // tasks_per_expert]
        row = task % tasks_per_expert * task_rows
        following = min(task + 1, end - 1)
        next_expert = active[following // tasks_per_expert]
        rows_ahead = (next_expert - expert) * rows + following % tasks_per_expert * task_rows - row
        for part in range(len(m.parts) - 1):
            low = max(row, m.parts[part])
            high = min(row + task_rows, m.parts[part + 1])
            if low < high:
                _run_task(m, expert, low, high, rows_ahead, x, index[part * len(out) :], bounds, out)


@kernel(parallel=True)
def grouped_gemm(m: Matrix, x: Array, index: Array, bounds: Array) -> Array:
    """out[i] = m[e] @ x[index[i]] + bias[e], for i in bounds[e]:bounds[e + 1]."""
    # A prange cannot capture a tuple that holds arrays.
    microkernel, layout, by_panels, codes, scales, group, bias, threads, order, parts = m
    experts, rows, row_bytes = codes.shape
    out = np.empty((len(index), rows), f32)
    is_int16 = layouts.is_int16(layout)
    ordered = _reorder(order, x, index, bounds) if order.size else x
    packed = integer_activations.pack(ordered, layout, group, threads) if is_int16 else layouts.pack(ordered, layout)
    x_rows = np.arange(len(packed)) if order.size else index

    candidates = np.empty(experts, np.int64)
    num_active = 0
    for expert in range(experts):
        candidates[num_active] = expert
        num_active += bounds[expert + 1] > bounds[expert]
    active = candidates[:num_active]

    single_pass = len(x) <= TILE_TOKENS or len(index) <= num_active * 2
    task_bytes = SINGLE_PASS_TASK_BYTES if single_pass or by_panels else TASK_BYTES
    if layout == layouts.BFLOAT16 and row_bytes > LONG_ROW_BYTES and not (single_pass or by_panels):
        task_bytes = 2 * max(TASK_BYTES, ROW_MULTIPLE * row_bytes)  # each task reads all tokens again, from L3
    max_rows = cdiv(rows * num_active, 2 * threads)  # few enough for every thread to get work
    multiple = SINGLE_PASS_ROW_MULTIPLE if single_pass else ROW_MULTIPLE
    if by_panels:
        multiple = LANES if single_pass else PANEL_ROWS
    task_rows = max(1, min(task_bytes // row_bytes, max_rows) // multiple) * multiple
    shares = share_out(num_active * cdiv(rows, task_rows), threads)
    for thread in prange(threads):
        weights = Matrix(microkernel, layout, by_panels, codes, scales, group, bias, threads, order, parts)
        _run_thread(weights, packed, x_rows, bounds, out, active, task_rows, shares, np.int64(thread))
    return out


@kernel()
def linear(m: Matrix, x: Array) -> Array:
    """[T, columns] -> [T, rows], with m as one expert that every token chose."""
    return grouped_gemm(m, x, np.arange(len(x)), np.array([0, len(x)]))
