"""Reads what the router needs from a checkpoint: its tokenizer, its shape and its sampling defaults."""

from typing import TYPE_CHECKING

from lapstrake.model.tokenizer import load_tokenizer
from lapstrake.settings import Settings
from router.api.http import validate
from router.api.input_processor import DEFAULTED_FIELDS
from router.api.schemas import SamplingFields
from router.errors import RequestError
from router.json_types import Json, JsonValue
from router.model_info import ModelInfo
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Kimi and Gemma 4 end their turns with tokens that only generation_config.json names.
TURN_ENDS = ("<|im_end|>", "<turn|>", "<|tool_response>")


def read_model(settings: Settings) -> tuple[ModelInfo, "PreTrainedTokenizerBase"]:
    source = Source(settings.model, settings.revision)
    config = ModelConfig.read(source)
    tokenizer = load_tokenizer(source, config.text, settings.trust_remote_code, settings.chat_template)
    generation = source.json("generation_config.json")
    vocab_size = int(config.text.vocab_size)
    eos_ids = _as_list(generation.get("eos_token_id")) or _other_eos_ids(source, config, tokenizer)
    if not all(type(id) is int and 0 <= id < vocab_size for id in eos_ids):
        raise SetupError(f"`eos_token_id` of {source.model!r} is not made of token ids: repair generation_config.json.")
    model = ModelInfo(
        name=settings.served_model_name or settings.model,
        source=settings.model,
        model_type=source.json("config.json")["model_type"],
        dtype=config.dtype(settings.dtype),
        num_layers=config.num_layers,
        num_experts=config.num_experts,
        top_k=config.top_k,
        vocab_size=vocab_size,
        max_model_len=config.max_model_len(settings.max_model_len),
        eos_ids=frozenset(eos_ids),
        defaults=_defaults(generation),
        allow_control_tokens=settings.allow_control_tokens,
        logprobs_mode=settings.logprobs_mode,
        tool_stream=settings.tool_stream,
    )
    return model, tokenizer


def _other_eos_ids(source: Source, config: ModelConfig, tokenizer: "PreTrainedTokenizerBase") -> list[JsonValue]:
    """Without generation_config.json: those of the wrapper, the text model, the tokenizer and the chat template."""
    declared = [source.json("config.json").get("eos_token_id"), getattr(config.text, "eos_token_id", None)]
    added = tokenizer.get_added_vocab()
    turn_ends = [added[text] for text in TURN_ENDS if text in added and text in str(tokenizer.chat_template)]
    return [id for ids in (*declared, tokenizer.eos_token_id, turn_ends) for id in _as_list(ids)]


def _as_list(token_ids: JsonValue) -> list[JsonValue]:
    if token_ids is None:
        return []
    return token_ids if isinstance(token_ids, list) else [token_ids]


def _defaults(generation: Json) -> Json:
    defaults = {name: generation[name] for name in DEFAULTED_FIELDS if generation.get(name) is not None}
    try:
        validate(defaults, SamplingFields)
    except RequestError as error:
        raise SetupError(f"generation_config.json is wrong at {error.message.rstrip('.')}: repair it.") from None
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    limit = generation.get("max_new_tokens")
    if type(limit) is int and limit > 0:
        defaults["max_tokens"] = limit
    return defaults
