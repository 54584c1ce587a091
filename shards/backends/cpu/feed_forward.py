"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import Matrix, grouped_gemm, linear
from shards.backends.cpu.mixers import AttentionMetadata
from shards.backends.cpu.pointwise import combine, route, sort_by_expert, swiglu
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.struct_refs import StructRef, struct_ref
from shards.backends.cpu.weights import floats, matrix_of
from shards.backends.fusion import fuse
from shards.model.spec import ExpertsSpec, MlpSpec, MoeSpec

Array = np.ndarray


def _mlp_weights(spec: MlpSpec, threads: int) -> StructRef:
    return struct_ref((matrix_of(fuse(spec.gate, spec.up), threads), matrix_of(spec.down, threads)))


@kernel()
def _mlp(mlp: StructRef, x: Array) -> Array:
    gate_up, down = mlp.value
    return linear(down, swiglu(linear(gate_up, x), 1.0, 0.0))  # a limit of 0: plain SwiGLU


class Dense:
    def __init__(self, spec: MlpSpec, residual: Residual, threads: int) -> None:
        self.residual = residual
        self.mlp = _mlp_weights(spec, threads)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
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
    """Each token's weighted sum of its experts' outputs, by two grouped GEMMs. ids, weights: [T, top_k]."""
    tokens, bounds, rows = sort_by_expert(ids, len(experts.down.codes))
    inner = swiglu(grouped_gemm(experts.gate_up, x, tokens, bounds), experts.alpha, experts.limit)
    outputs = grouped_gemm(experts.down, inner, np.arange(len(inner)), bounds)
    return combine(outputs, rows, weights)


class ExpertsKernel:
    """Stands in for `forward` of transformers' experts."""

    def __init__(self, spec: ExpertsSpec, threads: int) -> None:
        self.experts = _expert_weights(spec, threads)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = _experts(self.experts, floats(x), ids.contiguous().numpy(), floats(weights))
        return torch.from_numpy(output).to(x.dtype)


class MoeWeights(NamedTuple):
    residual: Residual
    router: Matrix
    routing_args: tuple[bool, bool, float, int, int, Array]  # the last arguments of `route`
    experts: ExpertWeights


@kernel()
def _add_routed(moe: StructRef, x: Array, ids: Array) -> Array:
    """Norm, routing, experts and residual sum in one call. Returns the normed input, for the shared experts."""
    residual, router, routing_args, experts = moe.value
    normed = pre_norm(residual, x)
    weights = route(linear(router, normed), ids, *routing_args)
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
            routing_args=(
                routing.sigmoid,
                routing.renormalise,
                routing.scale,
                routing.groups,
                routing.kept_groups,
                correction,
            ),
            experts=_expert_weights(spec.experts, threads),
        )
        self.residual = residual
        self.routed = struct_ref(weights)
        self.shared = _mlp_weights(spec.shared, threads) if spec.shared else None
        self.shared_gate = matrix_of(spec.shared_gate, threads) if spec.shared_gate else None

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        normed = _add_routed(self.routed, x, ids)
        if self.shared:
            shared = _mlp(self.shared, normed)
            if self.shared_gate:
                shared *= np.exp(-np.logaddexp(0, -linear(self.shared_gate, normed)))  # a sigmoid that cannot overflow
            add_residual(self.residual, x, shared)
