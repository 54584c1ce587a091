"""Kernels that treat each token alone: norms, activations, routing. T tokens, E experts, K of them chosen."""

from typing import NamedTuple

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import exp
from shards.backends.cpu.jit import MIN_PARALLEL_SIZE, kernel

Array = np.ndarray
f32 = np.float32


class Norm(NamedTuple):
    weight: Array
    eps: float


@kernel(inline=True)
def sigmoid(x: np.float32) -> np.float32:
    return f32(1) / (f32(1) + exp(-x))


@kernel()
def rms_norm(norm: Norm, x: Array) -> Array:
    """RMSNorm over each run of len(weight) columns: a whole row, or each of its heads."""
    weight, eps = norm
    out = np.empty(x.shape, f32)
    width = len(weight)
    for token in range(len(x)):
        for first in range(0, x.shape[1], width):
            source = x[token, first : first + width]
            target = out[token, first : first + width]
            squares = f32(0)
            for i in range(width):
                squares += source[i] * source[i]
            factor = f32(1 / np.sqrt(squares / width + eps))
            for i in range(width):
                target[i] = source[i] * factor * weight[i]
    return out


@kernel()
def _swiglu_row(row: Array, out: Array, alpha: np.float32, limit: np.float32) -> None:
    if limit > 0:  # gpt-oss: gate and up alternate, and both are clamped
        for i in range(len(out)):
            gate = min(row[2 * i], limit)
            up = max(min(row[2 * i + 1], limit), -limit)
            out[i] = gate * sigmoid(alpha * gate) * (up + f32(1))
    else:
        ups = row[len(out) :]
        for i in range(len(out)):
            out[i] = row[i] * sigmoid(row[i]) * ups[i]


@kernel(parallel=True)
def swiglu(gate_up: Array, alpha: float, limit: float) -> Array:
    """[n, 2 * inner] -> [n, inner]. A positive `limit` selects gpt-oss's clamped form."""
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), f32)
    if out.size < MIN_PARALLEL_SIZE:
        for row in range(len(out)):
            _swiglu_row(gate_up[row], out[row], f32(alpha), f32(limit))
    else:
        for row in prange(len(out)):
            _swiglu_row(gate_up[row], out[row], f32(alpha), f32(limit))
    return out


@kernel()
def _pop_argmax(scores: Array) -> int:
    """The index of the first maximum, which is then set to -inf. The index is in range even among NaNs."""
    best = 0
    for i in range(1, len(scores)):
        if scores[i] > scores[best]:
            best = i
    scores[best] = -np.inf
    return best


@kernel()
def _mask_groups(scores: Array, groups: int, kept: int) -> None:
    """Group-limited routing: masks all but the `kept` best groups. A group scores the sum of its top two."""
    size = len(scores) // groups
    group_scores = np.zeros(groups, f32)
    scratch = scores.copy()
    for group in range(groups):
        first = group * size
        for _ in range(2):
            group_scores[group] += scores[first + _pop_argmax(scratch[first : first + size])]
    for _ in range(kept):
        _pop_argmax(group_scores)
    for expert in range(len(scores)):
        if group_scores[expert // size] != -np.inf:  # not popped, hence not kept
            scores[expert] = -np.inf


@kernel()
def route(
    logits: Array,  # [T, E]
    ids: Array,  # [T, K]
    use_sigmoid: bool,  # or else softmax
    renormalise: bool,
    scale: float,
    groups: int,
    kept_groups: int,
    correction: Array,  # [E]: biases the choice among sigmoid scores, but not the weights
) -> Array:
    """Top-k routing. Fills the rows of `ids` that are -1, and returns the weights [T, K] of all rows."""
    weights = np.empty(ids.shape, f32)
    experts = logits.shape[1]
    scores = np.empty(experts, f32)
    choice = np.empty(experts, f32)
    for token in range(len(logits)):
        row = logits[token]
        max_logit = logits[token].max()
        total = f32(0)
        for e in range(experts):
            scores[e] = sigmoid(row[e]) if use_sigmoid else exp(row[e] - max_logit)
            choice[e] = scores[e] + correction[e] if use_sigmoid else row[e]
            total += scores[e]
        if ids[token, 0] < 0:
            if kept_groups < groups:
                _mask_groups(choice, groups, kept_groups)
            for k in range(ids.shape[1]):
                ids[token, k] = _pop_argmax(choice)
        chosen = f32(0)
        for k in range(ids.shape[1]):
            chosen += scores[ids[token, k]]
        if renormalise:
            divisor = chosen
        elif use_sigmoid:
            divisor = f32(1)
        else:
            divisor = total
        for k in range(ids.shape[1]):
            weights[token, k] = scores[ids[token, k]] / divisor * scale
    return weights


@kernel()
def sort_by_expert(ids: Array, experts: int) -> tuple[Array, Array, Array]:
    """A counting sort of the T * K choices by expert, into the rows of a grouped GEMM.

    Returns each row's token [T * K], each expert's first row [E + 1], and each choice's row [T, K].
    """
    bounds = np.zeros(experts + 1, np.int64)
    for expert in ids.flat:
        bounds[expert + 1] += 1
    for expert in range(experts):
        bounds[expert + 1] += bounds[expert]
    tokens = np.empty(ids.size, np.int64)
    rows = np.empty(ids.shape, np.int64)
    next_row = bounds.copy()
    for token in range(len(ids)):
        for k in range(ids.shape[1]):
            row = next_row[ids[token, k]]
            rows[token, k] = row
            tokens[row] = token
            next_row[ids[token, k]] += 1
    return tokens, bounds, rows


@kernel()
def _combine_row(outputs: Array, rows: Array, weights: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = 0
    for k in range(len(rows)):
        source = outputs[rows[k]]
        weight = weights[k]
        for i in range(len(out)):
            out[i] += weight * source[i]


@kernel(parallel=True)
def combine(outputs: Array, rows: Array, weights: Array) -> Array:
    """Each token's weighted sum of its experts' outputs. outputs: [T * K, hidden]; rows, weights: [T, K]."""
    out = np.empty((len(rows), outputs.shape[1]), f32)
    if outputs.size < 4 * MIN_PARALLEL_SIZE:
        for token in range(len(out)):
            _combine_row(outputs, rows[token], weights[token], out[token])
    else:
        for token in prange(len(out)):
            _combine_row(outputs, rows[token], weights[token], out[token])
    return out


@kernel()
def mul_sigmoid(x: Array, gate: Array) -> None:
    for token in range(len(x)):
        for i in range(x.shape[1]):
            x[token, i] *= sigmoid(gate[token, i])
