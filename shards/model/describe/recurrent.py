"""Describes the mixers whose state has a fixed size."""

import numpy as np

from shards.model.describe.claims import conv, linear, linears, norm, require, require_silu
from shards.model.hf import Module
from shards.model.spec import DeltaNetSpec, MambaSpec, NgramSpec, ShortConvSpec
from shards.protocol.errors import NoKernel


def describe_recurrent(module: Module) -> DeltaNetSpec | MambaSpec | ShortConvSpec:
    if not hasattr(module, "conv1d"):
        projection, out = linears(module, "in_proj", "out_proj")
        return ShortConvSpec(type(module).__name__, projection, conv(require(module, "conv"), silu=False), out)
    require_silu(module.activation)
    if hasattr(module, "ssm_state_size"):
        return _mamba(module)
    return _kimi_delta_attention(module) if hasattr(module, "forget_gate") else _delta_net(module)


def _delta_net(module: Module) -> DeltaNetSpec:
    order = None
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next groups the outputs by key head
        projections = linears(module, "in_proj_qkvz", "in_proj_ba")
        qkvz = _ungroup(module.num_k_heads, module.key_dim, module.key_dim, module.value_dim, module.value_dim)
        ba = _ungroup(module.num_k_heads, module.num_v_heads, module.num_v_heads)
        order = np.concatenate([qkvz, len(qkvz) + ba])
    else:
        projections = linears(module, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    return DeltaNetSpec(
        name=type(module).__name__,
        projections=projections,
        order=order,
        sizes=(2 * module.key_dim + module.value_dim, module.value_dim, module.num_v_heads, module.num_v_heads),
        gates_up=None,
        conv=conv(module.conv1d),
        a_log=require(module, "A_log"),
        dt_bias=require(module, "dt_bias"),
        lower_bound=None,
        norm=norm(require(module, "norm")),  # the gated norm is never zero-centred
        silu_gate=_gates_by_silu(module.norm),
        out=linear(require(module, "out_proj")),
    )


def _ungroup(num_groups: int, *sizes: int) -> np.ndarray:
    """The permutation that makes each part contiguous, where every group holds a slice of each part."""
    columns = np.arange(sum(sizes)).reshape(num_groups, -1)
    parts = np.split(columns, np.cumsum(sizes)[:-1] // num_groups, axis=1)
    return np.concatenate([part.ravel() for part in parts])


def _kimi_delta_attention(module: Module) -> DeltaNetSpec:
    forget = module.forget_gate
    return DeltaNetSpec(
        name=type(module).__name__,
        projections=(*linears(module, "q_proj", "k_proj", "v_proj", "g_a_proj", "b_proj"), linear(forget.f_a_proj)),
        order=None,
        sizes=(module.conv_dim, module.head_dim, module.num_heads, module.head_dim),
        gates_up=(linear(module.g_b_proj), linear(forget.f_b_proj)),
        conv=conv(module.conv1d),
        a_log=forget.A_log,
        dt_bias=forget.dt_bias,
        lower_bound=getattr(forget, "safe_gate_lower_bound", None),
        norm=norm(module.o_norm),
        silu_gate=_gates_by_silu(module.o_norm),
        out=linear(module.o_proj),
    )


def _gates_by_silu(gated_norm: Module) -> bool:
    activation = getattr(gated_norm, "activation", "silu")
    if activation not in ("silu", "swish", "sigmoid"):
        raise NoKernel(f"its output gate is {activation}")
    return activation != "sigmoid"


def _mamba(module: Module) -> MambaSpec:
    return MambaSpec(
        name=type(module).__name__,
        projection=linear(module.in_proj),
        conv=conv(module.conv1d),
        a_log=module.A_log,
        dt_bias=module.dt_bias,
        skip=module.D,
        norm=norm(module.norm),
        out=linear(module.out_proj),
    )


def ngram(module: Module) -> NgramSpec:
    embedding = module.ple_embedding
    return NgramSpec(
        name=type(module).__name__,
        layer=module.layer_idx,
        table=embedding.ngram_embedding,
        multipliers=embedding.layer_multipliers,
        sizes=embedding.ngram_heads_vocab_sizes,
        offsets=embedding.ngram_heads_offsets,
        eos=embedding.eos_token_id,
        key=linear(module.key_proj),
        value=linear(module.value_proj),
        key_norm=norm(module.norm_key, centred=True),
        query_norm=norm(module.norm_query, centred=True),
        conv_norm=norm(module.norm_conv, centred=True),
        conv=conv(module.conv1d),
    )
