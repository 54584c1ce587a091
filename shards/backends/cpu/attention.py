"""Paged attention with an online softmax: grouped queries, sliding windows and sinks. MLA is one wide KV head.

A page of keys is stored transposed, [width, BLOCK], so that one vector holds a column of 16 keys and the scores need
no horizontal sums. MLA's latents are its values too, so they stay [BLOCK, width].
"""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.dispatch import run_microkernel
from shards.backends.cpu.codegen.gemm_tile import TILE_TOKENS
from shards.backends.cpu.codegen.intrinsics import (
    SUM_COLUMNS,
    SUM_ROWS,
    atomic_increment,
    downcast,
    exp,
    prefetch,
    row_max,
    weighted_sum,
)
from shards.backends.cpu.jit import cdiv, kernel
from shards.protocol.messages import BLOCK

Array = np.ndarray
f32 = np.float32
KEY_TILE = 128  # keys per step of the online softmax. Tiles start at its multiples, for batch invariance.
QUERY_TILE = 48  # (token, head) pairs that share one pass over the keys
MASKED = f32(-1e30)
NO_WINDOW = 1 << 40


@kernel()
def rotate(x: Array, width: int, first: int, cos: Array, sin: Array, interleaved: bool) -> None:
    """Rotary embedding, in place, from column `first` of each head. x: [T, heads * width]; cos, sin: [T, pairs]."""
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
    """Writes x [T, heads * width] into each token's page of the cache [pages, heads, BLOCK, width].

    A transposed page holds [width, BLOCK] in the same memory.
    """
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
                    columns[page, head, i, row] = downcast(source[i], cache)
            else:
                for i in range(width):
                    cache[page, head, row, i] = downcast(source[i], cache)


@kernel()
def softmax_update(scores: Array, low: int, high: int, old_max: np.float32) -> tuple[np.float32, np.float32]:
    """Turns scores[low:high] into exp(score - new max), and the rest into 0. Returns the new max and their sum."""
    low = min(max(low, 0), KEY_TILE)
    high = min(max(high, 0), KEY_TILE)
    for i in range(low):
        scores[i] = MASKED
    for i in range(high, KEY_TILE):
        scores[i] = MASKED
    new_max = max(old_max, row_max(scores))
    total = f32(0)
    for i in range(KEY_TILE):
        weight = f32(0) if scores[i] == MASKED else exp(scores[i] - new_max)
        scores[i] = weight
        total += weight
    return new_max, total


