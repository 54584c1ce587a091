"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.cpu.boxes import Box, box
from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import Matrix, grouped, linear
from shards.backends.cpu.mixers import Places
from shards.backends.cpu.pointwise import combine, gated, route, sort_by_expert
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.weights import floats, matrix_of
from shards.backends.fusion import fuse
from shards.model.spec import ExpertsSpec, MlpSpec, MoeSpec

Array = np.ndarray


def _box_mlp(spec: MlpSpec, threads: int) -> Box:
    return box((matrix_of(fuse(spec.gate, spec.up), threads), matrix_of(spec.down, threads)))


@kernel()
def _mlp(mlp: Box, x: Array) -> Array:
    gate_up, down = mlp.value
    return linear(down, gated(linear(gate_up, x), 1.0, 0.0))


class Dense:
    def __init__(self, spec: MlpSpec, residual: Residual, threads: int) -> None:
        self.residual = residual
        self.mlp = _box_mlp(spec, threads)

    def __call__(self, x: Array, places: Places, ids: Array) -> None:
        add_residual(self.residual, x, _mlp(self.mlp, pre_norm(self.residual, x)))


class ExpertWeights(NamedTuple):
    gate_up: Matrix
    down: Matrix
    alpha: float  # see `ExpertsSpec.gating`
    limit: float


def _expert_weights(spec: ExpertsSpec, threads: int) -> ExpertWeights:
    return ExpertWeights(matrix_of(spec.gate_up, threads), matrix_of(spec.down, threads), *spec.gating)


@kernel()
def _experts(experts: ExpertWeights, x: Array, ids: Array, weights: Array) -> Array:
    """Each token's weighted sum of its experts' outputs, by two grouped matrix products."""
    tokens, bounds, places = sort_by_expert(ids, len(experts.down.codes))
    inner = gated(grouped(experts.gate_up, x, tokens, bounds), experts.alpha, experts.limit)
    outputs = grouped(experts.down, inner, np.arange(len(inner)), bounds)
    return combine(outputs, places, weights)


class RoutedExperts:
    """Stands in for `forward` of transformers' experts."""

    def __init__(self, spec: ExpertsSpec, threads: int) -> None:
        self.experts = _expert_weights(spec, threads)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = _experts(self.experts, floats(x), ids.contiguous().numpy(), floats(weights))
        return torch.from_numpy(output).to(x.dtype)


class MoeWeights(NamedTuple):
    residual: Residual
    router: Matrix
    rule: tuple[bool, bool, float, int, int, Array]  # the last arguments of `route`
    experts: ExpertWeights


@kernel()
def _add_routed(moe: Box, x: Array, ids: Array) -> Array:
    """Norm, routing, experts and residual sum in one call. Returns the normed input, for the shared experts."""
    residual, router, rule, experts = moe.value
    normed = pre_norm(residual, x)
    weights = route(linear(router, normed), ids, *rule)
    add_residual(residual, x, _experts(experts, normed, ids, weights))
    return normed


class Moe:
    def __init__(self, spec: MoeSpec, residual: Residual, threads: int) -> None:
        routing = spec.routing
        correction = np.zeros(spec.router.out_features, np.float32)
        if routing.correction is not None:
            correction = floats(routing.correction)
        weights = MoeWeights(
            residual=residual,
            router=matrix_of(spec.router, threads, exact=True),  # rounding here would flip experts
            rule=(routing.sigmoid, routing.renormalise, routing.scale, routing.groups, routing.kept_groups, correction),
            experts=_expert_weights(spec.experts, threads),
        )
        self.residual = residual
        self.routed = box(weights)
        self.shared = _box_mlp(spec.shared, threads) if spec.shared else None
        self.shared_gate = matrix_of(spec.shared_gate, threads) if spec.shared_gate else None

    def __call__(self, x: Array, places: Places, ids: Array) -> None:
        normed = _add_routed(self.routed, x, ids)
        if self.shared:
            shared = _mlp(self.shared, normed)
            if self.shared_gate:
                shared *= np.exp(-np.logaddexp(0, -linear(self.shared_gate, normed)))  # a sigmoid that cannot overflow
            add_residual(self.residual, x, shared)
