"""Attention over the paged cache: grouped queries, windows and sinks. MLA is the case of one wide key head.

A page of keys is stored turned, [width, BLOCK], so that one vector holds a column of 16 keys and no sum has to cross
lanes. MLA's latents are its values too, so they stay [BLOCK, width].
"""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.dispatch import dots
from shards.backends.cpu.codegen.gemm_tile import TILE_TOKENS
from shards.backends.cpu.codegen.intrinsics import (
    BLEND_COLUMNS,
    BLEND_ROWS,
    exp,
    fetch,
    largest,
    narrow,
    take,
    weighted_sum,
)
from shards.backends.cpu.jit import kernel
from shards.protocol.messages import BLOCK

Array = np.ndarray
F = np.float32
STRETCH = 128  # keys per round of the running softmax. Rounds start at multiples of it, whatever the batch.
QUERY_ROWS = 48  # (token, head) pairs that share one pass over the keys
MASKED = F(-1e30)


@kernel()
def rotate(x: Array, width: int, first: int, cos: Array, sin: Array, interleaved: bool) -> None:
    """Rotary embedding, in place, from column `first` of each `width`-wide head. cos, sin: [T, pairs]."""
    pairs = cos.shape[1]
    for token in range(len(x)):
        c = cos[token]
        s = sin[token]
        for head in range(first, x.shape[1], width):
            low = x[token, head:]
            high = x[token, head + pairs :]
            if interleaved:
                for i in range(pairs):
                    a = low[2 * i]
                    b = low[2 * i + 1]
                    low[2 * i] = a * c[i] - b * s[i]
                    low[2 * i + 1] = b * c[i] + a * s[i]
            else:
                for i in range(pairs):
                    a = low[i]
                    b = high[i]
                    low[i] = a * c[i] - b * s[i]
                    high[i] = b * c[i] + a * s[i]


@kernel()
def store(cache: Array, x: Array, pages: Array, positions: Array, transposed: bool) -> None:
    """cache: [pages, heads, BLOCK, width], though a turned page holds [width, BLOCK]; x: [T, heads * width]."""
    heads = cache.shape[1]
    width = cache.shape[3]
    columns = cache.reshape(len(cache), heads, width, BLOCK)
    for token in range(len(x)):
        page = pages[token]
        row = positions[token] % BLOCK
        for head in range(heads):
            source = x[token, head * width :]
            if transposed:
                for i in range(width):
                    columns[page, head, i, row] = narrow(source[i], cache)
            else:
                for i in range(width):
                    cache[page, head, row, i] = narrow(source[i], cache)


@kernel()
def _softmax_update(scores: Array, low: int, high: int, peak: np.float32) -> tuple[np.float32, np.float32]:
    """Turns scores[low:high] into exp(score - new peak), and the rest into 0. Returns that peak and their sum."""
    low = min(max(low, 0), STRETCH)
    high = min(max(high, 0), STRETCH)
    for i in range(low):
        scores[i] = MASKED
    for i in range(high, STRETCH):
        scores[i] = MASKED
    peak = max(peak, largest(scores))
    total = F(0)
    for i in range(STRETCH):
        weight = F(0) if scores[i] == MASKED else exp(scores[i] - peak)
        scores[i] = weight
        total += weight
    return peak, total