@kernel()
def _attend_tile(
    q: Array,  # [rows, width], scaled: queries of one request and one KV head
    ends: Array,  # [rows], ascending: row r attends to the positions before ends[r]
    keys: Array,
    values: Array,
    head: int,  # the KV head
    table: Array,  # the request's block table
    window: int,
    maxes: Array,  # [rows]: the online softmax's running maximum,
    sums: Array,  # [rows]: its running denominator,
    out: Array,  # [rows, value_width]: and its running numerator
    scores: Array,  # [rows, KEY_TILE]: scratch
    mla_kernel: int,
) -> None:
    """One tile of queries against all of its keys, a tile of keys at a time."""
    rows, width = q.shape
    index = np.arange(rows)
    no_scales = np.empty((0, 0), f32)
    page_size = BLOCK * width
    # These four are offsets in elements, as `weighted_sum` takes them.
    key_rows = np.arange(0, page_size, BLOCK)
    value_columns = np.arange(0, out.shape[1], SUM_COLUMNS)
    page_offsets = np.empty(KEY_TILE // BLOCK, np.int64)
    value_rows = np.empty(KEY_TILE, np.int64)
    first = max(0, ends[0] - window) // BLOCK * BLOCK
    end = ends[rows - 1]
    for start in range(first // KEY_TILE * KEY_TILE, end, KEY_TILE):
        low = max(start, first)
        high = min(start + KEY_TILE, end)
        num_pages = cdiv(high - low, BLOCK)
        for page in range(num_pages):
            page_offsets[page] = (table[low // BLOCK + page] * keys.shape[1] + head) * page_size
            for i in range(BLOCK):
                value_rows[page * BLOCK + i] = page_offsets[page] + i * width

        # scores = q @ K^T
        if mla_kernel:
            for position in range(low, high, BLOCK):
                latents = keys[table[position // BLOCK], head, : min(BLOCK, end - position)]
                for row in range(0, rows, TILE_TOKENS):
                    tile = index[row : row + TILE_TOKENS]
                    page_scores = scores[row:, position - start :]
                    run_microkernel(mla_kernel, latents, no_scales, 0, q, tile, page_scores, (0, 1))
        else:
            for page in range(num_pages):  # a page is too short for the hardware prefetcher
                prefetch(values, page_offsets[page], page_size)
            for row in range(0, rows, SUM_ROWS):
                queries = q[row : row + SUM_ROWS]
                weighted_sum(queries, keys, key_rows, page_offsets[:num_pages], scores[row:, low - start :], False)
            for position in range(high, min(high + KEY_TILE, end), BLOCK):
                prefetch(keys, (table[position // BLOCK] * keys.shape[1] + head) * page_size, page_size)

        for row in range(rows):
            new_max, total = softmax_update(scores[row], ends[row] - window - start, ends[row] - start, maxes[row])
            rescale = exp(maxes[row] - new_max)
            maxes[row] = new_max
            sums[row] = sums[row] * rescale + total
            for i in range(out.shape[1]):
                out[row, i] *= rescale

        # out += P @ V
        for row in range(0, rows, SUM_ROWS):
            weights = scores[row : min(row + SUM_ROWS, rows), low - start :]
            weighted_sum(weights, values, value_rows[: high - low], value_columns, out[row:], True)


@kernel()
def _run_thread(
    q: Array,
    keys: Array,
    values: Array,
    tables: Array,
    starts: Array,
    positions: Array,
    window: int,
    scale: float,
    sinks: Array,
    out: Array,  # [T, heads, value_width]
    tiles: Array,  # [n, 2]: each query tile's request, and its first row. Row r is token r // group.
    counter: Array,  # [1]: the tasks claimed by all threads
    mla_kernel: int,
) -> None:
    """Claims tasks until none is left. A task is one query tile for one KV head."""
    kv_heads = keys.shape[1]
    width = keys.shape[3]
    value_width = out.shape[2]
    group = out.shape[1] // kv_heads
    queries = np.empty((QUERY_TILE, width), f32)
    acc = np.empty((QUERY_TILE, value_width), f32)
    scores = np.empty((QUERY_TILE, KEY_TILE), f32)
    ends = np.empty(QUERY_TILE, np.int64)
    maxes = np.empty(QUERY_TILE, f32)
    sums = np.empty(QUERY_TILE, f32)
    while True:
        task = atomic_increment(counter)
        if task >= len(tiles) * kv_heads:
            return
        kv_head = task // len(tiles)
        request = tiles[task % len(tiles), 0]
        first = tiles[task % len(tiles), 1]
        rows = min(QUERY_TILE, starts[request + 1] * group - first)
        for row in range(rows):
            token = (first + row) // group
            head = kv_head * group + (first + row) % group
            ends[row] = positions[token] + 1
            if len(sinks):  # a sink is a first score that has no value
                maxes[row] = sinks[head]
                sums[row] = f32(1)
            else:
                maxes[row] = MASKED
                sums[row] = f32(0)
            source = q[token, head * width :]
            for i in range(width):
                queries[row, i] = source[i] * f32(scale)
            for i in range(value_width):
                acc[row, i] = 0
        table = tables[request]
        _attend_tile(queries[:rows], ends, keys, values, kv_head, table, window, maxes, sums, acc, scores, mla_kernel)
        for row in range(rows):
            target = out[(first + row) // group, kv_head * group + (first + row) % group]
            for i in range(value_width):
                target[i] = acc[row, i] / sums[row]


@kernel(parallel=True)
def attend(
    q: Array,  # [T, heads * width]
    keys: Array,  # [pages, kv_heads, BLOCK, width]. The tokens' own keys and values are stored already.
    values: Array,  # likewise
    value_width: int,  # the leading columns of `values` that count
    tables: Array,  # [S, pages]
    starts: Array,  # [S + 1]
    positions: Array,  # [T]
    window: int,  # 0: none
    scale: float,
    sinks: Array,  # [heads], or empty
    threads: int,
    mla_kernel: int,  # the microkernel's address for MLA's latents, or 0 where the key pages are transposed
) -> Array:
    """Returns [T, heads * value_width]."""
    heads = q.shape[1] // keys.shape[3]
    group = heads // keys.shape[1]
    out = np.empty((len(q), heads, value_width), f32)
    room = np.empty((len(tables) + len(q) * group // QUERY_TILE, 2), np.int64)
    count = 0
    for request in range(len(tables)):
        for first in range(starts[request] * group, starts[request + 1] * group, QUERY_TILE):
            room[count, 0] = request
            room[count, 1] = first
            count += 1
    counter = np.zeros(1, np.int64)
    tiles = room[:count]
    span = window if window else NO_WINDOW
    for _ in prange(threads):
        _run_thread(q, keys, values, tables, starts, positions, span, scale, sinks, out, tiles, counter, mla_kernel)
    return out.reshape(len(q), heads * value_width)


@kernel(parallel=True)
def absorb(q: Array, kv_up: Array, nope: int) -> Array:
    """MLA's weight absorption: queries [T, heads, nope + rope] -> [T, heads * (rank + rope)].

    kv_up: [heads, nope + value, rank].
    """
    tokens, heads, width = q.shape
    rank = kv_up.shape[2]
    out = np.zeros((tokens, heads, rank + width - nope), f32)
    rows = np.arange(0, nope * rank, rank)
    columns = np.arange(0, rank, SUM_COLUMNS)
    for head in prange(heads):
        for token in range(0, tokens, SUM_ROWS):
            weighted_sum(q[token : token + SUM_ROWS, head], kv_up[head], rows, columns, out[token:, head], False)
        for token in range(tokens):
            for i in range(width - nope):
                out[token, head, rank + i] = q[token, head, nope + i]
    return out.reshape(tokens, heads * out.shape[2])


@kernel(parallel=True)
def expand(latent: Array, kv_up: Array, nope: int, microkernel: int) -> Array:
    """MLA's value up-projection: attended latents [T, heads, rank] -> [T, heads * value]."""
    tokens, heads, _ = latent.shape
    out = np.empty((tokens, heads, kv_up.shape[1] - nope), f32)
    index = np.arange(tokens)
    no_scales = np.empty((0, 0), f32)
    for head in prange(heads):
        for token in range(0, tokens, TILE_TOKENS):
            tile = index[token : token + TILE_TOKENS]
            v_up = kv_up[head, nope:]
            run_microkernel(microkernel, v_up, no_scales, 0, latent[:, head], tile, out[token:, head], (0, 1))
    return out.reshape(tokens, heads * out.shape[2])
