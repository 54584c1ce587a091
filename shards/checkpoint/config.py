"""Reads config.json into the text-only model's configuration, and refuses what cannot be served."""

import dataclasses
import hashlib
import json
import math
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shards.checkpoint.cuts import Cuts
from shards.checkpoint.families import FAMILIES, Family, family_name, model_type_of
from shards.checkpoint.index import INDEX, SINGLE
from shards.checkpoint.quant_config import SIDE_FILES, quantization_of, side_file_quantization
from shards.checkpoint.quantized_keys import TRANSPOSED_SCALES_SUFFIX, find_keys
from shards.checkpoint.schemes import Quantization
from shards.checkpoint.source import Source
from shards.checkpoint.text_config import EXPERT_COUNTS, declared, text_config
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
ROPE_OPTIONS = ("rope_parameters", "rope_scaling")  # a family with a rotary embedding has one of them
RARE_ROPE_OPTIONS = ("alpha", "short_factor", "short_mscale", "llama_4_scaling_beta")  # most families ignore them
KV_SHARING = ("kv_source_layers", "num_kv_shared_layers")  # the options with which a model forbids cuts
NO_TIME_STEP_LIMIT = (0, math.inf)  # of Mamba2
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
    "mtp_layer_types",
    "mtp_layers_block_type",
    "mtp_mlp_layer_types",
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
    name: str  # of the family
    family: Family
    text: "PreTrainedConfig"  # of the text model
    stored_dtype: str
    quantization: Quantization | None  # of the tensors, whatever config.json claims

    @classmethod
    def read(cls, source: Source) -> "ModelConfig":
        fields = source.json("config.json")
        fields["model_type"] = model_type_of(fields)
        if isinstance(fields.get("thinker_config"), dict):  # the part of Qwen3-Omni that writes text
            fields["text_config"] = fields["thinker_config"].get("text_config")
        if fields["model_type"] == "mistral" and "layer_types" in fields:
            fields["model_type"] = "ministral"  # as transformers reads it
        name = family_name(fields["model_type"])
        family = FAMILIES[name]
        levels = [level for level in (fields.get("text_config"), fields) if isinstance(level, dict)]  # innermost first
        stored_dtype = _pop_dtype(levels)
        stated = quantization_of(_pop_quantization_config(levels), levels[0].get("expert_dtype"))
        quantization = _quantization(source, family, stated)
        _refuse_factor_without_rope_type(levels[0])
        config = cls(source, name, family, text_config(source.model, family, fields), stored_dtype, quantization)
        config._require_served_options()
        config._require_valid_numbers()
        config._require_consistent_sizes()
        return config

    def _require_served_options(self) -> None:
        """Also gives each of these options one spelling."""
        text = self.text
        rope_types = (*ROPE_TYPES, *self.family.rope_types)
        for rope_type in map(self._rope_type, self.ropes.values()):
            if rope_type not in rope_types:
                served = ", ".join(rope_types)
                raise SetupError(f"The rope type {rope_type!r} is not served: use a model with {served}.")
        for name, values in self.family.served_values:
            found = getattr(text, name, values[0])
            if found not in values:
                served = " or ".join(map(repr, values))
                raise SetupError(f"`{name}` {found!r} is not served for {text.model_type}: use a model with {served}.")
            setattr(text, name, values[values.index(found)])
        if tuple(self.option("time_step_limit") or NO_TIME_STEP_LIMIT) != NO_TIME_STEP_LIMIT:
            raise SetupError(
                f"`time_step_limit` {list(text.time_step_limit)} is not served, since transformers applies it to "
                "prompts but not to decoded tokens: use a model without one."
            )
        if "indices" in self.carried_into(0):
            raise SetupError("The first indexed layer in config.json shares an indexer: correct `indexer_types`.")
        if isinstance(self.num_experts, list):
            raise SetupError("`num_experts` in config.json is a list: give one number for all layers.")
        top_k = getattr(text, "num_experts_per_tok", None)
        if isinstance(top_k, list):  # one for each layer
            if len(set(top_k)) != 1:
                raise SetupError("The layers in config.json choose different numbers of experts: use another model.")
            text.num_experts_per_tok = top_k[0]

    def _require_valid_numbers(self) -> None:
        for name in POSITIVE_SIZES:
            size = getattr(self.layer_config(0), name)
            if not size or size < 1:
                raise SetupError(f"`{name}` in config.json is {size}: make it positive.")
        for name, value in self.options.items():
            leaf = name.rpartition(".")[2]
            is_rope_number = leaf == "rope_theta" or (leaf in ROPE_NUMBERS and value is not None)
            is_finite = isinstance(value, int | float) and math.isfinite(value)
            if (is_rope_number or isinstance(value, float)) and not is_finite:
                raise SetupError(f"`{name}` in config.json is {value!r}: make it a finite number.")

    def _require_consistent_sizes(self) -> None:
        """Kernels index by these without checking bounds."""
        text = self.text
        layers = map(self.layer_config, range(self.num_layers))
        if any(layer.num_attention_heads % layer.num_key_value_heads for layer in layers):
            raise SetupError("`num_key_value_heads` in config.json must divide `num_attention_heads`: correct it.")
        if self.num_experts and not 1 <= self.top_k <= self.num_experts:
            raise SetupError(f"`{self._top_k_name}` in config.json must be from 1 to {self.num_experts}: correct it.")
        if getattr(text, "topk_method", None) == "group_limited_greedy":
            groups = text.n_group or 0
            kept_groups = text.topk_group or 0
            if not 1 <= kept_groups <= groups or self.num_experts % groups:
                raise SetupError("`n_group` in config.json must divide the experts, and `topk_group` not exceed it.")

    def option(self, name: str) -> Any:
        """None where the family has no such option, whatever config.json holds."""
        return getattr(self.text, name) if name in self._declared else None

    @cached_property
    def _declared(self) -> set[str]:
        return declared(self.text)

    def layer_config(self, layer: int) -> "PreTrainedConfig":
        """Differs from `text` where layers differ in their sizes."""
        return self.text.per_layer_config[layer] if self.text.is_heterogeneous else self.text

    @property
    def ropes(self) -> dict[str | None, dict[str, Any]]:
        """The parameters of each rotary embedding: by name where layers differ, and else under None."""
        rope = self.text.rope_parameters if self._declared.intersection(ROPE_OPTIONS) else None
        named = {name: each for name, each in (rope or {}).items() if isinstance(each, dict)}
        return named or ({None: rope} if rope else {})

    def _rope_type(self, rope: dict[str, Any]) -> str:
        """Hunyuan's "dynamic" with an `alpha` is static NTK scaling, which transformers calls "ntk_alpha"."""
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
        block_types = self.option("layers_block_type")
        if self.option("enable_moe_block") is False or (block_types and "moe" not in block_types):
            return 0
        counts = [getattr(self.text, name, None) for name in EXPERT_COUNTS]
        return next(filter(None, counts), 0)

    @property
    def _top_k_name(self) -> str:
        usual = "num_experts_per_tok"
        others = self._declared & {"top_k_experts", "moe_topk"}
        return usual if usual in self.text.attribute_map or not others else others.pop()

    @property
    def top_k(self) -> int:
        return int(getattr(self.text, self._top_k_name) or 0) if self.num_experts else 0

    @property
    def streams(self) -> int:
        """How many residual streams run side by side (hyper-connections)."""
        return self.option("hc_count") or self.option("hc_mult") or 1

    @property
    def options(self) -> dict[str, Any]:
        """What decides the model's output besides its weights, spelled alike whichever transformers saved it."""
        text = self.layer_config(0)
        found = {name: getattr(text, name, None) for name in self._declared - {*IRRELEVANT, *ROPE_OPTIONS}}
        found["model_type"] = text.model_type
        found["head_dim"] = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        for name in self.text.per_layer_attributes or ():
            found[name] = [getattr(self.layer_config(layer), name) for layer in range(self.num_layers)]
        for rope_name, given in self.ropes.items():
            rope = {"rope_type": "default", "partial_rotary_factor": 1, "truncate": True} | given
            reads_rare = self.family.rope_types or not self.family.plain
            rare = [name for name in RARE_ROPE_OPTIONS if reads_rare and name in rope]
            prefix = f"{rope_name}." if rope_name else ""
            found |= {prefix + name: rope.get(name) for name in ("rope_type", "truncate", *ROPE_NUMBERS, *rare)}
        if self.option("ple_layer_ids"):  # n-grams do not reach across this token
            eos = text.eos_token_id
            found["eos_token_id"] = eos[0] if isinstance(eos, list) else eos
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
        dtype = self.stored_dtype if setting == "auto" else setting
        if dtype == "float16" and not self.family.runs_in_float16:
            raise SetupError(f"float16 is not served for {self.name}: set `dtype` to bfloat16 or float32.")
        return dtype

    def precision(self, dtype: str, quantization: str | None, kv_cache_dtype: str = "auto") -> str:
        """In words, from the settings of these names."""
        format = self.quantization.format if self.quantization else quantization
        cache = "" if kv_cache_dtype == "auto" else ", with an int8 KV cache"
        return " and ".join(filter(None, [self.dtype(dtype), format])) + cache

    def max_model_len(self, setting: int | None) -> int:
        limit = int(self.text.max_position_embeddings)
        for rope in self.ropes.values():
            original = rope.get("original_max_position_embeddings")
            if rope.get("rope_type") == "yarn" and rope.get("factor") and original:
                limit = max(limit, int(rope["factor"] * original))
            if "short_mscale" in rope and self._rope_type(rope) != "default":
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

    def rope_name(self, layer: int) -> str | None:
        """Which of several rotary embeddings the layer uses. None where the model has at most one."""
        ropes = self.ropes
        if None in ropes or not ropes:
            return None
        layer_type = self.text.layer_types[layer]
        if "compress" in ropes:  # DeepSeek V4
            return "main" if layer_type == "sliding_attention" else "compress"
        return layer_type

    def kv_source(self, layer: int) -> int:
        """The layer whose keys and values this one attends to: mostly itself."""
        return self._kv_sources[layer]

    @cached_property
    def _kv_sources(self) -> list[int]:
        sources = list(range(self.num_layers))
        if not any(map(self.option, KV_SHARING)):
            return sources
        kinds = self.option("no_rope_layers") or self.text.layer_types
        latest = {}
        for layer, mode in enumerate(self.text.kv_sharing_modes):
            if mode == "store":
                latest[kinds[layer]] = layer
            elif mode and kinds[layer] in latest:
                sources[layer] = latest[kinds[layer]]
            elif mode:
                raise SetupError(f"Layer {layer} in config.json reuses keys that no earlier layer makes: correct it.")
        return sources

    @property
    def cuts(self) -> Cuts:
        joined = {layer for user, source in enumerate(self._kv_sources) for layer in range(source + 1, user + 1)}
        return Cuts(self.num_layers, tuple(sorted(joined)))

    def reuses_indices(self, layer: int) -> bool:
        """Whether it attends to the positions that an earlier layer's indexer chose."""
        types = self.option("indexer_types")
        return bool(types) and types[layer] == "shared" and self.text.layer_types[layer] == "indexed_attention"

    def carried_into(self, layer: int) -> list[str]:
        """The tensors beside the residual stream that a hop needs in order to start at this layer."""
        names = ["layer_inputs"] if self.option("hidden_size_per_layer_input") and layer else []
        if self.option("indexer_types"):
            types = self.text.layer_types
            indexed = next((at for at in range(layer, self.num_layers) if types[at] == "indexed_attention"), None)
            if indexed is not None and self.reuses_indices(indexed):
                names.append("indices")
        return names


