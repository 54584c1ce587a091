"""Reads config.json into the text-only model's configuration, and refuses what cannot be served."""

import copy
import dataclasses
import hashlib
import json
import math
from contextlib import suppress
from typing import Any, get_args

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

DTYPES = ("bfloat16", "float16", "float32")
DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
ROPE_TYPES = ("default", "linear", "yarn", "llama3")  # the others depend on the longest sequence in the batch
ROPE_NUMBERS = (
    "attention_factor", "beta_fast", "beta_slow", "factor", "high_freq_factor", "low_freq_factor", "mscale",
    "mscale_all_dim", "original_max_position_embeddings", "partial_rotary_factor", "rope_theta",
)  # fmt: skip
RARE_ROPE_OPTIONS = ("alpha", "short_factor", "short_mscale")  # of the types in `Family.rope_types`
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# We act on these wherever a config has them, so they must go where the family's own code would ignore them.
OPTIONAL = (*EXPERT_COUNTS, "clip_qkv", "embedding_multiplier", "layer_types", "logits_scaling")
# Trainers change these, and a forward pass does not depend on them.
INERT = (
    "attention_dropout", "bos_token_id", "eos_token_id", "initializer_range", "max_window_layers", "num_mtp_layers",
    "output_router_logits", "pad_token_id", "pretraining_tp", "router_aux_loss_coef", "router_jitter_noise",
    "use_cache",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    source: Source
    family: Family
    text: Any  # transformers' config of the text model
    stored_dtype: str
    quantization: Quantization | None  # of the tensors, whatever config.json claims

    @classmethod
    def read(cls, source: Source) -> "ModelConfig":
        fields = source.json("config.json")
        if fields.get("model_type") == "mistral" and "layer_types" in fields:
            fields["model_type"] = "ministral"  # as transformers reads it
        family = family_of(fields.get("model_type"))
        parts = [part for part in (fields.get("text_config"), fields) if isinstance(part, dict)]
        labels = [str(part.pop(key, None)).lower() for part in parts for key in ("dtype", "torch_dtype")]
        names = [DTYPE_ALIASES.get(name := label.removeprefix("torch."), name) for label in labels]
        schemes = [part.pop(key, None) for part in parts for key in ("quantization_config", "compression_config")]
        quantization = _quantization(source, family, next(filter(None, schemes), None))
        for key in ("rope_scaling", "rope_parameters"):
            rope = parts[0].get(key)
            if isinstance(rope, dict) and "factor" in rope and not {"rope_type", "type"} & set(rope):
                raise SetupError(f"`{key}` in config.json has a factor, which does nothing alone: add `rope_type`.")
        text = _text_config(source, family, fields)
        config = cls(source, family, text, next((name for name in names if name in DTYPES), "bfloat16"), quantization)
        config._refuse_unserved()
        return config

    def _refuse_unserved(self) -> None:
        text = self.text
        rope_types = (*ROPE_TYPES, *self.family.rope_types)
        if self.rope_type not in rope_types:
            raise SetupError(
                f"The rope type {self.rope_type!r} is not served: use a model with {', '.join(rope_types)}."
            )
        for name, values in self.family.choices:
            found = getattr(text, name, values[0])
            if found not in values:
                served = " or ".join(map(repr, values))
                raise SetupError(f"`{name}` {found!r} is not served for {text.model_type}: use a model with {served}.")
            setattr(text, name, values[values.index(found)])
        if isinstance(per_layer := getattr(text, "num_experts_per_tok", None), list):
            if len(set(per_layer)) != 1:
                raise SetupError("The layers in config.json choose different numbers of experts: use another model.")
            text.num_experts_per_tok = per_layer[0]
        sizes = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads")
        for name in (*sizes, "max_position_embeddings"):
            if not (size := getattr(text, name)) or size < 1:
                raise SetupError(f"`{name}` in config.json is {size}: make it positive.")
        for name, value in self.options.items():
            numeric = isinstance(value, float) or name == "rope_theta" or (name in ROPE_NUMBERS and value is not None)
            if numeric and not (isinstance(value, int | float) and math.isfinite(value)):
                raise SetupError(f"`{name}` in config.json is {value!r}: make it a finite number.")
        # Kernels index by these without checking bounds.
        if text.num_attention_heads % text.num_key_value_heads:
            raise SetupError("`num_key_value_heads` in config.json must divide `num_attention_heads`: correct it.")
        if self.num_experts and not 1 <= (text.num_experts_per_tok or 0) <= self.num_experts:
            raise SetupError(f"`num_experts_per_tok` in config.json must be from 1 to {self.num_experts}: correct it.")
        if getattr(text, "topk_method", None) == "group_limited_greedy" and not (
            1 <= (text.topk_group or 0) <= (text.n_group or 0) and self.num_experts % text.n_group == 0
        ):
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
        return next((count for name in EXPERT_COUNTS if (count := getattr(self.text, name, None))), 0)

    @property
    def top_k(self) -> int:
        return int(self.text.num_experts_per_tok) if self.num_experts else 0

    @property
    def options(self) -> dict[str, Any]:
        """What decides the model's output besides its weights, spelled alike whichever transformers saved it."""
        text = self.text
        found = {name: getattr(text, name, None) for name in _declared(text) - {*INERT, "rope_parameters"}}
        found["model_type"] = text.model_type
        found["head_dim"] = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        rope = {"rope_type": "default", "partial_rotary_factor": 1, "truncate": True} | text.rope_parameters
        found |= {name: rope.get(name) for name in ("rope_type", "truncate", *ROPE_NUMBERS)}
        found |= {name: rope[name] for name in RARE_ROPE_OPTIONS if self.family.rope_types and name in rope}
        if self.family.scoring == "sparsemixer":  # the only router that uses it outside training
            found["router_jitter_noise"] = text.router_jitter_noise
        return {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in found.items()}

    @property
    def digest(self) -> str:
        """Equal for configs that describe the same model."""
        return hashlib.sha256(json.dumps(self.options, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def require_same(self, other: "ModelConfig") -> None:
        """Refuses a checkpoint whose weights would mean something else in this model."""
        ours, theirs = ({**config.options, "quantization_config": config.quantization} for config in (self, other))
        for name in ("model_type", *sorted(ours | theirs, key=lambda name: (name == "layer_types", name))):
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
        kinds = getattr(self.text, "layer_types", None)
        slides = self.family.window == "all" or (kinds is not None and kinds[layer] == "sliding_attention")
        return (getattr(self.text, "sliding_window", None) or 0) if slides else 0


def count_layers(source: Source) -> int:
    raw = source.json("config.json")
    family_of(raw.get("model_type"))
    text = raw.get("text_config") or raw
    count = text.get("num_hidden_layers") if isinstance(text, dict) else None
    return count if type(count) is int and count > 0 else ModelConfig.read(source).num_layers


def _text_config(source: Source, family: Family, fields: dict[str, Any]) -> Any:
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
    for name in set(OPTIONAL) - _declared(text) - set(text.attribute_map.values()):
        vars(text).pop(name, None)
    return text


def _restore_floats(kind: Any, fields: dict[str, Any]) -> None:
    """JSON has one kind of number, but transformers takes no int for an option that is a float."""
    for field in dataclasses.fields(kind):
        if type(fields.get(field.name)) is int and float in (field.type, *get_args(field.type)):
            fields[field.name] = float(fields[field.name])
    if "text_config" in kind.sub_configs and isinstance(fields.get("text_config"), dict):
        _restore_floats(kind.sub_configs["text_config"], fields["text_config"])


def _declared(text: Any) -> set[str]:
    """The options that the family has, without those that every transformers config has."""
    from transformers import PreTrainedConfig

    own, common = ({field.name for field in dataclasses.fields(kind)} for kind in (text, PreTrainedConfig))
    return own - common


def _quantization(source: Source, family: Family, scheme: Any) -> Quantization | None:
    """Checkpoints that were converted back to bfloat16 often keep the description of their quantisation."""
    if quantization := quantization_of(scheme):
        return None if _lacks_scales(source, family) else quantization
    if source.on_hub and (source.local(INDEX) or source.local(SINGLE)) and _lacks_scales(source, family):
        return None  # so a cached model starts while the hub is down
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
