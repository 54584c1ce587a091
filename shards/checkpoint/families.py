"""The model families that are served, and what their transformers modules do not say about themselves."""

from typing import Any, Literal, NamedTuple

from shards.protocol.errors import SetupError


class Family(NamedTuple):
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus", "sparsemixer"] = "softmax"  # of router logits
    centred_norm: bool = False  # RMSNorm multiplies by 1 + weight
    window: Literal["layer_types", "all"] = "layer_types"  # which layers `sliding_window` applies to
    config_type: str | None = None  # transformers' name for the text model, where it differs
    key_rules: str | None = None  # the wrapper under whose name transformers keeps the rules that map tensor names
    plain: bool = True  # a layer is a pre-norm mixer and feed-forward block, which do only what their tensors show
    skip_files: tuple[str, ...] = ()  # patterns of weight files that never hold the text model
    renormalise: bool = True  # whether the chosen experts' weights sum to 1, where the router does not say
    rope: Literal["halves", "interleaved"] = "halves"  # which columns form a rotary pair, outside MLA
    keeps_pairs: bool = False  # its MLA caches rotary pairs as neighbours; the others regroup them into halves
    float32_head: bool = False  # as its multimodal wrapper has it, which the text model does not know of
    global_nope: bool = False  # in a model with a sliding window, the other layers have no rotary embedding
    runs_in_float16: bool = True  # false where transformers' own modules mix dtypes in it
    rope_types: tuple[str, ...] = ()  # served beyond `config.ROPE_TYPES`
    served_values: tuple[tuple[str, tuple[object, ...]], ...] = ()  # by option, the default first; others are refused


FAMILIES = {
    "afmoe": Family(scoring="sigmoid", plain=False),
    "aria": Family(config_type="aria_text"),
    "axk1": Family(scoring="sigmoid", plain=False),
    "axk2": Family(scoring="sigmoid", plain=False),
    "bailing_hybrid": Family(scoring="sigmoid", plain=False),
    "cohere2_moe": Family(plain=False, served_values=(("expert_selection_fn", ("softmax", "sigmoid")),)),
    "deepseek_v2": Family(
        renormalise=False,
        keeps_pairs=True,
        served_values=(("rope_interleave", (True,)), ("topk_method", ("greedy", "group_limited_greedy"))),
    ),
    "deepseek_v3": Family(scoring="sigmoid"),
    "deepseek_v32": Family(scoring="sigmoid", plain=False),
    "deepseek_v4": Family(
        scoring="sqrt_softplus",
        window="all",
        config_type="deepseek_v4",
        runs_in_float16=False,
        plain=False,
        served_values=(("scoring_func", ("sqrtsoftplus",)),),
    ),
    "dots1": Family(scoring="sigmoid"),
    "ernie4_5_moe": Family(rope="interleaved"),
    "exaone_moe": Family(scoring="sigmoid", global_nope=True),
    "flex_olmo": Family(),
    "flint": Family(scoring="sigmoid", plain=False),
    "gemma4": Family(
        config_type="gemma4_text",
        plain=False,
        rope_types=("proportional",),
        served_values=(("use_bidirectional_attention", (None, "vision")),),
    ),
    "glm4_moe": Family(scoring="sigmoid", skip_files=("mtp.safetensors",)),
    "glm4_moe_lite": Family(scoring="sigmoid"),
    "glm4v_moe": Family(scoring="sigmoid", config_type="glm4v_moe_text", key_rules="glm4v_moe"),
    "glm5_next": Family(
        scoring="sigmoid",
        config_type="glm5_next_text",
        plain=False,
        served_values=(("index_kpool_always_select_tail", (True,)),),
    ),
    "glm_moe_dsa": Family(scoring="sigmoid", plain=False),
    "gpt_oss": Family(skip_files=("original/*", "metal/*")),
    "granite": Family(),
    "granitemoe": Family(),
    "granitemoehybrid": Family(plain=False),
    "granitemoeshared": Family(),
    "hunyuan_v1_moe": Family(rope_types=("ntk_alpha",)),
    "hy_v3": Family(scoring="sigmoid"),
    "hy_v4": Family(scoring="sigmoid", plain=False),
    "hy_v4_vl": Family(scoring="sigmoid", config_type="hy_v4_vl_text", plain=False, float32_head=True),
    "kimi_k2": Family(scoring="sigmoid", config_type="deepseek_v3"),
    "kimi_k25": Family(scoring="sigmoid", config_type="deepseek_v3", key_rules="kimi_k25"),
    "kimi_linear": Family(scoring="sigmoid", plain=False),
    "kolibri1": Family(scoring="sigmoid", plain=False),
    "laguna": Family(scoring="sigmoid", plain=False),
    "lfm2_moe": Family(scoring="sigmoid", plain=False),
    "llama": Family(skip_files=("original/*",)),
    "mellum": Family(plain=False),
    "mimo_v2_flash": Family(scoring="sigmoid", plain=False),
    "minicpm5_moe": Family(scoring="sigmoid"),
    "minimax_m2": Family(scoring="sigmoid"),
    "minimax_m3_vl": Family(
        scoring="sigmoid", centred_norm=True, config_type="minimax_m3_vl_text", key_rules="minimax_m3_vl", plain=False
    ),
    "ministral": Family(skip_files=("consolidated*",)),
    "mistral": Family(window="all", skip_files=("consolidated*",)),
    "mistral4": Family(plain=False, skip_files=("consolidated*",)),
    "mistral_large4": Family(config_type="mistral_large4_text", key_rules="mistral_large4", plain=False),
    "mixtral": Family(window="all", skip_files=("consolidated*",)),
    "nemotron_h": Family(scoring="sigmoid", plain=False),
    "olmoe": Family(),
    "phimoe": Family(
        scoring="sparsemixer", window="all", rope_types=("longrope",), served_values=(("num_experts_per_tok", (2,)),)
    ),
    "qwen2": Family(),
    "qwen2_moe": Family(),
    "qwen3": Family(),
    "qwen3_5": Family(centred_norm=True),
    "qwen3_5_moe": Family(centred_norm=True),
    "qwen3_moe": Family(window="all"),
    "qwen3_next": Family(centred_norm=True),
    "qwen3_omni_moe": Family(config_type="qwen3_moe"),
    "qwen3_vl_moe": Family(config_type="qwen3_vl_moe_text", key_rules="qwen3_vl_moe"),
    "qwen4": Family(centred_norm=True, config_type="qwen4_text", plain=False),
    "qwen4_exp": Family(centred_norm=True, config_type="qwen4_exp_text", plain=False),
    "qwen4_moe": Family(centred_norm=True, config_type="qwen4_moe_text", plain=False),
    "sarvam_mla": Family(scoring="sigmoid"),
    "solar_open": Family(scoring="sigmoid"),
    "step3p7": Family(scoring="sigmoid", config_type="step3p5", key_rules="step3p7", plain=False),
}
# Other names under which a family's checkpoints are published.
ALIASES = {
    "deepseek_ref": "deepseek_v4",
    "minimax_m3": "minimax_m3_vl",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "step3p5": "step3p7",
}

