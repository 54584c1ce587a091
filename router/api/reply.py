"""The one stream of events that chat completions, Responses and Messages each put into their own words.

A reply is a row of blocks: reasoning, text and tool calls. Each starts, grows and ends before the next one starts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from router.api.turn import Turn
from router.scheduling.request import Finish
from router.text.replies.formats import Delta, ReplyFormat
from router.text.tools import is_custom, name_of

BlockKind = Literal["reasoning", "text", "call"]
BlockState = Literal["open", "whole", "cut off", "malformed"]


@dataclass(eq=False)
class Block:
    kind: BlockKind
    index: int
    pieces: list[str] = field(default_factory=list)
    state: BlockState = "open"  # only a call that is streamed can turn out malformed
    # Of a call
    name: str = ""
    call_id: str = ""
    call_index: int = 0  # among the reply's calls
    is_custom: bool = False  # its text is plain, and not JSON

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ReplyEvent(NamedTuple):
    kind: Literal["start", "delta", "end"]
    block: Block
    text: str = ""  # of a delta


class Reply:
    def __init__(self, turn: Turn, format: ReplyFormat, streams_calls: bool) -> None:
        """Without `streams_calls`, a call starts only once it is known to be whole."""
        self.blocks: list[Block] = []
        self.num_whole_calls = 0
        self._turn = turn
        self._format = format
        self._streams_calls = streams_calls
        self._custom = {name_of(tool) for tool in turn.tools or () if is_custom(tool)}
        self._num_calls = 0
        self._open: Block | None = None
        self._parser = format.parser(
            turn.prompt_tail,
            turn.tools,
            turn.choice.forced,
            allowed=turn.choice.allowed,
            allows_text=turn.choice.allows_text,
            stream_calls=streams_calls,
        )

    def read(self, text: str, finish: Finish | None = None) -> list[ReplyEvent]:
        """Takes the next text. `finish` comes with the last."""
        events = [event for delta in self._parser.feed(text) for event in self._take(delta, cut_off=False)]
        if finish:
            ended_by_stop_token = finish.reason == "stop" and not isinstance(finish.matched, str)
            cut_off = not ended_by_stop_token
            events += [event for delta in self._parser.finish(cut_off=cut_off) for event in self._take(delta, cut_off)]
            events += self._end("whole" if finish.reason == "stop" else "cut off")
        return events

    def break_off(self) -> None:
        """No more text will come."""
        if self._open:
            self._open.state = "cut off"

    def _take(self, delta: Delta, cut_off: bool) -> Iterator[ReplyEvent]:
        if delta.content or delta.reasoning:
            kind: BlockKind = "text" if delta.content else "reasoning"
            if not (self._open and self._open.kind == kind):
                yield from self._start(Block(kind, len(self.blocks)))
            yield self._add(delta.content or delta.reasoning)
        elif self.num_whole_calls and not self._turn.parallel_tool_calls:
            return
        elif delta.call_name:
            yield from self._start_call(delta.call_name)
        elif delta.arguments:
            yield self._add(delta.arguments)
        elif delta.call_broke:
            yield from self._end("cut off" if cut_off else "malformed")
        elif delta.call:
            if not self._streams_calls:
                yield from self._start_call(delta.call.name)
                yield self._add(delta.call.arguments)
            self.num_whole_calls += 1
            yield from self._end("whole")

    def _start_call(self, name: str) -> Iterator[ReplyEvent]:
        block = Block(
            "call",
            len(self.blocks),
            name=name,
            call_id=self._format.call_id(name, self._turn.num_earlier_calls + self._num_calls),
            call_index=self._num_calls,
            is_custom=name in self._custom,
        )
        self._num_calls += 1
        yield from self._start(block)

    def _start(self, block: Block) -> Iterator[ReplyEvent]:
        yield from self._end("malformed" if self._open and self._open.kind == "call" else "whole")
        self._open = block
        self.blocks.append(block)
        yield ReplyEvent("start", block)

    def _add(self, text: str) -> ReplyEvent:
        assert self._open
        self._open.pieces.append(text)
        return ReplyEvent("delta", self._open, text)

    def _end(self, state: BlockState) -> Iterator[ReplyEvent]:
        if block := self._open:
            self._open = None
            block.state = state
            yield ReplyEvent("end", block)
