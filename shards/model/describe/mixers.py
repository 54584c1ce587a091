"""Describes the blocks that mix positions: attention here, and the others in `recurrent`."""

from torch import Tensor

from shards.checkpoint.config import ModelConfig
from shards.model.describe.claims import linear, linears, norm, require, unweighted_norm
from shards.model.describe.indexers import compressor, describe_indexer
from shards.model.describe.recurrent import describe_recurrent
from shards.model.hf import Module
from shards.model.parts import child_of, mixer_of, softmax_of, state_of
from shards.model.spec import AttentionSpec, CompressedAttentionSpec, MixerSpec, MlaSpec, Rotary
from shards.model.state import LatentState, RecurrentState
from shards.protocol.errors import NoKernel


def describe_mixer(layer: Module, index: int, config: ModelConfig) -> MixerSpec:
    module = mixer_of(layer)
    if config.name == "deepseek_v4":
        return _compressed_attention(module, config)
    match state_of(layer, config):
        case None:
            raise NoKernel("it reads another layer's keys")
        case RecurrentState():
            return describe_recurrent(module)
        case LatentState():
            return _mla(module, index, config)
    return _attention(module, index, config)


def _attention(module: Module, index: int, config: ModelConfig) -> AttentionSpec:
    family = config.family
    q = linear(require(module, "q_proj", "q_gate_proj"))
    k = linear(require(module, "k_proj"))
    out = linear(require(module, "o_proj", "out_proj"))
    keys_are_values = getattr(module, "use_alternative_attention", False)
    qk_norms = None
    if (q_norm := child_of(module, "q_norm", "q_layernorm")) is not None:
        k_norm = require(module, "k_norm", "k_layernorm")
        qk_norms = (norm(q_norm, family.centred_norm), norm(k_norm, family.centred_norm))
    v_norm = None
    if hasattr(module, "v_norm"):
        v_norm = unweighted_norm(module.v_norm, module.head_dim, module.k_norm.weight.device)
    scale, sinks = softmax_of(module)
    width = out.matrix.shape[-1]
    # NoPE: no positional encoding.
    nope = family.global_nope and bool(config.text.sliding_window) and not config.window(index)
    return AttentionSpec(
        name=type(module).__name__,
        q=q,
        k=k,
        v=None if keys_are_values else linear(require(module, "v_proj")),
        out=out,
        qk_norms=qk_norms,
        v_norm=v_norm,
        sinks=sinks,
        num_heads=width // module.head_dim,
        head_dim=module.head_dim,
        gated=q.out_features == 2 * width,
        clip=getattr(config.text, "clip_qkv", None),
        rotary=None if nope else Rotary(config.rope_name(index), interleaved=family.rope == "interleaved"),
        scale=scale,
        indexer=describe_indexer(child_of(module, "indexer"), config),
    )


def _mla(module: Module, index: int, config: ModelConfig) -> MlaSpec:
    centred = config.family.centred_norm
    q_up = None
    if child_of(module, "q_proj") is None:
        q_up = (norm(require(module, "q_a_layernorm"), centred), linear(require(module, "q_b_proj")))
    kv_down, out = linears(module, "kv_a_proj_with_mqa", "o_proj")
    # The families that are not plain never read the config's option.
    interleaved = bool(config.text.rope_interleave) if config.family.plain else True
    return MlaSpec(
        name=type(module).__name__,
        q=linear(require(module, "q_proj", "q_a_proj")),
        q_up=q_up,
        kv_down=kv_down,
        kv_norm=norm(require(module, "kv_a_layernorm"), centred),
        kv_up=require(module, "kv_b_proj").weight,
        out=out,
        num_heads=module.num_heads,
        rank=module.kv_lora_rank,
        nope_dim=module.qk_nope_head_dim,
        rope_dim=module.qk_rope_head_dim,
        rotary=Rotary(None, interleaved, regrouped=interleaved and not config.family.keeps_pairs, trailing=True),
        scale=float(module.scaling),
        indexer=describe_indexer(child_of(module, "indexer"), config),
        reuses_indices=config.reuses_indices(index),
    )


def _compressed_attention(module: Module, config: ModelConfig) -> CompressedAttentionSpec:
    q, q_up, kv, out_groups, out = linears(module, "q_a_proj", "q_b_proj", "kv_proj", "o_a_proj", "o_b_proj")
    if not isinstance(out_groups.weight, Tensor):
        raise NoKernel("its grouped output projection is compressed")
    pooling = module.compressor
    return CompressedAttentionSpec(
        name=type(module).__name__,
        q=q,
        q_up=(norm(module.q_a_norm), q_up),
        head_norm=unweighted_norm(module.q_b_norm, module.head_dim, module.sinks.device),
        kv=kv,
        kv_norm=norm(module.kv_norm),
        out_groups=out_groups.weight,
        num_groups=module.o_a_proj.n_groups,
        out=out,
        sinks=module.sinks,
        num_heads=module.num_heads,
        head_dim=module.head_dim,
        window=module.sliding_window,
        rotary=Rotary(module.rope_layer_type, interleaved=True, trailing=True),
        scale=float(module.scaling),
        compressor=pooling and compressor(pooling),
        indexer=describe_indexer(pooling and pooling.indexer, config),
    )
