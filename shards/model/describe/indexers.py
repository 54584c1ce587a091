"""Describes the indexers of sparse attention, and the compressors that make their keys."""

from shards.checkpoint.config import ModelConfig
from shards.model.describe.claims import linear, linears, norm
from shards.model.hf import Module
from shards.model.spec import CompressorSpec, IndexerSpec, LayerNormSpec, LinearSpec, Rotary
from shards.protocol.errors import NoKernel

COMPRESS_ROTARY = Rotary("compress", interleaved=True, trailing=True)


def describe_indexer(module: Module | None, config: ModelConfig) -> IndexerSpec | None:
    if module is None:
        return None
    match config.name:
        case "qwen4" | "qwen4_exp" | "qwen4_moe":
            return _mean_pooled(module)
        case "deepseek_v32":
            return _lightning(module, _single_keys(module, Rotary(None)))
        case "glm_moe_dsa":
            return _lightning(module, _single_keys(module, Rotary(None, interleaved=True, regrouped=True)))
        case "glm5_next":
            return _lightning(module, _gated_keys(module), tail=bool(module.index_kpool_always_select_tail))
        case "deepseek_v4":
            return _compressed(module)
        case "minimax_m3_vl":
            return _by_blocks(module)
    raise NoKernel("its indexer has no description")


def compressor(module: Module) -> CompressorSpec:
    """DeepSeek V4's, for its attention or for its indexer."""
    return CompressorSpec(
        projections=linears(module, "kv_proj", "gate_proj"),
        width=module.head_dim,
        group=module.compress_rate,
        position_bias=module.position_bias,
        norm=norm(module.kv_norm),
        rotary=COMPRESS_ROTARY,
    )


def _compressed(module: Module) -> IndexerSpec:
    return IndexerSpec(
        keys=compressor(module),
        num_heads=module.num_heads,
        budget=module.index_topk,
        q_up=linear(module.q_b_proj),
        head_weights=linear(module.scorer.weights_proj),
        as_positions=False,
    )


def _mean_pooled(module: Module) -> IndexerSpec:
    keys = CompressorSpec(
        projections=linears(module, "index_qk_proj"),
        width=module.index_head_dim,
        group=module.compress_ratio,
        norm=norm(module.k_layernorm, centred=True),
        rotary=Rotary(None),
    )
    return IndexerSpec(
        keys=keys,
        num_heads=module.index_n_heads,
        budget=module.token_budget // keys.group,
        q_norm=norm(module.q_layernorm, centred=True),
        tail=True,
    )


def _lightning(module: Module, keys: CompressorSpec, tail: bool = False) -> IndexerSpec:
    """DeepSeek V3.2's lightning indexer, over these keys."""
    return IndexerSpec(
        keys=keys,
        num_heads=module.n_heads,
        budget=module.index_topk // keys.group,
        q_up=linear(module.wq_b),
        head_weights=linear(module.weights_proj),
        tail=tail,
    )


def _single_keys(module: Module, rotary: Rotary) -> CompressorSpec:
    return CompressorSpec(linears(module, "wk"), module.head_dim, group=1, layer_norm=_key_norm(module), rotary=rotary)


def _gated_keys(module: Module) -> CompressorSpec:
    return CompressorSpec(
        projections=(linear(module.wk), LinearSpec(module.index_kpool_compress_gate)),
        width=module.head_dim,
        group=module.index_kpool,
        position_bias=module.index_kpool_compress_ape,
        layer_norm=_key_norm(module),
    )


def _key_norm(module: Module) -> LayerNormSpec:
    return LayerNormSpec(module.k_norm.weight, module.k_norm.bias, module.k_norm.eps)


def _by_blocks(module: Module) -> IndexerSpec:
    keys = CompressorSpec(
        projections=linears(module, "q_proj", "k_proj"),
        width=module.head_dim,
        group=1,
        norm=norm(module.k_norm, centred=True),
        rotary=Rotary(None),
    )
    return IndexerSpec(
        keys=keys,
        num_heads=module.num_heads,
        budget=module.topk_blocks,
        q_norm=norm(module.q_norm, centred=True),
        block=module.block_size,
        local_blocks=module.local_blocks,
    )
