"""The kernels around `paged_attention`: the rotary embedding, writes to the cache, and MLA's absorbed projections."""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.dispatch import run_microkernel
from shards.backends.cpu.codegen.gemm_tile import TILE_TOKENS
from shards.backends.cpu.codegen.intrinsics import SUM_COLUMNS, SUM_ROWS, downcast, weighted_sum
from shards.backends.cpu.jit import kernel
from shards.protocol.messages import BLOCK

Array = np.ndarray
f32 = np.float32
CACHE_DTYPES = ("float32", "uint16", "int16", "int8")  # bfloat16 and float16 travel as integers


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
def _store_int8(cache: Array, scales: Array, x: Array, pages: Array, positions: Array, transposed: bool) -> None:
    """Like `store`, with each head's scale in `scales` [pages, heads, BLOCK]."""
    _, heads, _, width = cache.shape
    columns = cache.reshape(len(cache), heads, width, BLOCK)
    bits = x.view(np.int32)
    for token in range(len(x)):
        page = pages[token]
        row = positions[token] % BLOCK
        for head in range(heads):
            source = x[token, head * width :]
            source_bits = bits[token, head * width :]
            largest = 0
            for i in range(width):  # compared as integers, NaN is the largest magnitude, and so reaches the scale
                largest = max(largest, source_bits[i] & 0x7FFFFFFF)
            scale = np.int32(largest).view(f32) / f32(127)
            scales[page, head, row] = scale
            target = columns[page, head, :, row] if transposed else cache[page, head, row]
            for i in range(width):
                target[i] = np.rint(source[i] / scale) if 0 < scale < np.inf else f32(0)


@kernel()
def store_as(format: int, cache: Array, scales: Array, x: Array, pages: Array, positions: Array, is_key: bool) -> None:
    """`store`, into the bytes of a cache of `CACHE_DTYPES[format]`. Its callers are thus compiled once for all four."""
    if format == 0:
        store(cache.view(np.float32), x, pages, positions, is_key)
    elif format == 1:
        store(cache.view(np.uint16), x, pages, positions, is_key)
    elif format == 2:
        store(cache.view(np.int16), x, pages, positions, is_key)
    else:
        _store_int8(cache.view(np.int8), scales[:, :, 0 if is_key else 1], x, pages, positions, is_key)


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
            run_microkernel(microkernel, v_up, no_scales, 0, latent[:, head], tile, out[token:, head], (0, 1, 0))
    return out.reshape(tokens, heads * out.shape[2])
