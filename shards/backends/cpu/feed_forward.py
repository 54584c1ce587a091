"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.cpu import pointwise
from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import Matrix, grouped_gemm, linear
from shards.backends.cpu.metadata import AttentionMetadata
from shards.backends.cpu.pointwise import Activation, activate, combine, rms_norm, route, sort_by_expert
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.struct_refs import StructRef, struct_ref
from shards.backends.cpu.weights import floats, matrix_of, norm_of
from shards.backends.fusion import fuse
from shards.model.routing import Routing
from shards.model.spec import ExpertsSpec, MlpSpec, MoeSpec, ParallelMoeSpec

Array = np.ndarray
RoutingArgs = tuple[int, bool, Array, int, int, Array]  # the last arguments of `route`


def _mlp_weights(spec: MlpSpec, threads: int) -> StructRef:
    return struct_ref((matrix_of(fuse(*spec.gate_up), threads), matrix_of(spec.down, threads), spec.activation[:]))


@kernel()
def _mlp(mlp: StructRef, x: Array) -> Array:
    gate_up, down, activation = mlp.value
    return linear(down, activate(linear(gate_up, x), activation))


class Dense:
    def __init__(self, spec: MlpSpec, residual: Residual, threads: int) -> None:
        self.residual = residual
        self.mlp = _mlp_weights(spec, threads)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        add_residual(self.residual, x, _mlp(self.mlp, pre_norm(self.residual, x)))


class ExpertWeights(NamedTuple):
    gate_up: Matrix
    down: Matrix
    activation: Activation


def _expert_weights(spec: ExpertsSpec, threads: int) -> ExpertWeights:
    return ExpertWeights(matrix_of(spec.gate_up, threads), matrix_of(spec.down, threads), spec.activation[:])


@kernel()
def _experts(experts: ExpertWeights, x: Array, ids: Array, weights: Array) -> Array:
    """Each token's weighted sum of its experts' outputs, by two grouped GEMMs. ids, weights: [T, top_k]."""
    tokens, bounds, rows = sort_by_expert(ids, len(experts.down.codes))
    inner = activate(grouped_gemm(experts.gate_up, x, tokens, bounds), experts.activation)
    outputs = grouped_gemm(experts.down, inner, np.arange(len(inner)), bounds)
    return combine(outputs, rows, weights)


class ExpertsKernel:
    """Stands in for `forward` of transformers' experts."""

    def __init__(self, spec: ExpertsSpec, threads: int) -> None:
        self.experts = _expert_weights(spec, threads)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = _experts(self.experts, floats(x), ids.contiguous().numpy(), floats(weights))
        return torch.from_numpy(output).to(x.dtype)


def _routing_args(routing: Routing, num_experts: int) -> RoutingArgs:
    scoring = pointwise.SIGMOID if routing.sigmoid else pointwise.SOFTMAX
    if routing.sqrt_softplus:
        scoring = pointwise.SQRT_SOFTPLUS
    scales = np.full(num_experts, routing.scale, np.float64)
    if routing.expert_scales is not None:
        scales *= floats(routing.expert_scales)
    correction = np.zeros(num_experts, np.float32) if routing.correction is None else floats(routing.correction)
    return scoring, routing.renormalise, scales, routing.groups, routing.kept_groups, correction


class MoeWeights(NamedTuple):
    residual: Residual
    router: Matrix
    routing_args: RoutingArgs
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
        self.weights = MoeWeights(
            residual=residual,
            router=matrix_of(spec.router, threads, exact=True),  # rounding here would flip experts
            routing_args=_routing_args(spec.routing, spec.router.out_features),
            experts=_expert_weights(spec.experts, threads),
        )
        self.residual = residual
        self.routed = struct_ref(self.weights)
        self.table = None if spec.routing.table is None else spec.routing.table.numpy()
        self.latent = [matrix_of(projection, threads) for projection in spec.latent or ()]
        self.shared = _mlp_weights(spec.shared, threads) if spec.shared else None
        self.shared_gate = matrix_of(spec.shared_gate, threads) if spec.shared_gate else None

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        if self.table is not None:
            np.copyto(ids, self.table[metadata.batch.tokens], where=ids < 0)
        normed = self._add_latent_routed(x, ids) if self.latent else _add_routed(self.routed, x, ids)
        if self.shared:
            shared = _mlp(self.shared, normed)
            if self.shared_gate:
                shared *= np.exp(-np.logaddexp(0, -linear(self.shared_gate, normed)))  # a sigmoid that cannot overflow
            add_residual(self.residual, x, shared)

    def _add_latent_routed(self, x: Array, ids: Array) -> Array:
        """As `_add_routed`, with the experts between two projections."""
        residual, router, routing_args, experts = self.weights
        down, up = self.latent
        normed = pre_norm(residual, x)
        weights = route(linear(router, normed), ids, *routing_args)
        add_residual(residual, x, linear(up, _experts(experts, linear(down, normed), ids, weights)))
        return normed


class ParallelMoe:
    def __init__(self, spec: ParallelMoeSpec, residual: Residual, threads: int) -> None:
        self.residual = residual
        self.dense = _mlp_weights(spec.dense, threads)
        self.dense_norms = [norm_of(norm) for norm in spec.dense_norms]
        self.router_norm = norm_of(spec.router_norm)
        self.router = matrix_of(spec.router, threads, exact=True)
        self.logit_scale = np.float32(spec.logit_scale)
        self.routing_args = _routing_args(spec.routing, spec.router.out_features)
        self.experts = _expert_weights(spec.experts, threads)
        self.expert_norms = [norm_of(norm) for norm in spec.expert_norms]

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        inputs = pre_norm(self.residual, x)
        before, after = self.dense_norms
        add_residual(self.residual, x, rms_norm(after, _mlp(self.dense, rms_norm(before, inputs))))
        logits = linear(self.router, rms_norm(self.router_norm, inputs)) * self.logit_scale
        weights = route(logits, ids, *self.routing_args)
        before, after = self.expert_norms
        add_residual(self.residual, x, rms_norm(after, _experts(self.experts, rms_norm(before, inputs), ids, weights)))
