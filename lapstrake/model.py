"""Reads what the router needs from a checkpoint: its tokenizer, its shape and its sampling defaults."""

from typing import Any

from lapstrake.settings import Settings
from router.api.fields import Sampled
from router.api.transport import validate
from router.card import ModelCard
from router.errors import RequestError
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.errors import SetupError

TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "tiktoken.model")
DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_model(settings: Settings) -> tuple[ModelCard, Any]:
    source = Source(settings.model, settings.revision)
    config = ModelConfig.read(source)
    tokenizer, generation = (
        _tokenizer(source, config, settings.trust_remote_code),
        source.json("generation_config.json"),
    )
    vocab_size = int(config.text.vocab_size)
    ends = [generation.get("eos_token_id"), getattr(config.text, "eos_token_id", None), tokenizer.eos_token_id]
    ends = ends[:1] if ends[0] not in (None, []) else ends
    eos_ids = [id for end in ends if end is not None for id in (end if isinstance(end, list) else [end])]
    if not all(type(id) is int and 0 <= id < vocab_size for id in eos_ids):
        raise SetupError(f"`eos_token_id` of {source.model!r} is not made of token ids: repair generation_config.json.")
    card = ModelCard(
        name=settings.served_model_name or settings.model, source=settings.model,
        model_type=source.json("config.json")["model_type"], dtype=config.dtype(settings.dtype),
        num_layers=config.num_layers, num_experts=config.num_experts, top_k=config.top_k, vocab_size=vocab_size,
        max_model_len=config.max_model_len(settings.max_model_len), eos_ids=frozenset(eos_ids),
        defaults=_defaults(generation), allow_control_tokens=settings.allow_control_tokens,
    )  # fmt: skip
    return card, tokenizer


def _defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in DEFAULTS if generation.get(name) is not None}
    try:
        validate(defaults, Sampled)
    except RequestError as error:
        raise SetupError(f"generation_config.json is wrong at {error.message.rstrip('.')}: repair it.") from None
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if type(limit := generation.get("max_new_tokens")) is int and limit > 0:
        defaults["max_tokens"] = limit
    return defaults


def _tokenizer(source: Source, config: ModelConfig, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    for name in TOKENIZER_FILES:
        source.find(name)
    if not source.find("tokenizer.json") and not [name for name in OLDER_TOKENIZER_FILES if source.find(name)]:
        raise SetupError(f"{source.model!r} has no tokenizer.json: copy the model's tokenizer files into it.")
    remote = "auto_map" in source.json("tokenizer_config.json")
    try:
        if remote and trust_remote_code:  # its code may need any file of the repository
            return AutoTokenizer.from_pretrained(source.model, revision=source.revision, trust_remote_code=True)
        return AutoTokenizer.from_pretrained(source.folder, config=config.text, trust_remote_code=False)
    except Exception as error:
        advice = "set `trust_remote_code: true` if you trust its code" if remote else "restore its files"
        raise SetupError(
            f"The tokenizer of {source.model!r} did not load ({type(error).__name__}): {advice}."
        ) from error
