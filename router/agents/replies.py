"""Splits a model's reply into content, reasoning and tool calls while it streams."""

import logging
import secrets
import string
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple

import regex
from transformers.utils.chat_parsing import ResponseParser

from router.agents.calls import ToolCall, read_region, read_spelled
from router.agents.families import KIMI, TURN_STARTS, Family, Field, Thought, recognise
from router.agents.regions import Piece, Splitter, template_of

__all__ = ["Delta", "ReplyFormat", "ReplyParser", "ToolCall"]

REASONING = ("reasoning_content", "reasoning", "thinking")  # response templates use all three names
Stage = Literal["fresh", "thinking", "answering"]


class Delta(NamedTuple):
    content: str = ""
    reasoning: str = ""
    call: ToolCall | None = None


def _holds_calls(field: str | None) -> bool:
    return field is not None and field.startswith("tool_calls")


class ReplyParser:
    """One reply. Whitespace that only sets markup apart is dropped; all other text comes out exactly once."""

    def __init__(self, template: Any, begun: str, read: Callable[[list[Piece]], list[ToolCall]]) -> None:
        self._splitter = Splitter(template)
        self._read = read
        self._old = len(begun)  # characters still to come that belong to the prompt
        self._region: list[Piece] = []  # of the open call
        self._unsent: list[str] = []  # its text, less the prompt's part
        self._blank: list[str] = []  # whitespace, held until it is known whether content follows
        self._after: Literal["start", "text", "thought", "call"] = "start"
        self.feed(begun)

    def feed(self, text: str) -> list[Delta]:
        return [delta for piece in self._splitter.split(text) for delta in self._take(piece)]

    def finish(self) -> list[Delta]:
        deltas = [delta for piece in self._splitter.split("", last=True) for delta in self._take(piece)]
        blank, self._blank = "".join(self._blank), []
        return [*deltas, Delta(blank)] if blank and self._after == "start" else deltas

    def _take(self, piece: Piece) -> Iterator[Delta]:
        new = piece.text[self._old :]
        self._old = max(self._old - len(piece.text), 0)
        if _holds_calls(piece.field):
            self._region.append(piece)
            self._unsent.append(new)
            if piece.kind == "close":
                yield from self._end_call()
        elif piece.kind == "text":
            if text := self._trim(piece.text, new):
                yield Delta(reasoning=text) if piece.field in REASONING else Delta(text)
        elif piece.field in REASONING:
            self._after, self._blank = "thought", []
        elif piece.kind == "open":
            self._after, self._blank = "text", []

    def _end_call(self) -> Iterator[Delta]:
        region, new = self._region, "".join(self._unsent)
        self._region, self._unsent = [], []
        if calls := self._read(region):
            self._after, self._blank = "call", []
            if new:
                yield from (Delta(call=call) for call in calls)
        elif text := self._trim("".join(piece.text for piece in region), new):
            yield Delta(text)

    def _trim(self, text: str, new: str) -> str:
        """What to send of `new`, which is the end of `text`."""
        if self._after == "text":
            return new
        if not text.strip():
            self._blank.append(new)
            return ""
        if self._after != "thought":
            new = "".join(self._blank) + new
        elif len(new) > len(text.lstrip()):
            new = text.lstrip()
        self._after, self._blank = "text", []
        return new


