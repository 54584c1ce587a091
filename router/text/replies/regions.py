"""Cuts a reply at a response template's delimiters. The only user of the private side of transformers' parser."""

from typing import Literal, NamedTuple, TypeAlias

import regex
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate as CompiledTemplate
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplateField,
    load_response_template,
)

from router.json_types import Json

Field = Json  # one entry of a response template's `fields`
_Found: TypeAlias = tuple[str, ResponseTemplateField, regex.Match]  # "open" or "close", the field, and its delimiter

LOOK_BEHIND = 64  # characters kept for patterns that look back
NO_ANCHOR = "\0"  # templates need one, but the prompt is cut before it gets here


class Segment(NamedTuple):
    kind: Literal["open", "text", "close"]
    field: str | None  # None: outside every field
    text: str  # empty for a close that only the end of the reply brought


def template_of(fields: dict[str, Field]) -> CompiledTemplate:
    """Compiles the fields. Raises ValueError where transformers refuses them."""
    return load_response_template({"start_anchor": NO_ANCHOR, "fields": fields or {"content": {}}})


class Splitter(ResponseParser):
    """Reports every character once, delimiters included, and keeps none.

    The base class drops delimiters, raises on a malformed region, and copies the whole reply for every piece.
    """

    _buffer: str
    _pos: int

    def __init__(self, template: CompiledTemplate) -> None:
        super().__init__(template, prefix="")
        self._closing = ""

    def split(self, text: str, last: bool = False) -> list[Segment]:
        spent = max(self._pos - LOOK_BEHIND, 0)
        self._buffer = self._buffer[spent:] + text
        self._pos = self._pos - spent
        events: list[Segment] = []
        self._process(events, eos=last)
        return events

    def _scan(self, watch: list[tuple[str, ResponseTemplateField]], eos: bool) -> tuple[_Found | None, int]:
        best, hold = super()._scan(watch, eos)
        self._closing = best[2].group() if best and best[0] == "close" else ""
        return best, hold

    def _accumulate(self, events: list[Segment], text: str) -> None:
        self._opened = True
        events.append(Segment("text", self._current, text))

    def _open_explicit(self, events: list[Segment], field: ResponseTemplateField, m: regex.Match) -> None:
        super()._open_explicit([], field, m)
        events.append(Segment("open", field.name, m.group()))

    def _close_current(self, events: list[Segment]) -> None:
        if self._closing or self._current != self._implicit_name:
            events.append(Segment("close", self._current, self._closing))
        self._reset_to_implicit()
