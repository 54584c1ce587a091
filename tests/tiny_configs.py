"""The config.json of a tiny model of each family, with options spelled as published checkpoints spell them."""

from typing import Any

Config = dict[str, Any]
LAYERS = 8
VOCAB = 264
IDS: Config = dict(bos_token_id=256, pad_token_id=256, eos_token_id=258)
BASE: Config = dict(
    IDS,
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=4096,
    rope_theta=1e4,
    rms_norm_eps=1e-6,
    tie_word_embeddings=False,
    torch_dtype="bfloat16",
)
TOP2: Config = dict(num_experts_per_tok=2)
QWEN: Config = dict(TOP2, num_experts=8, moe_intermediate_size=48)
HYBRID: Config = dict(
    QWEN,
    shared_expert_intermediate_size=48,
    head_dim=32,
    partial_rotary_factor=0.25,
    full_attention_interval=4,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
SIGMOID: Config = dict(
    TOP2,
    n_routed_experts=8,
    moe_intermediate_size=48,
    n_shared_experts=1,
    norm_topk_prob=True,
    first_k_dense_replace=1,
    routed_scaling_factor=2.5,
    num_nextn_predict_layers=1,
)
YARN: Config = dict(type="yarn", factor=4.0, original_max_position_embeddings=1024, beta_fast=32.0, beta_slow=1.0)
MROPE: Config = dict(rope_type="default", mrope_interleaved=True, mrope_section=[2, 1, 1])
LLAMA3: Config = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
VISION: Config = dict(hidden_size=32, intermediate_size=48, patch_size=4, out_hidden_size=64)
VISION |= dict(depth=2, num_hidden_layers=2, num_heads=2, num_attention_heads=2, deepstack_visual_indexes=[])
MLA: Config = dict(
    num_key_value_heads=4, q_lora_rank=48, kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16
)
GRANITE: Config = dict(
    embedding_multiplier=12.0,
    residual_multiplier=0.6,
    attention_multiplier=0.2,
    logits_scaling=0.5,
    tie_word_embeddings=True,
)
NTK_ALPHA: Config = dict(type="dynamic", alpha=1000.0, factor=1.0)
PHI: Config = dict(
    attention_bias=True,
    lm_head_bias=True,
    router_jitter_noise=0.1,  # ten times the published value, so that most chosen experts have rivals
    rope_scaling=dict(
        type="longrope",
        original_max_position_embeddings=1024,
        short_factor=[1.0 + i / 4 for i in range(8)],
        long_factor=[1.0 + 4 * i for i in range(8)],
        short_mscale=1.24,
        long_mscale=1.24,
    ),
)
DENSE_HYBRID: Config = {key: value for key, value in HYBRID.items() if "expert" not in key and "moe" not in key}
# With 16 heads, an indexer's scores are hardly ever exactly 0. Such ties fall at random, also in transformers.
INDEXER: Config = dict(index_n_heads=16, index_head_dim=32, index_topk=12)
SHARED_INDICES = ["full", "shared", "shared", "full"] * 2
WINDOWS: Config = dict(sliding_window=12, layer_types=["sliding_attention", "full_attention"] * 4)
KDA: Config = dict(head_dim=16, num_heads=4, short_conv_kernel_size=4)
QWEN4: Config = dict(
    HYBRID,
    rope_parameters=MROPE,
    hc_lowrank=16,
    ple_layer_ids=[2],
    heads_per_ngram=2,
    ngram_vocab_size_base=100,
    split_ngram_parts=12,
    indexer_n_heads=16,
    indexer_kv_heads=1,
    indexer_head_dim=16,
    indexer_budget=12,
    indexer_compress_ratio=4,
)
GEMMA: Config = dict(
    model_type="gemma4_text",
    head_dim=16,
    global_head_dim=32,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    sliding_window=12,
    layer_types=["sliding_attention", "full_attention"] * 4,
    hidden_size_per_layer_input=0,
    final_logit_softcapping=4.0,
    use_bidirectional_attention="vision",
    tie_word_embeddings=True,
)
NEMOTRON: Config = dict(
    TOP2,
    n_routed_experts=8,
    moe_intermediate_size=48,
    moe_shared_expert_intermediate_size=80,
    routed_scaling_factor=2.5,
    head_dim=16,
    mamba_num_heads=8,
    mamba_head_dim=16,
    ssm_state_size=16,
    n_groups=2,
    chunk_size=16,
    time_step_limit=[0.0, float("inf")],
)
FAMILIES: dict[str, Config] = {
    "qwen3_5_moe": dict(HYBRID, model_type="qwen3_5_moe_text", rope_parameters=MROPE, mtp_num_hidden_layers=1),
    "qwen3_next": dict(HYBRID, norm_topk_prob=True),
    "qwen3_moe": dict(QWEN, head_dim=32, norm_topk_prob=True),
    "qwen2_moe": dict(QWEN, shared_expert_intermediate_size=112, norm_topk_prob=False),
    "mixtral": dict(TOP2, num_local_experts=8),
    "granitemoe": dict(TOP2, **GRANITE, num_local_experts=8),
    "olmoe": dict(TOP2, num_experts=8, num_key_value_heads=4, norm_topk_prob=False),
    "deepseek_v3": dict(
        SIGMOID, **MLA, n_group=2, topk_group=1, rope_scaling=dict(YARN, mscale=1.0, mscale_all_dim=1.0)
    ),
    "kimi_k2": dict(SIGMOID, **MLA, model_type="deepseek_v3", n_group=1, topk_group=1) | dict(q_lora_rank=None),
    "deepseek_v2": dict(
        TOP2, **MLA, n_routed_experts=8, moe_intermediate_size=48, first_k_dense_replace=1, routed_scaling_factor=2.0
    )
    | dict(rope_scaling=dict(YARN, mscale=0.707, mscale_all_dim=0.707)),
    "dots1": dict(SIGMOID, sliding_window=12, max_window_layers=5),
    "hy_v3": dict(QWEN, head_dim=32),
    "ministral": dict(head_dim=16, sliding_window=12, layer_types=["full_attention", "sliding_attention"] * 4),
    "glm4_moe_lite": dict(SIGMOID, **MLA),
    "minimax_m2": dict(TOP2, num_local_experts=8, head_dim=32, partial_rotary_factor=0.5),
    "solar_open": dict(TOP2, n_routed_experts=8, moe_intermediate_size=48, head_dim=16),
    "glm4_moe": dict(SIGMOID, head_dim=32, partial_rotary_factor=0.5, attention_bias=True, use_qk_norm=True),
    "gpt_oss": dict(TOP2, num_local_experts=8, head_dim=16, sliding_window=8, rope_scaling=dict(YARN, truncate=False)),
    "ernie4_5_moe": dict(moe_k=2, moe_num_experts=8, moe_intermediate_size=48, tie_word_embeddings=True),
    "granitemoeshared": dict(TOP2, **GRANITE, num_local_experts=8, shared_intermediate_size=80),
    "hunyuan_v1_moe": dict(num_experts=8, moe_topk=[2] * LAYERS, head_dim=32, rope_scaling=NTK_ALPHA),
    "exaone_moe": dict(QWEN, head_dim=32, sliding_window=12, sliding_window_pattern=2, n_group=2, topk_group=1),
    "phimoe": dict(TOP2, **PHI, num_local_experts=8),
    "flex_olmo": dict(TOP2, num_experts=8),
    "minicpm5_moe": dict(TOP2, n_routed_experts=8, moe_intermediate_size=48, head_dim=32),
    "llama": dict(rope_scaling=dict(LLAMA3, original_max_position_embeddings=512)),
    "granite": GRANITE,
    "mistral": dict(sliding_window=24),
    "qwen2": {},
    "qwen3_5": dict(DENSE_HYBRID, model_type="qwen3_5_text", rope_parameters=MROPE, tie_word_embeddings=True),
    "qwen3": dict(head_dim=32, tie_word_embeddings=True),
    "qwen4_moe": dict(QWEN4, model_type="qwen4_moe_text"),
    "qwen4_exp": dict(QWEN4, model_type="qwen4_exp_text", output_gate_type="sigmoid", ple_layer_ids=[1, 6]),
    "qwen4": {key: value for key, value in QWEN4.items() if "expert" not in key and "moe" not in key}
    | dict(model_type="qwen4_text"),
    "gemma4": dict(GEMMA, enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=48),
    "deepseek_v32": dict(SIGMOID, **MLA, **INDEXER, n_group=2, topk_group=1, rope_scaling=dict(YARN, mscale=1.0)),
    "glm_moe_dsa": dict(SIGMOID, **MLA, **INDEXER, indexer_types=SHARED_INDICES),
    "kimi_k25": dict(SIGMOID, **MLA, model_type="deepseek_v3", n_group=1, topk_group=1),
    "nemotron_h": dict(NEMOTRON, hybrid_override_pattern="MEM*E-ME"),
    "granitemoehybrid": dict(
        TOP2,
        **GRANITE,
        num_local_experts=8,
        shared_intermediate_size=80,
        layer_types=["mamba", "mamba", "mamba", "attention"] * 2,
        position_embedding_type="nope",
        mamba_n_heads=8,
        mamba_d_state=16,
        mamba_chunk_size=16,
    ),
    "lfm2_moe": dict(QWEN, num_dense_layers=1, layer_types=["conv", "conv", "full_attention", "conv"] * 2),
    "kimi_linear": dict(
        MLA,
        q_lora_rank=None,
        num_experts=8,
        num_experts_per_token=2,
        moe_intermediate_size=48,
        linear_attn_config=dict(KDA, full_attn_layers=[4, 8], kda_layers=[1, 2, 3, 5, 6, 7]),
    ),
    "glm5_next": dict(SIGMOID, **MLA, **INDEXER)
    | dict(
        model_type="glm5_next_text",
        qk_rope_head_dim=0,
        index_topk=32,
        swiglu_limit=1.5,
        linear_attn_config=KDA,
        layer_types=["linear_attention", "linear_attention", "full_attention", "full_attention"] * 2,
        indexer_types=["full", "full", "full", "shared", "full", "full", "full", "full"],
    ),
    "deepseek_v4": dict(
        TOP2,
        **INDEXER | dict(index_topk=4),
        n_routed_experts=8,
        moe_intermediate_size=48,
        intermediate_size=48,
        num_key_value_heads=1,
        head_dim=32,
        qk_rope_head_dim=16,
        q_lora_rank=48,
        o_groups=2,
        o_lora_rank=32,
        sliding_window=12,
        swiglu_limit=1.5,
        num_hash_layers=3,
        compress_ratios=[0, 4, 128, 4, 128, 0, 4, 128],
        compress_rate_hca=32,
        rope_scaling=YARN,
    ),
    "minimax_m3_vl": dict(
        TOP2,
        model_type="minimax_m3_vl_text",
        num_local_experts=8,
        head_dim=32,
        partial_rotary_factor=0.5,
        dense_intermediate_size=128,
        shared_intermediate_size=48,
        swiglu_limit=1.5,
        moe_layer_freq=[0] + [1] * 7,
        sparse_attention_config=dict(
            sparse_attention_freq=[0] + [1] * 7,
            sparse_num_index_heads=2,
            sparse_index_dim=32,
            sparse_block_size=8,
            sparse_topk_blocks=3,
        ),
    ),
    "qwen3_vl_moe": dict(QWEN, model_type="qwen3_vl_moe_text", head_dim=32, rope_parameters=MROPE),
    "glm4v_moe": dict(
        SIGMOID,
        model_type="glm4v_moe_text",
        head_dim=32,
        partial_rotary_factor=0.5,
        rope_parameters=dict(rope_type="default", mrope_section=[2, 3, 3]),
    ),
    "hy_v4": dict(SIGMOID, **MLA, **INDEXER, swiglu_limit=1.5, indexer_types=SHARED_INDICES),
    "mistral_large4": dict(
        TOP2,
        **MLA,
        **INDEXER,
        model_type="mistral_large4_text",
        n_routed_experts=8,
        moe_intermediate_size=48,
        rope_parameters=dict(YARN, rope_theta=1e4),
        indexer_types=SHARED_INDICES,
        kv_source_layers=[0, 1, 1, 3, 4, 4, 4, 7],
        final_logit_softcapping=4.0,
    ),
    "hy_v4_vl": dict(SIGMOID, **MLA, **INDEXER, model_type="hy_v4_vl_text", indexer_types=SHARED_INDICES)
    | dict(rope_parameters=dict(rope_type="default", mrope_section=[2, 3, 3])),
    "qwen3_omni_moe": dict(QWEN, model_type="qwen3_moe", head_dim=32, norm_topk_prob=True, rope_parameters=MROPE),
    "mimo_v2_flash": dict(TOP2, **WINDOWS, n_routed_experts=8, moe_intermediate_size=48, head_dim=48, v_head_dim=32),
    "step3p7": dict(
        WINDOWS,
        model_type="step3p5",
        moe_num_experts=8,
        moe_top_k=2,
        moe_intermediate_size=48,
        share_expert_dim=48,
        head_dim=16,
        moe_layers_enum="1,2,3,4,5,6,7",
        moe_router_scaling_factor=3.0,
        attention_other_setting=dict(num_attention_heads=6),
        partial_rotary_factors=[1.0, 0.5] * 4,
        swiglu_limits=[0.0, 1.5] * 4,
    ),
    "laguna": dict(
        QWEN,
        **WINDOWS,
        shared_expert_intermediate_size=48,
        head_dim=32,
        num_attention_heads_per_layer=[6, 4] * 4,
        moe_routed_scaling_factor=2.5,
        moe_router_logit_softcapping=3.0,
    ),
    "bailing_hybrid": dict(
        QWEN, **MLA, head_dim=16, layer_group_size=2, first_k_dense_replace=1, n_group=2, topk_group=1
    ),
    "mistral4": dict(
        TOP2,
        **MLA,
        n_routed_experts=8,
        moe_intermediate_size=48,
        rope_parameters=dict(YARN, rope_theta=1e4, original_max_position_embeddings=32, factor=128.0)
        | dict(llama_4_scaling_beta=0.1),
    ),
    "afmoe": dict(QWEN, **WINDOWS, head_dim=32, route_scale=2.5, mup_enabled=True),
    "cohere2_moe": dict(
        TOP2,
        **WINDOWS,
        num_experts=8,
        head_dim=32,
        num_shared_experts=1,
        logit_scale=0.5,
        expert_selection_fn="sigmoid",
    ),
    "flint": dict(QWEN, **WINDOWS, head_dim=32, shared_expert_intermediate_size=48, mlp_only_layers=[0]),
    "kolibri1": dict(QWEN, **WINDOWS, head_dim=32, shared_expert_intermediate_size=48),
    "mellum": dict(QWEN, **WINDOWS, head_dim=32),
    "aria": dict(model_type="aria_text", moe_num_experts=8, moe_topk=2),
    "axk1": dict(SIGMOID, **MLA, n_group=2, topk_group=1),
    "axk2": dict(SIGMOID, **MLA, **INDEXER),
    "sarvam_mla": dict(QWEN, **MLA, n_group=2, topk_group=1),
}
# Settings that change which code runs, under a name of their own.
VARIANTS: dict[str, tuple[str, Config]] = {
    "deepseek_v2_grouped": ("deepseek_v2", dict(topk_method="group_limited_greedy", n_group=4, topk_group=2)),
    "cohere2_moe_softmax": ("cohere2_moe", dict(expert_selection_fn="softmax", norm_topk_prob=False)),
    "nemotron_h_latent": ("nemotron_h", dict(moe_latent_size=32)),
    "gemma4_small": (
        "gemma4",
        dict(enable_moe_block=False, num_kv_shared_layers=2, hidden_size_per_layer_input=16)
        | dict(vocab_size_per_layer_input=VOCAB, attention_k_eq_v=False, use_double_wide_mlp=True),
    ),
}
# What makes a model of two layers with one of each kind, where shortening its lists does not.
TWO_LAYERS: dict[str, Config] = {
    "glm_moe_dsa": dict(indexer_types=["full", "shared"]),
    "glm5_next": dict(
        layer_types=["linear_attention", "full_attention"], indexer_types=None, mlp_layer_types=["dense", "sparse"]
    ),
    "deepseek_v4": dict(compress_ratios=[128, 4], num_hash_layers=1),
    "gemma4": dict(layer_types=["sliding_attention", "full_attention"], num_kv_shared_layers=0),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"]),
    "hy_v4": dict(indexer_types=["full", "shared"]),
    "hy_v4_vl": dict(indexer_types=["full", "shared"]),
    "laguna": dict(num_attention_heads_per_layer=[4, 6]),
    "step3p7": dict(partial_rotary_factors=[0.5, 1.0], swiglu_limits=[0.0, 1.5]),
    "kimi_linear": dict(linear_attn_config=dict(KDA, full_attn_layers=[2], kda_layers=[1])),
    "minimax_m3_vl": dict(
        moe_layer_freq=[0, 1],
        sparse_attention_config=FAMILIES["minimax_m3_vl"]["sparse_attention_config"]
        | dict(sparse_attention_freq=[0, 1]),
    ),
    "mistral_large4": dict(indexer_types=["full", "shared"], kv_source_layers=[0, 0]),
    "nemotron_h": dict(hybrid_override_pattern="ME"),
    "qwen4": dict(ple_layer_ids=[1]),
    "qwen4_exp": dict(ple_layer_ids=[1]),
    "qwen4_moe": dict(ple_layer_ids=[1]),
}
