"""Finds the parts that every layer has, described or not: its mixer, router, experts and cache.

This and describe.py are the only code that knows the attribute names inside transformers' layers.
"""

from torch import Tensor

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.families import Family
from shards.model.hf import Module
from shards.model.routing import Routing
from shards.model.spec import LinearSpec, RopeSpec
from shards.model.state import KvState, LatentState, RecurrentState

EXPERT_MATRICES = ("gate_up_proj", "down_proj")
MLP_MATRICES = ("gate_proj", "up_proj", "down_proj")
SHARED_EXPERTS = ("shared_expert", "shared_experts", "shared_mlp")
# Routers and gates are tiny and decisive, and the MLA kernels read `kv_b_proj` as it is.
NEVER_QUANTIZED = ("gate", "router", "wg", "shared_expert_gate", "kv_b_proj")


def mixer_of(layer: Module) -> Module:
    """The block that mixes positions: attention or GatedDeltaNet."""
    return child_of(layer, "linear_attn", "self_attn")


def feed_forward_of(layer: Module) -> Module:
    return child_of(layer, "block_sparse_moe", "mlp")


def router_of(block: Module) -> Module | None:
    """None where the feed-forward block is dense."""
    return child_of(block, "router", "gate")


def experts_of(block: Module) -> Module | None:
    return child_of(block, "experts")


def correction_bias_of(block: Module) -> Tensor | None:
    """The bias that a router adds to its scores for choosing only. Some families keep it in the block."""
    owners = [router_of(block), block]
    biases = (child_of(owner, "e_score_correction_bias") for owner in owners)
    return next((bias for bias in biases if bias is not None), None)


def empty_shared_experts_of(block: Module) -> list[str]:
    """The names of the shared MLPs of width 0, which some families build where the config has no shared experts."""
    shared = {name: getattr(block, name, None) for name in SHARED_EXPERTS}
    return [name for name, mlp in shared.items() if mlp is not None and not mlp.down_proj.in_features]


def softmax_of(attention: Module) -> tuple[float, Tensor | None]:
    """The scale of the attention scores, and the sinks if there are any."""
    return float(attention.scaling), getattr(attention, "sinks", None)


def expert_matrices_of(experts: Module) -> tuple[LinearSpec, LinearSpec]:
    gate_up, down = (
        LinearSpec(getattr(experts, name), getattr(experts, f"{name}_bias", None), experts.is_transposed)
        for name in EXPERT_MATRICES
    )
    return gate_up, down


def state_of(layer: Module, config: ModelConfig) -> KvState | LatentState | RecurrentState:
    mixer = mixer_of(layer)
    if hasattr(mixer, "conv1d"):
        return RecurrentState(
            conv_shape=(mixer.conv_kernel_size - 1, mixer.conv_dim),
            state_shape=(mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim),
        )
    if hasattr(mixer, "kv_lora_rank"):
        return LatentState(mixer.kv_lora_rank, mixer.qk_rope_head_dim)
    return KvState(config.text.num_key_value_heads, mixer.head_dim)


def routing_of(block: Module, family: Family) -> Routing:
    router: Module = router_of(block)
    sigmoid = family.scoring == "sigmoid"
    grouped = getattr(router, "topk_method", None) != "greedy"
    scale = getattr(router, "routed_scaling_factor", getattr(router, "router_scaling_factor", 1.0))
    return Routing(
        sigmoid=sigmoid,
        renormalise=bool(getattr(router, "norm_topk_prob", family.renormalise)),
        scale=float(scale),
        groups=getattr(router, "num_group", 1) if grouped else 1,
        kept_groups=getattr(router, "topk_group", 1) if grouped else 1,
        correction=correction_bias_of(block) if sigmoid else None,
        sparsemixer_eps=router.router_jitter_noise if family.scoring == "sparsemixer" else None,
    )


def rope_of(model: Module) -> RopeSpec:
    rotary = model.model.rotary_emb
    return RopeSpec(rotary.inv_freq, float(rotary.attention_scaling))


def child_of(module: Module, *names: str) -> Module | None:
    """The attribute under the first of these names that is set."""
    children = (getattr(module, name, None) for name in names)
    return next((child for child in children if child is not None), None)