NO_CODE = "its code in transformers"
FUSED_PROJECTIONS = "its fused projections split as they load"
OWN_EXPERTS = "a way to run and record experts that are not in transformers' common form"
# The mixtures of experts that are not served, and what each would need.
UNSERVED = {
    "beam": "the query scale that its model computes outside the layers",
    "dbrx": OWN_EXPERTS,
    "deepseek_v41": NO_CODE,
    "doge": OWN_EXPERTS,
    "dots3_note": "a sliding window over MLA's latents",
    "ergo": "a float32 residual stream, and a norm after each expert",
    "ernie4_5_vl_moe": "a choice between two sets of experts, for text and for images",
    "granitemoe_swa": "a rotary embedding for each layer",
    "inkling": "a relative position bias, and convolutions beside attention",
    "inkling2": "hops that pass on the outputs of all earlier blocks",
    "inkling2_loop": "routes that run some layers several times",
    "jamba": "a cache for the first Mamba's state",
    "jetmoe": "experts inside attention",
    "kimi_k3": NO_CODE,
    "kolibri1_1": "an indexer over attention's own keys, whose candidates layers hand on",
    "lara_mini": FUSED_PROJECTIONS,
    "llama4": f"chunked attention, and {OWN_EXPERTS}",
    "longcat_flash": "two attention blocks in a layer, and experts that compute nothing",
    "minimax": "a cache for lightning attention",
    "muse_spark": "a norm after each expert, and layers with no rotary embedding",
    "param2moe": FUSED_PROJECTIONS,
    "sarvam_moe": FUSED_PROJECTIONS,
    "zaya": "hops that pass on its router's state",
}


def model_type_of(fields: dict[str, Any]) -> object:
    """From config.json. Mistral's wrapper holds text models of several families."""
    if fields.get("model_type") == "mistral3" and isinstance(fields.get("text_config"), dict):
        return fields["text_config"].get("model_type")
    return fields.get("model_type")


def family_name(model_type: object) -> str:
    """The key in `FAMILIES`. Any other model is refused."""
    if model_type is None:
        raise SetupError("config.json has no `model_type`: restore it, or choose a transformers checkpoint.")
    name = str(model_type).removesuffix("_text")
    name = ALIASES.get(name, name)
    if name in UNSERVED:
        raise SetupError(
            f"The model family {model_type!r} is not served, since it would need {UNSERVED[name]}: "
            "choose another model."
        )
    if name not in FAMILIES:
        raise SetupError(f"The model family {model_type!r} is not served: choose a model of {', '.join(FAMILIES)}.")
    return name
