"""Describes whole layers and the head: which blocks there are, and the residual connections around them."""

import dataclasses
from functools import partial

from torch import nn

from shards.checkpoint.config import ModelConfig
from shards.model.describe.claims import claiming, linear, linears, norm, require, unweighted_norm
from shards.model.describe.feed_forward import describe_feed_forward, mlp, parallel_moe
from shards.model.describe.mixers import describe_mixer
from shards.model.describe.recurrent import ngram
from shards.model.hf import Module
from shards.model.layer_range import LayerRange
from shards.model.parts import child_of, feed_forward_of, mixer_of, ngram_of
from shards.model.spec import (
    FeedForwardSpec,
    GatedStreamsSpec,
    HeadSpec,
    LayerSpec,
    LinearSpec,
    MixerSpec,
    MoeSpec,
    ResidualSpec,
    SinkhornStreamsSpec,
    StreamsSpec,
    Undescribed,
)
from shards.protocol.errors import NoKernel

Blocks = tuple[tuple[ResidualSpec, MixerSpec | FeedForwardSpec], ...]


def describe_layer(layer: Module, index: int, config: ModelConfig) -> LayerSpec | Undescribed:
    name = type(layer).__name__
    if config.family.plain:
        return _plain_layer(layer, index, config)
    if config.name not in BLOCKS:
        return Undescribed(name, "its family has no description")
    # DeepSeek V4's compressors have their own copies of the model's rotary frequencies.
    rotaries = tuple(module for key, module in layer.named_modules() if key.endswith(".rotary_emb"))
    blocks = BLOCKS[config.name]
    return claiming(layer, lambda: LayerSpec(name, blocks(layer, index, config), separable=False), except_in=rotaries)


def describe_head(model: LayerRange) -> HeadSpec | Undescribed:
    """The merging of the streams, the final norm and the output projection."""
    config = model.config
    merger = model.stream_merger
    head = nn.ModuleDict({"merger": merger, "norm": model.final_norm, "lm_head": model.module.lm_head})

    def make() -> HeadSpec:
        if not config.family.plain and config.name not in BLOCKS:
            raise NoKernel("its family has no description")
        return HeadSpec(
            name="head",
            streams=_streams(merger) if merger is not None and merger.state_dict() else None,
            norm=None if head.norm is None else norm(head.norm, config.family.centred_norm),
            linear=linear(head.lm_head),
        )

    return dataclasses.replace(claiming(head, make), name="head")


def _plain_layer(layer: Module, index: int, config: ModelConfig) -> LayerSpec | Undescribed:
    mixer = mixer_of(layer)
    block = feed_forward_of(layer)
    residuals = claiming(layer, lambda: _pre_norms(layer, config), except_in=(mixer, block))
    if isinstance(residuals, Undescribed):
        return residuals
    blocks = (
        (residuals[0], claiming(mixer, partial(describe_mixer, layer, index, config))),
        (residuals[1], claiming(block, partial(describe_feed_forward, block, config))),
    )
    return LayerSpec(type(layer).__name__, blocks, separable=True)


def _pre_norms(layer: Module, config: ModelConfig) -> tuple[ResidualSpec, ResidualSpec]:
    scale = float(getattr(layer, "residual_multiplier", 1))
    centred = config.family.centred_norm
    before_mixer = norm(require(layer, "input_layernorm", "operator_norm"), centred)
    before_feed_forward = norm(require(layer, "post_attention_layernorm", "ffn_norm"), centred)
    return ResidualSpec(before_mixer, scale), ResidualSpec(before_feed_forward, scale)


def _two_blocks(residuals: tuple[ResidualSpec, ...], layer: Module, index: int, config: ModelConfig) -> Blocks:
    return (
        (residuals[0], describe_mixer(layer, index, config)),
        (residuals[1], describe_feed_forward(feed_forward_of(layer), config)),
    )


def _pre_norm_blocks(layer: Module, index: int, config: ModelConfig) -> Blocks:
    return _two_blocks(_pre_norms(layer, config), layer, index, config)


