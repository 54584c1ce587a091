"""Splits a model's reply into content, reasoning and tool calls while it streams."""

import secrets
import string
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import regex

from router.json_types import Json
from router.text.replies.calls import Begun, Event, Part, Piece, ToolCall, Tools
from router.text.replies.deltas import CallStream, Delta, join_pieces
from router.text.replies.families import KIMI, SOLAR, TURN_STARTS, recognise
from router.text.replies.markup import ID, Markup
from router.text.replies.reader import Markers, MarkupReader
from router.text.replies.response_template import ResponseTemplate, TemplateReader

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Delta", "ReplyFormat", "ReplyParser", "ToolCall"]

Stage = Literal["fresh", "thinking", "answering"]


class ReplyParser:
    """One reply. Whitespace that only sets markup apart is dropped; all other text comes out exactly once."""

    def __init__(self, reader: MarkupReader | TemplateReader, calls: CallStream, prefill: str) -> None:
        """`prefill` is the start of the reply that the prompt already holds. It is parsed, but not sent."""
        self._reader = reader
        self._calls = calls
        self._prefill_left = len(prefill)  # characters still to come that belong to the prompt
        self._doubtful: list[Part] = []  # calls that count only if no text follows, and the markup since
        self._blank: list[str] = []  # whitespace, held until it is known whether content follows
        self._after: Literal["start", "text", "thought", "call"] = "start"
        self.feed(prefill)
        calls.forget()  # its start was not sent

    def feed(self, text: str) -> list[Delta]:
        return join_pieces([delta for event in self._reader.feed(text) for delta in self._take(event)])

    def finish(self, cut_off: bool = False) -> list[Delta]:
        """cut_off: a limit ended the reply, so its end says nothing about what the model meant."""
        deltas = join_pieces([delta for event in self._reader.finish(cut_off) for delta in self._take(event)])
        deltas += self._resolve_doubtful(meant=not cut_off)
        blank = "".join(self._blank)
        self._blank = []
        return [*deltas, Delta(blank)] if blank and self._after == "start" else deltas

    def _take(self, event: Event) -> Iterator[Delta]:
        if isinstance(event, Begun):
            # Whether calls without a marker were meant depends on how this one ends, so it then comes whole.
            if not self._doubtful or self._doubtful[0].otherwise == "reasoning":
                yield from self._resolve_doubtful(meant=False)
                yield from self._calls.begin(event.name)
        elif isinstance(event, Piece):
            yield from self._calls.add(event.text)
        else:
            if event.kind != "calls":
                yield from self._calls.break_off()
            yield from self._hold_or_send(event)

    def _hold_or_send(self, part: Part) -> Iterator[Delta]:
        """Holds a call in a thought, or one without its marker, until what follows shows whether it was meant."""
        if self._doubtful:
            otherwise = self._doubtful[0].otherwise
            if part.kind == "calls" and part.otherwise != otherwise:
                yield from self._resolve_doubtful(meant=otherwise == "content")  # in a thought, it was a draft
            elif part.kind in ("content", "reasoning") and part.text.strip():
                yield from self._resolve_doubtful(meant=False)
        if self._doubtful or part.otherwise:
            self._doubtful.append(part)
        else:
            yield from self._send(part)

    def _resolve_doubtful(self, meant: bool) -> Iterator[Delta]:
        parts = self._doubtful
        self._doubtful = []
        for part in parts:
            yield from self._send(Part(part.otherwise, part.text) if part.otherwise and not meant else part)

    def _send(self, part: Part) -> Iterator[Delta]:
        new = part.text[self._prefill_left :]
        self._prefill_left = max(self._prefill_left - len(part.text), 0)
        if part.kind in ("content", "reasoning"):
            text = self._trim(part.text, new)
            if text:
                yield Delta(reasoning=text) if part.kind == "reasoning" else Delta(text)
        elif part.kind != "markup":
            self._blank = []
            if part.kind == "calls":
                self._after = "call"
                for call in part.calls if new else ():
                    yield from self._calls.end(call)
            else:
                self._after = "thought" if part.kind == "thought" else "text"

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
        self._after = "text"
        self._blank = []
        return new


