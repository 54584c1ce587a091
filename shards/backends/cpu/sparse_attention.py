"""The kernels that read a request's cache entries by number: an indexer's scores, and attention to what it chose.

A cache is [pages, heads, BLOCK / group, width], and an entry stands for `group` positions. It lies in the page of the
last of them. Entries are gathered a tile at a time, which the GEMM microkernel then multiplies with the queries.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.dispatch import run_microkernel
from shards.backends.cpu.codegen.gemm_tile import TILE_TOKENS
from shards.backends.cpu.codegen.intrinsics import (
    SUM_COLUMNS,
    SUM_ROWS,
    atomic_increment,
    exp,
    prefetch,
    row_max,
    weighted_sum,
)
from shards.backends.cpu.jit import cdiv, kernel
from shards.protocol.messages import BLOCK

Array = np.ndarray
f32 = np.float32
KEY_TILE = 128  # keys in one step of the online softmax
MASKED = f32(-1e30)
HEAD_TILE = 32  # of one token's heads, which share a pass over its keys
QUERY_ROWS = 64  # an indexer's (token, head) pairs that share a pass, unless one token has more heads
INDEX_TILE = 512  # of an indexer's entries, in one task
PREFETCH_ROWS = 4


class Product(NamedTuple):
    """How queries are multiplied with a cache's entries."""

    microkernel: int
    layout: int  # in which the queries are packed
    group: int
    threads: int


@kernel()
def _scratch(rows: int, columns: int, like: Array) -> Array:
    """Zeros, since the unused end of a tile is computed on too, and a denormal number would slow that down."""
    memory = layouts.aligned(rows * columns * like.itemsize)
    memory.fill(0)
    return memory.view(like.dtype).reshape(rows, columns)


