"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

import torch.nn.functional as F
from torch import Tensor

from shards.backends.cuda import moe_gemm, routing
from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.norms import BlockOutput
from shards.backends.cuda.weights import Linear, matrices_of
from shards.model.spec import ExpertsSpec, MlpSpec, MoeSpec


class Dense:
    def __init__(self, spec: MlpSpec) -> None:
        self.gate_up = Linear(spec.gate, spec.up)
        self.down = Linear(spec.down)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        gate, up = self.gate_up(x).chunk(2, 1)
        return BlockOutput(self.down(F.silu(gate).mul_(up)))


class ExpertsKernel:
    def __init__(self, spec: ExpertsSpec) -> None:
        self.gate_up = matrices_of(spec.gate_up)
        self.down = matrices_of(spec.down)
        self.gating = moe_gemm.Gating(*spec.gating)

    def outputs(self, x: Tensor, ids: Tensor) -> Tensor:
        """[T * top_k, hidden], not yet weighted. ids: int32 [T, top_k]."""
        choices = routing.sort_by_expert(ids, self.down.shape[0])
        inner = moe_gemm.grouped_gemm(x, self.gate_up, choices, self.gating)
        return moe_gemm.grouped_gemm(inner, self.down, choices)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Stands in for `forward` of transformers' experts."""
        outputs = self.outputs(x.contiguous(), ids.int().contiguous()).view(*ids.shape, -1)
        return (outputs * weights.float()[..., None]).sum(1).to(x.dtype)


class Moe:
    def __init__(self, spec: MoeSpec) -> None:
        self.router = Linear(spec.router)
        self.routing = spec.routing
        self.experts = ExpertsKernel(spec.experts)
        self.shared = Dense(spec.shared) if spec.shared else None
        self.shared_gate = Linear(spec.shared_gate) if spec.shared_gate else None

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        """The weighted sum is left to the next norm's kernel."""
        weights = routing.route(self.router(x.float()), ids, self.routing)
        outputs = self.experts.outputs(x, ids)
        return BlockOutput(
            dense=self.shared(x, batch, ids).dense if self.shared else None,
            dense_gate=self.shared_gate(x) if self.shared_gate else None,
            expert_outputs=outputs,
            expert_weights=weights,
        )
