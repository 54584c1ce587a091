"""GatedDeltaNet's kernels, batched over requests. Each advances its requests' state slots in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait

CONV_TOKENS = 16  # in one iteration of the convolution
CONV_CHANNELS = 128  # for each of its programs
STATE_COLUMNS = 16  # of a head's state, which one program of the delta rule keeps in its registers


@triton.jit
def _load_inputs(
    x: tl.tensor,
    conv_state: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`token` counts from the request's first in this batch. Negative ones come from the request's state slot."""
    new = tl.load(x + token.to(tl.int64) * STRIDE, mask & (token >= 0), 0.0).to(tl.float32)
    return new + tl.load(conv_state + (DEPTH + token) * CHANNELS, mask & (token < 0), 0.0)


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    conv_states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Grid: (request, tile of channels). DEPTH is the kernel's size less one."""
    pdl_wait()
    request = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    first = tl.load(starts + request)
    count = tl.load(starts + request + 1) - first
    if count == 0:  # a padding request
        return
    source = x + first.to(tl.int64) * STRIDE + channel
    conv_state = conv_states + tl.load(slots + request).to(tl.int64) * (DEPTH * CHANNELS) + channel
    for start in range(0, count, BLOCK_T):
        token = start + tl.arange(0, BLOCK_T)[:, None]
        mask = (token < count) & (channel < CHANNELS)
        acc = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for tap in tl.static_range(DEPTH + 1):
            weight = tl.load(taps + channel * (DEPTH + 1) + tap, channel < CHANNELS, 0.0).to(tl.float32)
            acc += weight * _load_inputs(source, conv_state, token + (tap - DEPTH), mask, STRIDE, CHANNELS, DEPTH)
        tl.store(out + (first + token).to(tl.int64) * CHANNELS + channel, acc * tl.sigmoid(acc), mask)
    row = tl.arange(0, BLOCK_DEPTH)[:, None]
    state_mask = (row < DEPTH) & (channel < CHANNELS)
    latest = _load_inputs(source, conv_state, count + row - DEPTH, state_mask, STRIDE, CHANNELS, DEPTH)
    tl.debug_barrier()  # every thread has read the slot before any overwrites it
    tl.store(conv_state + row * CHANNELS, latest, state_mask)


def convolve(x: Tensor, taps: Tensor, conv_states: Tensor, batch: DeviceBatch) -> Tensor:
    """Causal depthwise conv1d, then SiLU. x: [T, C]; taps: [C, 1, kernel]; conv_states: [slots, kernel - 1, C]."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    _, depth, channels = conv_states.shape
    _convolve[len(batch.states), triton.cdiv(channels, CONV_CHANNELS)](
        x=x,
        taps=taps,
        conv_states=conv_states,
        out=out,
        starts=batch.starts,
        slots=batch.states,
        STRIDE=x.stride(0),
        CHANNELS=channels,
        DEPTH=depth,
        BLOCK_DEPTH=triton.next_power_of_2(depth),
        BLOCK_T=CONV_TOKENS,
        BLOCK_C=CONV_CHANNELS,
        launch_pdl=pdl_enabled(),
    )
    return out


@triton.jit
def _delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """The gated delta rule, token by token: S <- decay * S; S += k (beta * (v - S'k))'; out = S'q.

    Grid: (tile of V, head, request). Columns of S [K, V] do not affect each other.
    """
    pdl_wait()
    head = tl.program_id(1)
    request = tl.program_id(2)
    slot = tl.load(slots + request).to(tl.int64)
    if slot < 0:  # a padding request
        return
    i = tl.arange(0, BLOCK_K)
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    state_pointers = states + ((slot * HEADS + head) * K + i[:, None]) * V + j[None, :]
    mask = (i[:, None] < K) & (j[None, :] < V)
    state = tl.load(state_pointers, mask, 0.0)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    bias = tl.load(dt_bias + head).to(tl.float32)
    key_column = head // (HEADS // KEY_HEADS) * K + i
    value_column = head * V + j
    first = tl.load(starts + request)
    source = qkv + first.to(tl.int64) * (2 * KEY_HEADS * K + HEADS * V)
    gate = gates + first.to(tl.int64) * GATE_STRIDE + head
    target = out + first.to(tl.int64) * (HEADS * V)
    for _ in range(first, tl.load(starts + request + 1)):
        q = tl.load(source + key_column, i < K, 0.0)
        k = tl.load(source + KEY_HEADS * K + key_column, i < K, 0.0)
        v = tl.load(source + 2 * KEY_HEADS * K + value_column, j < V, 0.0)
        beta = tl.sigmoid(tl.load(gate).to(tl.float32))
        a = tl.load(gate + HEADS).to(tl.float32) + bias
        q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * SCALE
        k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))))  # exp(-rate * softplus(a))
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(target + value_column, tl.sum(state * q[:, None], 0), j < V)
        source += 2 * KEY_HEADS * K + HEADS * V
        gate += GATE_STRIDE
        target += HEADS * V
    tl.store(state_pointers, state, mask)


def delta_rule(
    qkv: Tensor, gates: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: DeviceBatch
) -> Tensor:
    """Returns [T, heads * V].

    qkv: float32 [T, 2 * key_heads * K + heads * V]; gates: [T, 2 * heads], b then a; states: [slots, heads, K, V].
    """
    _, heads, key_width, value_width = states.shape
    out = gates.new_empty((len(qkv), heads * value_width))
    key_heads = (qkv.shape[1] - heads * value_width) // (2 * key_width)
    _delta_rule[triton.cdiv(value_width, STATE_COLUMNS), heads, len(batch.states)](
        qkv=qkv,
        gates=gates,
        a_log=a_log,
        dt_bias=dt_bias,
        states=states,
        out=out,
        starts=batch.starts,
        slots=batch.states,
        GATE_STRIDE=gates.stride(0),
        KEY_HEADS=key_heads,
        HEADS=heads,
        K=key_width,
        V=value_width,
        SCALE=key_width**-0.5,
        BLOCK_K=triton.next_power_of_2(key_width),
        BLOCK_V=STATE_COLUMNS,
        num_warps=1,
        launch_pdl=pdl_enabled(),
    )
    return out
