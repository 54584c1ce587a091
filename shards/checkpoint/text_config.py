"""Builds transformers' config of the text model from the fields of config.json."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, get_args

from shards.checkpoint.families import Family
from shards.protocol.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# Lapstrake acts on these in any config, so they are removed where the family's own code would ignore them.
FAMILY_SPECIFIC = (*EXPERT_COUNTS, "clip_qkv", "embedding_multiplier", "layer_types", "logits_scaling")


def text_config(model: str, family: Family, fields: dict[str, Any]) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING, AutoConfig  # takes seconds, and `count_layers` does without

    wrapped = isinstance(fields.get("text_config"), dict)
    tied_by_wrapper = wrapped and fields.get("tie_word_embeddings")
    fields = copy.deepcopy(fields)
    if family.config_type or (wrapped and fields["text_config"].get("model_type") == fields["model_type"]):
        model_type = family.config_type or fields["model_type"]
        fields = (fields["text_config"] if wrapped else fields) | {"model_type": model_type}
    fields.pop("auto_map", None)  # the family's own code runs, never the checkpoint's
    fields.pop("vision_config", None)
    try:
        _restore_floats(CONFIG_MAPPING[fields["model_type"]], fields)
        text = AutoConfig.for_model(**fields).get_text_config()
    except Exception as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"config.json of {model!r} is not valid ({cause}): repair it.") from None
    if tied_by_wrapper:
        text.tie_word_embeddings = True
    for name in set(FAMILY_SPECIFIC) - declared(text) - set(text.attribute_map.values()):
        vars(text).pop(name, None)
    return text


def declared(text: "PreTrainedConfig") -> set[str]:
    """The options that the family has, without those that every transformers config has."""
    from transformers import PreTrainedConfig

    own = {field.name for field in dataclasses.fields(text)}
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return own - common


def _restore_floats(config_class: type["PreTrainedConfig"], fields: dict[str, Any]) -> None:
    """JSON has one kind of number, but transformers takes no int for an option that is a float."""
    for field in dataclasses.fields(config_class):
        value = fields.get(field.name)
        types = (field.type, *get_args(field.type))
        if type(value) is int and float in types:
            fields[field.name] = float(value)
        elif isinstance(value, list) and any(float in get_args(each) for each in types):
            fields[field.name] = [float(item) if type(item) is int else item for item in value]
    if "text_config" in config_class.sub_configs and isinstance(fields.get("text_config"), dict):
        _restore_floats(config_class.sub_configs["text_config"], fields["text_config"])
