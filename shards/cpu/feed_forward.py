"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

from typing import Any

import numpy as np

from shards.cpu import pointwise
from shards.cpu.weights import Matrix, floats
from shards.errors import NoKernel
from shards.families import Family
from shards.model import router_of
from shards.packed import Packed
from shards.routing import Routing

Array = np.ndarray


def _demand_silu(module: Any) -> None:
    if module.config.hidden_act not in ("silu", "swish"):
        raise NoKernel(f"its activation is {module.config.hidden_act}")


class Dense:
    def __init__(self, module: Any, threads: int) -> None:
        _demand_silu(module)
        self.gate_up = Matrix.of(module.gate_proj, module.up_proj, threads=threads)
        self.down = Matrix.of(module.down_proj, threads=threads)

    def __call__(self, x: Array, ids: Array | None = None) -> Array:
        return self.down(pointwise.gated(self.gate_up(x), 1.0, 0.0))


class Experts:
    def __init__(self, block: Any, family: Family, threads: int) -> None:
        experts = block.experts
        _demand_silu(experts)

        def matrix(name: str) -> Matrix:
            weight = getattr(experts, name)
            if experts.is_transposed and not isinstance(weight, Packed):
                weight = weight.mT
            return Matrix(weight, getattr(experts, f"{name}_bias", None), threads)

        self.count, self.gate_up, self.down = experts.num_experts, matrix("gate_up_proj"), matrix("down_proj")
        self.activation = float(getattr(experts, "alpha", 1)), float(getattr(experts, "limit", 0))
        self.router = Matrix.of(router_of(block), threads=threads, exact=True)  # rounding here would flip experts
        *rule, correction = Routing.of(block, family)
        self.rule = *rule, np.zeros(self.count, np.float32) if correction is None else floats(correction)
        shared = getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None)
        self.shared = Dense(shared, threads) if shared else None
        gate = getattr(block, "shared_expert_gate", None)
        self.shared_gate = Matrix.of(gate, threads=threads) if gate else None

    def __call__(self, x: Array, ids: Array) -> Array:
        weights = pointwise.route(self.router(x), ids, *self.rule)
        tokens, bounds, places = pointwise.sort_by_expert(ids, self.count)
        inner = pointwise.gated(self.gate_up.by_expert(x, tokens, bounds), *self.activation)
        out = pointwise.combine(self.down.by_expert(inner, np.arange(len(inner)), bounds), places, weights)
        if self.shared:
            shared = self.shared(x)
            out += shared * np.exp(-np.logaddexp(0, -self.shared_gate(x))) if self.shared_gate else shared
        return out