def count_layers(source: Source) -> int:
    return read_cuts(source).num_layers


def read_cuts(source: Source) -> Cuts:
    """Without importing transformers, wherever config.json states the number of layers and lets none share keys."""
    raw = source.json("config.json")
    family_name(model_type_of(raw))
    text = raw.get("text_config") or raw
    if isinstance(text, dict) and not any(map(text.get, KV_SHARING)):
        pattern = text.get("hybrid_override_pattern")  # a letter for each layer, which overrules the number
        count = len(pattern) if isinstance(pattern, str) else text.get("num_hidden_layers")
        if type(count) is int and count > 0:
            return Cuts(count)
    return ModelConfig.read(source).cuts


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
    if isinstance(value, tuple):  # a default, where a file has a list
        return list(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _quantization(source: Source, family: Family, stated: Quantization | None) -> Quantization | None:
    """Checkpoints that were converted back to bfloat16 often keep the description of their quantisation."""
    if stated:
        return None if _lacks_scales(source, family) else stated
    if source.on_hub and (source.local(INDEX) or source.local(SINGLE)) and _lacks_scales(source, family):
        return None  # without asking for SIDE_FILES, so that a cached model starts while the hub is down
    name = next(filter(source.find, SIDE_FILES), None)
    if name is None or _lacks_scales(source, family):
        return None
    return side_file_quantization(name, source.json(name))


def _lacks_scales(source: Source, family: Family) -> bool:
    from shards.checkpoint.tensors import Checkpoint  # imports torch, which `count_layers` does without

    with suppress(SetupError):  # loading tells what is wrong with the files
        keys = Checkpoint(source, "read", family.skip_files).files
        return not any(find_keys(key, keys) or key.endswith(TRANSPOSED_SCALES_SUFFIX) for key in keys)
    return False