class ReplyFormat:
    """How one model writes its replies."""

    def __init__(self, family: Family, turn_start: str, thinks: bool, special: dict[str, int]) -> None:
        self.name = family.name
        self.spelling, self.thought = family.spelling, family.thought
        self.thinks = thinks  # whether the model may open a thought by itself
        self._fields = family.fields
        self._turn_start = regex.compile(turn_start, regex.DOTALL)
        prose = {name: field for name, field in family.fields.items() if not _holds_calls(name)}
        self.calls_tools = len(prose) < len(family.fields)
        self._with_tools, self._without_tools = template_of(family.fields), template_of(prose)
        # Under a tool grammar, everything after the reasoning is calls.
        self._forced = template_of(prose | {"tool_calls": {"open_pattern": r"\S"}})
        patterns = [_delimiter(field, side) for field in family.fields.values() for side in ("open", "close")]
        patterns += [field.get("content_args", {}).get("tag_pattern", "") for field in family.fields.values()]
        markup = "\n".join([*patterns, *filter(None, family.spelling)]).replace("\\", "")
        self.markers = frozenset(token for text, token in special.items() if text in markup)

    @classmethod
    def of(cls, tokenizer: Any, model_type: str) -> "ReplyFormat":
        chat = tokenizer.chat_template or ""
        chat = "\n".join(chat.values()) if isinstance(chat, dict) else chat
        added = tokenizer.added_tokens_decoder
        family = recognise(chat, {token.content for token in added.values()}, model_type)
        anchors = {"start_anchor": TURN_STARTS}
        if own := _own_template(tokenizer):
            anchors = own
            family = Family("response_template", own["fields"], family.spelling, _thought(own["fields"], family))
        reasons = any(name in REASONING for name in family.fields)
        thinks = reasons and (family.thought.close in chat or bool(family.thought.answer))
        special = {token.content: index for index, token in added.items() if token.special}
        return cls(family, _delimiter(anchors, "start_anchor"), thinks, special)

    def parser(self, prompt_tail: str, tools: list[dict] | None, forced: bool = False) -> ReplyParser:
        begun = self._begun(prompt_tail)
        if forced:
            return ReplyParser(self._forced, begun if self.stage(prompt_tail) == "thinking" else "", self._read_forced)
        if not tools:
            return ReplyParser(self._without_tools, begun, lambda _: [])
        return ReplyParser(
            self._with_tools, begun, lambda got: read_region(self._fields[got[0].field or ""], got, tools)
        )

    def call_id(self, name: str, index: int) -> str:
        """The id of a new call. `index` counts the calls before it, in the conversation and in this reply."""
        if self.spelling == KIMI.spelling:
            return f"functions.{name}:{index}"  # Kimi K2 reads a past call's name from its id
        # Mistral's templates demand nine letters or digits.
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def stage(self, prompt_tail: str) -> Stage:
        """Where in its reply the prompt leaves the model."""
        begun = self._begun(prompt_tail)
        if not begun.strip():
            return "fresh"
        last = Splitter(self._without_tools).split(begun, last=True)[-1]
        return "thinking" if last.field in REASONING and not last.text else "answering"

    @cached_property
    def reads_own_spelling(self) -> bool:
        """Whether a call that a grammar spelled is also found by a parser that is not `forced`."""
        spelling, parser = self.spelling, self.parser("", [{"name": "f"}])
        head = spelling.begin + spelling.before_name + "f" + spelling.after_name
        deltas = parser.feed(head + "{}" + spelling.after_arguments + spelling.end) + parser.finish()
        return deltas == [Delta(call=ToolCall("f", "{}"))]

    def _begun(self, prompt_tail: str) -> str:
        """The part of the reply that the prompt already holds."""
        if starts := list(self._turn_start.finditer(prompt_tail)):
            return prompt_tail[starts[-1].end() :]
        # The rest may be the user's text, so only an opening at the very end counts.
        opened = regex.search(regex.escape(self.thought.open.strip()) + r"\s*\Z", prompt_tail)
        return opened.group() if opened else ""

    def _read_forced(self, region: list[Piece]) -> list[ToolCall]:
        text = "".join(piece.text for piece in region)
        return read_spelled(self.spelling, text.removeprefix(self.thought.resume))


def _own_template(tokenizer: Any) -> dict | None:
    own = getattr(tokenizer, "response_template", None)
    try:
        if own:
            ResponseParser(own, prefix="")
    except ValueError as error:  # written for a later transformers, say; the model can still be served
        logging.getLogger(__name__).warning("Ignoring the tokenizer's response_template: %s", error)
        return None
    return own


def _delimiter(field: Field, key: str) -> str:
    """As a pattern; a template may give a literal, a list of them, or a pattern."""
    literals = field.get(key, [])
    literals = [literals] if isinstance(literals, str) else literals
    return field.get(f"{key}_pattern") or "|".join(regex.escape(literal) for literal in literals)


def _thought(fields: dict[str, Field], family: Family) -> Thought:
    """From a tokenizer's own template, where that gives literals."""
    for name in REASONING:
        opening, closing = (fields.get(name, {}).get(side) for side in ("open", "close"))
        if opening and closing:
            first = [side if isinstance(side, str) else side[0] for side in (opening, closing)]
            return family.thought._replace(open=first[0], close=first[1])
    return family.thought
