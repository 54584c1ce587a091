"""Cuts a reply into parts by its family's markup, while it streams."""

from contextlib import suppress

import regex

from router.text.replies.calls import Begun, Event, Part, Piece, ToolCall, Tools, read_json
from router.text.replies.markup import GAP, ID, NAMED, CallSyntax, Delimiters, Markup, Notation, Tags
from router.text.replies.notations import READERS
from router.text.replies.previews import Preview, preview_json, preview_tags
from router.text.replies.scanner import NOT_BLANK, NOTHING, Marker, Scanner, Wait, discard, marker
from router.text.replies.spelled import SpelledReader
from router.text.replies.tagged import call_markers, read_arguments, scan_extent

_MORE_JSON = ',}]"'  # after a value, these show that a bracket closed it too early
_LIST_OF_CALLS = marker(rf"\[{GAP}(?=\{{)")
_NEXT_IN_LIST = marker(rf'{GAP},{GAP}(?=\{{{GAP}"(?:name|arguments|parameters|id|type|function)")')


class Markers:
    """What a reader looks for between spans and calls, as one pattern with a named group for each."""

    def __init__(self, family: Markup, reads_calls: bool) -> None:
        # A header that names a tool must not be taken for an answer's, so those are found even with no tools.
        self.calls = family.calls if reads_calls or family.thought.resume else ()
        patterns = {f"call{index}": syntax.head for index, syntax in enumerate(self.calls) if syntax.anywhere}
        for name, span in (("reasoning", family.reasoning), ("answer", family.answer)):
            if span and span.anywhere:
                patterns[name] = span.open
        if family.noise:
            patterns["noise"] = family.noise
        self.any = marker("|".join(f"(?P<{name}>{each})" for name, each in patterns.items())) if patterns else NOTHING
        self._names = list(patterns)
        for syntax in self.calls:  # compiled now, and not while a reply streams
            marker(syntax.head)
            _foot(syntax)
            if syntax.tags:
                call_markers(syntax, syntax.tags)

    def name_of(self, found: regex.Match) -> str:
        return next(name for name in self._names if found[name] is not None)


def _foot(syntax: CallSyntax) -> Marker:
    """The end of a call whose arguments are JSON. It also takes one closing brace too many."""
    return marker(rf"(?:\}}{GAP})?(?:{syntax.foot})") if syntax.foot else NOTHING


