"""Turns transformers' layers into specs. This is the only code that knows the attribute names inside a layer.

A spec must claim every parameter and buffer of its module, as the loader must fill each. A module that holds anything
else computes something unknown, so it is `Undescribed`. What leaves no trace in a module comes from the `Family`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from torch import Tensor, nn

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.families import Family
from shards.model import hf
from shards.model.hf import Module
from shards.model.routing import Routing
from shards.model.spec import (
    AttentionSpec,
    ClampedSwiGlu,
    DeltaNetSpec,
    ExpertsSpec,
    FeedForwardSpec,
    HeadSpec,
    KvState,
    LatentState,
    LayerSpec,
    LinearSpec,
    MixerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    RecurrentState,
    ResidualSpec,
    RopeSpec,
    Undescribed,
)
from shards.protocol.errors import NoKernel

Spec = TypeVar("Spec")

EXPERT_MATRICES = ("gate_up_proj", "down_proj")
MLP_MATRICES = ("gate_proj", "up_proj", "down_proj")
SHARED_EXPERTS = ("shared_expert", "shared_experts", "shared_mlp")
# Routers and gates are tiny and decisive, and the MLA kernels read `kv_b_proj` as it is.
NEVER_QUANTIZED = ("gate", "router", "wg", "shared_expert_gate", "kv_b_proj")


# The parts that every layer has, described or not.


def mixer_of(layer: Module) -> Module:
    """The block that mixes positions: attention or GatedDeltaNet."""
    return _child(layer, "linear_attn", "self_attn")


def feed_forward_of(layer: Module) -> Module:
    return _child(layer, "block_sparse_moe", "mlp")


def router_of(block: Module) -> Module | None:
    """None where the feed-forward block is dense."""
    return _child(block, "router", "gate")


def experts_of(block: Module) -> Module | None:
    return _child(block, "experts")


def correction_bias_of(block: Module) -> Tensor | None:
    """The bias that a router adds to its scores for choosing only. Some families keep it in the block."""
    owners = [router_of(block), block]
    biases = (_child(owner, "e_score_correction_bias") for owner in owners)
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


# Specs for the tuned backends.


def describe_layer(layer: Module, index: int, config: ModelConfig) -> LayerSpec:
    mixer = mixer_of(layer)
    block = feed_forward_of(layer)
    routed = experts_of(block)
    experts = None if routed is None else _describe(routed, lambda: _experts(routed))
    return LayerSpec(
        residuals=_describe(layer, lambda: _residuals(layer, config.family), except_in=(mixer, block)),
        mixer=_describe(mixer, lambda: _mixer(layer, index, config)),
        feed_forward=_describe(block, lambda: _feed_forward(block, config.family)),
        experts=experts if isinstance(experts, ExpertsSpec) else None,
    )


def describe_head(model: Module, family: Family) -> HeadSpec | Undescribed:
    """The final norm and the output projection."""
    head = nn.ModuleDict({"norm": model.model.norm, "lm_head": model.lm_head})
    spec = _describe(head, lambda: HeadSpec("head", _norm(head.norm, family.centred_norm), _linear(head.lm_head)))
    return dataclasses.replace(spec, name="head")


def _describe(module: Module, make: Callable[[], Spec], except_in: tuple[Module, ...] = ()) -> Spec | Undescribed:
    """The spec that `make` returns, if it claims all of the module's tensors. Those in `except_in` need none."""
    try:
        spec = make()
        claimed = {id(tensor) for tensor in _tensors_in((spec, except_in))}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if tensor.numel() and id(tensor) not in claimed:
                raise NoKernel(f"no kernel uses its {name}")
    except NoKernel as why:
        return Undescribed(type(module).__name__, str(why))
    return spec


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
        yield from value.buffers()
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in(tuple(vars(value).values()))


def _child(module: Module, *names: str) -> Module | None:
    """The attribute under the first of these names that is set."""
    children = (getattr(module, name, None) for name in names)
    return next((child for child in children if child is not None), None)


def _require(module: Module, *names: str) -> Module:
    child = _child(module, *names)
    if child is None:
        raise NoKernel(f"it has no {names[0]}")
    return child


def _require_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise NoKernel(f"its activation is {activation}")


def _linear(module: Module) -> LinearSpec:
    return LinearSpec(_require(module, "weight"), getattr(module, "bias", None))


def _linears(module: Module, *names: str) -> tuple[LinearSpec, ...]:
    return tuple(_linear(_require(module, name)) for name in names)


def _norm(module: Module, centred: bool) -> NormSpec:
    if "RMSNorm" not in type(module).__name__:
        raise NoKernel(f"its norm is a {type(module).__name__}")
    return NormSpec(
        weight=_require(module, "weight"),
        eps=float(_require(module, "eps", "variance_epsilon")),
        offset=1.0 if centred else 0.0,
    )


def _residuals(layer: Module, family: Family) -> tuple[ResidualSpec, ResidualSpec]:
    scale = float(getattr(layer, "residual_multiplier", 1))
    before_mixer = _norm(_require(layer, "input_layernorm"), family.centred_norm)
    before_feed_forward = _norm(_require(layer, "post_attention_layernorm"), family.centred_norm)
    return ResidualSpec(before_mixer, scale), ResidualSpec(before_feed_forward, scale)


