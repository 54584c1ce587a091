"""Mamba2's selective scan, batched over requests. It advances their state slots in place."""

import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.recurrence import softplus
from shards.model.spec import MambaSpec

STATE_ROWS = 16  # of a head's state, which one program keeps in its registers


@triton.jit
def _scan(
    xbc: tl.tensor,  # [T, HEADS * P + 2 * GROUPS * N]
    z: tl.tensor,  # [T, HEADS * P], strided
    dt: tl.tensor,  # [T, HEADS], with the same stride
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,  # [slots, HEADS, P, N]
    out: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    num_drafts: tl.tensor,  # each request's last rows, which do not enter its slot
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Token by token: S <- decay * S + dt * x B'; out = (S C + skip * x) * SiLU(z).

    Grid: (tile of P, head, request). Rows of S [P, N] do not affect each other.
    """
    pdl_wait()
    head = tl.program_id(1)
    request = tl.program_id(2)
    slot = tl.load(slots + request).to(tl.int64)
    if slot < 0:  # a padding request
        return
    i = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    j = tl.arange(0, BLOCK_N)
    state_pointers = states + ((slot * HEADS + head) * P + i[:, None]) * N + j[None, :]
    mask = (i[:, None] < P) & (j[None, :] < N)
    state = tl.load(state_pointers, mask, 0.0)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    bias = tl.load(dt_bias + head).to(tl.float32)
    skip_weight = tl.load(skip + head).to(tl.float32)
    column = head * P + i
    b_column = HEADS * P + head // (HEADS // GROUPS) * N + j
    first = tl.load(starts + request)
    token = first.to(tl.int64)
    end = tl.load(starts + request + 1)
    last_settled = end - tl.load(num_drafts + request) - 1
    for row in range(first, end):
        source = xbc + token * (HEADS * P + 2 * GROUPS * N)
        x = tl.load(source + column, i < P, 0.0)
        b = tl.load(source + b_column, j < N, 0.0)
        c = tl.load(source + GROUPS * N + b_column, j < N, 0.0)
        gate = tl.load(z + token * STRIDE + column, i < P, 0.0).to(tl.float32)
        step = softplus(tl.load(dt + token * STRIDE + head).to(tl.float32) + bias)
        state = state * tl.exp(-rate * step) + (step * x)[:, None] * b[None, :]
        y = tl.sum(state * c[None, :], 1) + skip_weight * x
        tl.store(out + token * (HEADS * P) + column, y * gate * tl.sigmoid(gate), i < P)
        if row == last_settled:
            tl.store(state_pointers, state, mask)
        token += 1


def scan(xbc: Tensor, z: Tensor, dt: Tensor, spec: MambaSpec, states: Tensor, batch: DeviceBatch) -> Tensor:
    """Returns the gated output in float32, shaped like z. z and dt are columns of one projection."""
    _, heads, head_dim, state_size = states.shape
    out = xbc.new_empty(z.shape)
    _scan[triton.cdiv(head_dim, STATE_ROWS), heads, len(batch.states)](
        xbc=xbc,
        z=z,
        dt=dt,
        a_log=spec.a_log,
        dt_bias=spec.dt_bias,
        skip=spec.skip,
        states=states,
        out=out,
        starts=batch.replay.starts,
        slots=batch.states,
        num_drafts=batch.replay.num_drafts,
        STRIDE=z.stride(0),
        HEADS=heads,
        GROUPS=(xbc.shape[1] - heads * head_dim) // (2 * state_size),
        P=head_dim,
        N=state_size,
        BLOCK_P=STATE_ROWS,
        BLOCK_N=triton.next_power_of_2(state_size),
        num_warps=1,
        launch_pdl=pdl_enabled(),
    )
    return out
