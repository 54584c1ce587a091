"""Kernels that treat each token alone: norms, gates, routing. T tokens, E experts, K of them chosen."""

from typing import NamedTuple

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import exp
from shards.backends.cpu.jit import PARALLEL_FROM, kernel

Array = np.ndarray
F = np.float32


class Norm(NamedTuple):
    weight: Array
    eps: float


@kernel(inline=True)
def sigmoid(x: np.float32) -> np.float32:
    return F(1) / (F(1) + exp(-x))


@kernel()
def rms_norm(norm: Norm, x: Array) -> Array:
    """Normalises each run of len(weight) columns: a whole row, or each of its heads."""
    weight, eps = norm
    out = np.empty(x.shape, F)
    width = len(weight)
    for token in range(len(x)):
        for first in range(0, x.shape[1], width):
            source = x[token, first : first + width]
            target = out[token, first : first + width]
            squares = F(0)
            for i in range(width):
                squares += source[i] * source[i]
            factor = F(1 / np.sqrt(squares / width + eps))
            for i in range(width):
                target[i] = source[i] * factor * weight[i]
    return out


@kernel()
def _gate_row(row: Array, out: Array, alpha: np.float32, limit: np.float32) -> None:
    if limit > 0:  # gpt-oss: gate and up alternate, and both are clamped
        for i in range(len(out)):
            gate = min(row[2 * i], limit)
            up = max(min(row[2 * i + 1], limit), -limit)
            out[i] = gate * sigmoid(alpha * gate) * (up + F(1))
    else:
        ups = row[len(out) :]
        for i in range(len(out)):
            out[i] = row[i] * sigmoid(row[i]) * ups[i]


@kernel(parallel=True)
def gated(gate_up: Array, alpha: float, limit: float) -> Array:
    """SwiGLU: [n, 2 * inner] -> [n, inner]."""
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), F)
    if out.size < PARALLEL_FROM:
        for row in range(len(out)):
            _gate_row(gate_up[row], out[row], F(alpha), F(limit))
    else:
        for row in prange(len(out)):
            _gate_row(gate_up[row], out[row], F(alpha), F(limit))
    return out


@kernel()
def _take_best(scores: Array) -> int:
    """The first largest score's index, which is then struck out. It is in range even among NaNs."""
    best = 0
    for i in range(1, len(scores)):
        if scores[i] > scores[best]:
            best = i
    scores[best] = -np.inf
    return best


@kernel()
def _drop_groups(scores: Array, groups: int, kept: int) -> None:
    """A group is worth its two best experts."""
    size = len(scores) // groups
    worth = np.zeros(groups, F)
    scratch = scores.copy()
    for group in range(groups):
        for _ in range(2):
            worth[group] += scores[group * size + _take_best(scratch[group * size : (group + 1) * size])]
    for _ in range(kept):
        _take_best(worth)
    for expert in range(len(scores)):
        if worth[expert // size] != -np.inf:
            scores[expert] = -np.inf


@kernel()
def route(
    logits: Array, ids: Array, use_sigmoid: bool, renormalise: bool, scale: float, groups: int, kept_groups: int,
    correction: Array,
) -> Array:  # fmt: skip
    """Fills the rows of ids [T, K] that are -1, and returns the weights [T, K] of all rows."""
    weights = np.empty(ids.shape, F)
    experts = logits.shape[1]
    scores = np.empty(experts, F)
    choice = np.empty(experts, F)
    for token in range(len(logits)):
        row = logits[token]
        peak = logits[token].max()
        total = F(0)
        for e in range(experts):
            scores[e] = sigmoid(row[e]) if use_sigmoid else exp(row[e] - peak)
            choice[e] = scores[e] + correction[e] if use_sigmoid else row[e]
            total += scores[e]
        if ids[token, 0] < 0:
            if kept_groups < groups:
                _drop_groups(choice, groups, kept_groups)
            for k in range(ids.shape[1]):
                ids[token, k] = _take_best(choice)
        chosen = F(0)
        for k in range(ids.shape[1]):
            chosen += scores[ids[token, k]]
        divisor = chosen if renormalise else F(1) if use_sigmoid else total
        for k in range(ids.shape[1]):
            weights[token, k] = scores[ids[token, k]] / divisor * scale
    return weights


@kernel()
def sort_by_expert(ids: Array, experts: int) -> tuple[Array, Array, Array]:
    """Orders the T * K choices by expert: each one's token, each expert's bounds, and each choice's place [T, K]."""
    bounds = np.zeros(experts + 1, np.int64)
    for expert in ids.flat:
        bounds[expert + 1] += 1
    for expert in range(experts):
        bounds[expert + 1] += bounds[expert]
    tokens = np.empty(ids.size, np.int64)
    places = np.empty(ids.shape, np.int64)
    free = bounds.copy()
    for token in range(len(ids)):
        for k in range(ids.shape[1]):
            places[token, k] = place = free[ids[token, k]]
            tokens[place] = token
            free[ids[token, k]] += 1
    return tokens, bounds, places


@kernel()
def _combine_row(outputs: Array, places: Array, weights: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = 0
    for k in range(len(places)):
        source = outputs[places[k]]
        weight = weights[k]
        for i in range(len(out)):
            out[i] += weight * source[i]


@kernel(parallel=True)
def combine(outputs: Array, places: Array, weights: Array) -> Array:
    """Each token's weighted sum of its experts' outputs."""
    out = np.empty((len(places), outputs.shape[1]), F)
    if outputs.size < 4 * PARALLEL_FROM:
        for token in range(len(out)):
            _combine_row(outputs, places[token], weights[token], out[token])
    else:
        for token in prange(len(out)):
            _combine_row(outputs, places[token], weights[token], out[token])
    return out


@kernel()
def times_sigmoid(x: Array, gate: Array) -> None:
    for token in range(len(x)):
        for i in range(x.shape[1]):
            x[token, i] *= sigmoid(gate[token, i])
