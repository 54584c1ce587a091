"""Reads replies by a tokenizer's own `response_template`, for formats that no family describes."""

import logging
from typing import TYPE_CHECKING

import regex
from transformers.utils.chat_parsing import ResponseParser, parse_response

from router.json_types import Json, JsonValue
from router.text.replies.calls import Event, Part, ToolCall, Tools, unpack
from router.text.replies.markup import Markup, Thought
from router.text.replies.regions import Field, Segment, Splitter, template_of
from router.text.replies.scanner import Scanner
from router.text.replies.spelled import SpelledReader
from router.text.replies.values import Number

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REASONING = ("reasoning_content", "reasoning", "thinking")  # response templates use all three names
_DECIMAL = regex.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?")


def _holds_calls(field: str | None) -> bool:
    return field is not None and field.startswith("tool_calls")


class ResponseTemplate:
    def __init__(self, template: Json, family: Markup) -> None:
        """family: says how to spell what a grammar forces, which a response template does not."""
        self.fields: dict[str, Field] = template["fields"]
        self.family = family
        self.turn_start = _delimiter(template, "start_anchor")
        prose = {name: field for name, field in self.fields.items() if not _holds_calls(name)}
        self.calls_tools = len(prose) < len(self.fields)
        self.reasons = any(name in REASONING for name in self.fields)
        self._with_tools = template_of(self.fields)
        self._without_tools = template_of(prose)
        # Under a tool grammar, everything after the reasoning is calls.
        self._forced = template_of(prose | {"tool_calls": {"open_pattern": r"\S"}})

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", family: Markup) -> "ResponseTemplate | None":
        """None where there is none, or where the family has the same markers: its reader also takes slips."""
        template = getattr(tokenizer, "response_template", None)
        if not template:
            return None
        try:
            ResponseParser(template, prefix="")
        except ValueError as error:  # written for a later transformers, say; the model can still be served
            logging.getLogger(__name__).warning("Ignoring the tokenizer's response_template: %s", error)
            return None
        own = cls(template, family)
        return None if own._is_covered() else own

    def _is_covered(self) -> bool:
        """Whether the family's markup has all of this template's tags."""
        source = "\n".join(self.patterns()).replace("(?P<", "").replace("\\", "")
        tags = regex.findall(r"<[^<>\s()]+>|\[[A-Z_/]+\]", source)
        known = "\n".join(self.family.patterns()).replace("\\", "")
        content = self.fields.get("content", {})
        turn_end = _delimiter(content, "close").replace("\\", "")
        return self.calls_tools and bool(tags) and all(tag in known or tag in turn_end for tag in tags)

    def patterns(self) -> list[str]:
        patterns = [_delimiter(field, side) for field in self.fields.values() for side in ("open", "close")]
        return patterns + [field.get("content_args", {}).get("tag_pattern", "") for field in self.fields.values()]

    def thought(self) -> Thought:
        """From the template, where that gives literals."""
        for name in REASONING:
            field = self.fields.get(name, {})
            opening = field.get("open")
            closing = field.get("close")
            if opening and closing:
                first = [side if isinstance(side, str) else side[0] for side in (opening, closing)]
                return self.family.thought._replace(open=first[0], close=first[1])
        return self.family.thought

    def reader(self, tools: Tools, forced: bool) -> "TemplateReader":
        template = self._with_tools if tools.names else self._without_tools
        return TemplateReader(self, Splitter(self._forced if forced else template), tools, forced)


class TemplateReader:
    """Cuts one reply into parts."""

    def __init__(self, template: ResponseTemplate, splitter: Splitter, tools: Tools, forced: bool) -> None:
        self._template = template
        self._splitter = splitter
        self._tools = tools
        self._forced = forced
        self._region: list[Segment] = []  # of the open call
        self._events: list[Event] = []
        self._scanner = Scanner()  # over the calls that a grammar forced
        family = template.family
        self._spelled = SpelledReader(self._scanner, family.spelling, family.thought.resume, tools, self._tell).read()

    def feed(self, text: str) -> list[Event]:
        self._read(self._splitter.split(text))
        return self._advance()

    def finish(self, cut_off: bool = False) -> list[Event]:
        self._read(self._splitter.split("", last=True))
        self._scanner.end(cut_off)
        return self._advance()

    def _tell(self, event: Event) -> None:
        self._events.append(event)

    def _advance(self) -> list[Event]:
        next(self._spelled, None)
        events = self._events
        self._events = []
        return events

    def _read(self, segments: list[Segment]) -> None:
        for segment in segments:
            if _holds_calls(segment.field) and self._forced:
                self._scanner.add(segment.text)
            elif _holds_calls(segment.field):
                self._region.append(segment)
                if segment.kind == "close":
                    self._tell(self._end_call())
            elif segment.field in REASONING:
                self._tell(Part("reasoning" if segment.kind == "text" else "thought", segment.text))
            elif segment.kind == "text":
                self._tell(Part("content", segment.text))
            else:
                self._tell(Part("answer" if segment.kind == "open" else "markup", segment.text))

    def _end_call(self) -> Part:
        region = self._region
        self._region = []
        text = "".join(segment.text for segment in region)
        calls = _read_region(self._template.fields[region[0].field or ""], region, self._tools)
        return Part("calls", text, tuple(calls)) if calls else Part("content", text)


def _read_region(field: Field, segments: list[Segment], tools: Tools) -> list[ToolCall]:
    text = "".join(segment.text for segment in segments)
    options = field.get("content_args", {})
    is_text = field.get("content") in ("xml-inline", "kv-lines") and "value_parser_by" not in options
    try:
        if field.get("content") == "xml-inline" and not _all_tags(field, segments):
            return []
        found = parse_response(text, template_of({"calls": field | {"repeats": True}}), prefix="")["calls"]
        written = {float(number): number for number in _DECIMAL.findall(text)}
        calls = []
        items = []
        for value in found:
            items += value if isinstance(value, list) else [value]
        for item in items:
            name, arguments = unpack(_as_written(item, written), tools)
            if is_text:
                cast = tools.parameters(name).cast
                arguments = {key: cast(key, each) if isinstance(each, str) else each for key, each in arguments.items()}
            calls.append(tools.call(name, arguments))
        return calls
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return []  # the model chose the shape of the data, so any of these only says that it is no call


def _as_written(value: JsonValue, written: dict[float, str]) -> JsonValue:
    """Gives floats back the digits that transformers' parser rounded away."""
    if isinstance(value, dict):
        return {key: _as_written(item, written) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_written(item, written) for item in value]
    return Number(written[value]) if isinstance(value, float) and value in written else value


def _all_tags(field: Field, segments: list[Segment]) -> bool:
    """transformers skips what its tag pattern misses, which would pass a cut-off call with an argument short."""
    if not segments[-1].text and ("close" in field or "close_pattern" in field):
        return False
    body = "".join(segment.text for segment in segments if segment.kind == "text")
    rest = regex.sub(field["content_args"]["tag_pattern"], "", body, flags=regex.DOTALL)
    return not regex.sub(r"<[^<>]*>", "", rest).strip()


def _delimiter(field: Field, key: str) -> str:
    """As a pattern; a template may give a literal, a list of them, or a pattern."""
    literals = field.get(key, [])
    literals = [literals] if isinstance(literals, str) else literals
    return field.get(f"{key}_pattern") or "|".join(regex.escape(literal) for literal in literals)
