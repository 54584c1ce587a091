"""Published models' shapes with generated weights, made on the device: no download, and no disk."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.families import FAMILIES, family_name
from shards.checkpoint.formats import PREQUANTIZED
from shards.model.layer_range import LayerRange
from shards.protocol.messages import Span


class Shapes(NamedTuple):
    model_type: str
    fields: Mapping[str, object]  # of its config
    packing: tuple[str, int] | None = None  # the experts' format, and the columns that share a scale


QWEN3 = dict(
    hidden_size=2048,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
    vocab_size=151936,
)
MODELS = {
    "granite-3.1-1b-a400m": Shapes(
        "granitemoe",
        dict(
            hidden_size=1024,
            num_hidden_layers=24,
            num_attention_heads=16,
            num_key_value_heads=8,
            num_local_experts=32,
            num_experts_per_tok=8,
            intermediate_size=512,
            vocab_size=49155,
            tie_word_embeddings=True,
            attention_multiplier=0.125,
        ),
    ),
    "Qwen3-30B-A3B": Shapes("qwen3_moe", QWEN3),
    "Qwen3-30B-A3B-FP8": Shapes("qwen3_moe", QWEN3, packing=("fp8", 128)),
    "Qwen3.5-35B-A3B": Shapes(
        "qwen3_5_moe_text",
        dict(
            hidden_size=2048,
            num_hidden_layers=40,
            num_attention_heads=16,
            num_key_value_heads=2,
            head_dim=256,
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
            linear_num_key_heads=16,
            linear_num_value_heads=32,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            vocab_size=248320,
        ),
    ),
    "gpt-oss-20b": Shapes(
        "gpt_oss",
        dict(
            hidden_size=2880,
            num_hidden_layers=24,
            num_attention_heads=64,
            num_key_value_heads=8,
            head_dim=64,
            num_local_experts=32,
            num_experts_per_tok=4,
            intermediate_size=2880,
            sliding_window=128,
            vocab_size=201088,
        ),
        packing=("mxfp4", 32),
    ),
    # The first five layers, of which three are dense.
    "DeepSeek-V3/5": Shapes(
        "deepseek_v3",
        dict(
            hidden_size=7168,
            num_hidden_layers=5,
            num_attention_heads=128,
            q_lora_rank=1536,
            kv_lora_rank=512,
            qk_nope_head_dim=128,
            qk_rope_head_dim=64,
            v_head_dim=128,
            n_routed_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=2048,
            n_group=8,
            topk_group=4,
            vocab_size=129280,
        ),
        packing=("fp8", 128),
    ),
}


def empty_range(name: str, dtype: str, span: Span | None = None) -> LayerRange:
    """On the meta device."""
    model_type, fields, packing = MODELS[name]
    family = family_name(model_type)
    config = ModelConfig(None, family, FAMILIES[family], AutoConfig.for_model(model_type, **fields), dtype, None)  # type: ignore[arg-type]
    model = LayerRange(config, span or Span(0, config.num_layers - 1), dtype)
    model.tied = span is None and bool(fields.get("tie_word_embeddings"))
    if packing is None:
        return model
    format, block_size = packing
    for key, experts in list(model.expert_matrices()):
        model.replace(key, PREQUANTIZED[format](tuple(experts.matrix.shape), (block_size, block_size)))
    return model


def generated_range(name: str, dtype: str, device: torch.device) -> LayerRange:
    model = empty_range(name, dtype)
    model.allocate(device)
    _fill(model.tensors(), model.config.family.centred_norm)
    return model


def generated_peer(name: str, dtype: str, device: torch.device) -> PreTrainedModel:
    """transformers' model of the same shapes. Its experts are not compressed."""
    model_type, fields, _ = MODELS[name]
    with device:
        config = AutoConfig.for_model(model_type, **fields)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    _fill(model.state_dict(), FAMILIES[family_name(model_type)].centred_norm)
    return model


def _fill(tensors: dict[str, Tensor], centred_norms: bool) -> None:
    """Layers add little to the embeddings, so tokens stay apart and choose their experts evenly: the hardest case."""
    torch.manual_seed(0)
    for key, tensor in tensors.items():
        if key.endswith(".codes"):
            codes = tensor.view(torch.uint8).random_()
            if tensor.dtype != torch.uint8:
                codes &= 0xBF  # an FP8 below 2, and no NaN
        elif key.endswith(".scales"):
            tensor.fill_(118 if tensor.dtype == torch.uint8 else 0.02)
        elif key.endswith("norm.weight"):
            tensor.fill_(0 if centred_norms and "linear_attn" not in key else 1)
        else:
            tensor.normal_(0, 1 if "embed_tokens" in key else 0.01)
