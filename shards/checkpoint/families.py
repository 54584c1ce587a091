"""The model families that are served, and what their transformers modules do not say about themselves."""

from typing import Literal, NamedTuple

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
    global_nope: bool = False  # in a model with a sliding window, the other layers have no rotary embedding
    runs_in_float16: bool = True  # false where transformers' own modules mix dtypes in it
    rope_types: tuple[str, ...] = ()  # served beyond `config.ROPE_TYPES`
    served_values: tuple[tuple[str, tuple[object, ...]], ...] = ()  # by option, the default first; others are refused


FAMILIES = {
    "deepseek_v2": Family(
        renormalise=False,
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
    "kimi_k2": Family(scoring="sigmoid", config_type="deepseek_v3"),
    "kimi_k25": Family(scoring="sigmoid", config_type="deepseek_v3", key_rules="kimi_k25"),
    "kimi_linear": Family(scoring="sigmoid", plain=False),
    "lfm2_moe": Family(scoring="sigmoid", plain=False),
    "llama": Family(skip_files=("original/*",)),
    "minicpm5_moe": Family(scoring="sigmoid"),
    "minimax_m2": Family(scoring="sigmoid"),
    "minimax_m3_vl": Family(
        scoring="sigmoid", centred_norm=True, config_type="minimax_m3_vl_text", key_rules="minimax_m3_vl", plain=False
    ),
    "ministral": Family(skip_files=("consolidated*",)),
    "mistral": Family(window="all", skip_files=("consolidated*",)),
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
    "qwen3_vl_moe": Family(config_type="qwen3_vl_moe_text", key_rules="qwen3_vl_moe"),
    "qwen4": Family(centred_norm=True, config_type="qwen4_text", plain=False),
    "qwen4_exp": Family(centred_norm=True, config_type="qwen4_exp_text", plain=False),
    "qwen4_moe": Family(centred_norm=True, config_type="qwen4_moe_text", plain=False),
    "solar_open": Family(scoring="sigmoid"),
}
# Other names under which a family's checkpoints are published.
ALIASES = {"deepseek_ref": "deepseek_v4", "minimax_m3": "minimax_m3_vl"}


def family_name(model_type: object) -> str:
    """The key in `FAMILIES`. Any other model is refused."""
    if model_type is None:
        raise SetupError("config.json has no `model_type`: restore it, or choose a transformers checkpoint.")
    name = str(model_type).removesuffix("_text")
    name = ALIASES.get(name, name)
    if name not in FAMILIES:
        raise SetupError(f"The model family {model_type!r} is not served: choose a model of {', '.join(FAMILIES)}.")
    return name
