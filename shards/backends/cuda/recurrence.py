"""GatedDeltaNet's kernels, batched over requests. Each advances its requests' state slots in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait

TOKENS, CHANNELS = 16, 128  # of one turn of the convolution
VALUES = 16  # columns of a head's state that one program keeps in its registers


@triton.jit
def _inputs(
    x: tl.tensor, past: tl.tensor, at: tl.tensor, live: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs `at` tokens from the request's first. Those before it come from its slot."""
    new = tl.load(x + at.to(tl.int64) * STRIDE, live & (at >= 0), 0.0).to(tl.float32)
    return new + tl.load(past + (DEPTH + at) * WIDTH, live & (at < 0), 0.0)


@triton.jit
def _convolve(
    x: tl.tensor, taps: tl.tensor, pasts: tl.tensor, out: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, DEPTH_ROWS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    request = tl.program_id(0)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first = tl.load(starts + request)
    count = tl.load(starts + request + 1) - first
    if count == 0:
        return
    source = x + first.to(tl.int64) * STRIDE + channel
    past = pasts + tl.load(slots + request).to(tl.int64) * (DEPTH * WIDTH) + channel
    for at in range(0, count, ROWS):
        token = at + tl.arange(0, ROWS)[:, None]
        live = (token < count) & (channel < WIDTH)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for tap in tl.static_range(DEPTH + 1):
            weight = tl.load(taps + channel * (DEPTH + 1) + tap, channel < WIDTH, 0.0).to(tl.float32)
            total += weight * _inputs(source, past, token + (tap - DEPTH), live, STRIDE, WIDTH, DEPTH)
        tl.store(out + (first + token).to(tl.int64) * WIDTH + channel, total * tl.sigmoid(total), live)
    row = tl.arange(0, DEPTH_ROWS)[:, None]
    kept = (row < DEPTH) & (channel < WIDTH)
    latest = _inputs(source, past, count + row - DEPTH, kept, STRIDE, WIDTH, DEPTH)
    tl.debug_barrier()  # every thread has read the slot before any overwrites it
    tl.store(past + row * WIDTH, latest, kept)


def convolve(x: Tensor, taps: Tensor, pasts: Tensor, step: DeviceBatch) -> Tensor:
    """Causal depthwise convolution, then SiLU. x: [T, C]; taps: [C, 1, kernel]; pasts: [slots, kernel - 1, C]."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    (_, depth, width) = pasts.shape
    _convolve[len(step.states), triton.cdiv(width, CHANNELS)](
        x, taps, pasts, out, step.starts, step.states, x.stride(0), width, depth, triton.next_power_of_2(depth),
        TOKENS, CHANNELS, launch_pdl=pdl_enabled(),
    )  # fmt: skip
    return out


@triton.jit
def _delta_rule(
    qkv: tl.tensor, gates: tl.tensor, log_rates: tl.tensor, biases: tl.tensor, states: tl.tensor, out: tl.tensor,
    starts: tl.tensor, slots: tl.tensor, GATE_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """S <- decay * S; S += k (beta * (v - S'k))'; out = S'q. Columns of S do not affect each other."""
    pdl_wait()
    head = tl.program_id(1)
    request = tl.program_id(2)
    slot = tl.load(slots + request).to(tl.int64)
    if slot < 0:
        return
    i = tl.arange(0, ROWS)
    j = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    held = states + ((slot * HEADS + head) * KEY + i[:, None]) * VALUE + j[None, :]
    live = (i[:, None] < KEY) & (j[None, :] < VALUE)
    state = tl.load(held, live, 0.0)
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    bias = tl.load(biases + head).to(tl.float32)
    key_at = head // (HEADS // KEY_HEADS) * KEY + i
    value_at = head * VALUE + j
    first = tl.load(starts + request)
    source = qkv + first.to(tl.int64) * (2 * KEY_HEADS * KEY + HEADS * VALUE)
    gate = gates + first.to(tl.int64) * GATE_STRIDE + head
    target = out + first.to(tl.int64) * (HEADS * VALUE)
    for _ in range(first, tl.load(starts + request + 1)):
        q = tl.load(source + key_at, i < KEY, 0.0)
        k = tl.load(source + KEY_HEADS * KEY + key_at, i < KEY, 0.0)
        v = tl.load(source + 2 * KEY_HEADS * KEY + value_at, j < VALUE, 0.0)
        beta = tl.sigmoid(tl.load(gate).to(tl.float32))
        a = tl.load(gate + HEADS).to(tl.float32) + bias
        q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * SCALE
        k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))))  # softplus
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(target + value_at, tl.sum(state * q[:, None], 0), j < VALUE)
        source += 2 * KEY_HEADS * KEY + HEADS * VALUE
        gate += GATE_STRIDE
        target += HEADS * VALUE
    tl.store(held, state, live)


def delta_rule(
    qkv: Tensor, gates: Tensor, log_rates: Tensor, biases: Tensor, states: Tensor, step: DeviceBatch
) -> Tensor:
    """qkv: float32 [T, 2 * keys + values]; gates: [T, 2 * heads], b then a; states: [slots, heads, key, value]."""
    _, heads, key, value = states.shape
    out = gates.new_empty((len(qkv), heads * value))
    key_heads = (qkv.shape[1] - heads * value) // (2 * key)
    _delta_rule[triton.cdiv(value, VALUES), heads, len(step.states)](
        qkv, gates, log_rates, biases, states, out, step.starts, step.states, gates.stride(0), key_heads, heads, key,
        value, key**-0.5, triton.next_power_of_2(key), VALUES, num_warps=1, launch_pdl=pdl_enabled(),
    )  # fmt: skip
    return out
