"""Checks the vector kernels against numpy. It needs only numpy, Numba and filelock, so an emulated CPU can run it."""

import itertools
import sys
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from shards.backends.cpu import attention, matmul, paged_attention, quantize, recurrence, state_space
from shards.backends.cpu.codegen.grouped_format import GroupedFormat
from shards.backends.cpu.jit import USE_BFLOAT16_DOT, use_threads

RANDOM = np.random.default_rng(0)
ROWS, COLUMNS, TOKENS = 93, 256, 200  # beyond one panel of weights, and one batch of tokens for it


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def bfloat16(x):
    bits = (x.view(np.uint32) >> 16).astype(np.uint16)
    return bits, (bits.astype(np.uint32) << 16).view(np.float32)


def matrices():
    """What makes a `Matrix` from a bias, threads and `exact`, and the values meant."""
    w = normal(ROWS, COLUMNS)
    yield partial(matmul.matrix, w), w
    yield partial(matmul.matrix, bfloat16(w)[0]), bfloat16(w)[1]
    yield partial(matmul.matrix, bfloat16(w[:, :48].copy())[0]), bfloat16(w)[1][:, :48]  # too narrow for pairs
    yield partial(matmul.matrix, w.astype(np.float16).view(np.int16)), w.astype(np.float16)

    def online(format, codes, scales, group):
        return lambda bias, threads, exact: matmul.grouped_matrix(format, codes, scales, group, bias, threads)

    codes, scales = np.empty(w.shape, np.int8), np.empty((ROWS, 2), np.float32)
    quantize.to_int8(w, codes, scales)
    yield online(GroupedFormat("int8", "float32"), codes, scales, 128), codes * scales.repeat(128, 1)

    codes, scales = np.empty((ROWS, COLUMNS // 2), np.uint8), np.empty((ROWS, 8), np.int32)
    quantize.to_int4(w, codes, scales)
    nibbles = codes.view(np.uint16).reshape(ROWS, 2, 1, 4, 8) >> np.arange(0, 16, 4).reshape(4, 1, 1) & 15
    least, scale = ((scales << 16).view(np.float32), (scales & -0x10000).view(np.float32))
    values = (least.reshape(ROWS, 2, 1, 4, 1) + scale.reshape(ROWS, 2, 1, 4, 1) * nibbles).reshape(w.shape)
    assert np.linalg.norm(values - w) < 0.08 * np.linalg.norm(w)
    yield online(GroupedFormat("int4", "pairs"), codes, scales, 32), values


def assert_batch_invariant(matrix, x, found):
    """The counts cover each register tile, and each way to split tokens into tiles."""
    for count in range(1, 14):
        np.testing.assert_array_equal(matmul.linear(matrix, x[-count:]), found[-count:])


def check_products():
    for make, values in matrices():
        for exact, threads in itertools.product((False, True), (1, 2, 5)):
            x, bias = normal(TOKENS, values.shape[1]), normal(1, ROWS)
            x = x if exact else bfloat16(x)[1]
            matrix = make(bias, threads, exact)
            found = matmul.linear(matrix, x)
            np.testing.assert_allclose(found, x @ values.T.astype(float) + bias, atol=5e-3)
            assert_batch_invariant(matrix, x, found)


def check_largest_sums():
    """The largest codes and activations, all of one sign, overflow no integer."""
    ones = np.ones((ROWS, 1), np.float32)
    for codes, byte, value in (("uint8", 0xFF, 127), ("int8", 0x80, -128), ("e2m1", 0x77, 6)):
        format = GroupedFormat(codes, "float32")
        weights = np.full((ROWS, COLUMNS * format.bits // 8), byte, np.uint8)
        matrix = matmul.grouped_matrix(format, weights, ones, COLUMNS, np.zeros((1, ROWS), np.float32), 1)
        for tokens in (1, 9):
            found = matmul.linear(matrix, np.ones((tokens, COLUMNS), np.float32))
            np.testing.assert_allclose(found, value * COLUMNS, rtol=1e-5)


def e4m3(codes):
    exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    return np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7) * (1 - 2.0 * (codes >> 7))


def random_scales(format, shape):
    """As stored, and the values meant."""
    if format == "e8m0":
        stored = RANDOM.integers(120, 124, shape, np.uint8)
        return stored, 2.0 ** (stored - 127.0)
    if format == "e4m3":
        stored = RANDOM.integers(0, 48, shape, np.uint8)
        return stored, e4m3(stored)
    values = normal(*shape) / 100
    return bfloat16(values) if format == "bfloat16" else (values.astype(format),) * 2


def random_grouped(format, group, columns):
    """Codes and scales as `GroupedWeight` lays them out, and the values meant."""
    codes = RANDOM.integers(0, 1 << format.bits, (ROWS, columns), np.uint8)
    scales, factors = random_scales(format.scales, (ROWS, -(-columns // group)))
    fields = [scales.view(np.uint8)]
    zeros = np.full(scales.shape, 1 << (format.bits - 1))
    if format.zero_points:
        zeros = RANDOM.integers(0, 1 << format.bits, scales.shape, np.uint8)
        fields.append(zeros)
    if format.row_scales:
        fields += [np.zeros((ROWS, -fields[0].shape[1] % 4), np.uint8), normal(ROWS, 1).view(np.uint8)]
        factors = factors * fields[-1].view(np.float32)
    if format.codes == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
        values = e4m3(codes)
    elif format.codes == "e2m1":
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2.0 * (codes >> 3))
    else:
        values = codes.astype(float) - zeros.repeat(group, 1)[:, :columns]
    packed = codes if format.bits == 8 else np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4)
    return packed, np.concatenate(fields, 1), values * factors.repeat(group, 1)[:, :columns]


# A format, its group and its columns. A row of 208, 224 or 320 ends in the middle of a panel.
# One of 256 or 512 has whole vectors of codes, which a single token reads row by row.
COMMON = [
    (GroupedFormat("e4m3", "float32"), 128, 320),
    (GroupedFormat("e2m1", "e4m3", row_scales=True), 16, 224),
    (GroupedFormat("e2m1", "e4m3", row_scales=True), 16, 256),
]
FURTHER = [
    (GroupedFormat("e4m3", "e8m0"), 32, 256),
    (GroupedFormat("e4m3", "bfloat16"), 208, 208),
    (GroupedFormat("e2m1", "e8m0"), 32, 224),
    (GroupedFormat("e2m1", "e8m0"), 32, 256),
    (GroupedFormat("uint4", "float16", zero_points=True), 64, 320),
    (GroupedFormat("uint4", "float16", zero_points=True), 64, 256),
    (GroupedFormat("uint4", "bfloat16"), 256, 512),
    (GroupedFormat("uint8", "bfloat16", zero_points=True), 32, 160),
    (GroupedFormat("uint8", "bfloat16", zero_points=True), 32, 256),
    (GroupedFormat("uint8", "float32"), 208, 208),
    (GroupedFormat("uint4", "float16", zero_points=True), 48, 224),
]


def check_grouped_products(cases):
    for (format, group, columns), exact in itertools.product(cases, (False, True)):
        codes, scales, values = random_grouped(format, group, columns)
        bias = normal(1, ROWS)
        matrix = matmul.grouped_matrix(format, codes, scales, group, bias, 2, exact)
        assert matrix.by_panels == (not exact and (format.codes != "e4m3" or USE_BFLOAT16_DOT))
        assert (matrix.layout != 0) == matrix.by_panels
        x = normal(TOKENS, columns)
        if matrix.by_panels and format.codes == "e4m3":  # that kernel rounds them to bfloat16
            x = bfloat16(x)[1]
        found = matmul.linear(matrix, x)
        expected = x @ values.T + bias
        assert np.abs(found - expected).max() < (1e-6 if exact else 1e-4) * np.abs(expected).max(), format
        assert_batch_invariant(matrix, x, found)

        order = np.stack([RANDOM.permutation(columns) for _ in range(2)]).astype(np.int32)
        found = matmul.linear(matrix._replace(order=order[None], parts=np.array([0, 7, ROWS])), x)
        expected = np.concatenate([x[:, order[0]] @ values[:7].T, x[:, order[1]] @ values[7:].T], 1) + bias
        assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max(), format


def check_each_fp8_code():
    """One-hot tokens read each finite code back exactly, from each byte of a word."""
    codes = (np.arange(4)[:, None] + np.arange(COLUMNS)).astype(np.uint8)
    codes[codes & 127 == 127] = 0
    ones, bias = np.ones((4, 2), np.float32), np.zeros((1, 4), np.float32)
    for exact in (False, True):
        matrix = matmul.grouped_matrix(GroupedFormat("e4m3", "float32"), codes, ones, 128, bias, 1, exact)
        np.testing.assert_array_equal(matmul.linear(matrix, np.eye(COLUMNS, dtype=np.float32)), e4m3(codes).T)


def check_recurrences(width=80):
    """One token and one head, in whole register tiles and a rest."""
    state, (q, k, v), decay = normal(width, width), normal(3, width), RANDOM.random(width, np.float32)
    one_request = np.array([0, 1]), np.array([0]), np.array([0])
    qkv, half = np.concatenate([q, k, v])[None], np.full((1, 1), 0.5, np.float32)

    found_state = state.copy()[None, None]
    found = recurrence.delta_rule(qkv, decay[None, None], half, found_state, *one_request)
    key, expected = k / np.linalg.norm(k), decay[:, None] * state
    expected += np.outer(key, (v - key @ expected) / 2)
    np.testing.assert_allclose(found_state[0, 0], expected, atol=1e-4)
    np.testing.assert_allclose(found[0], q / np.linalg.norm(q) @ expected / width**0.5, atol=1e-4)

    found_state = state[1:].copy()[None, None]
    found = state_space.scan(qkv[:, 1:], half, half / 2, half[0] * 4, found_state, *one_request)
    expected = state[1:] / 4 + np.outer(q[1:] / 2, k)
    np.testing.assert_allclose(found_state[0, 0], expected, atol=1e-4)
    np.testing.assert_allclose(found[0], expected @ v + 2 * q[1:], atol=1e-4)


def cached(x, dtype, table, is_key, scales):
    """x [length, heads, width] in a cache of NaN, and the values that it then holds."""
    length, heads, width = x.shape
    cache = np.full((len(table), heads, 16, width * np.dtype(dtype).itemsize), 255, np.uint8)
    if dtype == "int8":
        scale = np.abs(x).max(-1, keepdims=True) / 127
        meant = np.rint(x / scale) * scale
    else:
        x = meant = {"float32": x, "uint16": bfloat16(x)[1], "int16": x.astype(np.float16).astype(np.float32)}[dtype]
    positions, format = np.arange(length), attention.CACHE_DTYPES.index(dtype)
    attention.store_as(format, cache, scales, x.reshape(length, -1), table[positions // 16], positions, is_key)
    return cache.view(dtype), meant


def check_attention(dtype, group, width, window=0, rank=0, kv_heads=2, length=2150):
    """With `rank`, it is MLA's. The context has three segments, and the keys grow, so that the softmax rescales."""
    table, positions, heads = RANDOM.permutation(-(-length // 16)), np.arange(length), group * kv_heads
    scales = np.full((len(table), kv_heads, 2, 16), np.nan, np.float32)
    growth = np.linspace(1, 8, length, dtype=np.float32)[:, None, None]
    keys, k = cached(normal(length, kv_heads, width) * growth, dtype, table, not rank, scales)
    values, v = (keys, k[..., :rank]) if rank else cached(normal(length, kv_heads, width), dtype, table, False, scales)
    cache = paged_attention.latent_pages(keys, rank) if rank else paged_attention.kv_pages(keys, values, scales, window)
    q, sinks = normal(length, heads * width), 10 + normal(heads if window else 0)

    def attend(threads, *requests):
        rows, starts = np.concatenate(requests), np.cumsum([0, *map(len, requests)])
        return paged_attention.attend(
            q[rows], cache, np.stack([table] * len(requests)), starts, rows, 0.1, sinks, threads
        )

    found = attend(2, positions)
    some = np.array([0, 15, 16, 129, 1023, 1024, 1100, 2047, 2048, length - 1])
    age = some[:, None] - positions
    scores = (
        0.1 * q[some].reshape(-1, heads, width).swapaxes(0, 1) @ k.repeat(group, 1).transpose(1, 2, 0).astype(float)
    )
    weights = np.exp(scores) * ((age >= 0) & (age < (window or length)))
    weights /= weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if window else 0)
    expected = (weights @ v.repeat(group, 1).swapaxes(0, 1)).swapaxes(0, 1).reshape(len(some), -1)
    np.testing.assert_allclose(found[some], expected, atol=2e-5 * np.abs(v).max())
    for threads, count in itertools.product((1, 50), range(1, 10)):  # neither a batch nor split-KV changes a bit
        requests = [positions[max(0, last + 1 - count) : last + 1] for last in some]
        np.testing.assert_array_equal(attend(threads, *requests), found[np.concatenate(requests)])


if __name__ == "__main__":
    use_threads(2)
    check_products()
    check_grouped_products(COMMON + FURTHER if "--all" in sys.argv else COMMON)
    if "--all" in sys.argv:
        check_largest_sums()
    check_each_fp8_code()
    check_recurrences()
    check_attention("uint16", group=1, width=80, window=200)
    check_attention("int8", group=2, width=64, window=1100)
    check_attention("float32", group=5, width=48, rank=32, kv_heads=1)
    if "--all" in sys.argv:
        check_attention("int8", group=1, width=16)
        check_attention("int16", group=8, width=128)
        check_attention("uint16", group=3, width=112, rank=80, kv_heads=1)
    print("The kernels agree with numpy.")