@kernel()
def _multiply(
    product: Product,
    queries: Array,  # packed
    rows: Array,  # of `queries`
    cache: Array,
    head: int,
    table: Array,
    entries: Array,
    offsets: Array,  # receives where each entry starts in the flat cache
    gathered: Array,  # scratch [tile, width]
    out: Array,  # [rows, tile]
) -> None:
    """out[r, i] = queries[rows[r]] . entries[i]"""
    _, heads, page_rows, width = cache.shape
    flat = cache.reshape(cache.size)
    count = len(entries)
    for i in range(count):
        last = (entries[i] + 1) * product.group - 1
        offsets[i] = ((table[last // BLOCK] * heads + head) * page_rows + last % BLOCK // product.group) * width
    for i in range(count):
        prefetch(flat, offsets[min(i + PREFETCH_ROWS, count - 1)], width)
        source = flat[offsets[i] :]
        target = gathered[i]
        for j in range(width):
            target[j] = source[j]
    no_scales = np.empty((0, 0), f32)
    for row in range(0, len(rows), TILE_TOKENS):
        tile = rows[row : row + TILE_TOKENS]
        run_microkernel(product.microkernel, gathered[:count], no_scales, 0, queries, tile, out[row:], (0, 1, 0))


@kernel()
def _softmax_update(scores: Array, count: int, old_max: np.float32) -> tuple[np.float32, np.float32]:
    """Turns scores[:count] into exp(score - new max), and the rest into 0. Returns the new max and their sum."""
    for i in range(count, KEY_TILE):
        scores[i] = MASKED
    new_max = max(old_max, row_max(scores))
    total = f32(0)
    for i in range(KEY_TILE):
        weight = f32(0) if scores[i] == MASKED else exp(scores[i] - new_max)
        scores[i] = weight
        total += weight
    return new_max, total


@kernel()
def _attend_thread(
    product: Product,
    queries: Array,
    scale: np.float32,
    keys: Array,
    values: Array,
    tables: Array,
    owners: Array,
    chosen: Array,
    out: Array,
    log_sums: Array,
    counter: Array,
) -> None:
    """Claims tasks until none is left. A task is a tile of one token's heads that share a KV head."""
    tokens, heads, value_width = out.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    tiles = cdiv(group, HEAD_TILE)
    key_tile = np.int64(KEY_TILE)  # for a literal argument, Numba would compile the callee again
    head_tile = np.int64(HEAD_TILE)
    gathered = _scratch(key_tile, keys.shape[3], keys)
    entries = np.empty(chosen.shape[2], np.int64)
    offsets = np.empty(KEY_TILE, np.int64)
    scores = _scratch(head_tile, key_tile, out)
    acc = _scratch(head_tile, value_width, out)
    sums = np.empty(HEAD_TILE, f32)
    value_columns = np.arange(0, value_width, SUM_COLUMNS)
    while True:
        task = atomic_increment(counter)
        if task >= tokens * kv_heads * tiles:
            return
        token = task // (kv_heads * tiles)
        kv_head = task // tiles % kv_heads
        first = kv_head * group + task % tiles * HEAD_TILE
        end = min(first + HEAD_TILE, (kv_head + 1) * group)
        rows = np.arange(token * heads + first, token * heads + end)
        for row in range(len(rows)):
            for i in range(value_width):
                acc[row, i] = out[token, first + row, i]
        maxes = log_sums[token, first:end]
        sums.fill(1)
        count = 0
        for entry in chosen[token, kv_head % chosen.shape[1]]:
            entries[count] = entry
            count += entry >= 0

        for start in range(0, count, KEY_TILE):
            tile = entries[start : min(start + KEY_TILE, count)]
            _multiply(product, queries, rows, keys, kv_head, tables[owners[token]], tile, offsets, gathered, scores)
            for row in range(len(rows)):
                if values.ctypes.data != keys.ctypes.data:
                    for i in range(row, len(tile), len(rows)):  # spread out, so that the softmax hides the wait
                        prefetch(values, offsets[i], value_width)
                weights = scores[row]
                for i in range(KEY_TILE):
                    weights[i] *= scale
                new_max, total = _softmax_update(weights, len(tile), maxes[row])
                rescale = exp(maxes[row] - new_max)
                maxes[row] = new_max
                sums[row] = sums[row] * rescale + total
                if rescale != 1:
                    for i in range(value_width):
                        acc[row, i] *= rescale
            for row in range(0, len(rows), SUM_ROWS):
                some = scores[row : min(row + SUM_ROWS, len(rows))]
                weighted_sum(some, values, offsets[: len(tile)], value_columns, acc[row:], True)

        for row in range(len(rows)):
            maxes[row] += np.log(sums[row])
            share = f32(1) / sums[row]
            for i in range(value_width):
                out[token, first + row, i] = acc[row, i] * share


@kernel(parallel=True)
def attend_chosen(
    product: Product,
    queries: Array,  # [T * heads] rows, packed
    scale: np.float32,
    keys: Array,
    values: Array,  # like `keys`; the leading columns count
    tables: Array,  # [S, pages]
    owners: Array,  # [T]: each token's request
    chosen: Array,  # int32 [T, 1 or KV heads, k]: entries, or negative for none
    out: Array,  # [T, heads, value_width]
    log_sums: Array,  # [T, heads]
) -> None:
    """Extends a softmax over the chosen entries: `out` and the log of its denominator are updated in place."""
    counter = np.zeros(1, np.int64)
    for _ in prange(product.threads):
        _attend_thread(product, queries, scale, keys, values, tables, owners, chosen, out, log_sums, counter)


@kernel()
def _score_thread(
    product: Product,
    queries: Array,
    weights: Array,
    cache: Array,
    tables: Array,
    owners: Array,
    counts: Array,
    tiles: Array,
    out: Array,
    counter: Array,
) -> None:
    """Claims tasks until none is left. A task is a tile of one request's tokens, with a tile of its entries."""
    heads = len(queries) // len(out)
    entry_tiles = cdiv(out.shape[2], INDEX_TILE)
    gathered = _scratch(np.int64(INDEX_TILE), cache.shape[3], cache)
    offsets = np.empty(INDEX_TILE, np.int64)
    products = _scratch(max(heads, QUERY_ROWS), np.int64(INDEX_TILE), out)
    while True:
        task = atomic_increment(counter)
        if task >= len(tiles) * entry_tiles:
            return
        first, end = tiles[task // entry_tiles]
        start = task % entry_tiles * INDEX_TILE
        entries = np.arange(start, min(start + INDEX_TILE, counts[end - 1]))
        if not len(entries):
            continue
        rows = np.arange(first * heads, end * heads)
        table = tables[owners[first]]
        _multiply(product, queries, rows, cache, np.int64(0), table, entries, offsets, gathered, products)
        for row in range(len(rows)):
            token = first + row // heads
            head = row % heads
            source = products[row]
            target = out[token, head % out.shape[1], start:]
            if weights.size:
                weight = weights[token, head]
                for i in range(len(entries)):
                    target[i] += weight * max(source[i], f32(0))
            else:
                for i in range(len(entries)):
                    target[i] = source[i]


@kernel(parallel=True)
def score_entries(
    product: Product,
    queries: Array,  # [T * heads] rows, packed
    weights: Array,  # [T, heads]: of the heads' ReLUs in their sum. Empty: each head keeps its plain products.
    cache: Array,
    tables: Array,
    owners: Array,
    counts: Array,  # [T]: the entries that each token sees
    tiles: Array,  # [n, 2]: the first and end token of each tile that needs scores
    out: Array,  # zeros [T, 1 or heads, entries]
) -> None:
    counter = np.zeros(1, np.int64)
    for _ in prange(product.threads):
        _score_thread(product, queries, weights, cache, tables, owners, counts, tiles, out, counter)
