"""OpenAI's messages, as a chat template takes them."""

import json
from contextlib import suppress
from typing import Any

from router.api.fields import Conversation, Message
from router.errors import RequestError
from router.vocabulary import Vocabulary

# Arguments of `apply_chat_template` itself, which a template's variables must not reach.
RESERVED = {
    "conversation", "conversations", "messages", "tools", "chat_template", "tokenize", "padding", "truncation",
    "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
    "add_generation_prompt", "continue_final_message",
}  # fmt: skip


def tools_of(body: Conversation) -> list[dict[str, Any]] | None:
    return [tool.model_dump(exclude_none=True) | {"function": _function(tool.function)} for tool in body.tools] or None


def _function(function: Any) -> dict[str, Any]:
    """In the order that templates were trained on."""
    fields = function.model_dump(exclude_none=True)
    return {key: fields[key] for key in ("name", "description") if key in fields} | fields


def encode_conversation(body: Conversation, vocabulary: Vocabulary, limit: int | None = None) -> list[int]:
    if not body.messages:
        raise RequestError("`messages` must hold at least one message.", "messages")
    if reserved := RESERVED & body.chat_template_kwargs.keys():
        raise RequestError(f"`chat_template_kwargs` may not set {min(reserved)}.", "chat_template_kwargs")
    if body.continue_final_message and body.add_generation_prompt:
        raise RequestError("`continue_final_message` rules out `add_generation_prompt`.", "continue_final_message")
    template, variables = str(vocabulary.tokenizer.chat_template), dict(body.chat_template_kwargs)
    if body.reasoning_effort is not None:
        if "reasoning_effort" in template:
            variables.setdefault("reasoning_effort", body.reasoning_effort)
        elif "enable_thinking" in template:
            variables.setdefault("enable_thinking", body.reasoning_effort != "none")
        elif body.reasoning_effort != "none":
            raise RequestError("The model's chat template has no use for `reasoning_effort`.", "reasoning_effort")
    if body.tools and vocabulary.tokenizer.chat_template and "tools" not in template:
        raise RequestError("The model's chat template has no place for `tools`.", "tools")
    return vocabulary.encode_chat(
        [_message(message, f"messages.{at}", "developer" in template) for at, message in enumerate(body.messages)],
        tools_of(body),
        limit,
        add_generation_prompt=not body.continue_final_message and body.add_generation_prompt is not False,
        continue_final_message=body.continue_final_message,
        **variables,
    )


def _message(message: Message, param: str, knows_developer: bool) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True)
    if message.role == "developer" and not knows_developer:
        fields["role"] = "system"
    if message.content is None and message.role != "assistant":
        raise RequestError(f"`{param}.content` is missing.", f"{param}.content")
    if isinstance(message.content, list):
        if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in message.content):
            raise RequestError(f"`{param}.content` may hold only text parts: images, audio and files are not offered.",
                               f"{param}.content")  # fmt: skip
        fields["content"] = "\n".join(part["text"] for part in message.content)
    fields.setdefault("content", "")
    if "reasoning" in fields:
        fields.setdefault("reasoning_content", fields["reasoning"])
    for call in fields.get("tool_calls", ()):
        function = call.get("function")
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            with suppress(ValueError, RecursionError):  # templates expect an object, where OpenAI sends its JSON
                function["arguments"] = json.loads(function["arguments"] or "{}")
    return fields
