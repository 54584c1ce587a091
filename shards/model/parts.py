"""Finds the parts that every layer has, described or not: its mixer, router, experts and cache.

This and `describe` are the only code that knows the attribute names inside transformers' layers.
"""

import torch
from torch import Tensor

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.families import Family
from shards.model.hf import Module
from shards.model.routing import Routing
from shards.model.spec import LinearSpec, RopeSpec
from shards.model.state import KvState, LatentState, MixerState, PooledState, RecurrentState, SlotState, State

MLP_MATRICES = ("gate_proj", "up_proj", "down_proj")
FUSED_MATRICES = (  # the linear layers of one module that the kernels make one matrix, and so need one format
    ("q_proj", "q_gate_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("gate_proj", "up_proj", "w1", "w3"),
)
SHARED_EXPERTS = ("shared_expert", "shared_experts", "shared_mlp")
# Routers and gates are tiny and decisive, and the MLA kernels read `kv_b_proj` as it is.
NEVER_QUANTIZED = ("gate", "router", "wg", "proj", "shared_expert_gate", "weights_proj", "kv_b_proj")
# The text model's modules before its first layer, and after its last.
EMBEDDINGS = ("embed_tokens", "embeddings")
LAYER_INPUTS = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
STREAM_MERGERS = ("hyper_connection_mixer", "hc_head")
FINAL_NORMS = ("norm", "norm_f", "embedding_norm")


def mixer_of(layer: Module) -> Module | None:
    """The block that mixes positions. A layer of Nemotron has either that or a feed-forward block."""
    if hasattr(layer, "mixer"):
        return layer.mixer if layer.block_type.endswith("attention") else None
    return child_of(layer, "linear_attn", "self_attn", "mamba", "conv")


def feed_forward_of(layer: Module) -> Module | None:
    """In Gemma 4, the router and the experts belong to the layer itself."""
    if hasattr(layer, "mixer"):
        return None if layer.block_type.endswith("attention") else layer.mixer
    if hasattr(layer, "experts"):
        return layer
    return child_of(layer, "block_sparse_moe", "mlp", "feed_forward", "shared_mlp")


def indexer_of(mixer: Module) -> Module | None:
    """What chooses the keys of sparse attention. None also where a layer reuses an earlier one's choice."""
    return child_of(compressor_of(mixer) or mixer, "indexer")


def compressor_of(mixer: Module) -> Module | None:
    """What pools DeepSeek V4's keys and values beyond its window."""
    return child_of(mixer, "compressor")


def ngram_of(layer: Module) -> Module | None:
    """Qwen4's per-layer embedding (PLE) of hashed n-grams."""
    return child_of(layer, "ple")


def is_latent(mixer: Module) -> bool:
    return hasattr(mixer, "kv_lora_rank")


def has_keys_as_values(mixer: Module) -> bool:
    """DeepSeek V4's attention, which has one vector for each position."""
    return hasattr(mixer, "compressor")


def router_of(block: Module) -> Module | None:
    """None where the feed-forward block is dense."""
    return child_of(block, "router", "gate")


def experts_of(block: Module) -> Module | None:
    return child_of(block, "experts")


def keep_in_host_memory(experts: Module) -> None:
    """Call it before the range is allocated."""
    experts.in_host_memory = True


def in_host_memory(experts: Module | None) -> bool:
    return getattr(experts, "in_host_memory", False)


def correction_bias_of(block: Module) -> Tensor | None:
    """The bias that a router adds to its scores for choosing only. Some families keep it in the block."""
    owners = [router_of(block), block]
    biases = (child_of(owner, "e_score_correction_bias", "expert_bias") for owner in owners)
    return next((bias for bias in biases if bias is not None), None)


def empty_shared_experts_of(block: Module) -> list[str]:
    """The names of the shared MLPs of width 0, which some families build where the config has no shared experts."""
    shared = {name: getattr(block, name, None) for name in SHARED_EXPERTS}
    return [name for name, mlp in shared.items() if mlp is not None and not mlp.down_proj.in_features]


def softmax_of(attention: Module) -> tuple[float, Tensor | None]:
    """The scale of the attention scores, and the sinks if there are any."""
    return float(attention.scaling), getattr(attention, "sinks", None)


def expert_matrix_names(experts: Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_matrices_of(experts: Module) -> tuple[LinearSpec, LinearSpec]:
    gate_up, down = (
        LinearSpec(getattr(experts, name), getattr(experts, f"{name}_bias", None), experts.is_transposed)
        for name in expert_matrix_names(experts)
    )
    return gate_up, down


def states_of(layer: Module, config: ModelConfig) -> dict[str, State]:
    """All that the layer keeps, by the name of each part. The prefix store saves them in this order."""
    states: dict[str, State] = {}
    mixer = mixer_of(layer)
    if own := state_of(layer, config):
        states["mixer"] = own
    for name, module in (("compressed", compressor_of(mixer)), ("index", indexer_of(mixer))):
        if module is not None:
            states[name], tail = _pooling_of(module, config)
            if tail:
                states[f"{name}_tail"] = tail
    if ngram := ngram_of(layer):
        states["ngram_conv"] = SlotState(ngram.short_conv_state_len, ngram.conv1d.in_channels)
        states["ngram_tokens"] = SlotState(1, ngram.ple_embedding.context_len, torch.int64)
    return states


def state_of(layer: Module, config: ModelConfig) -> MixerState | None:
    """None where the layer has no mixer, or attends to another layer's keys."""
    mixer = mixer_of(layer)
    if mixer is None or getattr(mixer, "is_kv_shared_layer", False):
        return None
    if conv := child_of(mixer, "conv1d", "conv"):
        return RecurrentState((conv.kernel_size[0] - 1, conv.in_channels), _recurrent_shape(mixer))
    if is_latent(mixer):
        return LatentState(mixer.kv_lora_rank, mixer.qk_rope_head_dim)
    if has_keys_as_values(mixer):
        return LatentState(mixer.head_dim, rope_dim=0)
    num_heads = mixer.k_proj.out_features // mixer.head_dim
    values: Module = child_of(mixer, "v_proj", "k_proj")
    return KvState(num_heads, mixer.head_dim, values.out_features // num_heads)


def _recurrent_shape(mixer: Module) -> tuple[int, int, int]:
    if hasattr(mixer, "num_v_heads"):  # GatedDeltaNet
        return mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim
    if hasattr(mixer, "ssm_state_size"):  # Mamba2
        return mixer.num_heads, mixer.head_dim, mixer.ssm_state_size
    if hasattr(mixer, "forget_gate"):  # KDA
        return mixer.num_heads, mixer.head_dim, mixer.head_dim
    return 0, 0, 0


def _pooling_of(module: Module, config: ModelConfig) -> tuple[PooledState, SlotState | None]:
    """An indexer's or a compressor's entries, and the inputs of its unfinished group."""
    if hasattr(module, "position_bias"):  # DeepSeek V4: keys and gates, of two groups where they overlap
        group, width = module.position_bias.shape
        return PooledState(group, module.head_dim), SlotState(group * width // module.head_dim, 2 * width)
    if hasattr(module, "compress_ratio"):  # Qwen4: keys, with their cos and sin
        rotary_dim = int(config.text.head_dim * config.ropes[None].get("partial_rotary_factor", 1))
        group = module.compress_ratio
        return PooledState(group, module.index_head_dim), SlotState(group, module.index_head_dim + 2 * rotary_dim)
    if hasattr(module, "index_kpool"):  # GLM-5.3-Flash: keys and gates
        return PooledState(module.index_kpool, module.head_dim), SlotState(module.index_kpool, 2 * module.head_dim)
    return PooledState(1, module.head_dim), None


def routing_of(block: Module, family: Family) -> Routing:
    router: Module = router_of(block)
    grouped = getattr(router, "topk_method", None) != "greedy"
    scale = child_of(router, "routed_scaling_factor", "router_scaling_factor", "route_scale")
    selection = child_of(router, "expert_selection_fn")  # Cohere's, whose softmax is over the chosen experts alone
    return Routing(
        sigmoid=(selection or family.scoring) == "sigmoid",
        renormalise=selection == "softmax" or bool(getattr(router, "norm_topk_prob", family.renormalise)),
        scale=1.0 if scale is None else float(scale),
        groups=getattr(router, "num_group", 1) if grouped else 1,
        kept_groups=getattr(router, "topk_group", 1) if grouped else 1,
        correction=correction_bias_of(block) if family.scoring in ("sigmoid", "sqrt_softplus") else None,
        sparsemixer_eps=router.router_jitter_noise if family.scoring == "sparsemixer" else None,
        sqrt_softplus=family.scoring == "sqrt_softplus",
        expert_scales=child_of(router, "per_expert_scale"),
        table=child_of(router, "tid2eid"),
    )


def router_logits(router: Module, first_output: Tensor) -> Tensor:
    """Gemma 4's router returns probabilities where the others return logits."""
    return first_output.log() if hasattr(router, "per_expert_scale") else first_output


def rope_of(model: Module, name: str | None = None) -> RopeSpec | None:
    """`name` is `ModelConfig.rope_name`. None where the model has no such rotary embedding."""
    rotary = child_of(model.model, "rotary_emb")
    prefix = f"{name}_" if name else ""
    inv_freq = child_of(rotary, f"{prefix}inv_freq")
    return None if inv_freq is None else RopeSpec(inv_freq, float(getattr(rotary, f"{prefix}attention_scaling")))


def child_of(module: Module, *names: str) -> Module | None:
    """The attribute under the first of these names that is set."""
    children = (getattr(module, name, None) for name in names)
    return next((child for child in children if child is not None), None)
