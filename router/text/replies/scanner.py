"""A cursor over text that is still arriving, for parsers that are written as generators.

A method that cannot answer yet yields, and goes on when there is more text. No answer depends on where the text
was cut, so neither does a parser that is built from them. The cursor never moves back, which keeps parsing linear.
"""

from collections.abc import Callable, Collection, Generator
from functools import cache
from typing import NamedTuple, TypeVar

import regex

T = TypeVar("T")
Wait = Generator[None, None, T]  # yields while it needs more text
Sink = Callable[[str], None]

REACH = 1024  # no marker looks at more characters than this


class Marker(NamedTuple):
    whole: regex.Pattern
    # Never matches, so it tries every path. A partial match then says that more text could change the outcome.
    undecided: regex.Pattern
    reach: int


@cache
def marker(pattern: str, reach: int = REACH) -> Marker:
    """For the formats' own patterns only, since the cache keeps them all."""
    return Marker(regex.compile(pattern, regex.DOTALL), regex.compile(f"(?:{pattern})(*FAIL)", regex.DOTALL), reach)


NOT_BLANK = marker(r"\S", reach=1)
NOTHING = marker(r"[^\s\S]", reach=1)
_JSON_START = marker(r'[{\["]', reach=1)
_JSON_STRUCTURE = marker(r'[{}\[\]"<`]', reach=1)
_QUOTE_OR_ESCAPE = marker(r'"|\\.', reach=2)


def discard(text: str) -> None:
    """A sink for text that is not needed."""


class Scanner:
    def __init__(self) -> None:
        self.tap: Sink = discard  # sees all text that is taken
        self.ended = False
        self.cut_off = False  # a limit ended the text, and not the model
        self._text = ""
        self._at = 0

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self, cut_off: bool) -> None:
        self.ended = True
        self.cut_off = cut_off

    def take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._at += len(taken)
        self.tap(taken)
        return taken

    def peek(self, wanted: Marker) -> Wait[regex.Match | None]:
        """The match at the cursor, which stays where it is."""
        # With no end given, `regex` would first search all the rest for a literal that the pattern needs.
        while not self.ended and wanted.undecided.match(self._text, self._at, self._at + REACH, partial=True):
            yield
        return wanted.whole.match(self._text, self._at, self._at + REACH)

    def accept(self, wanted: Marker) -> Wait[str | None]:
        """Takes the match at the cursor."""
        found = yield from self.peek(wanted)
        return self.take(len(found.group())) if found else None

    def begins_with(self, words: Collection[str]) -> Wait[bool]:
        while not any(self._text.startswith(word, self._at) for word in words):
            start = self._text[self._at : self._at + REACH]
            words = [word for word in words if word.startswith(start)]
            if self.ended or not words or len(start) == REACH:
                return False
            yield
        return True

    def until(self, wanted: Marker, sink: Sink) -> Wait[regex.Match | None]:
        """Passes text to `sink` as it comes, and stops before the first match. None: the text ended first."""
        while True:
            found = wanted.whole.search(self._text, self._at)
            stop = found.start() if found else len(self._text)
            edge = len(self._text) - wanted.reach
            if not self.ended and stop >= edge:
                undecided = wanted.undecided.search(self._text, max(self._at, edge), partial=True)
                if undecided and undecided.start() <= stop:
                    found = None
                    stop = undecided.start()
            if stop > self._at:
                sink(self.take(stop - self._at))
            if found or self.ended:
                return found
            yield

    def json(self, depth: int = 0, sink: Sink = discard) -> Wait[str]:
        """Takes an object, an array or a string by its brackets and quotes. It need not be valid or complete.

        Markup ends it, except inside a string. `depth` brackets are open already. `sink` gets all but the last bracket.
        """
        if not depth and not (yield from self.peek(_JSON_START)):
            return ""
        pieces: list[str] = []

        def keep(text: str) -> None:
            pieces.append(text)
            sink(text)

        while (found := (yield from self.until(_JSON_STRUCTURE, keep))) and found.group() not in "<`":
            mark = self.take(1)
            if mark == '"':
                keep(mark)
                yield from self._rest_of_string(keep)
            else:
                depth += 1 if mark in "{[" else -1
                (keep if depth else pieces.append)(mark)
            if depth == 0:
                break
        return "".join(pieces)

    def _rest_of_string(self, sink: Sink) -> Wait[None]:
        while found := (yield from self.until(_QUOTE_OR_ESCAPE, sink)):
            sink(self.take(len(found.group())))
            if found.group() == '"':
                return
