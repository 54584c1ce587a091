"""Reads tool calls out of one finished region of a reply. An empty list means that the region is malformed."""

import json
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import parse_response

from router.agents.families import NAME, Field, Spelling
from router.agents.regions import Piece, template_of


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


def read_region(field: Field, pieces: list[Piece], tools: list[dict]) -> list[ToolCall]:
    """Calls as the model writes them unprompted."""
    try:
        if field.get("content") == "xml-inline" and not _all_tags(field, pieces):
            return []
        text = "".join(piece.text for piece in pieces)
        template = template_of({"calls": field | {"repeats": True}})
        found = parse_response(text, template, prefix="", tools=[_typed(tool) for tool in tools])["calls"]
        return [_call(item) for value in found for item in (value if isinstance(value, list) else [value])]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return []  # the model chose the shape of the data, so any of these only says that it is no call


def read_spelled(spelling: Spelling, text: str) -> list[ToolCall]:
    """Calls as a grammar forces them. JSON finds each one's end, so a marker inside a string does no harm."""

    def loose(literal: str) -> str:
        return r"\s*" + regex.escape(literal.strip()) + r"\s*"

    head = f"{loose(spelling.before_name)}({NAME}){loose(spelling.after_name)}"
    following = regex.compile(loose(spelling.after_arguments) + loose(spelling.between or "") + head)
    # One more tag may follow: the end-of-sequence token, where it is a marker.
    ending = regex.compile(loose(spelling.after_arguments) + loose(spelling.end) + r"(?:<[^<>\s]+>)?")
    calls, found = [], regex.match(loose(spelling.begin) + head, text)
    while found:
        try:
            _, end = json.JSONDecoder().raw_decode(text, found.end())
        except (ValueError, RecursionError):
            break
        calls.append(ToolCall(found[1], text[found.end() : end]))
        if ending.fullmatch(text, end):
            return calls
        found = following.match(text, end)
    return []


def _all_tags(field: Field, pieces: list[Piece]) -> bool:
    """transformers skips what its tag pattern misses, which would pass a cut-off call with an argument short."""
    if not pieces[-1].text and ("close" in field or "close_pattern" in field):
        return False
    body = "".join(piece.text for piece in pieces if piece.kind == "text")
    rest = regex.sub(field["content_args"]["tag_pattern"], "", body, flags=regex.DOTALL)
    return not regex.sub(r"<[^<>]*>", "", rest).strip()


def _typed(tool: dict) -> dict:
    """Puts definitions in place of the references to them, as transformers casts arguments only by a visible type."""
    function = tool.get("function", tool)
    parameters = function.get("parameters") or {}

    def resolved(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if str(schema.get("$ref")).startswith(("#/$defs/", "#/definitions/")):
            _, group, name = schema["$ref"].split("/", 2)
            return parameters.get(group, {}).get(name, schema)
        return schema | {key: [resolved(one) for one in schema[key]] for key in ("anyOf", "oneOf") if key in schema}

    properties = {key: resolved(schema) for key, schema in (parameters.get("properties") or {}).items()}
    return {"name": function.get("name"), "parameters": {"properties": properties}}


def _call(item: dict) -> ToolCall:
    function = item.get("function", item)
    name, arguments = function["name"], function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    elif function.keys() == {"name"}:
        arguments = {}
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # half a surrogate pair could not be sent
    return call