def _granite_hybrid_blocks(layer: Module, index: int, config: ModelConfig) -> Blocks:
    """The shared MLP belongs to the layer, and not to the block of experts."""
    first, second = _pre_norms(layer, config)
    feed_forward: FeedForwardSpec = mlp(layer.shared_mlp)
    if layer.has_experts:
        routed = describe_feed_forward(layer.block_sparse_moe, config)
        assert isinstance(routed, MoeSpec)
        feed_forward = dataclasses.replace(routed, shared=mlp(layer.shared_mlp))
    return (first, describe_mixer(layer, index, config)), (second, feed_forward)


def _single_block(layer: Module, index: int, config: ModelConfig) -> Blocks:
    residual = ResidualSpec(norm(layer.norm))
    if mixer_of(layer) is None:
        return ((residual, describe_feed_forward(feed_forward_of(layer), config)),)
    return ((residual, describe_mixer(layer, index, config)),)


def _gemma_blocks(layer: Module, index: int, config: ModelConfig) -> Blocks:
    first = ResidualSpec(norm(layer.input_layernorm), post_norm=norm(layer.post_attention_layernorm))
    second = ResidualSpec(
        norm=None if layer.enable_moe_block else norm(layer.pre_feedforward_layernorm),
        post_norm=norm(layer.post_feedforward_layernorm),
        stream_scale=layer.layer_scalar,
    )
    feed_forward = parallel_moe(layer, config) if layer.enable_moe_block else mlp(layer.mlp)
    return (first, describe_mixer(layer, index, config)), (second, feed_forward)


def _qwen4_blocks(layer: Module, index: int, config: ModelConfig) -> Blocks:
    connections = (layer.attn_hyper_connection, layer.mlp_hyper_connection)
    residuals = tuple(ResidualSpec(norm=None, streams=_streams(connection)) for connection in connections)
    blocks = _two_blocks(residuals, layer, index, config)
    embedding = ngram_of(layer)
    return blocks if embedding is None else ((ResidualSpec(norm=None), ngram(embedding)), *blocks)


def _sinkhorn_blocks(layer: Module, index: int, config: ModelConfig) -> Blocks:
    residuals = tuple(
        dataclasses.replace(residual, streams=_streams(connection))
        for residual, connection in zip(_pre_norms(layer, config), (layer.attn_hc, layer.ffn_hc))
    )
    return _two_blocks(residuals, layer, index, config)


def _streams(module: Module) -> StreamsSpec:
    if hasattr(module, "hc_norm"):
        down, up = linears(module, "input_mix_weight_down", "input_mix_weight_up")
        inject = child_of(module, "block_inject_weight")
        return GatedStreamsSpec(
            module.hc_count, norm(module.hc_norm, centred=True), down, up, inject and linear(inject)
        )
    mix = require(module, "fn", "hc_fn")
    return SinkhornStreamsSpec(
        count=module.hc_mult,
        norm=unweighted_norm(module.input_norm, mix.shape[1], mix.device),
        mix=LinearSpec(mix),
        scales=require(module, "scale", "hc_scale"),
        bias=require(module, "base", "hc_base"),
        eps=float(require(module, "hc_eps", "eps")),
        iterations=getattr(module, "hc_sinkhorn_iters", 0),
    )


# Of the families that are not `plain`, those whose code has been read. The others may compute what no tensor shows.
BLOCKS = {
    "deepseek_v32": _pre_norm_blocks,
    "deepseek_v4": _sinkhorn_blocks,
    "gemma4": _gemma_blocks,
    "glm5_next": _sinkhorn_blocks,
    "glm_moe_dsa": _pre_norm_blocks,
    "granitemoehybrid": _granite_hybrid_blocks,
    "kimi_linear": _pre_norm_blocks,
    "lfm2_moe": _pre_norm_blocks,
    "minimax_m3_vl": _pre_norm_blocks,
    "nemotron_h": _single_block,
    "qwen4": _qwen4_blocks,
    "qwen4_exp": _qwen4_blocks,
    "qwen4_moe": _qwen4_blocks,
}
