"""The shapes of published models, without weights. The benchmarks use them too."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import AutoConfig

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.encodings import E8M0, Encoding
from shards.checkpoint.families import FAMILIES, family_name
from shards.checkpoint.formats import GroupedWeight
from shards.model.layer_range import LayerRange
from shards.protocol.messages import Span


class Shapes(NamedTuple):
    model_type: str
    fields: Mapping[str, object]  # of its config
    packing: Encoding | None = None  # of the experts


FP8 = Encoding("e4m3", torch.float32, group=128)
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
QWEN3_5 = dict(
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
    "Qwen3-30B-A3B-FP8": Shapes("qwen3_moe", QWEN3, packing=FP8),
    "Qwen3.5-35B-A3B": Shapes("qwen3_5_moe_text", QWEN3_5),
    # The first model of Qwen4's design. The n-gram table is a thousandth of the real one; a token reads as many rows.
    "Qwen3.8-Flash-Next": Shapes(
        "qwen4_exp_text",
        dict(
            QWEN3_5,
            hidden_size=2560,
            num_hidden_layers=48,
            num_attention_heads=24,
            partial_rotary_factor=0.25,
            num_experts=512,
            num_experts_per_tok=10,
            moe_intermediate_size=640,
            shared_expert_intermediate_size=640,
            linear_num_value_heads=48,
            output_gate_type="sigmoid",
            indexer_n_heads=4,
            indexer_head_dim=128,
            indexer_budget=2048,
            indexer_compress_ratio=4,
            indexer_kv_heads=1,
            hc_lowrank=320,
            ple_layer_ids=[2],
            ngram_vocab_size_base=20_000,
            eos_token_id=0,
        ),
    ),
    "gemma-4-26B-A4B": Shapes(
        "gemma4_text",
        dict(
            hidden_size=2816,
            num_hidden_layers=30,
            num_attention_heads=16,
            num_key_value_heads=8,
            head_dim=256,
            num_global_key_value_heads=2,
            global_head_dim=512,
            attention_k_eq_v=True,
            sliding_window=1024,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
            intermediate_size=2112,
            hidden_size_per_layer_input=0,
            final_logit_softcapping=30.0,
            tie_word_embeddings=True,
            vocab_size=262144,
        ),
    ),
    "GLM-5": Shapes(
        "glm_moe_dsa",
        dict(
            hidden_size=6144,
            num_hidden_layers=78,
            num_attention_heads=64,
            num_key_value_heads=64,
            q_lora_rank=2048,
            kv_lora_rank=512,
            qk_nope_head_dim=192,
            qk_rope_head_dim=64,
            v_head_dim=256,
            index_n_heads=32,
            index_head_dim=128,
            index_topk=2048,
            first_k_dense_replace=3,
            intermediate_size=12288,
            n_routed_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=2048,
            n_group=1,
            topk_group=1,
            vocab_size=154880,
        ),
    ),
    "Nemotron-3-Nano-30B-A3B": Shapes(
        "nemotron_h",
        dict(
            hidden_size=2688,
            num_hidden_layers=52,
            hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            num_attention_heads=32,
            num_key_value_heads=2,
            head_dim=128,
            mamba_num_heads=64,
            mamba_head_dim=64,
            ssm_state_size=128,
            n_groups=8,
            chunk_size=128,
            n_routed_experts=128,
            num_experts_per_tok=6,
            moe_intermediate_size=1856,
            moe_shared_expert_intermediate_size=3712,
            vocab_size=131072,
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
        packing=Encoding("e2m1", E8M0, group=32),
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
        packing=FP8,
    ),
}


def empty_range(shapes: Shapes, dtype: str, span: Span | None = None) -> LayerRange:
    """On the meta device."""
    model_type, fields, packing = shapes
    family = family_name(model_type)
    config = ModelConfig(None, family, FAMILIES[family], AutoConfig.for_model(model_type, **fields), dtype, None)
    model = LayerRange(config, span or Span(0, config.num_layers - 1), dtype)
    model.tied = span is None and bool(fields.get("tie_word_embeddings"))
    if packing is None:
        return model
    for key, experts in list(model.expert_matrices()):
        model.replace(key, GroupedWeight(tuple(experts.matrix.shape), model.dtype, packing))
    return model
