"""The model families that are served, and what their transformers modules do not say about themselves."""

from typing import Literal, NamedTuple

from shards.protocol.errors import SetupError


class Family(NamedTuple):
    scoring: Literal["softmax", "sigmoid", "sparsemixer"] = "softmax"  # how router logits become expert weights
    centred_norm: bool = False  # RMSNorm multiplies by 1 + weight
    window: Literal["layer_types", "all"] = "layer_types"  # which layers `sliding_window` applies to
    config_type: str | None = None  # transformers' name for the family, where it differs
    skip_files: tuple[str, ...] = ()  # patterns of weight files that never hold the text model
    renormalise: bool = True  # whether the chosen experts' weights sum to 1, where the router does not say
    rope: Literal["halves", "interleaved"] = "halves"  # which columns form a rotary pair, outside MLA
    global_nope: bool = False  # in a model with a sliding window, the other layers have no rotary embedding
    rope_types: tuple[str, ...] = ()  # served beyond `config.ROPE_TYPES`
    served_values: tuple[tuple[str, tuple[object, ...]], ...] = ()  # by option, the default first; others are refused


FAMILIES = {
    "deepseek_v2": Family(
        renormalise=False,
        served_values=(("rope_interleave", (True,)), ("topk_method", ("greedy", "group_limited_greedy"))),
    ),
    "deepseek_v3": Family(scoring="sigmoid"),
    "dots1": Family(scoring="sigmoid"),
    "ernie4_5_moe": Family(rope="interleaved"),
    "exaone_moe": Family(scoring="sigmoid", global_nope=True),
    "flex_olmo": Family(),
    "glm4_moe": Family(scoring="sigmoid", skip_files=("mtp.safetensors",)),
    "glm4_moe_lite": Family(scoring="sigmoid"),
    "gpt_oss": Family(skip_files=("original/*", "metal/*")),
    "granite": Family(),
    "granitemoe": Family(),
    "granitemoeshared": Family(),
    "hunyuan_v1_moe": Family(rope_types=("ntk_alpha",)),
    "hy_v3": Family(scoring="sigmoid"),
    "kimi_k2": Family(scoring="sigmoid", config_type="deepseek_v3"),
    "llama": Family(skip_files=("original/*",)),
    "minicpm5_moe": Family(scoring="sigmoid"),
    "minimax_m2": Family(scoring="sigmoid"),
    "ministral": Family(skip_files=("consolidated*",)),
    "mistral": Family(window="all", skip_files=("consolidated*",)),
    "mixtral": Family(window="all", skip_files=("consolidated*",)),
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
    "solar_open": Family(scoring="sigmoid"),
}


def family_of(model_type: object) -> Family:
    name = str(model_type).removesuffix("_text")
    if model_type is None:
        raise SetupError("config.json has no `model_type`: restore it, or choose a transformers checkpoint.")
    if name not in FAMILIES:
        raise SetupError(f"The model family {model_type!r} is not served: choose a model of {', '.join(FAMILIES)}.")
    return FAMILIES[name]
