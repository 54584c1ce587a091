"""Kernels that treat each token alone: norms, activations, routing. T tokens, E experts, K of them chosen."""

from typing import NamedTuple

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import exp
from shards.backends.cpu.jit import MIN_PARALLEL_SIZE, kernel

Array = np.ndarray
f32 = np.float32
Activation = tuple[float, float, float, float, bool, bool, bool]  # the fields of `spec.Activation`
SOFTMAX, SIGMOID, SQRT_SOFTPLUS = range(3)  # how router logits become scores


class Norm(NamedTuple):
    weight: Array  # repeats along a row
    eps: float
    width: int


@kernel(inline=True)
def sigmoid(x: np.float32) -> np.float32:
    return f32(1) / (f32(1) + exp(-x))


@kernel()
def rms_norm(norm: Norm, x: Array) -> Array:
    """RMSNorm over each run of `width` columns: a whole row, or each of its heads."""
    weights, eps, width = norm
    out = np.empty(x.shape, f32)
    for token in range(len(x)):
        for first in range(0, x.shape[1], width):
            source = x[token, first : first + width]
            target = out[token, first : first + width]
            weight = weights[first % len(weights) :]
            squares = f32(0)
            for i in range(width):
                squares += source[i] * source[i]
            factor = f32(1 / np.sqrt(squares / width + eps))
            for i in range(width):
                target[i] = source[i] * factor * weight[i]
    return out


@kernel()
def _activate_row(row: Array, out: Array, activation: Activation) -> None:
    alpha = f32(activation[0])
    cubic = f32(activation[1])
    limit = f32(activation[2])
    up_offset = f32(activation[3])
    alternating, gated, clamps_after = activation[4:]
    ups = row[len(out) :]
    if not gated:
        for i in range(len(out)):
            out[i] = f32(0) if row[i] < 0 else row[i] * row[i]
    elif alternating:  # gpt-oss
        for i in range(len(out)):
            gate = min(row[2 * i], limit)
            up = max(min(row[2 * i + 1], limit), -limit)
            out[i] = gate * sigmoid(alpha * gate) * (up + f32(1))
    elif clamps_after:
        for i in range(len(out)):
            gate = row[i] * sigmoid(row[i] * (alpha + cubic * row[i] * row[i]))
            out[i] = min(gate, limit) * (max(min(ups[i], limit), -limit) + up_offset)
    elif alpha == 1 and limit == np.inf and not (cubic or up_offset):  # plain SwiGLU
        for i in range(len(out)):
            out[i] = row[i] * sigmoid(row[i]) * ups[i]
    else:
        for i in range(len(out)):
            gate = min(row[i], limit)
            up = max(min(ups[i], limit), -limit)
            out[i] = gate * sigmoid(gate * (alpha + cubic * gate * gate)) * (up + up_offset)


@kernel(parallel=True)
def activate(gate_up: Array, activation: Activation) -> Array:
    """[n, 2 * inner], or [n, inner] where there is no gate -> [n, inner]."""
    out = np.empty((len(gate_up), gate_up.shape[1] // (1 + activation[5])), f32)
    if out.size < MIN_PARALLEL_SIZE:
        for row in range(len(out)):
            _activate_row(gate_up[row], out[row], activation)
    else:
        for row in prange(len(out)):
            _activate_row(gate_up[row], out[row], activation)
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
    scoring: int,
    renormalise: bool,
    scales: Array,  # [E]: of the weights
    groups: int,
    kept_groups: int,
    correction: Array,  # [E]: biases the choice, but not the weights. Softmax has none.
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
            if scoring == SQRT_SOFTPLUS:
                scores[e] = np.sqrt(max(row[e], f32(0)) + np.log1p(exp(-abs(row[e]))))
            else:
                scores[e] = sigmoid(row[e]) if scoring == SIGMOID else exp(row[e] - max_logit)
            choice[e] = row[e] if scoring == SOFTMAX else scores[e] + correction[e]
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
        elif scoring == SOFTMAX:
            divisor = total
        else:
            divisor = f32(1)
        for k in range(ids.shape[1]):
            weights[token, k] = scores[ids[token, k]] / divisor * scales[ids[token, k]]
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
