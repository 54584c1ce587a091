"""The blocks that treat each token alone: a dense MLP, or routed experts with optional shared ones."""

from typing import Any, NamedTuple

import numpy as np

from shards.cpu.boxes import Box, box
from shards.cpu.jit import kernel
from shards.cpu.matmul import Matrix, grouped, linear
from shards.cpu.pointwise import combine, gated, route, sort_by_expert
from shards.cpu.residual import Residual, enter, leave
from shards.cpu.weights import floats, joined, matrix_of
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
    def __init__(self, module: Any, residual: Residual, threads: int) -> None:
        self.residual, self.mlp = residual, _box_mlp(module, threads)

    def __call__(self, x: Array, ids: Array) -> None:
        leave(self.residual, x, _mlp(self.mlp, enter(self.residual, x)))


def _box_mlp(module: Any, threads: int) -> Box:
    _demand_silu(module)
    return box((joined(module.gate_proj, module.up_proj, threads=threads), joined(module.down_proj, threads=threads)))


@kernel()
def _mlp(mlp: Box, x: Array) -> Array:
    gate_up, down = mlp.value
    return linear(down, gated(linear(gate_up, x), 1.0, 0.0))


class Routed(NamedTuple):
    residual: Residual
    router: Matrix
    rule: tuple  # the last arguments of `route`
    gate_up: Matrix
    down: Matrix
    alpha: float
    limit: float


@kernel()
def _add_routed(routed: Box, x: Array, ids: Array) -> Array:
    """Returns the normed input, which the shared experts take too."""
    residual, router, rule, gate_up, down, alpha, limit = routed.value
    normed = enter(residual, x)
    weights = route(linear(router, normed), ids, *rule)
    tokens, bounds, places = sort_by_expert(ids, len(down.codes))
    inner = gated(grouped(gate_up, normed, tokens, bounds), alpha, limit)
    leave(residual, x, combine(grouped(down, inner, np.arange(len(inner)), bounds), places, weights))
    return normed


class Experts:
    def __init__(self, block: Any, residual: Residual, family: Family, threads: int) -> None:
        experts = block.experts
        _demand_silu(experts)

        def matrix(name: str) -> Matrix:
            weight = getattr(experts, name)
            if experts.is_transposed and not isinstance(weight, Packed):
                weight = weight.mT
            return matrix_of(weight, getattr(experts, f"{name}_bias", None), threads)

        *rule, correction = Routing.of(block, family)
        routed = Routed(
            residual,
            joined(router_of(block), threads=threads, exact=True),  # rounding here would flip experts
            (*rule, np.zeros(experts.num_experts, np.float32) if correction is None else floats(correction)),
            matrix("gate_up_proj"),
            matrix("down_proj"),
            float(getattr(experts, "alpha", 1)),
            float(getattr(experts, "limit", 0)),
        )
        self.residual, self.routed = residual, box(routed)
        shared = getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None)
        self.shared = _box_mlp(shared, threads) if shared else None
        gate = getattr(block, "shared_expert_gate", None)
        self.shared_gate = joined(gate, threads=threads) if gate else None

    def __call__(self, x: Array, ids: Array) -> None:
        normed = _add_routed(self.routed, x, ids)
        if self.shared:
            shared = _mlp(self.shared, normed)
            if self.shared_gate:
                shared *= np.exp(-np.logaddexp(0, -linear(self.shared_gate, normed)))
            leave(self.residual, x, shared)