class MarkupReader:
    """Parses one reply or, with `in_thought`, the text of one thought, in which only calls are looked for.

    The parser is a generator that pauses when it needs more text: see scanner.py.
    """

    def __init__(
        self,
        family: Markup,
        markers: Markers,
        tools: Tools,
        forced: bool = False,
        in_thought: bool = False,
        previews: bool = False,
        allows_text: bool = False,
    ) -> None:
        """With `previews`, calls in JSON and in tags are told of before they end, as all others are."""
        self._previews = previews
        self._allows_text = allows_text  # before forced calls
        self._family = family
        self._markers = markers
        self._tools = tools
        self._is_forced = forced
        self._in_thought = in_thought
        self._scanner = Scanner()
        self._parts: list[Event] = []
        self._after_sure_call = False  # with only whitespace since
        self._parser = self._read_forced() if forced else self._read_free()

    def feed(self, text: str) -> list[Event]:
        self._scanner.add(text)
        return self._advance()

    def finish(self, cut_off: bool = False) -> list[Event]:
        self._scanner.end(cut_off)
        return self._advance()

    def _advance(self) -> list[Event]:
        next(self._parser, None)
        parts = self._parts
        self._parts = []
        return parts

    def _tell(self, event: Event) -> None:
        self._parts.append(event)

    def _text(self, text: str) -> None:
        if text:
            self._parts.append(Part("reasoning" if self._in_thought else "content", text))
        if text.strip():
            self._after_sure_call = False

    def _read_free(self) -> Wait[None]:
        """A reply as the model writes it unprompted."""
        if not self._in_thought:
            yield from self._opening_spans()
        at_start = True  # of the answer, or after a call
        while True:
            if at_start:
                yield from self._scanner.until(NOT_BLANK, self._text)
                syntax = yield from self._leading_call()
                if syntax:
                    at_start = yield from self._call(syntax)
                    continue
            found = yield from self._scanner.until(self._markers.any, self._text)
            if not found:
                return
            name = self._markers.name_of(found)
            at_start = False
            if name.startswith("call"):
                at_start = yield from self._call(self._markers.calls[int(name.removeprefix("call"))])
            elif self._in_thought:
                self._text(self._scanner.take(len(found.group())))
            elif name == "noise":
                self._parts.append(Part("markup", self._scanner.take(len(found.group()))))
            else:
                yield from self._span(getattr(self._family, name))

    def _read_forced(self) -> Wait[None]:
        """Under a tool grammar, everything after the reasoning, and after any text that it allows, is calls."""
        yield from self._opening_spans()
        family = self._family
        if self._allows_text and not family.thought.answer:
            opening, _, _ = (family.spelling.begin + family.spelling.before_name).partition(ID)
            yield from self._scanner.until(marker(rf"\n{{0,2}}{regex.escape(opening)}"), self._text)
        yield from SpelledReader(self._scanner, family.spelling, family.thought.resume, self._tools, self._tell).read()

    def _opening_spans(self) -> Wait[None]:
        for span in filter(None, (self._family.reasoning, self._family.answer)):
            yield from self._scanner.until(NOT_BLANK, self._text)
            yield from self._span(span)

    def _span(self, span: Delimiters) -> Wait[None]:
        """Reads the span, if it starts at the cursor."""
        opening = yield from self._scanner.accept(marker(span.open))
        if opening is None:
            return
        is_thought = span is self._family.reasoning
        self._parts.append(Part("thought" if is_thought else "answer", opening))
        if is_thought:
            yield from self._thought(span)
        else:
            yield from self._scanner.until(marker(span.close), self._text)
        closing = yield from self._scanner.accept(marker(span.close))
        self._parts.append(Part("thought" if is_thought else "markup", closing or ""))

    def _thought(self, span: Delimiters) -> Wait[None]:
        """Has a reader of its own, so that a call that was begun and dropped cannot run past the thought's end."""
        tools = Tools([]) if self._is_forced else self._tools  # no grammar checked a call in there
        inner = MarkupReader(self._family, self._markers, tools, in_thought=True)
        closed = yield from self._scanner.until(marker(span.close), lambda text: self._parts.extend(inner.feed(text)))
        self._parts.extend(inner.finish(cut_off=self._scanner.cut_off and not closed))

    def _leading_call(self) -> Wait[CallSyntax | None]:
        """The syntax of a call at the cursor that has too little markup to be looked for within text."""
        for syntax in self._markers.calls:
            if syntax.anywhere:
                continue
            # A head that starts with a bare name would match any word, and hold back the start of every answer.
            if syntax.head.startswith(NAMED) and not (yield from self._scanner.begins_with(self._tools.names)):
                continue
            if (yield from self._scanner.peek(marker(syntax.head))):
                return syntax
        return None

    def _call(self, syntax: CallSyntax) -> Wait[bool]:
        """Reads what starts with the head at the cursor, as calls or as text. True for calls."""
        head = yield from self._scanner.peek(marker(syntax.head))
        assert head
        groups = head.groupdict()
        name = groups.get("name")
        sure = groups.get("sure") is not None or (self._after_sure_call and name is not None)
        offered = self._tools.offers(name or groups.get("hint") or "")
        if not self._tools.names or not (sure or offered or syntax.tags):
            self._text(self._scanner.take(len(head.group()) or 1))
            return False
        head_text = self._scanner.take(len(head.group()))
        whitespace: list[str] = []
        first = yield from self._scanner.until(NOT_BLANK, whitespace.append)
        if syntax.notation:
            return (yield from self._noted_call(syntax, syntax.notation, name, [head_text, *whitespace], sure))
        if syntax.tags and first and first.group() != "{":
            return (yield from self._tagged_call(syntax, syntax.tags, name, head_text, "".join(whitespace), sure))
        return (yield from self._json_call(syntax, name, [head_text, *whitespace], sure))

    def _begin(self, name: str, sure: bool) -> bool:
        """Tells of a call's start, unless it may yet turn out to be talk about a call."""
        if not sure or self._in_thought or not self._tools.accepts(name):
            return False
        self._tell(Begun(self._tools.resolve(name)))
        return True

    def _noted_call(
        self, syntax: CallSyntax, notation: Notation, name: str, pieces: list[str], sure: bool
    ) -> Wait[bool]:
        has_begun = self._begin(name, sure)
        written: list[str] = []

        def write(text: str) -> None:
            written.append(text)
            if has_begun:
                self._tell(Piece(text))

        calls = []
        self._scanner.tap = pieces.append
        with suppress(ValueError):
            yield from READERS[notation](self._scanner, self._tools.parameters(name), write)
            if (yield from self._scanner.accept(marker(f"{GAP}(?:{syntax.foot})"))) is not None:
                calls = [self._tools.call(name, "{" + "".join(written) + "}", sure)]
        self._scanner.tap = discard
        return self._emit("".join(pieces), calls, sure)

    def _json(self, name: str | None, sure: bool) -> Wait[str]:
        if self._previews and sure:
            self._scanner.tap = Preview(lambda scanner: preview_json(scanner, name, self._tools, self._tell)).feed
        value = yield from self._scanner.json()
        self._scanner.tap = discard
        return value

    def _list_of_calls(self, pieces: list[str]) -> Wait[str]:
        """Emits each call that another follows. Returns the rest of the list, and leaves its markup in `pieces`."""
        while True:
            item = yield from self._json(name=None, sure=True)
            comma = yield from self._scanner.accept(_NEXT_IN_LIST)
            calls = read_json(None, item, self._tools, sure=True) if comma else []
            if not (comma and calls):
                return item + (comma or "") + (yield from self._scanner.json(depth=1))
            self._emit("".join([*pieces, item, comma]), calls, sure=True)
            pieces.clear()

    def _json_call(self, syntax: CallSyntax, name: str | None, pieces: list[str], sure: bool) -> Wait[bool]:
        may_be_list = sure and name is None and not self._in_thought
        if may_be_list and (bracket := (yield from self._scanner.accept(_LIST_OF_CALLS))):
            pieces.append(bracket)
            written = yield from self._list_of_calls(pieces)
            value = "[" + written
        else:
            written = yield from self._json(name, sure)
            value = written
        blank: list[str] = []
        following = yield from self._scanner.until(NOT_BLANK, blank.append)
        foot = yield from self._scanner.accept(_foot(syntax))
        text = "".join([*pieces, written])
        if foot is not None:
            calls = read_json(name, value or "{}", self._tools, sure)
            return self._emit("".join([text, *blank, foot]), calls, sure)
        if syntax.needs_foot:
            ended = False
        elif not following:
            ended = True
        elif syntax.foot:
            ended = bool((yield from self._scanner.peek(self._markers.any)))
        else:
            ended = following.group() not in _MORE_JSON
        calls = read_json(name, value, self._tools, sure) if ended else []
        is_call = self._emit(text, calls, sure)
        self._text("".join(blank))
        return is_call

    def _tagged_call(
        self, syntax: CallSyntax, tags: Tags, name: str, head: str, whitespace: str, sure: bool
    ) -> Wait[bool]:
        parameters = self._tools.parameters(name)
        if self._previews and self._begin(name, sure):
            self._scanner.tap = Preview(
                lambda scanner: preview_tags(scanner, syntax, tags, parameters, lambda text: self._tell(Piece(text)))
            ).feed
        extent = yield from scan_extent(self._scanner, syntax, tags, eager=self._in_thought)
        self._scanner.tap = discard
        body = whitespace + extent.body
        calls = []
        if extent.foot:
            with suppress(ValueError, RecursionError):
                arguments = read_arguments(body, syntax, tags, parameters)
                calls = [self._tools.call(name, arguments, sure)]
        self._emit(head + body + extent.foot, calls, sure)
        self._text(extent.after)
        return bool(calls) and not extent.after.strip()

    def _emit(self, text: str, calls: list[ToolCall], sure: bool) -> bool:
        if not calls:
            self._text(text)
            return False
        if self._in_thought:
            self._parts.append(Part("calls", text, tuple(calls), otherwise="reasoning"))
        else:
            self._parts.append(Part("calls", text, tuple(calls), otherwise=None if sure else "content"))
        self._after_sure_call = sure
        return True
