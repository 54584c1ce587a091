"""What a reply parser yields, and the order in which it tells of a call."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from router.text.replies.calls import ToolCall, Tools
from router.text.replies.markup import GAP
from router.text.replies.notations import read_string
from router.text.replies.previews import Preview
from router.text.replies.scanner import Scanner, Wait, marker
from router.text.tools import INPUT

_INPUT_OPENING = marker(rf'\{{{GAP}"{INPUT}"{GAP}:{GAP}"')


class Delta(NamedTuple):
    """One field is set. A streamed call is `call_name`, any number of `arguments`, and `call` or `call_broke`."""

    content: str = ""
    reasoning: str = ""
    call: ToolCall | None = None  # a call ended; the pieces that were streamed make up its arguments
    call_name: str = ""  # a call starts
    arguments: str = ""  # the next piece
    call_broke: bool = False  # the call that started is cut off or malformed, and its JSON stays unclosed


def join_pieces(deltas: list[Delta]) -> list[Delta]:
    joined = []
    for are_pieces, run in groupby(deltas, key=lambda delta: bool(delta.arguments)):
        alike = list(run)
        joined += [Delta(arguments="".join(delta.arguments for delta in alike))] if are_pieces else alike
    return joined


class CallStream:
    """Sends one call at a time. Without `streams`, it sends only whole calls."""

    def __init__(self, tools: Tools, streams: bool) -> None:
        self._tools = tools
        self._streams = streams
        self._name = ""  # of the open call
        self._pieces: list[str] = []
        self._input: Preview | None = None  # takes a custom tool's text out of its JSON

    def begin(self, name: str) -> Iterator[Delta]:
        if not self._streams:
            return
        self._name = name
        self._input = Preview(self._read_input) if name in self._tools.custom else None
        yield Delta(call_name=name)
        yield from self.add("{")  # at once, since clients take empty arguments for a whole call

    def add(self, text: str) -> Iterator[Delta]:
        if not self._name:
            return
        num_sent = len(self._pieces)
        if self._input:
            self._input.feed(text)
        else:
            self._pieces.append(text)
        if piece := "".join(self._pieces[num_sent:]):
            yield Delta(arguments=piece)

    def end(self, call: ToolCall) -> Iterator[Delta]:
        if call.name in self._tools.custom:
            call = ToolCall(call.name, _input_of(call.arguments))
        if self._streams:
            sent = "".join(self._pieces)
            if call.name != self._name or not call.arguments.startswith(sent):
                yield from self.break_off()
                yield Delta(call_name=call.name)
                sent = ""
            if call.arguments != sent:
                yield Delta(arguments=call.arguments[len(sent) :])
            self.forget()
        yield Delta(call=call)

    def break_off(self) -> Iterator[Delta]:
        if self._name:
            self.forget()
            yield Delta(call_broke=True)

    def forget(self) -> None:
        """The open call will come whole, if it ends."""
        self._name = ""
        self._pieces = []

    def _read_input(self, scanner: Scanner) -> Wait[None]:
        if (yield from scanner.accept(_INPUT_OPENING)):
            yield from read_string(scanner, '"', self._pieces.append)


def _input_of(arguments: str) -> str:
    """A custom tool's text. A model may give its one argument another name; anything else is passed on as JSON."""
    members = json.loads(arguments, parse_int=float)  # int() refuses very long numbers
    text = next(iter(members.values())) if len(members) == 1 else members.get(INPUT)
    return text if isinstance(text, str) else arguments
