"""The gated delta rule for prompts, a chunk of tokens at a time, as matrix products (the WY form).

A token does S <- D S + k u', with u = beta * (v - (D S)'k) and a diagonal decay D. Within a chunk, let G be the running
sum of log D, and write <x_i, k_j> for the sum over c of x_ic k_jc exp(G_ic - G_jc). With S as at the chunk's start:

    A_ij = beta_i <k_i, k_j> for j < i        T = (I + A)^-1
    P_ij = <q_i, k_j> for j <= i              U = T (beta V) - T (beta K exp G) S
    out = (Q exp G) S + P U                   S <- exp(G_last) S + (K exp(G_last - G))' U

One kernel prepares, for all chunks at once, all that does not depend on S. Another then walks along each prompt.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceChunkPlan
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.recurrence import Gates, log_decay
from shards.backends.cuda.tiles import MIN_BLOCK, block_for

MAX_WIDTH = 128  # wider heads leave no room in shared memory
STATE_COLUMNS = 32  # of a head's state, which one program keeps in its registers


def chunk_rows(states: Tensor, dtype: torch.dtype) -> int:
    """0 where the heads do not fit. float32 does without tensor cores, and gains nothing from large chunks."""
    if max(states.shape[2:]) > MAX_WIDTH:
        return 0
    return MIN_BLOCK if dtype.itemsize == 4 else 64


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="ieee")


@triton.jit
def _across_halves(half: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """[i, j]: i is in the second half, and j in the first, of one aligned run of 2 * half tokens.

    Each pair with j < i is so for exactly one power of two.
    """
    part = tl.arange(0, CHUNK) // half
    return (part[:, None] % 2 == 1) & (part[None, :] == part[:, None] - 1)


@triton.jit
def _invert(a: tl.tensor, CHUNK: tl.constexpr, LEVELS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """(I + a)^-1 for a strictly lower triangle, by block substitution: the solved diagonal blocks double in size."""
    token = tl.arange(0, CHUNK)
    inverse = tl.where(token[:, None] == token[None, :], 1.0, 0.0) - tl.where(_across_halves(1, CHUNK), a, 0.0)
    for level in range(1, LEVELS):
        corners = tl.where(_across_halves(1 << level, CHUNK), a, 0.0)
        inverse -= _dot(inverse, _dot(corners, inverse, DTYPE), DTYPE)
    return inverse


@triton.jit
def _prepare_chunks(
    qkv: tl.tensor,  # [R, 2 * KEY_HEADS * K + HEADS * V]
    b_gates: tl.tensor,
    a_gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    factors: tl.tensor,  # [R, HEADS, 3, K]: T (beta K exp G), Q exp G and K exp(G_last - G)
    updates: tl.tensor,  # [R, HEADS, V]: T (beta V)
    scores: tl.tensor,  # [R, HEADS, CHUNK]: P
    decays: tl.tensor,  # [chunks, HEADS, K]: exp(G_last)
    chunks: tl.tensor,  # see `ChunkPlan`
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    BY_ROW: tl.constexpr,  # each row of the state has its own decay
    LOWER_BOUND: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SCALE: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,  # log2(CHUNK)
    UNIT_DTYPE: tl.constexpr,  # for products of numbers that are at most 1
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Grid: (chunk, head). Rows past the chunk's end count as tokens that change nothing."""
    pdl_wait()
    chunk = tl.program_id(0)
    head = tl.program_id(1)
    end_row = tl.load(chunks + 2 * chunk + 1)
    if end_row == 0:  # a padding chunk
        return
    token = tl.arange(0, CHUNK)
    rows = (tl.load(chunks + 2 * chunk) + token).to(tl.int64)
    row = rows[:, None]
    i = tl.arange(0, BLOCK_K)[None, :]
    key_mask = (row < end_row) & (i < K)
    source = qkv + row * (2 * KEY_HEADS * K + HEADS * V)
    key_column = head // (HEADS // KEY_HEADS) * K + i
    q = tl.load(source + key_column, key_mask, 0.0)
    k = tl.load(source + KEY_HEADS * K + key_column, key_mask, 0.0)
    q *= (tl.rsqrt(tl.sum(q * q, 1) + 1e-6) * SCALE)[:, None]
    k *= tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
    beta = tl.sigmoid(tl.load(b_gates + row * B_STRIDE + head, row < end_row, 0.0).to(tl.float32))
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))

    if BY_ROW:
        a = tl.load(a_gates + row * A_STRIDE + head * K + i, key_mask, 0.0).to(tl.float32)
        a += tl.load(dt_bias + head * K + i, i < K, 0.0).to(tl.float32)
        g = tl.cumsum(tl.where(key_mask, log_decay(a, rate, LOWER_BOUND), 0.0), 0)
        # exp(G_i - G_j) must be split between the two factors of a product, and neither part may overflow.
        # So each pair is split at a token that lies between the two.
        kk = tl.zeros((CHUNK, CHUNK), tl.float32)
        qk = tl.where(token[:, None] == token[None, :], tl.sum(q * k, 1)[:, None], 0.0)
        for level in range(LEVELS):
            half = 1 << level
            middle = token // (2 * half) * (2 * half) + half - 1
            part = tl.exp(-tl.abs(g - tl.gather(g, tl.broadcast_to(middle[:, None], (CHUNK, BLOCK_K)), 0)))
            keys = (k * part).to(UNIT_DTYPE)
            pairs = _across_halves(half, CHUNK)
            kk += tl.where(pairs, _dot(keys, tl.trans(keys), UNIT_DTYPE), 0.0)
            qk += tl.where(pairs, _dot(q * part, tl.trans(keys), UNIT_DTYPE), 0.0)
    else:
        a = tl.load(a_gates + rows * A_STRIDE + head, rows < end_row, 0.0).to(tl.float32)
        a += tl.load(dt_bias + head).to(tl.float32)
        sums = tl.cumsum(tl.where(rows < end_row, log_decay(a, rate, LOWER_BOUND), 0.0), 0)
        g = sums[:, None]
        between = tl.exp(tl.where(token[:, None] >= token[None, :], g - sums[None, :], float("-inf")))
        keys = k.to(UNIT_DTYPE)
        kk = _dot(keys, tl.trans(keys), UNIT_DTYPE) * between
        qk = _dot(q, tl.trans(keys), UNIT_DTYPE) * between

    own = row * HEADS + head
    g_last = tl.sum(tl.where(token[:, None] == CHUNK - 1, g, 0.0), 0)[None, :]
    tl.store(decays + (chunk * HEADS + head) * K + i, tl.broadcast_to(tl.exp(g_last), (1, BLOCK_K)), i < K)
    tl.store(scores + own * CHUNK + token[None, :], qk, row < end_row)
    tl.store(factors + (own * 3 + 1) * K + i, q * tl.exp(g), key_mask)
    tl.store(factors + (own * 3 + 2) * K + i, k * tl.exp(g_last - g), key_mask)
    inverse = _invert(beta * kk, CHUNK, LEVELS, UNIT_DTYPE)
    tl.store(factors + own * 3 * K + i, _dot(inverse, beta * k * tl.exp(g), UNIT_DTYPE), key_mask)
    j = tl.arange(0, BLOCK_V)[None, :]
    value_mask = (row < end_row) & (j < V)
    v = tl.load(source + 2 * KEY_HEADS * K + head * V + j, value_mask, 0.0)
    tl.store(updates + own * V + j, _dot(inverse, beta * v, updates.dtype.element_ty), value_mask)


