"""Turns a request's tokens into text as they come, and watches for stop strings.

Text comes from each token's bytes and Python's incremental UTF-8 decoder. tokenizers' `DecodeStream` (0.23) was
measured and loses:
- it decodes all pending tokens again at each step, so 4,000 undecodable tokens in a row took 1.8 s, against 2.5 ms;
- with byte fallback it raises "Invalid prefix" when a stray byte follows a whole character, which sampling can produce;
- it holds back the whole characters of a token that ends inside one, so a stop string would be found a token late.
"""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from router.text.vocabulary import Vocabulary


class StopMatch(NamedTuple):
    start: int
    length: int
    stop: str


class StopScanner:
    """Holds back only text that could still become a stop string. Its cost follows the text, not the stops."""

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        self.keep_match = keep_match
        self.held = ""
        self._sorted = sorted(stops)
        self._by_last_character: dict[str, list[str]] = {}  # longest first
        for stop in sorted(stops, key=len, reverse=True):
            self._by_last_character.setdefault(stop[-1], []).append(stop)

    def feed(self, new: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that ends it, if any."""
        text = self.held + new
        matches = self._matches(text, len(self.held)) if may_stop else []
        if matches:
            first = min(matches)
            end = first.start + first.length if self.keep_match else first.start
            self.held = ""
            return text[:end], first.stop
        # Released text is never scanned again, so this is linear over the whole answer.
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self.held = text[safe:]
        return text[:safe], None

    def _matches(self, text: str, num_scanned: int) -> list[StopMatch]:
        """The longest stop that ends at each new character."""
        matches = []
        for end in range(num_scanned + 1, len(text) + 1):
            stops = self._by_last_character.get(text[end - 1])
            if stops and text.endswith(tuple(stops), 0, end):
                stop = next(stop for stop in stops if text.endswith(stop, 0, end))
                matches.append(StopMatch(end - len(stop), len(stop), stop))
        return matches

    def _begins_a_stop(self, text: str) -> bool:
        """By bisection: the stops that start with `text` come right after it in order."""
        index = bisect_left(self._sorted, text + "\0")  # skips a stop that equals `text`, which is already complete
        return index < len(self._sorted) and self._sorted[index].startswith(text)


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        skip_special: bool = True,
        markers: frozenset[int] = frozenset(),  # special tokens that a reply parser must see
        starts_text: bool = False,  # no text comes before, so SentencePiece's prefix space is dropped
    ) -> None:
        self.vocabulary = vocabulary
        self.keep_stop = keep_stop
        self.markers = markers
        self.skipped = vocabulary.special if skip_special else frozenset()
        self.scanner = StopScanner(stops, keep_stop) if stops else None
        self.pieces: list[str] = []  # the text released with each token
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # waits for the rest of a character
        self._strips_space = starts_text and vocabulary.adds_prefix_space
        self._stopped = False

    def push(self, token: int, is_stop: bool, may_stop: bool) -> str | None:
        """Adds the token's piece, and returns the stop string that it completes. `is_stop`: it is a stop token."""
        is_trimmed = is_stop and not self.keep_stop
        is_hidden = (is_trimmed or token in self.skipped) and token not in self.markers
        text = "" if is_hidden else self._decoder.decode(self.vocabulary.bytes_of(token))
        matched = None
        if self._strips_space and text:
            text = text.removeprefix(" ")
            self._strips_space = False
        if self.scanner:
            text, matched = self.scanner.feed(text, may_stop)
            self._stopped = matched is not None
        self.pieces.append(text)
        return matched

    def close(self) -> None:
        """What was held back becomes one more piece."""
        held = self.scanner.held if self.scanner else ""
        self.pieces.append("" if self._stopped else held + self._decoder.decode(b"", final=True))
