"""Brings the messages that clients really send into one form, whatever the template."""

import json

from router.errors import RequestError
from router.json_types import Json, JsonValue
from router.text.tools import INPUT

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# The types of content part that hold text, and the key that holds it.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def normalise(message: Json, param: str) -> Json:
    """Afterwards `content` is a string, and `tool_calls` is absent or holds calls with a name and arguments."""
    message = {key: value for key, value in message.items() if value is not None}
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise RequestError(f"`{param}.content` is missing.", f"{param}.content")
    message["content"] = _text(message.get("content", ""), f"{param}.content")
    refusal = message.pop("refusal", None)
    if isinstance(refusal, str):
        message["content"] = "\n".join(filter(None, [message["content"], refusal]))

    # transformers fills `reasoning_content` and `thinking` from the other names. Solar's template reads `reasoning`.
    reasoning = reasoning_of(message)
    if reasoning:
        message.setdefault("reasoning", reasoning)

    legacy_call = message.pop("function_call", None)
    calls = message.pop("tool_calls", None)
    if not calls and legacy_call:
        calls = [legacy_call]
    if calls and message["role"] != "assistant":
        raise RequestError(f"`{param}` holds `tool_calls`, so its role must be assistant.", f"{param}.tool_calls")
    if calls:
        message["tool_calls"] = [_call(call, f"{param}.tool_calls.{index}") for index, call in enumerate(calls)]
    return message


def reasoning_of(message: Json) -> str:
    for key in REASONING_FIELDS:
        if message.get(key) and isinstance(message[key], str):
            return message[key]
    return ""


def _text(content: str | list[Json], param: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        key = TEXT_PARTS.get(str(part.get("type")))
        if key is None or not isinstance(part.get(key), str | None):
            raise RequestError(f"`{param}` may hold only text parts: images, audio and files are not offered.", param)
        if key not in part:
            raise RequestError(f"A part of `{param}` has no `{key}`.", param)
        texts.append(part[key])
    return "\n".join(filter(None, texts))


def _call(call: JsonValue, param: str) -> Json:
    """A past tool call. Its arguments come out twice: as `arguments_text`, and as `arguments` if a JSON object."""
    if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):
        arguments = {INPUT: custom.get("input") or ""}
        call = {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}
    if isinstance(call, dict) and "function" not in call:  # the name and the arguments stand in the call itself
        call = {"id": call.get("id"), "function": {key: call.get(key) for key in ("name", "arguments")}}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"`{param}` needs a `function` with a `name`.", param)
    given = function.get("arguments")
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    if text.strip() in ("", "null"):
        text = "{}"
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):  # such as a call that `max_tokens` cut off
        parsed = None
    function = function | {"arguments": parsed if isinstance(parsed, dict) else None}
    return call | {"type": "function", "function": function, "arguments_text": text}
