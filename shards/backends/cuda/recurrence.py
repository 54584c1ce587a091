"""The convolution and the delta rule, batched over requests. Each advances its requests' state slots in place.

Their rows are those of `batch.replay`. A request's drafts get their outputs, but do not enter its slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.model.spec import ConvSpec

CONV_TOKENS = 16  # in one iteration of the convolution
CONV_CHANNELS = 128  # for each of its programs
CONV_PART_TOKENS = 64  # a longer prompt is divided among programs
STATE_COLUMNS = 16  # of a head's state, which one program of the delta rule keeps in its registers


class Gates(NamedTuple):
    """Of the delta rule: see `DeltaNetSpec`."""

    b: Tensor  # [R, heads]
    a: Tensor  # likewise, or [R, heads * K]
    a_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1.0 + small))  # log1p


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    return -rate * softplus(a) if LOWER_BOUND is None else LOWER_BOUND * tl.sigmoid(rate * a)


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
    bias: tl.tensor,
    conv_states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    num_drafts: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Grid: (request, tile of channels, part of its tokens). DEPTH is (TAPS - 1) * DILATION."""
    pdl_wait()
    request = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    first = tl.load(starts + request)
    count = tl.load(starts + request + 1) - first
    if count == 0:  # a padding request
        return
    source = x + first.to(tl.int64) * STRIDE + channel
    conv_state = conv_states + tl.load(slots + request).to(tl.int64) * (DEPTH * CHANNELS) + channel
    part = tl.program_id(2)
    part_tokens = tl.maximum(tl.cdiv(count, tl.num_programs(2)), DEPTH)  # so that only the first part reads the slot
    end = tl.minimum(count, (part + 1) * part_tokens)
    for start in range(part * part_tokens, end, BLOCK_T):
        token = start + tl.arange(0, BLOCK_T)[:, None]
        mask = (token < end) & (channel < CHANNELS)
        acc = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        if bias is not None:
            acc += tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps + channel * TAPS + tap, channel < CHANNELS, 0.0).to(tl.float32)
            earlier = token + (tap * DILATION - DEPTH)
            acc += weight * _load_inputs(source, conv_state, earlier, mask, STRIDE, CHANNELS, DEPTH)
        if SILU:
            acc *= tl.sigmoid(acc)
        tl.store(out + (first + token).to(tl.int64) * CHANNELS + channel, acc, mask)
    row = tl.arange(0, BLOCK_DEPTH)[:, None]
    state_mask = (row < DEPTH) & (channel < CHANNELS) & (part == 0)
    settled = count - tl.load(num_drafts + request)
    latest = _load_inputs(source, conv_state, settled + row - DEPTH, state_mask, STRIDE, CHANNELS, DEPTH)
    tl.debug_barrier()  # every thread has read the slot before any overwrites it
    tl.store(conv_state + row * CHANNELS, latest, state_mask)


def convolve(x: Tensor, spec: ConvSpec, conv_states: Tensor, batch: DeviceBatch) -> Tensor:
    """Causal depthwise conv1d, in float32. x: [T, C]; conv_states: [slots, (kernel - 1) * dilation, C]."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    _, depth, channels = conv_states.shape
    parts = max(1, len(x) // (len(batch.states) * CONV_PART_TOKENS))
    _convolve[len(batch.states), triton.cdiv(channels, CONV_CHANNELS), parts](
        x=x,
        taps=spec.weight,
        bias=spec.bias,
        conv_states=conv_states,
        out=out,
        starts=batch.replay.starts,
        slots=batch.states,
        num_drafts=batch.replay.num_drafts,
        STRIDE=x.stride(0),
        CHANNELS=channels,
        DEPTH=depth,
        TAPS=spec.weight.shape[2],
        DILATION=spec.dilation,
        SILU=spec.silu,
        BLOCK_DEPTH=triton.next_power_of_2(depth),
        BLOCK_T=CONV_TOKENS,
        BLOCK_C=CONV_CHANNELS,
        launch_pdl=pdl_enabled(),
    )
    return out


@triton.jit
def _delta_rule(
    qkv: tl.tensor,
    b_gates: tl.tensor,
    a_gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    num_drafts: tl.tensor,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    BY_ROW: tl.constexpr,  # each row of the state has its own decay
    LOWER_BOUND: tl.constexpr,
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
    a_column = head * K + tl.minimum(i, K - 1)[:, None] if BY_ROW else head
    bias = tl.load(dt_bias + a_column).to(tl.float32)
    key_column = head // (HEADS // KEY_HEADS) * K + i
    value_column = head * V + j
    first = tl.load(starts + request)
    source = qkv + first.to(tl.int64) * (2 * KEY_HEADS * K + HEADS * V)
    b_gate = b_gates + first.to(tl.int64) * B_STRIDE + head
    a_gate = a_gates + first.to(tl.int64) * A_STRIDE
    target = out + first.to(tl.int64) * (HEADS * V)
    end = tl.load(starts + request + 1)
    last_settled = end - tl.load(num_drafts + request) - 1
    for row in range(first, end):
        q = tl.load(source + key_column, i < K, 0.0)
        k = tl.load(source + KEY_HEADS * K + key_column, i < K, 0.0)
        v = tl.load(source + 2 * KEY_HEADS * K + value_column, j < V, 0.0)
        beta = tl.sigmoid(tl.load(b_gate).to(tl.float32))
        a = tl.load(a_gate + a_column).to(tl.float32) + bias
        q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * SCALE
        k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        state *= tl.exp(log_decay(a, rate, LOWER_BOUND))
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(target + value_column, tl.sum(state * q[:, None], 0), j < V)
        if row == last_settled:
            tl.store(state_pointers, state, mask)
        source += 2 * KEY_HEADS * K + HEADS * V
        b_gate += B_STRIDE
        a_gate += A_STRIDE
        target += HEADS * V


def delta_rule(qkv: Tensor, gates: Gates, states: Tensor, slots: Tensor, batch: DeviceBatch) -> Tensor:
    """Returns [R, heads * V]. Leaves out the requests whose entry in `slots` [S] is -1.

    qkv: float32 [R, 2 * key_heads * K + heads * V]; states: [slots, heads, K, V].
    """
    b, a, a_log, dt_bias, lower_bound = gates
    _, heads, key_width, value_width = states.shape
    out = b.new_empty((len(qkv), heads * value_width))
    key_heads = (qkv.shape[1] - heads * value_width) // (2 * key_width)
    _delta_rule[triton.cdiv(value_width, STATE_COLUMNS), heads, len(slots)](
        qkv=qkv,
        b_gates=b,
        a_gates=a,
        a_log=a_log,
        dt_bias=dt_bias,
        states=states,
        out=out,
        starts=batch.replay.starts,
        slots=slots,
        num_drafts=batch.replay.num_drafts,
        B_STRIDE=b.stride(0),
        A_STRIDE=a.stride(0),
        BY_ROW=a.shape[1] > heads,
        LOWER_BOUND=lower_bound,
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