class ReplyFormat:
    """How one model writes its replies."""

    def __init__(
        self, family: Markup, template: ResponseTemplate | None, chat_template: str, special: dict[str, int]
    ) -> None:
        self._family = family
        self._template = template
        self._with_tools = Markers(family, reads_calls=True)
        self._without_tools = Markers(family, reads_calls=False)
        self.spelling = family.spelling
        self.name = "response_template" if template else family.name
        self.thought = template.thought() if template else family.thought
        self.calls_tools = template.calls_tools if template else bool(family.calls)
        self.reads_text_before_forced_calls = template is None
        reasons = template.reasons if template else family.reasoning is not None
        # Whether the model may open a thought by itself.
        self.thinks = reasons and (self.thought.close in chat_template or bool(self.thought.answer))
        turn_start = template.turn_start if template else "|".join(map(regex.escape, TURN_STARTS))
        self._turn_start = regex.compile(turn_start, regex.DOTALL)
        patterns = template.patterns() if template else family.patterns()
        markup = "\n".join([*patterns, *family.spelling.literals()]).replace("\\", "")
        # The special tokens that the parser must see. GigaChat's end in new lines.
        self.markers = frozenset(token for text, token in special.items() if text.strip() and text.strip() in markup)

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", model_type: str) -> "ReplyFormat":
        chat = tokenizer.chat_template or ""
        chat = "\n".join(chat.values()) if isinstance(chat, dict) else chat
        added = tokenizer.added_tokens_decoder
        family = recognise(chat, {token.content for token in added.values()}, model_type)
        special = {token.content: index for index, token in added.items() if token.special}
        return cls(family, ResponseTemplate.of(tokenizer, family), chat, special)

    def parser(
        self,
        prompt_tail: str,
        tools: list[Json] | None,
        forced: bool = False,
        *,
        allowed: Collection[str] | None = None,
        allows_text: bool = False,
        stream_calls: bool = False,
    ) -> ReplyParser:
        """`forced`, `allowed` and `allows_text` are those of a `ToolChoice`. For `stream_calls`, see `Delta`."""
        prefill = self._prefill(prompt_tail)
        if forced and self.stage(prompt_tail) != "thinking":
            prefill = ""
        offered = Tools(tools or [], allowed)
        reader = self._reader(offered, forced, stream_calls, allows_text)
        return ReplyParser(reader, CallStream(offered, stream_calls), prefill)

    def call_id(self, name: str, index: int) -> str:
        """The id of a new call. `index` counts the calls before it, in the conversation and in this reply."""
        if self._family.name == KIMI.name:
            return f"functions.{name}:{index}"  # Kimi K2 reads a past call's name from its id
        if self._family.name == SOLAR.name:
            return _random(string.ascii_lowercase + string.digits, 10)  # as its prompt describes them
        return _random(string.ascii_letters + string.digits, 9)  # Mistral's templates refuse any other

    def stage(self, prompt_tail: str) -> Stage:
        """Where in its reply the prompt leaves the model."""
        prefill = self._prefill(prompt_tail)
        if not prefill.strip():
            return "fresh"
        reader = self._reader(Tools([]))
        last = (reader.feed(prefill) + reader.finish())[-1]
        return "thinking" if last == Part("thought", "") else "answering"

    @cached_property
    def reads_own_spelling(self) -> bool:
        """Whether a call that a grammar spelled is also found by a parser that is not `forced`."""
        spelling = self.spelling
        parser = self.parser("", [{"name": "f"}])
        head = (spelling.begin + spelling.before_name + "f" + spelling.after_name).replace(ID, "0")
        arguments = "()" if spelling.notation == "keywords" else "{}"
        deltas = parser.feed(head + arguments + spelling.after_arguments + spelling.end) + parser.finish()
        return deltas == [Delta(call=ToolCall("f", "{}"))]

    def _reader(
        self, tools: Tools, forced: bool = False, previews: bool = False, allows_text: bool = False
    ) -> MarkupReader | TemplateReader:
        if self._template:
            return self._template.reader(tools, forced)
        markers = self._with_tools if tools.names else self._without_tools
        return MarkupReader(self._family, markers, tools, forced, previews=previews, allows_text=allows_text)

    def _prefill(self, prompt_tail: str) -> str:
        """The part of the reply that the prompt already holds."""
        starts = list(self._turn_start.finditer(prompt_tail))
        if starts:
            return prompt_tail[starts[-1].end() :]
        # The rest may be the user's text, so only an opening at the very end counts.
        opened = regex.search(regex.escape(self.thought.open.strip()) + r"\s*\Z", prompt_tail)
        return opened.group() if opened else ""


def _random(alphabet: str, length: int) -> str:
    return "".join(secrets.choice(alphabet) for _ in range(length))
