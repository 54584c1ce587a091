"""Rewrites a call's arguments as JSON while they arrive.

A reader passes its sink what stands between the outer braces, spaced as `values.dumps` does it. It raises ValueError
where the text is malformed or ends too soon.
"""

import re
from collections.abc import Callable

from router.text.replies.markup import GAP, GEMMA_QUOTE, MINIMAX_PREFIX, Notation
from router.text.replies.parameters import ITEM, TELLING_LENGTH, Parameters
from router.text.replies.scanner import NOT_BLANK, Scanner, Sink, Wait, discard, marker
from router.text.replies.values import PYTHON_CONSTANTS, dumps

MAX_DEPTH = 64  # of lists and objects, since each level is a generator that every token passes through

_SCALAR = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_SCALAR_END = marker(r"[^\w.+-]", reach=1)
_QUOTE = marker(f"""["']|{re.escape(GEMMA_QUOTE)}""")
_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"\\(?:{_SURROGATE_PAIR}|u{_HEX}{{4}}|x{_HEX}{{2}}|U000{_HEX}{{5}}|.)"
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t"))


class Members:
    """Writes the keys of one object."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._keys: set[str] = set()

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: str) -> None:
        if key in self._keys:
            raise ValueError("a key is given twice")
        self._sink(f"{', ' if self._keys else ''}{dumps(key)}: ")
        self._keys.add(key)


class TextValue:
    """Writes a value that has no quotes. It streams once its start shows that it is a string, and else comes whole."""

    def __init__(
        self, parameters: Parameters, key: str, sink: Sink, python: bool = False, is_string: bool | None = None
    ) -> None:
        self._parameters = parameters
        self._key = key
        self._sink = sink
        self._python = python
        self._is_string = is_string
        self._held: list[str] = []
        self._streams: bool | None = None  # None: too short to tell

    def add(self, text: str) -> None:
        if self._streams:
            self._sink(dumps(text)[1:-1])
            return
        self._held.append(text)
        if self._streams is None and len(start := "".join(self._held)) >= TELLING_LENGTH:
            self._streams = self._parameters.stays_text(self._key, start[0], self._is_string)
            if self._streams:
                self._sink(dumps(start)[:-1])

    def close(self) -> None:
        if self._streams:
            self._sink('"')
        else:
            self._sink(dumps(self._parameters.cast(self._key, "".join(self._held), self._python, self._is_string)))


def read_string(scanner: Scanner, quote: str, sink: Sink) -> Wait[None]:
    """Passes on the characters of a string whose opening quote has been taken. Gemma's strings have no escapes."""
    wanted = marker(re.escape(quote) if quote == GEMMA_QUOTE else f"{quote}|{_ESCAPE}", reach=12)
    while found := (yield from scanner.until(wanted, sink)):
        taken = scanner.take(len(found.group()))
        if taken == quote:
            return
        sink(_unescape(taken))
    raise ValueError("a string is not closed")


def _unescape(escape: str) -> str:
    """As JSON and Python do. Like Python, it keeps the backslash of an escape that it does not know."""
    if len(escape) == 2:
        return _ESCAPED.get(escape[1], escape)
    units = escape.encode().decode("unicode_escape")
    return units.encode("utf-16", "surrogatepass").decode("utf-16")  # joins a surrogate pair, and refuses half of one


class Literals:
    """Reads values in JSON, in Python's syntax, or in Gemma's, which has bare keys and a token for a quote."""

    def __init__(self, scanner: Scanner, sink: Sink) -> None:
        self._scanner = scanner
        self._sink = sink

    def next_mark(self) -> Wait[str]:
        """Skips whitespace, and shows the character after it."""
        found = yield from self._scanner.until(NOT_BLANK, discard)
        if not found:
            raise ValueError("the text ends too soon")
        return found.group()

    def take(self, mark: str) -> Wait[None]:
        if (yield from self.next_mark()) != mark:
            raise ValueError(f"{mark} is missing")
        self._scanner.take(1)

    def members(self, close: str = "}", assign: str = ":", depth: int = 0) -> Wait[None]:
        """From after an opening bracket to after the closing one, which is not written."""
        members = Members(self._sink)
        while (yield from self._has_more(close, len(members))):
            key = yield from self._key(assign)
            yield from self.take(assign)
            members.add(key)
            yield from self.value(depth + 1)

    def value(self, depth: int = 0) -> Wait[None]:
        if depth > MAX_DEPTH:
            raise ValueError("nested too deeply")
        mark = yield from self.next_mark()
        if mark == "{":
            self._sink(self._scanner.take(1))
            yield from self.members(depth=depth)
            self._sink("}")
        elif mark == "[":
            self._sink(self._scanner.take(1))
            yield from self._items(depth)
            self._sink("]")
        elif quote := (yield from self._scanner.accept(_QUOTE)):
            self._sink('"')
            yield from read_string(self._scanner, quote, lambda text: self._sink(dumps(text)[1:-1]))
            self._sink('"')
        else:
            yield from self._scalar()

    def _items(self, depth: int) -> Wait[None]:
        count = 0
        while (yield from self._has_more("]", count)):
            if count:
                self._sink(", ")
            yield from self.value(depth + 1)
            count += 1

    def _scalar(self) -> Wait[None]:
        pieces: list[str] = []
        yield from self._scanner.until(_SCALAR_END, pieces.append)
        word = "".join(pieces)
        if word in PYTHON_CONSTANTS:
            word = dumps(PYTHON_CONSTANTS[word])
        if not _SCALAR.fullmatch(word):
            raise ValueError("not a value")
        self._sink(word)

    def _has_more(self, close: str, count: int) -> Wait[bool]:
        """Takes the comma or the closing bracket that follows `count` entries."""
        if count and (yield from self.next_mark()) != close:
            yield from self.take(",")
        if (yield from self.next_mark()) != close:
            return True
        self._scanner.take(1)
        return False

    def _key(self, assign: str) -> Wait[str]:
        pieces: list[str] = []
        if quote := (yield from self._scanner.accept(_QUOTE)):
            yield from read_string(self._scanner, quote, pieces.append)
            return "".join(pieces)
        yield from self._scanner.until(marker(rf"""[{assign},(){{}}\[\]<"'\n]""", reach=1), pieces.append)
        if not pieces:
            raise ValueError("a key is missing")
        return "".join(pieces).rstrip()


