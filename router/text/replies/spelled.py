"""Reads tool calls that a grammar forced. The grammar fixed where each value ends, so a value may hold a marker."""

import json

import regex

from router.text.replies.calls import ToolCall, Tools
from router.text.replies.markup import ID, NAME, Spelling, TagSpelling
from router.text.replies.parameters import Parameters
from router.text.replies.tag_schema import Inexact, Value, value_of
from router.text.replies.values import PYTHON_CONSTANTS, dumps

_DECODER = json.JSONDecoder(parse_int=str)  # int() refuses very long numbers
_BLANK = regex.compile(r"\s*+")


def read_spelled(spelling: Spelling, text: str, tools: Tools) -> list[ToolCall]:
    """The calls, or an empty list if the text was cut off."""

    def loose(literal: str) -> str:
        return r"\s*+" + regex.escape(literal.strip()).replace(ID, spelling.id_pattern) + r"\s*+"

    head = f"{loose(spelling.before_name)}({NAME}){loose(spelling.after_name)}"
    following = regex.compile(loose(spelling.after_arguments) + loose(spelling.between or "") + head)
    # One more tag may follow: the end-of-sequence token, where it is a marker.
    ending = regex.compile(loose(spelling.after_arguments) + loose(spelling.end) + r"(?:<[^<>\s]+>\s*)?")
    tagged = _Tagged(spelling.tags, tools) if spelling.tags else None
    calls = []
    found = regex.match(loose(spelling.begin) + head, text)
    while found:
        try:
            if tagged and not text.startswith("{", found.end()):
                arguments, end = tagged.read(found[1], text, found.end())
            else:
                arguments, end = _json(text, found.end())
        except (ValueError, RecursionError, Inexact):
            break
        calls.append(ToolCall(found[1], arguments))
        if ending.fullmatch(text, end):
            return calls
        found = following.match(text, end)
    return []


def _json(text: str, start: int) -> tuple[str, int]:
    """The value that starts there, as it was written, and its end."""
    start = _BLANK.match(text, start).end()
    _, end = _DECODER.raw_decode(text, start)
    return text[start:end], end


class _Tagged:
    def __init__(self, tags: TagSpelling, tools: Tools) -> None:
        self._tags = tags
        self._tools = tools
        self._opening = regex.compile(f"{regex.escape(tags.before_key)}({NAME}){regex.escape(tags.after_key)}")
        self._closing = regex.compile(rf"\s*{regex.escape(tags.close + tags.after)}")
        self._values: dict[tuple[str, str], Value] = {}  # by tool and key

    def read(self, name: str, text: str, at: int) -> tuple[str, int]:
        """The arguments that start at `at`, as JSON, and their end."""
        parameters = self._tools.parameters(name)
        members = []
        while opening := self._opening.match(text, at):
            key = opening[1]
            if key not in parameters.declared:
                raise ValueError("not what the grammar wrote")
            if (name, key) not in self._values:
                self._values[name, key] = value_of(parameters, key)
            value, end = self._value(self._values[name, key], parameters, key, text, opening.end())
            closing = self._closing.match(text, end)
            if not closing:
                raise ValueError("cut off")
            members.append(f"{dumps(key)}: {value}")
            at = closing.end()
        return "{" + ", ".join(members) + "}", at

    def _value(self, value: Value, parameters: Parameters, key: str, text: str, start: int) -> tuple[str, int]:
        end = text.index(self._tags.close, start)
        written = text[start:end]
        if value.lengths:
            return dumps(parameters.cast(key, written, self._tags.python)), end
        if written in value.words:
            return dumps(written), end
        if written in PYTHON_CONSTANTS:
            return dumps(PYTHON_CONSTANTS[written]), end
        return _json(text, start)
