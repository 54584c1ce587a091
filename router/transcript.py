"""Turns a request's tokens into text as they come, and watches for stop strings."""

import codecs
from collections.abc import Sequence

from router.vocabulary import Vocabulary


class StopScanner:
    """Holds back only text that could still become a stop string."""

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        self.stops, self.keep_match = stops, keep_match
        self.held = ""

    def feed(self, new: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that ends it, if any."""
        text, old = self.held + new, len(self.held)
        found = [
            (at, len(stop), stop) for stop in self.stops if (at := text.find(stop, max(0, old + 1 - len(stop)))) >= 0
        ]
        if found and may_stop:
            at, length, stop = min(found)
            self.held = ""
            return text[: at + length * self.keep_match], stop
        safe = min(_open_match(text, stop) for stop in self.stops)
        self.held = text[safe:]
        return text[:safe], None


def _open_match(text: str, stop: str) -> int:
    """Where the longest ending of the text that begins `stop` starts."""
    at = max(0, len(text) + 1 - len(stop))
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)


class Transcript:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        skip_special: bool = True,
        markers: frozenset[int] = frozenset(),  # special tokens that a reply parser must see
        starts_text: bool = False,
    ) -> None:
        self.vocabulary, self.keep_stop, self.markers = vocabulary, keep_stop, markers
        self.skipped = vocabulary.special if skip_special else frozenset()
        self.scanner = StopScanner(stops, keep_stop) if stops else None
        self.pieces: list[str] = []  # the text released with each token
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # waits for the rest of a character
        self._padded, self._stopped = starts_text and vocabulary.pads_start, False

    def push(self, token: int, is_stop: bool, may_stop: bool) -> str | None:
        hidden = token not in self.markers and (token in self.skipped or (is_stop and not self.keep_stop))
        text, matched = "" if hidden else self._decoder.decode(self.vocabulary.bytes_of(token)), None
        if self._padded and text:
            text, self._padded = text.removeprefix(" "), False
        if self.scanner:
            text, matched = self.scanner.feed(text, may_stop)
            self._stopped = matched is not None
        self.pieces.append(text)
        return matched

    def close(self) -> None:
        """What was held back becomes one more piece."""
        held = self.scanner.held if self.scanner else ""
        self.pieces.append("" if self._stopped else held + self._decoder.decode(b"", True))
