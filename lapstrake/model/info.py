"""Reads what the router needs from a checkpoint: its tokenizer, its shape and its sampling defaults."""

from typing import Any

from lapstrake.model.tokenizer import load_tokenizer
from lapstrake.settings import Settings
from router.api.http import validate
from router.api.schemas import SamplingFields
from router.errors import RequestError
from router.model_info import ModelInfo
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_model(settings: Settings) -> tuple[ModelInfo, Any]:
    source = Source(settings.model, settings.revision)
    config = ModelConfig.read(source)
    tokenizer = load_tokenizer(source, config.text, settings.trust_remote_code, settings.chat_template)
    generation = source.json("generation_config.json")
    vocab_size = int(config.text.vocab_size)
    ends = [generation.get("eos_token_id"), getattr(config.text, "eos_token_id", None), tokenizer.eos_token_id]
    ends = ends[:1] if ends[0] not in (None, []) else ends
    eos_ids = [id for end in ends if end is not None for id in (end if isinstance(end, list) else [end])]
    if not all(type(id) is int and 0 <= id < vocab_size for id in eos_ids):
        raise SetupError(f"`eos_token_id` of {source.model!r} is not made of token ids: repair generation_config.json.")
    model = ModelInfo(
        name=settings.served_model_name or settings.model, source=settings.model,
        model_type=source.json("config.json")["model_type"], dtype=config.dtype(settings.dtype),
        num_layers=config.num_layers, num_experts=config.num_experts, top_k=config.top_k, vocab_size=vocab_size,
        max_model_len=config.max_model_len(settings.max_model_len), eos_ids=frozenset(eos_ids),
        defaults=_defaults(generation), allow_control_tokens=settings.allow_control_tokens,
    )  # fmt: skip
    return model, tokenizer


def _defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in DEFAULTS if generation.get(name) is not None}
    try:
        validate(defaults, SamplingFields)
    except RequestError as error:
        raise SetupError(f"generation_config.json is wrong at {error.message.rstrip('.')}: repair it.") from None
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if type(limit := generation.get("max_new_tokens")) is int and limit > 0:
        defaults["max_tokens"] = limit
    return defaults
