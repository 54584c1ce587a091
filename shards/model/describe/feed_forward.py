"""Describes the blocks that treat each token alone."""

import dataclasses
import math

import torch.nn.functional as F
from torch import nn

from shards.checkpoint.config import ModelConfig
from shards.model import hf
from shards.model.describe.claims import claiming, linear, linears, norm, require
from shards.model.hf import Module
from shards.model.parts import (
    SHARED_EXPERTS,
    child_of,
    expert_matrices_of,
    experts_of,
    feed_forward_of,
    in_host_memory,
    router_of,
    routing_of,
)
from shards.model.spec import Activation, ExpertsSpec, FeedForwardSpec, MlpSpec, MoeSpec, NormSpec, ParallelMoeSpec
from shards.protocol.errors import NoKernel

GELU_ALPHA = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(y)) / 2 = sigmoid(2y)
ACTIVATIONS = {  # by transformers' class or torch's function
    "SiLUActivation": Activation(),
    "SiLU": Activation(),
    "silu": Activation(),
    "GELUTanh": Activation(alpha=GELU_ALPHA, cubic=0.044715 * GELU_ALPHA),
    "ReLUSquaredActivation": Activation(gated=False),
}
HY_V4 = ("HYV4Experts", "HYV4VLExperts")
# The modules that clamp the gate from above and up on both sides, and are otherwise as usual.
CLAMPED = ("DeepseekV4Experts", "DeepseekV4MLP", "Glm5NextTextExperts", "Glm5NextTextMLP", *HY_V4)
CLAMPED_AFTER = ("Step3p7Experts", "BailingHybridExperts")  # clamp the activated gate, in the layers that have a limit
SILU_BY_NAME = ("Glm5NextTextExperts", "Lfm2MoeMLP", *HY_V4)  # have no attribute for their activation
MLP_NAMES = (  # the matrices before the activation, and the one after it
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("input_linear", "output_linear"),
    ("up_proj", "down_proj"),
)


def describe_experts(layer: Module) -> ExpertsSpec | None:
    """The routed experts alone, which have a kernel even where the layer around them has none."""
    module = experts_of(feed_forward_of(layer))
    spec = None if module is None else claiming(module, lambda: _experts(module))
    return spec if isinstance(spec, ExpertsSpec) else None


def describe_feed_forward(block: Module, config: ModelConfig) -> FeedForwardSpec:
    router = router_of(block)
    if router is None:
        return mlp(block)
    routing = routing_of(block, config.family)
    if routing.sparsemixer_eps is not None:
        raise NoKernel("it routes by sparsemixer")
    if not routing.sigmoid and routing.kept_groups < routing.groups:
        raise NoKernel("it ranks groups by their best expert")  # the kernels rank them by their best two
    if config.name == "minimax_m3_vl":  # its block scales the experts' sum
        routing = dataclasses.replace(routing, scale=float(block.routed_scaling_factor))
    latent = None
    if not isinstance(getattr(block, "fc1_latent_proj", None), nn.Identity | None):
        latent = linear(block.fc1_latent_proj), linear(block.fc2_latent_proj)
    shared = child_of(block, *SHARED_EXPERTS)
    shared_gate = child_of(block, "shared_expert_gate")
    return MoeSpec(
        name=type(block).__name__,
        router=linear(getattr(router, "wg", router)),
        routing=routing,
        experts=_experts(require(block, "experts")),
        latent=latent,
        shared=mlp(shared) if shared else None,
        shared_gate=linear(shared_gate) if shared_gate else None,
    )


def parallel_moe(layer: Module, config: ModelConfig) -> ParallelMoeSpec:
    router = layer.router
    return ParallelMoeSpec(
        name=type(layer).__name__,
        dense=mlp(layer.mlp),
        dense_norms=(norm(layer.pre_feedforward_layernorm), norm(layer.post_feedforward_layernorm_1)),
        router_norm=NormSpec(router.scale, float(router.eps), offset=0.0, width=len(router.scale)),
        router=linear(router.proj),
        logit_scale=float(router.scalar_root_size),
        routing=routing_of(layer, config.family),
        experts=_experts(layer.experts),
        expert_norms=(norm(layer.pre_feedforward_layernorm_2), norm(layer.post_feedforward_layernorm_2)),
    )


def mlp(module: Module) -> MlpSpec:
    names = next((names for names in MLP_NAMES if hasattr(module, names[0])), MLP_NAMES[0])
    *gate_up, down = linears(module, *names)
    return MlpSpec(type(module).__name__, tuple(gate_up), down, _activation(module, gated=names[0] != "up_proj"))


def _experts(module: Module) -> ExpertsSpec:
    name = type(module).__name__
    if not hf.has_plain_gate(module) and name not in (*CLAMPED, *CLAMPED_AFTER, "GptOssExperts", "MiniMaxM3VLExperts"):
        raise NoKernel("its experts have an activation of their own")
    activation = _activation(module, module.has_gate)
    return ExpertsSpec(name, *expert_matrices_of(module), activation, on_host=in_host_memory(module))


def _activation(module: Module, gated: bool) -> Activation:
    owner = type(module).__name__
    if owner == "GptOssExperts":
        return Activation(float(module.alpha), limit=float(module.limit), up_offset=1.0, alternating=True)
    if owner.startswith("MiniMaxM3VL"):
        return Activation(float(module.swiglu_alpha), limit=float(module.swiglu_limit), up_offset=1.0)
    function = F.silu if owner in SILU_BY_NAME else require(module, "act_fn", "activation")
    name = getattr(function, "__name__", type(function).__name__)
    if name not in ACTIVATIONS or ACTIVATIONS[name].gated != gated:
        raise NoKernel(f"its activation is {name}")
    if owner in CLAMPED:
        return ACTIVATIONS[name]._replace(limit=float(require(module, "swiglu_limit", "limit")))
    if owner in CLAMPED_AFTER and module.limit is not None:
        return ACTIVATIONS[name]._replace(limit=float(module.limit), clamps_after=True)
    return ACTIVATIONS[name]
