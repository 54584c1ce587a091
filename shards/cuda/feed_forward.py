"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from shards.cuda import grouped, routing
from shards.cuda.norms import Update
from shards.cuda.weights import Linear, demand_silu, stack_of
from shards.families import Family
from shards.model import router_of
from shards.routing import Routing


class Dense:
    def __init__(self, module: Any) -> None:
        demand_silu(module.config.hidden_act)
        self.gate_up, self.down = Linear(module.gate_proj, module.up_proj), Linear(module.down_proj)

    def __call__(self, x: Tensor, ids: Tensor | None = None) -> Update:
        gate, up = self.gate_up(x).chunk(2, 1)
        return Update(self.down(F.silu(gate).mul_(up)))


class Experts:
    def __init__(self, block: Any, family: Family) -> None:
        experts = block.experts
        demand_silu(experts.config.hidden_act)
        self.gate_up, self.down = stack_of(experts, "gate_up_proj"), stack_of(experts, "down_proj")
        self.gating = grouped.Gating(float(getattr(experts, "alpha", 1)), float(getattr(experts, "limit", 0)))
        self.router, self.rule = Linear(router_of(block)), Routing.of(block, family)
        shared = getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None)
        gate = getattr(block, "shared_expert_gate", None)
        self.shared, self.shared_gate = shared and Dense(shared), gate and Linear(gate)

    def __call__(self, x: Tensor, ids: Tensor) -> Update:
        logits = self.router(x.float())
        weights = routing.route(logits, ids, self.rule)
        chosen = routing.sort_by_expert(ids, logits.shape[1])
        outputs = grouped.multiply(grouped.multiply(x, self.gate_up, chosen, self.gating), self.down, chosen)
        shared = self.shared(x).dense if self.shared else None
        return Update(shared, self.shared_gate(x) if self.shared_gate else None, outputs, weights)
