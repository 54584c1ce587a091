"""Reads config.json into the text-only model's configuration, and refuses what cannot be served."""

import copy
import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from shards.checkpoint.source import Source
from shards.errors import SetupError
from shards.families import Family, family_of

DTYPES = ("bfloat16", "float16", "float32")
ROPE_TYPES = ("default", "linear", "yarn", "llama3")  # the others depend on the longest sequence in the batch


class Quantization(NamedTuple):
    """How a checkpoint's weights are compressed."""

    format: str  # "fp8" or "mxfp4"
    block: tuple[int, int] | None = None  # rows and columns that share an FP8 scale; None: a whole row


@dataclass(frozen=True)
class ModelConfig:
    source: Source
    family: Family
    text: Any  # transformers' config of the text model
    stored_dtype: str
    quantization: Quantization | None

    @classmethod
    def read(cls, source: Source) -> "ModelConfig":
        from transformers import AutoConfig  # takes seconds, and `count_layers` does without

        raw = source.json("config.json")
        family = family_of(raw.get("model_type"))
        fields = copy.deepcopy(raw) | {"model_type": family.config_type or raw["model_type"]}
        nested = fields.get("text_config") or {}
        labels = [part.pop(key, None) for part in (nested, fields) for key in ("dtype", "torch_dtype")]
        schemes = [part.pop("quantization_config", None) for part in (nested, fields)]
        fields.pop("auto_map", None)  # the family's own code runs, never the checkpoint's
        try:
            whole = AutoConfig.for_model(**fields)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise SetupError(f"config.json of {source.model!r} is not valid ({cause}): repair it.") from None
        text = whole.get_text_config()
        if text is not whole and fields.get("tie_word_embeddings"):
            text.tie_word_embeddings = True
        if (rope := text.rope_parameters.get("rope_type", "default")) not in ROPE_TYPES:
            raise SetupError(f"The rope type {rope!r} is not served: use a model with {', '.join(ROPE_TYPES)}.")
        known = [name for label in labels if (name := str(label).removeprefix("torch.")) in DTYPES]
        return cls(source, family, text, known[0] if known else "bfloat16", _quantization(schemes[0] or schemes[1]))

    @property
    def num_layers(self) -> int:
        return int(self.text.num_hidden_layers)

    @property
    def num_experts(self) -> int:
        """0 for a dense model."""
        names = ("num_experts", "num_local_experts", "n_routed_experts")
        return next((count for name in names if (count := getattr(self.text, name, None))), 0)

    @property
    def top_k(self) -> int:
        return int(self.text.num_experts_per_tok) if self.num_experts else 0

    @property
    def digest(self) -> str:
        """Equal for configs that describe the same model, whichever transformers saved them."""
        fields = {key: value for key, value in self.text.to_dict().items() if not key.startswith("_")}
        for label in ("transformers_version", "architectures", "dtype", "use_cache"):
            fields.pop(label, None)
        return hashlib.sha256(json.dumps(fields, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def dtype(self, setting: str) -> str:
        return self.stored_dtype if setting == "auto" else setting

    def max_model_len(self, setting: int | None) -> int:
        limit = int(self.text.max_position_embeddings)
        rope = self.text.rope_parameters
        if rope.get("rope_type") == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings"):
            limit = max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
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
    count = (raw.get("text_config") or raw).get("num_hidden_layers")
    return count if type(count) is int else ModelConfig.read(source).num_layers


def _quantization(scheme: dict[str, Any] | None) -> Quantization | None:
    if not scheme:
        return None
    method = scheme.get("quant_method")
    if method == "mxfp4":
        return Quantization("mxfp4")
    if method == "fp8":
        block = scheme.get("weight_block_size")
        return Quantization("fp8", tuple(block) if block else None)
    if method == "compressed-tensors":
        groups = [group.get("weights") or {} for group in (scheme.get("config_groups") or {}).values()]
        kinds = {(f"{g.get('type')}{g.get('num_bits')}", tuple(g.get("block_structure") or ())) for g in groups}
        by_row_or_block = all(g.get("strategy") in ("channel", "tensor", "block") for g in groups)
        if len(kinds) == 1 and by_row_or_block and (kind := next(iter(kinds)))[0] == "float8":
            return Quantization("fp8", kind[1] or None)
        method = f"compressed-tensors {', '.join(sorted(name for name, _ in kinds))}"
    raise SetupError(f"The quantisation {method!r} is not served: use an unquantised, FP8 or MXFP4 checkpoint.")
