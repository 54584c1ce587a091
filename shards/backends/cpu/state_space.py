"""Mamba2's selective scan, batched over requests. It advances their state slots in place."""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.state_updates import state_space_step
from shards.backends.cpu.jit import kernel

Array = np.ndarray
f32 = np.float32


@kernel()
def _scan_head(
    xbc: Array, dt: Array, decay: Array, skip: np.float32, num_drafts: int, state: Array, out: Array, head: int
) -> None:
    """One head of one request; state: [head_dim, state_size]."""
    heads = dt.shape[1]
    head_dim, state_size = state.shape
    groups = (xbc.shape[1] - heads * head_dim) // (2 * state_size)
    b_column = heads * head_dim + head // (heads // groups) * state_size
    for token in range(len(xbc)):
        if token == len(xbc) - num_drafts:
            state = state.copy()
        x = xbc[token, head * head_dim :]
        b = xbc[token, b_column:]
        c = xbc[token, b_column + groups * state_size :]
        target = out[token, head * head_dim :]
        state_space_step(state, decay[token, head], dt[token, head], x, b, c, target)
        for i in range(head_dim):
            target[i] += skip * x[i]


@kernel(parallel=True)
def scan(
    xbc: Array, dt: Array, decay: Array, skip: Array, states: Array, starts: Array, slots: Array, num_drafts: Array
) -> Array:
    """Token by token. Returns [T, heads * head_dim]. A request's last `num_drafts` rows do not enter its slot.

    xbc: [T, heads * head_dim + 2 * groups * state_size]; dt, decay: [T, heads];
    states: [slots, heads, head_dim, state_size].
    """
    heads = states.shape[1]
    out = np.empty((len(xbc), heads * states.shape[2]), f32)
    for task in prange(heads * len(slots)):
        head = np.int64(task) // len(slots)
        request = np.int64(task) % len(slots)
        start = starts[request]
        stop = starts[request + 1]
        state = states[slots[request], head]
        _scan_head(
            xbc[start:stop],
            dt[start:stop],
            decay[start:stop],
            skip[head],
            num_drafts[request],
            state,
            out[start:stop],
            head,
        )
    return out
