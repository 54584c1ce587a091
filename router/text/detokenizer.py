"""Turns a request's tokens into text as they come, and watches for stop strings."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from router.text.vocabulary import Vocabulary


class StopScanner:
    """Holds back only text that could still become a stop string. Its cost follows the text, not the stops."""

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        self.keep_match = keep_match
        self.held = ""
        self._sorted = sorted(stops)
        self._by_ending: dict[str, list[str]] = {}  # by last character, longest first
        for stop in sorted(stops, key=len, reverse=True):
            self._by_ending.setdefault(stop[-1], []).append(stop)

    def feed(self, new: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that ends it, if any."""
        text = self.held + new
        if may_stop and (found := self._matches(text, len(self.held))):
            at, length, stop = min(found)
            self.held = ""
            return text[: at + length * self.keep_match], stop
        # A place that is passed is never tried again, so this is linear over the whole answer.
        safe = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe], None

    def _matches(self, text: str, old: int) -> list[tuple[int, int, str]]:
        """The start, length and text of the longest stop that ends at each new character."""
        found = []
        for end in range(old + 1, len(text) + 1):
            stops = self._by_ending.get(text[end - 1])
            if stops and text.endswith(tuple(stops), 0, end):
                stop = next(stop for stop in stops if text.endswith(stop, 0, end))
                found.append((end - len(stop), len(stop), stop))
        return found

    def _begins_a_stop(self, text: str) -> bool:
        """By bisection: the stops that start with `text` come right after it in order."""
        at = bisect_left(self._sorted, text + "\0")  # passes a stop that is `text` itself, and so is complete
        return at < len(self._sorted) and self._sorted[at].startswith(text)


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        skip_special: bool = True,
        markers: frozenset[int] = frozenset(),  # special tokens that a reply parser must see
        starts_text: bool = False,
    ) -> None:
        self.vocabulary = vocabulary
        self.keep_stop = keep_stop
        self.markers = markers
        self.skipped = vocabulary.special if skip_special else frozenset()
        self.scanner = StopScanner(stops, keep_stop) if stops else None
        self.pieces: list[str] = []  # the text released with each token
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # waits for the rest of a character
        self._padded = starts_text and vocabulary.pads_start
        self._stopped = False

    def push(self, token: int, is_stop: bool, may_stop: bool) -> str | None:
        hidden = token not in self.markers and (token in self.skipped or (is_stop and not self.keep_stop))
        text = "" if hidden else self._decoder.decode(self.vocabulary.bytes_of(token))
        matched = None
        if self._padded and text:
            text = text.removeprefix(" ")
            self._padded = False
        if self.scanner:
            text, matched = self.scanner.feed(text, may_stop)
            self._stopped = matched is not None
        self.pieces.append(text)
        return matched

    def close(self) -> None:
        """What was held back becomes one more piece."""
        held = self.scanner.held if self.scanner else ""
        self.pieces.append("" if self._stopped else held + self._decoder.decode(b"", True))