def _mixer(layer: Module, index: int, config: ModelConfig) -> MixerSpec:
    module = mixer_of(layer)
    match state_of(layer, config):
        case RecurrentState():
            return _delta_net(module)
        case LatentState():
            return _mla(module, config)
        case KvState():
            return _attention(module, index, config)


def _attention(module: Module, index: int, config: ModelConfig) -> AttentionSpec:
    family = config.family
    q = _linear(_require(module, "q_proj", "q_gate_proj"))
    k, v, out = _linears(module, "k_proj", "v_proj", "o_proj")
    qk_norms = None
    if _child(module, "q_norm") is not None:
        q_norm = _norm(module.q_norm, family.centred_norm)
        k_norm = _norm(_require(module, "k_norm"), family.centred_norm)
        qk_norms = (q_norm, k_norm)
    scale, sinks = softmax_of(module)
    width = out.matrix.shape[-1]
    # NoPE: no positional encoding.
    nope = family.global_nope and bool(config.text.sliding_window) and not config.window(index)
    return AttentionSpec(
        name=type(module).__name__,
        q=q,
        k=k,
        v=v,
        out=out,
        qk_norms=qk_norms,
        sinks=sinks,
        num_heads=width // module.head_dim,
        head_dim=module.head_dim,
        gated=q.out_features == 2 * width,
        clip=getattr(config.text, "clip_qkv", None),
        rope="none" if nope else family.rope,
        scale=scale,
    )


def _mla(module: Module, config: ModelConfig) -> MlaSpec:
    centred = config.family.centred_norm
    q_up = None
    if _child(module, "q_proj") is None:
        q_norm = _norm(_require(module, "q_a_layernorm"), centred)
        q_up = (q_norm, _linear(_require(module, "q_b_proj")))
    kv_down, out = _linears(module, "kv_a_proj_with_mqa", "o_proj")
    return MlaSpec(
        name=type(module).__name__,
        q=_linear(_require(module, "q_proj", "q_a_proj")),
        q_up=q_up,
        kv_down=kv_down,
        kv_norm=_norm(_require(module, "kv_a_layernorm"), centred),
        kv_up=_require(module, "kv_b_proj").weight,
        out=out,
        num_heads=module.num_heads,
        rank=module.kv_lora_rank,
        nope_dim=module.qk_nope_head_dim,
        rope_dim=module.qk_rope_head_dim,
        interleaved=bool(config.text.rope_interleave),
        scale=float(module.scaling),
    )


def _delta_net(module: Module) -> DeltaNetSpec:
    _require_silu(module.activation)
    order = None
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next groups the outputs by key head
        projections = _linears(module, "in_proj_qkvz", "in_proj_ba")
        qkvz = _ungroup(module.num_k_heads, module.key_dim, module.key_dim, module.value_dim, module.value_dim)
        ba = _ungroup(module.num_k_heads, module.num_v_heads, module.num_v_heads)
        order = np.concatenate([qkvz, len(qkvz) + ba])
    else:
        projections = _linears(module, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    return DeltaNetSpec(
        name=type(module).__name__,
        projections=projections,
        order=order,
        qkv_dim=2 * module.key_dim + module.value_dim,
        value_dim=module.value_dim,
        num_value_heads=module.num_v_heads,
        conv_weight=module.conv1d.weight,
        a_log=_require(module, "A_log"),
        dt_bias=_require(module, "dt_bias"),
        norm=_norm(_require(module, "norm"), centred=False),  # the gated norm is never zero-centred
        out=_linear(_require(module, "out_proj")),
    )


def _ungroup(num_groups: int, *sizes: int) -> np.ndarray:
    """The permutation that makes each part contiguous, where every group holds a slice of each part."""
    columns = np.arange(sum(sizes)).reshape(num_groups, -1)
    parts = np.split(columns, np.cumsum(sizes)[:-1] // num_groups, axis=1)
    return np.concatenate([part.ravel() for part in parts])


def _feed_forward(block: Module, family: Family) -> FeedForwardSpec:
    router = router_of(block)
    if router is None:
        return _mlp(block)
    routing = routing_of(block, family)
    if routing.sparsemixer_eps is not None:
        raise NoKernel("it routes by sparsemixer")
    if not routing.sigmoid and routing.kept_groups < routing.groups:
        raise NoKernel("it ranks groups by their best expert")  # the kernels rank them by their best two
    shared = _child(block, *SHARED_EXPERTS)
    shared_gate = _child(block, "shared_expert_gate")
    return MoeSpec(
        name=type(block).__name__,
        router=_linear(getattr(router, "wg", router)),
        routing=routing,
        experts=_experts(_require(block, "experts")),
        shared=_mlp(shared) if shared else None,
        shared_gate=_linear(shared_gate) if shared_gate else None,
    )


def _mlp(module: Module) -> MlpSpec:
    gate, up, down = _linears(module, *MLP_MATRICES)
    _require_silu(module.config.hidden_act)
    return MlpSpec(type(module).__name__, gate, up, down)


def _experts(module: Module) -> ExpertsSpec:
    clamped = None
    if hf.has_plain_gate(module):
        _require_silu(module.config.hidden_act)
    elif type(module).__name__ == "GptOssExperts" and module.limit > 0:
        clamped = ClampedSwiGlu(float(module.alpha), float(module.limit))
    else:
        raise NoKernel("its experts have an activation of their own")
    return ExpertsSpec(type(module).__name__, *expert_matrices_of(module), clamped)
