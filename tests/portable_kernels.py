"""Checks the vector kernels against numpy. It needs only numpy and Numba, so it also runs on an emulated CPU."""

import itertools
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from shards.backends.cpu import attention, matmul, quantize, recurrence, state_space

RANDOM = np.random.default_rng(0)
ROWS, COLUMNS = 29, 256


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def bfloat16(x):
    bits = (x.view(np.uint32) >> 16).astype(np.uint16)
    return bits, (bits.astype(np.uint32) << 16).view(np.float32)


def formats():
    """Codes, scales, group, and the values meant."""
    w, none = normal(ROWS, COLUMNS), np.empty((0, 0), np.float32)
    yield w, none, 0, w
    yield bfloat16(w)[0], none, 0, bfloat16(w)[1]
    yield bfloat16(w[:, :48].copy())[0], none, 0, bfloat16(w)[1][:, :48]  # too narrow for pairs
    yield w.astype(np.float16).view(np.int16), none, 0, w.astype(np.float16)

    codes, scales = RANDOM.integers(0, 127, w.shape, np.uint8), normal(ROWS, 2) / 100
    exponent, fraction, signs = (codes >> 3).astype(int), (codes & 7) / 8, RANDOM.integers(0, 2, w.shape, np.uint8)
    values = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7) * (1 - 2.0 * signs)
    yield codes | signs << 7, scales, 128, values * scales.repeat(128, 1)

    codes, scales = RANDOM.integers(0, 16, w.shape, np.uint8), RANDOM.integers(124, 128, (ROWS, 8), np.uint8)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2.0 * (codes >> 3))
    pairs = np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4)
    yield pairs.view(np.uint32), scales, 32, values * 2.0 ** (scales.repeat(32, 1) - 127.0)

    codes, scales = np.empty(w.shape, np.int8), np.empty((ROWS, 2), np.float32)
    quantize.to_int8(w, codes, scales)
    yield codes, scales, 128, codes * scales.repeat(128, 1)

    codes, scales = np.empty((ROWS, COLUMNS // 2), np.uint8), np.empty((ROWS, 8), np.int32)
    quantize.to_int4(w, codes, scales)
    nibbles = codes.view(np.uint16).reshape(ROWS, 2, 1, 4, 8) >> np.arange(0, 16, 4).reshape(4, 1, 1) & 15
    least, scale = ((scales << 16).view(np.float32), (scales & -0x10000).view(np.float32))
    values = (least.reshape(ROWS, 2, 1, 4, 1) + scale.reshape(ROWS, 2, 1, 4, 1) * nibbles).reshape(w.shape)
    assert np.linalg.norm(values - w) < 0.08 * np.linalg.norm(w)
    yield codes.view(np.int32), scales, 32, values


def check_products():
    for codes, scales, group, values in formats():
        for count, exact, threads in itertools.product([*range(1, 8), 130], (False, True), (1, 2, 5)):
            x, bias = normal(count, values.shape[1]), normal(1, ROWS)
            x = x if exact else bfloat16(x)[1]
            found = matmul.linear(matmul.matrix(codes, scales, group, bias, threads, exact), x)
            np.testing.assert_allclose(found, x @ values.T.astype(float) + bias, atol=5e-3, err_msg=str(codes.dtype))


def check_recurrences(width=80):
    """One token and one head, in whole register tiles and a rest."""
    state, (q, k, v), decay = normal(width, width), normal(3, width), RANDOM.random(width, np.float32)
    one_request = np.array([0, 1]), np.array([0])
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


def check_attention(length=300, heads=4, width=80, window=200):
    q, (_, k), (_, v) = normal(length, heads * width), *(bfloat16(normal(length, 2 * width)) for _ in range(2))
    table, positions, sinks = RANDOM.permutation(19), np.arange(length), normal(heads)
    keys, values = np.zeros((2, 19, 2, 16, width), np.uint16)
    attention.store(keys, k, table[positions // 16], positions, True)
    attention.store(values, v, table[positions // 16], positions, False)
    found = attention.attend(
        q, keys, values, width, table[None], np.array([0, length]), positions, window, 0.1, sinks, 2, 0
    )
    k, v = (each.reshape(length, 2, width).repeat(2, 1) for each in (k, v))
    age = positions[:, None] - positions
    weights = np.exp(np.einsum("thd,shd->hts", q.reshape(length, heads, width), k) * 0.1) * (
        (age >= 0) & (age < window)
    )
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None]
    np.testing.assert_allclose(found, np.einsum("hts,shd->thd", weights, v).reshape(length, -1), atol=1e-4)


if __name__ == "__main__":
    check_products()
    check_recurrences()
    check_attention()
    print("The kernels agree with numpy.")