@triton.jit
def _walk_chunks(
    factors: tl.tensor,
    updates: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,  # [slots, HEADS, K, V]
    out: tl.tensor,  # [R, HEADS, V]
    prompts: tl.tensor,  # see `ChunkPlan`
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Grid: (tile of V, head, prompt). The state stays in float32, and is rounded only as a factor of a product."""
    pdl_wait()
    head = tl.program_id(1)
    prompt = prompts + tl.program_id(2) * 4
    end_row = tl.load(prompt + 1)
    if end_row == 0:  # a padding prompt
        return
    token = tl.arange(0, CHUNK)
    i = tl.arange(0, BLOCK_K)
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_pointers = states + ((tl.load(prompt + 2).to(tl.int64) * HEADS + head) * K + i[:, None]) * V + j
    state_mask = (i[:, None] < K) & (j < V)
    state = tl.load(state_pointers, state_mask, 0.0)
    decay = decays + (tl.load(prompt + 3) * HEADS + head) * K
    for first_row in range(tl.load(prompt), end_row, CHUNK):
        row = (first_row + token).to(tl.int64)[:, None]
        own = row * HEADS + head
        key_mask = (row < end_row) & (i[None, :] < K)
        value_mask = (row < end_row) & (j < V)
        w = tl.load(factors + own * 3 * K + i[None, :], key_mask, 0.0)
        q = tl.load(factors + (own * 3 + 1) * K + i[None, :], key_mask, 0.0)
        k = tl.load(factors + (own * 3 + 2) * K + i[None, :], key_mask, 0.0)
        p = tl.load(scores + own * CHUNK + token[None, :], row < end_row, 0.0)
        rounded = state.to(w.dtype)
        u = tl.load(updates + own * V + j, value_mask, 0.0).to(tl.float32) - _dot(w, rounded, w.dtype)
        tl.store(out + own * V + j, _dot(q, rounded, w.dtype) + _dot(p, u, w.dtype), value_mask)
        state = state * tl.load(decay + i, i < K, 0.0)[:, None] + _dot(tl.trans(k), u, w.dtype)
        decay += HEADS * K
    tl.store(state_pointers, state, state_mask)


def advance_prompts(qkv: Tensor, gates: Gates, states: Tensor, plan: DeviceChunkPlan, out: Tensor) -> None:
    """As `recurrence.delta_rule`, for the plan's prompts. Fills in their rows of `out`."""
    _, heads, key_width, value_width = states.shape
    factors = out.new_empty((len(qkv), heads, 3, key_width))
    updates = out.new_empty((len(qkv), heads, value_width))
    scores = out.new_empty((len(qkv), heads, plan.chunk_rows))
    decays = qkv.new_empty((len(plan.chunks), heads, key_width))
    block_k = block_for(key_width)
    block_v = block_for(value_width)
    is_float32 = out.itemsize == 4
    _prepare_chunks[len(plan.chunks), heads](
        qkv=qkv,
        b_gates=gates.b,
        a_gates=gates.a,
        a_log=gates.a_log,
        dt_bias=gates.dt_bias,
        factors=factors,
        updates=updates,
        scores=scores,
        decays=decays,
        chunks=plan.chunks,
        B_STRIDE=gates.b.stride(0),
        A_STRIDE=gates.a.stride(0),
        BY_ROW=gates.a.shape[1] > heads,
        LOWER_BOUND=gates.lower_bound,
        KEY_HEADS=(qkv.shape[1] - heads * value_width) // (2 * key_width),
        HEADS=heads,
        K=key_width,
        V=value_width,
        SCALE=key_width**-0.5,
        CHUNK=plan.chunk_rows,
        LEVELS=plan.chunk_rows.bit_length() - 1,
        UNIT_DTYPE=tl.float32 if is_float32 else tl.float16,  # three more bits than bfloat16
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        num_warps=8,
        num_stages=1,
        launch_pdl=pdl_enabled(),
    )
    columns = min(block_v, STATE_COLUMNS)
    _walk_chunks[triton.cdiv(value_width, columns), heads, len(plan.prompts)](
        factors=factors,
        updates=updates,
        scores=scores,
        decays=decays,
        states=states,
        out=out,
        prompts=plan.prompts,
        HEADS=heads,
        K=key_width,
        V=value_width,
        CHUNK=plan.chunk_rows,
        BLOCK_K=block_k,
        BLOCK_V=columns,
        num_stages=1 if is_float32 else 2,
        launch_pdl=pdl_enabled(),
    )