def read_object(scanner: Scanner, parameters: Parameters, sink: Sink) -> Wait[None]:
    """`{"port": "Bergen"}`, or Gemma's `{port:<|"|>Bergen<|"|>}`."""
    literals = Literals(scanner, sink)
    yield from literals.take("{")
    yield from literals.members()


def read_keywords(scanner: Scanner, parameters: Parameters, sink: Sink) -> Wait[None]:
    """`(port='Bergen')`, or one object between the parentheses."""
    literals = Literals(scanner, sink)
    yield from literals.take("(")
    if (yield from literals.next_mark()) == "{":
        yield from read_object(scanner, parameters, sink)
        yield from literals.take(")")
    else:
        yield from literals.members(close=")", assign="=")


_PREFIX = re.escape(MINIMAX_PREFIX)
_ANY_TAG = marker(_PREFIX, reach=len(MINIMAX_PREFIX))
_OPENING_TAG = marker(rf"{GAP}{_PREFIX}{GAP}<(?!/|invoke name=)(?P<key>[^<>\n]{{1,128}})>")
_CLOSING_TAG = marker(rf"{GAP}{_PREFIX}{GAP}</(?P<key>[^<>\n]{{1,128}})>")
_OBJECT = marker(rf"{GAP}\{{")


def read_elements(scanner: Scanner, parameters: Parameters, sink: Sink) -> Wait[None]:
    """MiniMax M3's `<crew><item>Ada</item></crew>`, with a token before each tag. Or one object in their place."""
    if (yield from scanner.peek(_OBJECT)):
        yield from read_object(scanner, parameters, sink)
    else:
        yield from _children(scanner, parameters, sink, is_list=False, depth=0)


def _children(scanner: Scanner, parameters: Parameters, sink: Sink, is_list: bool, depth: int) -> Wait[None]:
    if depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    members = Members(sink)
    separator = ""
    while opening := (yield from scanner.peek(_OPENING_TAG)):
        key = opening["key"]
        scanner.take(len(opening.group()))
        if not is_list:
            members.add(key)
        elif key == ITEM:
            sink(separator)
            separator = ", "
        else:
            raise ValueError("a list holds something other than items")
        yield from _element(scanner, parameters, key, sink, depth)


def _element(scanner: Scanner, parameters: Parameters, key: str, sink: Sink, depth: int) -> Wait[None]:
    """From after its opening tag. The schema tells an empty list from an empty object or string."""
    if child := (yield from scanner.peek(_OPENING_TAG)):
        is_list = child["key"] == ITEM and parameters.admits(key, "array")
        sink("[" if is_list else "{")
        yield from _children(scanner, parameters.inside(key, is_list), sink, is_list, depth + 1)
        sink("]" if is_list else "}")
    elif (yield from scanner.peek(_ANY_TAG)):
        sink(dumps(parameters.empty_value(key)))
    else:
        value = TextValue(parameters, key, sink)
        yield from scanner.until(_ANY_TAG, value.add)
        value.close()
    closing = yield from scanner.peek(_CLOSING_TAG)
    if not closing or closing["key"] != key:
        raise ValueError("an element is not closed")
    scanner.take(len(closing.group()))


READERS: dict[Notation, Callable[[Scanner, Parameters, Sink], Wait[None]]] = {
    "object": read_object,
    "keywords": read_keywords,
    "elements": read_elements,
}
