"""Reads config.json into the text-only model's configuration, and refuses what cannot be served."""

import copy
import dataclasses
import hashlib
import json
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

from shards.checkpoint.families import Family, family_of
from shards.checkpoint.index import INDEX, SINGLE
from shards.checkpoint.quant_config import (
    MODELOPT_FILE,
    Quantization,
    modelopt_quantization_of,
    quantization_of,
)
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DTYPES = ("bfloat16", "float16", "float32")
DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
ROPE_TYPES = ("default", "linear", "yarn", "llama3")  # the others depend on the longest sequence in the batch
ROPE_NUMBERS = (
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "high_freq_factor",
    "low_freq_factor",
    "mscale",
    "mscale_all_dim",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_theta",
)
RARE_ROPE_OPTIONS = ("alpha", "short_factor", "short_mscale")  # of the types in `Family.rope_types`
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# Lapstrake acts on these in any config, so they are removed where the family's own code would ignore them.
FAMILY_SPECIFIC = (*EXPERT_COUNTS, "clip_qkv", "embedding_multiplier", "layer_types", "logits_scaling")
POSITIVE_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "vocab_size",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
# Trainers change these, and a forward pass does not depend on them.
IRRELEVANT = (
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "initializer_range",
    "max_window_layers",
    "num_mtp_layers",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "use_cache",
)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    source: Source
    family: Family
    text: "PreTrainedConfig"  # of the text model
    stored_dtype: str
    quantization: Quantization | None  # of the tensors, whatever config.json claims

    @classmethod
    def read(cls, source: Source) -> "ModelConfig":
        fields = source.json("config.json")
        if fields.get("model_type") == "mistral" and "layer_types" in fields:
            fields["model_type"] = "ministral"  # as transformers reads it
        family = family_of(fields.get("model_type"))
        levels = [level for level in (fields.get("text_config"), fields) if isinstance(level, dict)]  # innermost first
        stored_dtype = _pop_dtype(levels)
        quantization = _quantization(source, family, _pop_quantization_config(levels))
        _refuse_factor_without_rope_type(levels[0])
        config = cls(source, family, _text_config(source, family, fields), stored_dtype, quantization)
        config._require_served_options()
        config._require_valid_numbers()
        config._require_consistent_sizes()
        return config

    def _require_served_options(self) -> None:
        """Also gives each of these options one spelling."""
        text = self.text
        rope_types = (*ROPE_TYPES, *self.family.rope_types)
        if self.rope_type not in rope_types:
            raise SetupError(
                f"The rope type {self.rope_type!r} is not served: use a model with {', '.join(rope_types)}."
            )
        for name, values in self.family.served_values:
            found = getattr(text, name, values[0])
            if found not in values:
                served = " or ".join(map(repr, values))
                raise SetupError(f"`{name}` {found!r} is not served for {text.model_type}: use a model with {served}.")
            setattr(text, name, values[values.index(found)])
        if isinstance(self.num_experts, list):
            raise SetupError("`num_experts` in config.json is a list: give one number for all layers.")
        top_k = getattr(text, "num_experts_per_tok", None)
        if isinstance(top_k, list):  # one for each layer
            if len(set(top_k)) != 1:
                raise SetupError("The layers in config.json choose different numbers of experts: use another model.")
            text.num_experts_per_tok = top_k[0]

    def _require_valid_numbers(self) -> None:
        for name in POSITIVE_SIZES:
            size = getattr(self.text, name)
            if not size or size < 1:
                raise SetupError(f"`{name}` in config.json is {size}: make it positive.")
        for name, value in self.options.items():
            is_rope_number = name == "rope_theta" or (name in ROPE_NUMBERS and value is not None)
            is_finite = isinstance(value, int | float) and math.isfinite(value)
            if (is_rope_number or isinstance(value, float)) and not is_finite:
                raise SetupError(f"`{name}` in config.json is {value!r}: make it a finite number.")

    def _require_consistent_sizes(self) -> None:
        """Kernels index by these without checking bounds."""
        text = self.text
        if text.num_attention_heads % text.num_key_value_heads:
            raise SetupError("`num_key_value_heads` in config.json must divide `num_attention_heads`: correct it.")
        if self.num_experts and not 1 <= (text.num_experts_per_tok or 0) <= self.num_experts:
            raise SetupError(f"`num_experts_per_tok` in config.json must be from 1 to {self.num_experts}: correct it.")
        if getattr(text, "topk_method", None) == "group_limited_greedy":
            groups = text.n_group or 0
            kept_groups = text.topk_group or 0
            if not 1 <= kept_groups <= groups or self.num_experts % groups:
                raise SetupError("`n_group` in config.json must divide the experts, and `topk_group` not exceed it.")

    @property
    def rope_type(self) -> str:
        """Hunyuan's "dynamic" with an `alpha` is static NTK scaling, which transformers calls "ntk_alpha"."""
        rope = self.text.rope_parameters
        name = rope.get("rope_type", "default")
        if name == "dynamic" and rope.get("alpha") and "ntk_alpha" in self.family.rope_types:
            return "ntk_alpha"
        return name

    @property
    def num_layers(self) -> int:
        return int(self.text.num_hidden_layers)

    @property
    def num_experts(self) -> int:
        """0 for a dense model."""
        counts = [getattr(self.text, name, None) for name in EXPERT_COUNTS]
        return next(filter(None, counts), 0)

    @property
    def top_k(self) -> int:
        return int(self.text.num_experts_per_tok) if self.num_experts else 0

    @property
    def options(self) -> dict[str, Any]:
        """What decides the model's output besides its weights, spelled alike whichever transformers saved it."""
        text = self.text
        found = {name: getattr(text, name, None) for name in _declared(text) - {*IRRELEVANT, "rope_parameters"}}
        found["model_type"] = text.model_type
        found["head_dim"] = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        rope = {"rope_type": "default", "partial_rotary_factor": 1, "truncate": True} | text.rope_parameters
        found |= {name: rope.get(name) for name in ("rope_type", "truncate", *ROPE_NUMBERS)}
        found |= {name: rope[name] for name in RARE_ROPE_OPTIONS if self.family.rope_types and name in rope}
        if self.family.scoring == "sparsemixer":  # the only router that uses it outside training
            found["router_jitter_noise"] = text.router_jitter_noise
        return {name: _int_if_whole(value) for name, value in found.items()}

    @property
    def digest(self) -> str:
        """Equal for configs that describe the same model."""
        return hashlib.sha256(json.dumps(self.options, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def require_same(self, other: "ModelConfig") -> None:
        """Refuses a checkpoint whose weights would mean something else in this model."""
        ours = self.options | {"quantization_config": self.quantization}
        theirs = other.options | {"quantization_config": other.quantization}
        # `layer_types` is compared last: it follows from other options, which explain a difference better.
        names = sorted(ours | theirs, key=lambda name: (name == "layer_types", name))
        for name in ("model_type", *names):
            if ours.get(name) != theirs.get(name):
                raise SetupError(
                    f"{other.source.model!r} holds another model, since its `{name}` is {theirs.get(name)} and not "
                    f"{ours.get(name)}: give weights of the model being served."
                )

    def dtype(self, setting: str) -> str:
        return self.stored_dtype if setting == "auto" else setting

    def max_model_len(self, setting: int | None) -> int:
        limit = int(self.text.max_position_embeddings)
        rope = self.text.rope_parameters
        if rope.get("rope_type") == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings"):
            limit = max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
        if "short_mscale" in rope and self.rope_type != "default":
            # Past this length, PhiMoE rescales every position by the longest sequence in the batch.
            limit = min(limit, int(rope["original_max_position_embeddings"]))
        if setting is not None and setting > limit:
            raise SetupError(f"`max_model_len` is {setting}, but the model's context is {limit} tokens: lower it.")
        return setting or limit

    def window(self, layer: int) -> int:
        """How many positions the layer attends to; 0 for all."""
        layer_types = getattr(self.text, "layer_types", None)
        marked = layer_types is not None and layer_types[layer] == "sliding_attention"
        if not marked and self.family.window != "all":
            return 0
        return getattr(self.text, "sliding_window", None) or 0


def count_layers(source: Source) -> int:
    """Without importing transformers, wherever config.json states the number."""
    raw = source.json("config.json")
    family_of(raw.get("model_type"))
    text = raw.get("text_config") or raw
    count = text.get("num_hidden_layers") if isinstance(text, dict) else None
    return count if type(count) is int and count > 0 else ModelConfig.read(source).num_layers


def _pop_dtype(levels: list[dict[str, Any]]) -> str:
    """Removes every dtype label, and returns the first that is served, or else bfloat16."""
    labels = [level.pop(key, None) for level in levels for key in ("dtype", "torch_dtype")]
    for label in labels:
        name = str(label).lower().removeprefix("torch.")
        name = DTYPE_ALIASES.get(name, name)
        if name in DTYPES:
            return name
    return "bfloat16"


def _pop_quantization_config(levels: list[dict[str, Any]]) -> object:
    """Removes every one, lest transformers act on it, and returns the first."""
    schemes = [level.pop(key, None) for level in levels for key in ("quantization_config", "compression_config")]
    return next(filter(None, schemes), None)


def _refuse_factor_without_rope_type(fields: dict[str, Any]) -> None:
    for key in ("rope_scaling", "rope_parameters"):
        rope = fields.get(key)
        if isinstance(rope, dict) and "factor" in rope and "rope_type" not in rope and "type" not in rope:
            raise SetupError(f"`{key}` in config.json has a factor, which does nothing alone: add `rope_type`.")


def _int_if_whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _text_config(source: Source, family: Family, fields: dict[str, Any]) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING, AutoConfig  # takes seconds, and `count_layers` does without

    fields = copy.deepcopy(fields) | {"model_type": family.config_type or fields["model_type"]}
    fields.pop("auto_map", None)  # the family's own code runs, never the checkpoint's
    fields.pop("vision_config", None)
    try:
        _restore_floats(CONFIG_MAPPING[fields["model_type"]], fields)
        whole = AutoConfig.for_model(**fields)
        text = whole.get_text_config()
    except Exception as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"config.json of {source.model!r} is not valid ({cause}): repair it.") from None
    if text is not whole and fields.get("tie_word_embeddings"):
        text.tie_word_embeddings = True
    for name in set(FAMILY_SPECIFIC) - _declared(text) - set(text.attribute_map.values()):
        vars(text).pop(name, None)
    return text


def _restore_floats(config_class: type["PreTrainedConfig"], fields: dict[str, Any]) -> None:
    """JSON has one kind of number, but transformers takes no int for an option that is a float."""
    for field in dataclasses.fields(config_class):
        if type(fields.get(field.name)) is int and float in (field.type, *get_args(field.type)):
            fields[field.name] = float(fields[field.name])
    if "text_config" in config_class.sub_configs and isinstance(fields.get("text_config"), dict):
        _restore_floats(config_class.sub_configs["text_config"], fields["text_config"])


def _declared(text: "PreTrainedConfig") -> set[str]:
    """The options that the family has, without those that every transformers config has."""
    from transformers import PreTrainedConfig

    own = {field.name for field in dataclasses.fields(text)}
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return own - common


def _quantization(source: Source, family: Family, scheme: object) -> Quantization | None:
    """Checkpoints that were converted back to bfloat16 often keep the description of their quantisation."""
    quantization = quantization_of(scheme)
    if quantization:
        return None if _lacks_scales(source, family) else quantization
    if source.on_hub and (source.local(INDEX) or source.local(SINGLE)) and _lacks_scales(source, family):
        return None  # without asking for MODELOPT_FILE, so that a cached model starts while the hub is down
    if not source.find(MODELOPT_FILE) or _lacks_scales(source, family):
        return None
    return modelopt_quantization_of(source.json(MODELOPT_FILE))


def _lacks_scales(source: Source, family: Family) -> bool:
    # These import torch, which `count_layers` does without.
    from shards.checkpoint.formats import SCALE_SUFFIXES
    from shards.checkpoint.tensors import Checkpoint

    with suppress(SetupError):  # loading tells what is wrong with the files
        return not any(key.endswith(SCALE_SUFFIXES) for key in Checkpoint(source, "read", family.skip_files).files)
    return False
