"""Turns transformers' layers into specs for the tuned backends.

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
from shards.model.parts import (
    MLP_MATRICES,
    SHARED_EXPERTS,
    child_of,
    expert_matrices_of,
    experts_of,
    feed_forward_of,
    mixer_of,
    router_of,
    routing_of,
    softmax_of,
    state_of,
)
from shards.model.spec import (
    AttentionSpec,
    ClampedSwiGlu,
    DeltaNetSpec,
    ExpertsSpec,
    FeedForwardSpec,
    HeadSpec,
    LayerSpec,
    LinearSpec,
    MixerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    ResidualSpec,
    Undescribed,
)
from shards.model.state import KvState, LatentState, RecurrentState
from shards.protocol.errors import NoKernel

Spec = TypeVar("Spec")


def describe_layer(layer: Module, index: int, config: ModelConfig) -> LayerSpec:
    mixer = mixer_of(layer)
    block = feed_forward_of(layer)
    routed = experts_of(block)
    experts = None if routed is None else _describe(routed, lambda: _experts(routed))
    if not config.family.plain:
        unknown = Undescribed(type(layer).__name__, "no kernel knows its design")
        return LayerSpec(unknown, unknown, unknown, experts if isinstance(experts, ExpertsSpec) else None)
    return LayerSpec(
        residuals=_describe(layer, lambda: _residuals(layer, config.family), except_in=(mixer, block)),
        mixer=_describe(mixer, lambda: _mixer(layer, index, config)),
        feed_forward=_describe(block, lambda: _feed_forward(block, config.family)),
        experts=experts if isinstance(experts, ExpertsSpec) else None,
    )


def describe_head(model: Module, family: Family) -> HeadSpec | Undescribed:
    """The final norm and the output projection."""
    if not family.plain:
        return Undescribed("head", "no kernel knows its design")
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


def _require(module: Module, *names: str) -> Module:
    child = child_of(module, *names)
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
    raise NoKernel("it keeps no keys")


def _attention(module: Module, index: int, config: ModelConfig) -> AttentionSpec:
    family = config.family
    q = _linear(_require(module, "q_proj", "q_gate_proj"))
    k, v, out = _linears(module, "k_proj", "v_proj", "o_proj")
    qk_norms = None
    if child_of(module, "q_norm") is not None:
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
    if child_of(module, "q_proj") is None:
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
    shared = child_of(block, *SHARED_EXPERTS)
    shared_gate = child_of(block, "shared_expert_gate")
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
        _require_silu(child_of(module.config, "mlp_hidden_act", "hidden_activation", "hidden_act") or "silu")
    elif type(module).__name__ == "GptOssExperts" and module.limit > 0:
        clamped = ClampedSwiGlu(float(module.alpha), float(module.limit))
    else:
        raise NoKernel("its experts have an activation of their own")
    return ExpertsSpec(type(module).__name__, *expert_matrices_of(module), clamped)
