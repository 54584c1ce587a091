"""Where each family's checkpoints keep their multi-token-prediction (MTP) head, and what kind of layer it has.

The head is loaded as a model of one layer. So its tensors get the names that such a model's checkpoint would have,
and those that join a token with a hidden state go under `model.join`.
"""

import copy
import dataclasses
import re
from typing import NamedTuple

from shards.checkpoint.config import ModelConfig
from shards.protocol.errors import SetupError

Renames = tuple[tuple[str, str], ...]  # patterns and their replacements. The first that matches a key's start counts

TEXT_MODEL = r"(?:model\.|language_model\.)+"
# As the layer after the last. Its copies of the embeddings and of `lm_head` are not read.
AFTER_LAST_LAYER: Renames = (
    (TEXT_MODEL + r"layers\.{num_layers}\.(enorm|hnorm|eh_proj)\.", r"model.join.\1."),
    (TEXT_MODEL + r"layers\.{num_layers}\.shared_head\.norm\.", "model.norm."),
    (f"({TEXT_MODEL})" + r"layers\.{num_layers}\.(?!shared_head|embed_tokens)", r"\1layers.0."),
)
UNDER_MTP: Renames = (
    (r"mtp\.pre_fc_norm_embedding\.", "model.join.enorm."),
    (r"mtp\.pre_fc_norm_hidden\.", "model.join.hnorm."),
    (r"mtp\.fc\.", "model.join.eh_proj."),
    (r"mtp\.fc_embedding\.", "model.join.e_proj."),
    (r"mtp\.fc_hidden\.", "model.join.h_proj."),
    (r"mtp\.(layers\.0|norm|hyper_connection_mixer)\.", r"model.\1."),
)
DEEPSEEK_V4: Renames = (
    (r"mtp\.0\.(enorm|hnorm|e_proj|h_proj)\.", r"model.join.\1."),
    (r"mtp\.0\.norm\.", "model.norm."),
    (r"mtp\.0\.hc_head_", "hc_head_"),
    (r"mtp\.0\.(?!emb|head\.)", "layers.0."),
)


class HeadForm(NamedTuple):
    renames: Renames
    layer_type: str | None = None  # None: that of the model's last attention layer
    norm_per_stream: bool = False  # `hnorm` has weights for each residual stream
    one_stream: bool = False  # its layer has a plain residual connection, though the model's have several streams


FORMS = {
    "deepseek_v3": HeadForm(AFTER_LAST_LAYER),
    "deepseek_v32": HeadForm(AFTER_LAST_LAYER),
    "deepseek_v4": HeadForm(DEEPSEEK_V4, layer_type="sliding_attention"),
    "glm4_moe": HeadForm(AFTER_LAST_LAYER),
    "glm4_moe_lite": HeadForm(AFTER_LAST_LAYER),
    "glm4v_moe": HeadForm(AFTER_LAST_LAYER),
    "glm5_next": HeadForm(AFTER_LAST_LAYER, one_stream=True),
    "glm_moe_dsa": HeadForm(AFTER_LAST_LAYER),
    "kimi_k2": HeadForm(AFTER_LAST_LAYER),
    "kimi_k25": HeadForm(AFTER_LAST_LAYER),
    "mellum": HeadForm(UNDER_MTP, layer_type="sliding_attention"),
    "qwen3_5": HeadForm(UNDER_MTP),
    "qwen3_5_moe": HeadForm(UNDER_MTP),
    "qwen3_next": HeadForm(UNDER_MTP),
    "qwen4": HeadForm(UNDER_MTP, norm_per_stream=True),
    "qwen4_exp": HeadForm(UNDER_MTP, norm_per_stream=True),
    "qwen4_moe": HeadForm(UNDER_MTP, norm_per_stream=True),
}
# The options that differ by layer, as they are for a head: it has experts if the model has, and its own indexer.
ONE_LAYER = {
    "num_hidden_layers": 1,
    "decoder_sparse_step": 1,
    "first_k_dense_replace": 0,
    "indexer_types": ["full"],
    "mlp_only_layers": [],
    "ple_layer_ids": [],
}


def form_of(config: ModelConfig) -> HeadForm:
    if config.name not in FORMS:
        raise SetupError(
            f"`speculation: mtp` is not served for {config.name}, but only for {', '.join(FORMS)}: "
            "set `speculation: true` for prompt lookup."
        )
    return FORMS[config.name]


def renames_of(config: ModelConfig) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(old.format(num_layers=config.num_layers)), new) for old, new in form_of(config).renames]


def head_config(config: ModelConfig) -> ModelConfig:
    """That of a model whose only layer is the head's."""
    form = form_of(config)
    options = dict(ONE_LAYER)
    if layer_types := config.option("layer_types"):
        attention = [each for each in layer_types if each != "linear_attention"] or ["full_attention"]
        options["layer_types"] = (config.option("mtp_layer_types") or [form.layer_type or attention[-1]])[:1]
    if mlp_types := config.option("mlp_layer_types"):
        options["mlp_layer_types"] = (config.option("mtp_mlp_layer_types") or mlp_types[-1:])[:1]
    if form.one_stream:
        options["hc_mult"] = 1
    text = copy.deepcopy(config.text)
    for name, value in options.items():
        if getattr(text, name, None) is not None:
            setattr(text, name, value)
    skipped = tuple(pattern for pattern in config.family.skip_files if not pattern.startswith("mtp"))
    return dataclasses.replace(config, text=text, family=config.family._replace(skip_files=skipped))
