"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.cuda import moe_gemm, routing
from shards.backends.cuda.host_experts import HostExperts
from shards.backends.cuda.input_buffers import DeviceBatch, Needs
from shards.backends.cuda.norms import BlockOutput, rms_norm
from shards.backends.cuda.weights import Linear, matrices_of, norm_of, side_by_side
from shards.model.spec import Activation, ExpertsSpec, MlpSpec, MoeSpec, ParallelMoeSpec


def _activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """Only experts have their gate and up rows in turn."""
    if not activation.gated:
        return gate_up.relu_().square_()
    gate, up = gate_up.chunk(2, 1)
    if math.isfinite(activation.limit):
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
    if activation.up_offset:
        up = up + activation.up_offset
    if activation.cubic:
        return F.gelu(gate, approximate="tanh").mul_(up)
    return (F.silu(gate) if activation.alpha == 1 else gate * (activation.alpha * gate).sigmoid_()).mul_(up)


class Dense:
    def __init__(self, spec: MlpSpec) -> None:
        self.gate_up = Linear(*spec.gate_up)
        self.down = Linear(spec.down)
        self.activation = spec.activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(_activate(self.gate_up(x), self.activation))

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        return BlockOutput(self.forward(x))


class ExpertsKernel:
    def __init__(self, spec: ExpertsSpec) -> None:
        self.gate_up = matrices_of(spec.gate_up)
        (self.down,) = matrices_of(spec.down)
        self.activation = spec.activation

    def outputs(self, x: Tensor, ids: Tensor, distinct: bool = True) -> Tensor:
        """[T * top_k, hidden], not yet weighted. ids: int32 [T, top_k]."""
        choices = routing.sort_by_expert(ids, self.down.shape[0], distinct)
        if len(self.gate_up) == 1:
            inner = moe_gemm.grouped_gemm(x, self.gate_up[0], choices, self.activation)
        else:  # gate and up read the columns in orders of their own
            gate_up = side_by_side([moe_gemm.grouped_gemm(x, part, choices) for part in self.gate_up])
            inner = _activate(gate_up, self.activation)
        return moe_gemm.grouped_gemm(inner, self.down, choices)

    def routed(self, x: Tensor, batch: DeviceBatch, ids: Tensor, weights: Tensor, distinct: bool) -> BlockOutput:
        """The weighted sum is left to the next norm's kernel."""
        return BlockOutput(expert_outputs=self.outputs(x, ids, distinct), expert_weights=weights)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Stands in for `forward` of transformers' experts."""
        outputs = self.outputs(x.contiguous(), ids.int().contiguous(), distinct=False).view(*ids.shape, -1)
        return (outputs * weights.float()[..., None]).sum(1).to(x.dtype)


Experts = ExpertsKernel | HostExperts


class Moe:
    def __init__(self, spec: MoeSpec, experts: Experts, needs: Needs) -> None:
        self.router = Linear(spec.router)
        self.routing = spec.routing
        self.experts = experts
        self.latent = [Linear(projection) for projection in spec.latent or ()]
        self.shared = Dense(spec.shared) if spec.shared else None
        self.shared_gate = Linear(spec.shared_gate) if spec.shared_gate else None
        needs.tokens |= spec.routing.table is not None

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        table = self.routing.table
        if table is not None:
            ids.copy_(torch.where(ids < 0, table.index_select(0, batch.tokens), ids))
        weights = routing.route(self.router(x.float()), ids, self.routing)
        inputs = self.latent[0](x) if self.latent else x
        routed = self.experts.routed(inputs, batch, ids, weights, distinct=table is None)
        if self.latent:  # the sum is projected back, and then stands as one expert's output
            summed = rms_norm(torch.zeros_like(inputs), None, routed)
            routed = BlockOutput(expert_outputs=self.latent[1](summed), expert_weights=weights.new_ones((len(x), 1)))
        return routed._replace(
            dense=self.shared.forward(x) if self.shared else None,
            dense_gate=self.shared_gate(x) if self.shared_gate else None,
        )


class ParallelMoe:
    def __init__(self, spec: ParallelMoeSpec, experts: Experts) -> None:
        self.spec = spec
        self.dense = Dense(spec.dense)
        self.dense_norms = [norm_of(norm) for norm in spec.dense_norms]
        self.router_norm = norm_of(spec.router_norm)
        self.router = Linear(spec.router)
        self.experts = experts
        self.expert_norms = [norm_of(norm) for norm in spec.expert_norms]

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        before, after = self.dense_norms
        dense = rms_norm(self.dense.forward(rms_norm(x, before)), after)
        logits = self.router(rms_norm(x.float(), self.router_norm)).mul_(self.spec.logit_scale)
        weights = routing.route(logits, ids, self.spec.routing)
        before, after = self.expert_norms
        routed = self.experts.routed(rms_norm(x, before), batch, ids, weights, distinct=True)
        return BlockOutput(rms_norm(torch.zeros_like(x), after, routed).add_(dense))
