"""GatedDeltaNet's kernels, batched over requests. Each advances its requests' state slots in place."""

import numpy as np
from numba import prange

from shards.backends.cpu.jit import kernel
from shards.backends.cpu.pointwise import sigmoid

Array = np.ndarray
F = np.float32
CHANNELS = 512  # per task of the convolution


@kernel()
def _convolve_channels(x: Array, taps: Array, past: Array, out: Array, first: int, end: int) -> None:
    depth = len(past)
    for token in range(len(x)):
        target = out[token, first:end]
        for i in range(len(target)):
            target[i] = 0
        for tap in range(depth + 1):
            at = token + tap - depth
            source = x[at, first:end] if at >= 0 else past[depth + at, first:end]
            weight = taps[tap, first:end]
            for i in range(len(target)):
                target[i] += weight[i] * source[i]
        for i in range(len(target)):
            target[i] *= sigmoid(target[i])
    for row in range(depth):
        at = len(x) + row - depth
        source = x[at, first:end] if at >= 0 else past[depth + at, first:end]
        target = past[row, first:end]
        for i in range(len(target)):
            target[i] = source[i]


@kernel(parallel=True)
def convolve(x: Array, taps: Array, past: Array, starts: Array, slots: Array) -> Array:
    """Causal depthwise convolution, then SiLU. x: [T, C]; taps: [kernel, C]; past: [slots, kernel - 1, C]."""
    out = np.empty(x.shape, F)
    pieces = -(-x.shape[1] // CHANNELS)
    for task in prange(pieces * len(slots)):
        first = np.int64(task) // len(slots) * CHANNELS
        request = np.int64(task) % len(slots)
        a = starts[request]
        b = starts[request + 1]
        _convolve_channels(x[a:b], taps, past[slots[request]], out[a:b], first, min(first + CHANNELS, x.shape[1]))
    return out


@kernel()
def _unit(x: Array, out: Array, scale: float) -> None:
    squares = F(0)
    for i in range(len(out)):
        squares += x[i] * x[i]
    factor = F(scale / np.sqrt(squares + 1e-6))
    for i in range(len(out)):
        out[i] = x[i] * factor


@kernel()
def _advance_head(qkv: Array, decay: Array, beta: Array, state: Array, out: Array, head: int) -> None:
    """S <- decay * S; S += k (beta * (v - S'k))'; out = S'q. One head of one request; state: [key, value]."""
    heads = decay.shape[1]
    (key_width, value_width) = state.shape
    keys = (qkv.shape[1] - heads * value_width) // 2
    key_at = head // (heads * key_width // keys) * key_width
    q = np.empty(key_width, F)
    k = np.empty(key_width, F)
    delta = np.empty(value_width, F)
    for token in range(len(qkv)):
        _unit(qkv[token, key_at:], q, key_width**-0.5)
        _unit(qkv[token, keys + key_at :], k, 1.0)
        v = qkv[token, 2 * keys + head * value_width :]
        target = out[token, head * value_width :]
        rescale = decay[token, head]
        rate = beta[token, head]
        for j in range(value_width):
            delta[j] = 0
            target[j] = 0
        for i in range(key_width):
            row = state[i]
            key = k[i]
            for j in range(value_width):
                delta[j] += key * row[j]
        for j in range(value_width):
            delta[j] = rate * (v[j] - rescale * delta[j])
        for i in range(key_width):
            row = state[i]
            key = k[i]
            query = q[i]
            for j in range(value_width):
                value = rescale * row[j] + key * delta[j]
                row[j] = value
                target[j] += query * value


@kernel(parallel=True)
def delta_rule(qkv: Array, decay: Array, beta: Array, states: Array, starts: Array, slots: Array) -> Array:
    """qkv: [T, 2 * keys + values]; decay, beta: [T, heads]; states: [slots, heads, key, value] -> [T, values]."""
    heads = states.shape[1]
    out = np.empty((len(qkv), heads * states.shape[3]), F)
    for task in prange(heads * len(slots)):
        head = np.int64(task) // len(slots)
        request = np.int64(task) % len(slots)
        a = starts[request]
        b = starts[request + 1]
        _advance_head(qkv[a:b], decay[a:b], beta[a:b], states[slots[request], head], out[a:b], head)
    return out
