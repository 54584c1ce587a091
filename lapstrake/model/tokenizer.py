"""Loads a checkpoint's tokenizer, with the chat template that is in force."""

import copy
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from lapstrake.model import deepseek_templates
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

JSON_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.json")
OLDER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "tiktoken.model")
# Qwen4's own tokenizer is remote code with no template. This folder has one that is plain data.
PLAIN_FOLDER = "tokenizer-compat/"


def load_tokenizer(
    source: Source, config: "PreTrainedConfig", trust_remote_code: bool, chat_template: str | None
) -> "PreTrainedTokenizerBase":
    """`config` is transformers' config of the text model. `chat_template` is a template, or the path of one."""
    model_type = source.json("config.json").get("model_type", "")
    has_plain = model_type.startswith("qwen4") and source.find(PLAIN_FOLDER + "chat_template.jinja")
    folder = PLAIN_FOLDER if has_plain else ""
    own_template = None if chat_template else _template_of_checkpoint(source, folder)
    if folder and not source.find(folder + "tokenizer.json"):
        folder = ""
    for name in JSON_FILES:
        source.json(folder + name)  # downloads the file, and raises with its name if it is not valid JSON
    tokenizer = _load(source, folder, _with_type(config, model_type), trust_remote_code)
    tokenizer.model_max_length = sys.maxsize  # the context is the model's, whatever the tokenizer's files say
    if chat_template:
        tokenizer.chat_template = _template_of_setting(chat_template)
        _check_template(tokenizer)
    elif isinstance(tokenizer.chat_template, dict):  # several, by name
        if own_template:
            tokenizer.chat_template["default"] = own_template
    else:
        legacy = source.json(folder + "chat_template.json").get("chat_template")
        published = own_template or tokenizer.chat_template or legacy
        tokenizer.chat_template = published or deepseek_templates.template_for(source, model_type, tokenizer)
    return tokenizer


def _with_type(config: "PreTrainedConfig", model_type: str) -> "PreTrainedConfig":
    """transformers corrects a wrong `tokenizer_class` by the checkpoint's type, which its text model does not have."""
    if config is None or config.model_type == model_type:
        return config
    config = copy.copy(config)
    vars(config)["model_type"] = model_type
    return config


def _load(
    source: Source, folder: str, config: "PreTrainedConfig", trust_remote_code: bool
) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    from lapstrake.model import kimi_tokenizer

    if not source.find(folder + "tokenizer.json") and not [name for name in OLDER_FILES if source.find(name)]:
        raise SetupError(f"{source.model!r} has no tokenizer.json: copy the model's tokenizer files into it.")
    fields = source.json(folder + "tokenizer_config.json")
    has_code = "auto_map" in fields
    try:
        ranks = source.find("tiktoken.model") if kimi_tokenizer.is_kimi(fields) else None
        if ranks:
            return kimi_tokenizer.build(ranks, fields)
        if has_code and trust_remote_code and not folder:  # its code may need any file of the repository
            return AutoTokenizer.from_pretrained(source.model, revision=source.revision, trust_remote_code=True)
        return AutoTokenizer.from_pretrained(source.folder / folder, config=config, trust_remote_code=False)
    except SetupError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        if "trust_remote_code" in str(error) and not trust_remote_code:
            cause = "it has code of its own"
            advice = "set `trust_remote_code: true` if you trust that code"
        elif isinstance(error, UnicodeDecodeError) or (isinstance(error, json.JSONDecodeError) and "BOM" in cause):
            advice = "save tokenizer_config.json and its other files as UTF-8, without a byte order mark"
        elif isinstance(error, ImportError) or "install" in cause:
            advice = "install what it needs where the router runs"
        else:
            advice = "restore its files"
        raise SetupError(
            f"The tokenizer of {source.model!r} did not load ({type(error).__name__}: {cause}): {advice}."
        ) from error


def _template_of_checkpoint(source: Source, folder: str) -> str | None:
    path = source.find(folder + "chat_template.jinja")
    return _read_template(path) if path else None


def _template_of_setting(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    return _read_template(Path(setting).expanduser())


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")  # transformers would put a byte order mark into every prompt
    except UnicodeDecodeError:
        raise SetupError(f"The chat template {str(path)!r} is not UTF-8: save it as UTF-8.") from None
    except OSError as error:
        raise SetupError(
            f"The chat template {str(path)[:200]!r} cannot be read ({error.strerror}): "
            "set `chat_template` to a Jinja template, or to the path of one where the router runs."
        ) from None


def _check_template(tokenizer: "PreTrainedTokenizerBase") -> None:
    question = "When is high tide?"
    try:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
    except TemplateSyntaxError as error:
        raise SetupError(f"`chat_template` is wrong in line {error.lineno} ({error.message}): repair it.") from None
    except Exception as error:
        raise SetupError(f"`chat_template` cannot render one user message ({error}): repair it.") from None
    if question not in prompt:
        raise SetupError("`chat_template` leaves the user's message out of the prompt: it must print `messages`.")