@kernel()
def _tile(
    q: Array, ends: Array, keys: Array, values: Array, head: int, table: Array, window: int, peaks: Array,
    totals: Array, scores: Array, out: Array, latent: int,
) -> None:  # fmt: skip
    """Row r of q attends to the positions before ends[r]. out, peaks and totals carry its running softmax."""
    rows, width = q.shape
    index = np.arange(rows)
    none = np.empty((0, 0), F)
    size = BLOCK * width
    key_rows = np.arange(0, size, BLOCK)
    value_columns = np.arange(0, out.shape[1], BLEND_COLUMNS)
    places = np.empty(STRETCH // BLOCK, np.int64)
    value_rows = np.empty(STRETCH, np.int64)
    first = max(0, ends[0] - window) // BLOCK * BLOCK
    end = ends[rows - 1]
    for start in range(first // STRETCH * STRETCH, end, STRETCH):
        low = max(start, first)
        high = min(start + STRETCH, end)
        count = -(-(high - low) // BLOCK)
        for page in range(count):
            places[page] = (table[low // BLOCK + page] * keys.shape[1] + head) * size
            for i in range(BLOCK):
                value_rows[page * BLOCK + i] = places[page] + i * width
        if latent:
            for at in range(low, high, BLOCK):
                block = keys[table[at // BLOCK], head, : min(BLOCK, end - at)]
                for row in range(0, rows, TILE_TOKENS):
                    own = index[row : row + TILE_TOKENS]
                    dots(latent, block, none, 0, q, own, scores[row:, at - start :], (0, 1))
        else:
            for page in range(count):  # pages are too short for the CPU to see them coming
                fetch(values, places[page], size)
            for row in range(0, rows, BLEND_ROWS):
                weighted_sum(
                    q[row : row + BLEND_ROWS], keys, key_rows, places[:count], scores[row:, low - start :], False
                )
            for at in range(high, min(high + STRETCH, end), BLOCK):
                fetch(keys, (table[at // BLOCK] * keys.shape[1] + head) * size, size)
        for row in range(rows):
            peak, total = _softmax_update(scores[row], ends[row] - window - start, ends[row] - start, peaks[row])
            rescale = exp(peaks[row] - peak)
            peaks[row] = peak
            totals[row] = totals[row] * rescale + total
            for i in range(out.shape[1]):
                out[row, i] *= rescale
        for row in range(0, rows, BLEND_ROWS):
            weights = scores[row : min(row + BLEND_ROWS, rows), low - start :]
            weighted_sum(weights, values, value_rows[: high - low], value_columns, out[row:], True)


@kernel()
def _tasks(
    q: Array, keys: Array, values: Array, tables: Array, starts: Array, positions: Array, window: int, scale: float,
    sinks: Array, out: Array, tasks: Array, counter: Array, latent: int,
) -> None:  # fmt: skip
    kv_heads = keys.shape[1]
    width = keys.shape[3]
    value_width = out.shape[2]
    group = out.shape[1] // kv_heads
    queries = np.empty((QUERY_ROWS, width), F)
    sums = np.empty((QUERY_ROWS, value_width), F)
    scores = np.empty((QUERY_ROWS, STRETCH), F)
    ends = np.empty(QUERY_ROWS, np.int64)
    peaks = np.empty(QUERY_ROWS, F)
    totals = np.empty(QUERY_ROWS, F)
    while True:
        task = take(counter)
        if task >= len(tasks) * kv_heads:
            return
        kv_head = task // len(tasks)
        request = tasks[task % len(tasks), 0]
        first = tasks[task % len(tasks), 1]
        rows = min(QUERY_ROWS, starts[request + 1] * group - first)
        for row in range(rows):
            token = (first + row) // group
            head = kv_head * group + (first + row) % group
            ends[row] = positions[token] + 1
            peaks[row], totals[row] = (sinks[head], F(1)) if len(sinks) else (MASKED, F(0))
            source = q[token, head * width :]
            for i in range(width):
                queries[row, i] = source[i] * F(scale)
            for i in range(value_width):
                sums[row, i] = 0
        _tile(queries[:rows], ends, keys, values, kv_head, tables[request], window, peaks, totals, scores, sums, latent)
        for row in range(rows):
            target = out[(first + row) // group, kv_head * group + (first + row) % group]
            for i in range(value_width):
                target[i] = sums[row, i] / totals[row]


@kernel(parallel=True)
def attend(
    q: Array, keys: Array, values: Array, value_width: int, tables: Array, starts: Array, positions: Array,
    window: int, scale: float, sinks: Array, threads: int, latent: int,
) -> Array:  # fmt: skip
    """q: [T, heads * width] -> [T, heads * value_width]. The tokens' own keys are stored already.

    `latent` is the tile loop for MLA's latents, or 0 where the keys are turned.
    """
    heads = q.shape[1] // keys.shape[3]
    group = heads // keys.shape[1]
    out = np.empty((len(q), heads, value_width), F)
    tasks = np.empty((len(tables) + len(q) * group // QUERY_ROWS, 2), np.int64)
    count = 0
    for request in range(len(tables)):
        for first in range(starts[request] * group, starts[request + 1] * group, QUERY_ROWS):
            tasks[count, 0] = request
            tasks[count, 1] = first
            count += 1
    counter = np.zeros(1, np.int64)
    listed = tasks[:count]
    reach = window if window else 1 << 40
    for _ in prange(threads):
        _tasks(q, keys, values, tables, starts, positions, reach, scale, sinks, out, listed, counter, latent)
    return out.reshape(len(q), heads * value_width)


@kernel(parallel=True)
def absorb(q: Array, up: Array, nope: int) -> Array:
    """MLA: moves queries [T, heads, nope + rope] into the latent's space. up: [heads, nope + value, rank]."""
    tokens, heads, width = q.shape
    rank = up.shape[2]
    out = np.zeros((tokens, heads, rank + width - nope), F)
    rows = np.arange(0, nope * rank, rank)
    columns = np.arange(0, rank, BLEND_COLUMNS)
    for head in prange(heads):
        for token in range(0, tokens, BLEND_ROWS):
            weighted_sum(q[token : token + BLEND_ROWS, head], up[head], rows, columns, out[token:, head], False)
        for token in range(tokens):
            for i in range(width - nope):
                out[token, head, rank + i] = q[token, head, nope + i]
    return out.reshape(tokens, heads * out.shape[2])


@kernel(parallel=True)
def expand(latent: Array, up: Array, nope: int, loop: int) -> Array:
    """MLA: turns attended latents [T, heads, rank] into values [T, heads * value]."""
    tokens, heads, _ = latent.shape
    out = np.empty((tokens, heads, up.shape[1] - nope), F)
    index = np.arange(tokens)
    none = np.empty((0, 0), F)
    for head in prange(heads):
        for token in range(0, tokens, TILE_TOKENS):
            own = index[token : token + TILE_TOKENS]
            dots(loop, up[head, nope:], none, 0, latent[:, head], own, out[token:, head], (0, 1))
    return out.reshape(tokens, heads * out.shape[2])
