"""Reads tool calls that a grammar forced. The grammar fixed where each value ends, so a value may hold a marker."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import regex

from router.text.replies.calls import Begun, Event, Part, Piece, ToolCall, Tools
from router.text.replies.markup import GAP, ID, NAME, RAW_INPUT, REPLY_END, Spelling, TagSpelling
from router.text.replies.notations import READERS, Members, TextValue
from router.text.replies.parameters import Parameters
from router.text.replies.scanner import NOT_BLANK, NOTHING, Marker, Scanner, Wait, discard, marker
from router.text.replies.tag_schema import Inexact, value_of
from router.text.replies.values import PYTHON_CONSTANTS, dumps

_DECODER = json.JSONDecoder(parse_int=str)  # int() refuses very long numbers
_OBJECT = marker(r"\{")
_CONTAINER = marker(rf"{GAP}[\[{{]")
_RAW_INPUT = marker(regex.escape(RAW_INPUT.before_key))


class _Markers(NamedTuple):
    first: Marker  # the head of the first call
    following: Marker  # the head of any other
    foot: Marker  # of a call that another follows
    ending: Marker  # of the last call


@cache
def _markers(spelling: Spelling, resume: str) -> _Markers:
    def loose(*literals: str) -> str:
        words = [regex.escape(each.strip()).replace(ID, spelling.id_pattern) for each in literals if each.strip()]
        return GAP.join(["", *words, ""])

    name = NAME.replace("[^", "[^(") if spelling.notation == "keywords" else NAME
    named = f"(?P<name>{name}){loose(spelling.after_name)}"
    following = loose(spelling.between or "", spelling.before_name) + named
    return _Markers(
        first=marker(f"(?:{regex.escape(resume)})?{loose(spelling.begin, spelling.before_name)}{named}"),
        following=marker(following),
        foot=marker(f"{loose(spelling.after_arguments)}(?={following})"),
        # One more tag may follow: the end-of-sequence token, where it is a marker.
        ending=marker(rf"{loose(spelling.after_arguments, spelling.end)}(?:<[^<>\s]{{1,64}}>{GAP})?{REPLY_END}"),
    )


class SpelledReader:
    """Reads all the rest of a reply. A call that was cut off comes out as text."""

    def __init__(
        self, scanner: Scanner, spelling: Spelling, resume: str, tools: Tools, emit: Callable[[Event], None]
    ) -> None:
        """`resume` starts the message after a thought."""
        self._scanner = scanner
        self._spelling = spelling
        self._markers = _markers(spelling, resume)
        self._tools = tools
        self._emit = emit
        self._text: list[str] = []  # since the end of the last call
        self._written: list[str] = []  # of the open call's JSON, after its brace

    def read(self) -> Wait[None]:
        self._scanner.tap = self._text.append
        with suppress(ValueError, RecursionError, Inexact):
            yield from self._calls()
        yield from self._scanner.until(NOTHING, discard)
        if text := "".join(self._text):
            self._emit(Part("content", text))

    def _calls(self) -> Wait[None]:
        head = yield from self._scanner.peek(self._markers.first)
        while head:
            self._scanner.take(len(head.group()))
            self._emit(Begun(head["name"]))
            self._written = []
            yield from self._arguments(self._tools.enforced_parameters(head["name"]))
            arguments = "{" + "".join(self._written) + "}"
            _DECODER.decode(arguments)
            is_last = (yield from self._scanner.accept(self._markers.ending)) is not None
            if not is_last and (yield from self._scanner.accept(self._markers.foot)) is None:
                return
            self._emit(Part("calls", "".join(self._text), (ToolCall(head["name"], arguments),)))
            self._text.clear()
            head = yield from self._scanner.peek(self._markers.following)

    def _write(self, text: str) -> None:
        self._written.append(text)
        self._emit(Piece(text))

    def _arguments(self, parameters: Parameters) -> Wait[None]:
        spelling = self._spelling
        if (yield from self._scanner.peek(_RAW_INPUT)):
            yield from self._tagged(RAW_INPUT, parameters)
        elif spelling.notation:
            yield from READERS[spelling.notation](self._scanner, parameters, self._write)
        elif (yield from self._scanner.accept(_OBJECT)):
            yield from self._as_written(closing="}")
        elif spelling.tags:
            yield from self._tagged(spelling.tags, parameters)
        else:
            raise ValueError("no arguments")

    def _as_written(self, closing: str) -> Wait[None]:
        """JSON, from after its opening bracket. The closing one is taken, but not written."""
        num_pieces = len(self._written)
        text = yield from self._scanner.json(depth=1, sink=self._write)
        if text != "".join(self._written[num_pieces:]) + closing:
            raise ValueError("cut off")

    def _tagged(self, tags: TagSpelling, parameters: Parameters) -> Wait[None]:
        after_key = f"{regex.escape(tags.after_key)}|(?P<json>{regex.escape(tags.after_json_key or tags.after_key)})"
        opening = marker(f"{regex.escape(tags.before_key)}(?P<key>{NAME})(?:{after_key})")
        closing = marker(GAP + regex.escape(tags.close + tags.after))
        members = Members(self._write)
        while tag := (yield from self._scanner.peek(opening)):
            if tag["key"] not in parameters.declared:
                raise ValueError("not what the grammar wrote")
            self._scanner.take(len(tag.group()))
            members.add(tag["key"])
            is_string = tag["json"] is None if tags.after_json_key else None
            yield from self._value(tags, parameters, tag["key"], is_string)
            if (yield from self._scanner.accept(closing)) is None:
                raise ValueError("cut off")

    def _value(self, tags: TagSpelling, parameters: Parameters, key: str, is_string: bool | None) -> Wait[None]:
        """Up to its closing tag."""
        value = value_of(parameters, key)
        close = marker(regex.escape(tags.close), reach=len(tags.close))
        if value.lengths and is_string is not False:
            text = TextValue(parameters, key, self._write, tags.python, is_string)
            yield from self._scanner.until(close, text.add)
            text.close()
            return
        words = [] if is_string is False else value.words
        is_word = yield from self._scanner.begins_with([word + tags.close for word in words])
        if not is_word and (yield from self._scanner.peek(_CONTAINER)):
            yield from self._scanner.until(NOT_BLANK, discard)
            bracket = self._scanner.take(1)
            self._write(bracket)
            closing = "]" if bracket == "[" else "}"
            yield from self._as_written(closing)
            self._write(closing)
            return
        pieces: list[str] = []
        yield from self._scanner.until(close, pieces.append)
        written = "".join(pieces)
        if written in words:
            self._write(dumps(written))
        elif written in PYTHON_CONSTANTS:
            self._write(dumps(PYTHON_CONSTANTS[written]))
        else:
            _DECODER.decode(written)
            self._write(written.strip())
