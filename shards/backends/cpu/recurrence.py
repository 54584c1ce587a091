"""The convolution and the delta rule, batched over requests. Each advances its requests' state slots in place.

The last `num_drafts` rows of a request get their outputs, but do not enter its slot.
"""

import numpy as np
from numba import prange

from shards.backends.cpu.jit import cdiv, kernel
from shards.backends.cpu.pointwise import sigmoid

Array = np.ndarray
f32 = np.float32
TASK_CHANNELS = 512  # of the convolution


@kernel()
def _convolve_channels(
    x: Array, num_drafts: int, taps: Array, bias: Array, silu: bool, conv_state: Array, out: Array, first: int, end: int
) -> None:
    """Channels first:end of one request. `conv_state` holds the inputs before x, and then the last ones of x."""
    depth = len(conv_state)
    dilation = depth // max(1, len(taps) - 1)
    biases = bias[first:end]
    for token in range(len(x)):
        target = out[token, first:end]
        for i in range(len(target)):
            target[i] = biases[i]
        for tap in range(len(taps)):
            position = token + tap * dilation - depth
            source = x[position, first:end] if position >= 0 else conv_state[depth + position, first:end]
            weight = taps[tap, first:end]
            for i in range(len(target)):
                target[i] += weight[i] * source[i]
        if silu:
            for i in range(len(target)):
                target[i] *= sigmoid(target[i])
    for row in range(depth):
        position = len(x) - num_drafts + row - depth
        source = x[position, first:end] if position >= 0 else conv_state[depth + position, first:end]
        target = conv_state[row, first:end]
        for i in range(len(target)):
            target[i] = source[i]


@kernel(parallel=True)
def convolve(
    x: Array, taps: Array, bias: Array, silu: bool, conv_state: Array, starts: Array, slots: Array, num_drafts: Array
) -> Array:
    """Causal depthwise conv1d. x: [T, C or more]; taps: [kernel, C]; conv_state: [slots, depth, C]."""
    out = np.empty((len(x), len(bias)), f32)
    tasks_per_request = cdiv(len(bias), TASK_CHANNELS)
    for task in prange(tasks_per_request * len(slots)):
        first = np.int64(task) // len(slots) * TASK_CHANNELS
        request = np.int64(task) % len(slots)
        start = starts[request]
        stop = starts[request + 1]
        end = min(first + TASK_CHANNELS, len(bias))
        state = conv_state[slots[request]]
        _convolve_channels(x[start:stop], num_drafts[request], taps, bias, silu, state, out[start:stop], first, end)
    return out


@kernel()
def _l2_normalize(x: Array, out: Array, scale: float) -> None:
    squares = f32(0)
    for i in range(len(out)):
        squares += x[i] * x[i]
    factor = f32(scale / np.sqrt(squares + 1e-6))
    for i in range(len(out)):
        out[i] = x[i] * factor


@kernel()
def _advance_head(qkv: Array, decay: Array, beta: Array, num_drafts: int, state: Array, out: Array, head: int) -> None:
    """S <- decay * S; S += k (beta * (v - S'k))'; out = S'q. One head of one request; state: [key, value]."""
    heads = decay.shape[1]
    key_width, value_width = state.shape
    key_dim = (qkv.shape[1] - heads * value_width) // 2
    heads_per_key = heads * key_width // key_dim
    key_column = head // heads_per_key * key_width
    q = np.empty(key_width, f32)
    k = np.empty(key_width, f32)
    delta = np.empty(value_width, f32)
    for token in range(len(qkv)):
        if token == len(qkv) - num_drafts:
            state = state.copy()
        _l2_normalize(qkv[token, key_column:], q, key_width**-0.5)
        _l2_normalize(qkv[token, key_dim + key_column :], k, 1.0)
        v = qkv[token, 2 * key_dim + head * value_width :]
        target = out[token, head * value_width :]
        rescale = decay[token, head, 0]
        if decay.shape[2] > 1:  # KDA: each row decays at its own rate
            rescale = f32(1)
            for i in range(key_width):
                row = state[i]
                row_decay = decay[token, head, i]
                for j in range(value_width):
                    row[j] *= row_decay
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
def delta_rule(
    qkv: Array, decay: Array, beta: Array, states: Array, starts: Array, slots: Array, num_drafts: Array
) -> Array:
    """The gated delta rule, token by token. Returns [T, value_dim].

    qkv: [T, 2 * key_dim + value_dim]; decay: [T, heads, 1 or key_width]; beta: [T, heads];
    states: [slots, heads, key_width, value_width].
    """
    heads = states.shape[1]
    out = np.empty((len(qkv), heads * states.shape[3]), f32)
    for task in prange(heads * len(slots)):
        head = np.int64(task) // len(slots)
        request = np.int64(task) % len(slots)
        start = starts[request]
        stop = starts[request + 1]
        state = states[slots[request], head]
        _advance_head(
            qkv[start:stop], decay[start:stop], beta[start:stop], num_drafts[request], state, out[start:stop], head
        )
    return out
