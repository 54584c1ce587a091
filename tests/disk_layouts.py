"""The tensor names under which each family is published, spelled out here and not taken from transformers."""

import re

GRANITE_MOE = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
W123 = {".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}
EXPERT_W123 = {r"(experts\.\d+)" + old: r"\1" + new for old, new in W123.items()}
MIXTRAL = {r"\.mlp\.": ".block_sparse_moe."} | W123
SPARSE_BLOCK = {r"\.mlp\.(experts|gate|shared_experts)\.": r".block_sparse_moe.\1."} | EXPERT_W123
IN_MODEL = {r"^model\.": "model.language_model."}
AROUND_MODEL = {r"^(model|lm_head)\.": r"language_model.\1."}
HYPER_CONNECTIONS = {r"(attn|ffn)_hc\.": r"hc_\1_"}
HY_V4 = {
    "sinks": "learnable_sink_param",
    r"self_attn\.gate_proj": "self_attn.linear_gate",
    r"attn_hc\.": "hc_attn_layer.hc_pre.hc_",
    r"ffn_hc\.": "hc_mlp_layer.hc_pre.hc_",
    r"hc_head\.hc_": "hc_head.hc_head_",
}
# Regular expressions, applied in order to transformers' own names.
RENAMES = {
    "aria": AROUND_MODEL
    | {"experts.gate_up_proj": "experts.fc1.weight", r"\.experts.down_proj": ".experts.fc2.weight"},
    "axk1": {r"mlp\.post_mlp": "post_mlp"},
    "axk2": {r"mlp\.fc1": "W_down", r"mlp\.fc2": "W_up", "q_gate_proj": "q_b_proj"},
    "bailing_hybrid": {
        "embed_tokens": "word_embeddings",
        r"forget_gate\.": "",
        r"(layers\.\d*[13579]\.self_attn)\.o_proj": r"\1.dense",
        "self_attn": "attention",
        "e_score_correction_bias": "expert_bias",
    },
    "flint": {"sinks": "softmax_offset"},
    "kolibri1": {
        "mlp.gate.e_score_correction_bias": "moe.router.expert_bias",
        "post_self_attn_layernorm": "post_attn_norm",
        "post_mlp_layernorm": "post_ffn_norm",
    },
    "laguna": {r"gate\.e_score": "experts.e_score", "shared_experts": "shared_expert"},
    "mimo_v2_flash": {"sinks": "attention_sink_bias"},
    "mistral4": AROUND_MODEL,
    "qwen3_omni_moe": {"^": "thinker."},
    "step3p7": {
        r"mlp\.experts\.(\w+)": r"moe.\1.weight",
        r"mlp\.gate\.weight": "moe.gate.weight",
        r"mlp\.gate\.e_score_correction_bias": "moe.router_bias",
        r"mlp\.shared_experts": "share_expert",
    },
    "deepseek_v4": HYPER_CONNECTIONS
    | {
        r"^model\.": "",
        "embed_tokens": "embed",
        "lm_head": "head",
        r"hc_head\.hc_": "hc_head_",
        "self_attn": "attn",
        r"\.mlp\.": ".ffn.",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        r"compressor\.indexer\.scorer": "indexer",
        r"compressor\.indexer\.q_b_proj": "indexer.q_b_proj",
        r"compressor\.indexer": "indexer.compressor",
        r"compressor\.kv_norm": "compressor.norm",
        r"compressor\.gate_proj": "compressor.wgate",
        "position_bias": "ape",
        r"\.([qo]_[ab]|kv)_proj": r".w\1",
        "q_a_norm": "q_norm",
        "sinks": "attn_sink",
        "e_score_correction_bias": "bias",
    }
    | W123,
    "ernie4_5_moe": {"mlp.gate.moe_statics": "mlp.moe_statics"},
    "exaone_moe": {"mlp.gate.e_score": "mlp.e_score"},
    "gemma4": IN_MODEL,
    "glm4v_moe": IN_MODEL,
    "glm5_next": IN_MODEL | HYPER_CONNECTIONS | {r"forget_gate\.": ""},
    "granitemoe": GRANITE_MOE,
    "granitemoehybrid": GRANITE_MOE,
    "granitemoeshared": GRANITE_MOE,
    "hy_v3": {
        "mlp.gate.weight": "mlp.router.gate.weight",
        "e_score_correction_bias": "expert_bias",
        "shared_experts": "shared_mlp",
    },
    "hy_v4": HY_V4,
    "hy_v4_vl": HY_V4,
    "kimi_k25": AROUND_MODEL,
    "kimi_linear": SPARSE_BLOCK | {r"forget_gate\.": ""},
    "lfm2_moe": EXPERT_W123,
    "minicpm5_moe": {"q_gate_proj": "q_proj"},
    "minimax_m2": MIXTRAL,
    "minimax_m3_vl": AROUND_MODEL | SPARSE_BLOCK | {r"gate\.e_score": "e_score", r"indexer\.": "index_"},
    "mistral_large4": W123
    | {
        r"^model\.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "rotary_emb": "lerope",
        "self_attn": "attention",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        r"\.mlp\.(experts|gate|shared_experts)\.": r".\1.",
        r"\.mlp\.": ".feed_forward.",
        r"\.(q|o|kv_b)_proj": r".w\1",
        "kv_a_proj_with_mqa": "wkv_a_with_mqa",
        "kv_a_layernorm": "kv_a_norm",
        r"softmax_scaling\.(s|b)\w+": r"ssmax_scaling.\1",
    },
    "mixtral": MIXTRAL,
    "nemotron_h": {r"^model\.": "backbone."},
    "phimoe": MIXTRAL | {r"\.router\.": ".gate."},
    "qwen3_5": IN_MODEL,
    "qwen3_5_moe": IN_MODEL,
    "qwen3_vl_moe": IN_MODEL,
    "qwen4": IN_MODEL,
    "qwen4_exp": IN_MODEL,
    "qwen4_moe": IN_MODEL,
}
FUSED_EXPERTS = {
    "aria",
    "gemma4",
    "gpt_oss",
    "granitemoe",
    "granitemoehybrid",
    "granitemoeshared",
    "hy_v4",
    "hy_v4_vl",
    "mistral4",
    "step3p7",
    "qwen3_5_moe",
    "qwen3_vl_moe",
    "qwen4_moe",
}
# The multimodal families, each with the name of a tensor of its vision tower.
WRAPPERS = {
    "gemma4": "model.vision_tower.encoder.layers.1.input_layernorm.weight",
    "glm4v_moe": "model.visual.blocks.1.norm1.weight",
    "glm5_next": "model.visual.blocks.1.norm1.weight",
    "aria": "vision_tower.encoder.layers.1.layer_norm1.weight",
    "hy_v4_vl": "vit.layers.1.input_layernorm.weight",
    "mistral4": "vision_tower.transformer.layers.1.ffn_norm.weight",
    "qwen3_omni_moe": "thinker.visual.blocks.1.norm1.weight",
    "step3p7": "vision_model.transformer.resblocks.1.ln_1.weight",
    "kimi_k25": "vision_tower.encoder.blocks.1.norm0.weight",
    "minimax_m3_vl": "vision_tower.vision_model.encoder.layers.1.layer_norm1.weight",
    "mistral_large4": "vision_encoder.transformer.layers.1.ffn_norm.weight",
    "qwen3_5": "model.visual.blocks.1.norm1.weight",
    "qwen3_5_moe": "model.visual.blocks.1.norm1.weight",
    "qwen3_vl_moe": "model.visual.blocks.1.norm1.weight",
    "qwen4": "model.visual.blocks.1.norm1.weight",
    "qwen4_exp": "model.visual.blocks.1.norm1.weight",
    "qwen4_moe": "model.visual.blocks.1.norm1.weight",
}


def on_disk(family, name, tensor, config, per_expert=False):
    """The tensors that stand for one of transformers' own, by key."""
    fused = family in FUSED_EXPERTS and not per_expert and not name.startswith("mtp.")
    stored = {}
    for key, value in _split(family, name, tensor, config, fused).items():
        for old, new in RENAMES.get(family, {}).items():
            key = re.sub(old, new, key)
        stored[key] = value.contiguous().clone()
    return stored


def _split(family, name, tensor, config, fused):
    stem, _, leaf = name.rpartition(".")
    if name.endswith(".experts.gate_up_proj") and family == "step3p7":
        return {f"{stem}.{part}_proj": rows for part, rows in zip(["gate", "up"], tensor.chunk(2, 1))}
    if stem.endswith(".experts") and fused:
        return {name: tensor.mT if family == "qwen3_vl_moe" else tensor}
    if stem.endswith(".experts"):
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        return {
            f"{stem}.{index}.{part}.weight": weight
            for index, expert in enumerate(tensor)
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True)
        }
    if stem.endswith(".gate_up_proj"):
        return {name.replace("gate_up", part): rows for part, rows in zip(["gate", "up"], tensor.chunk(2))}
    if stem.endswith(".self_attn.conv1d"):
        return {name.replace("conv1d", f"{part}_conv1d"): rows for part, rows in zip("qkv", tensor.chunk(3))}
    if stem.endswith(".ngram_embedding"):
        shards = tensor.chunk(config["split_ngram_parts"])
        return {f"{stem}.shard_{index}.weight": rows for index, rows in enumerate(shards)}
    return {name: tensor}
