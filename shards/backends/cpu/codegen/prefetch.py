"""Software prefetch of the weights that a thread reads next."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import I64, Emitter
from shards.backends.cpu.jit import IS_AMD, IS_ZEN5_OR_LATER

LINE = 64
# Intel's own prefetcher follows each page by itself, so a core reads up to a third faster from several at once.
# AMD's cores are fastest with one.
STREAMS = 1 if IS_AMD else 8
INTO_L1 = IS_ZEN5_OR_LATER or not IS_AMD  # prefetching from memory into L1 costs Zen 4 a third of its bandwidth
# Whether a single token meets the weights in the order of their addresses. Zen 5 reads up to a sixth faster that way.
IN_ADDRESS_ORDER = IS_ZEN5_OR_LATER


class Prefetcher(NamedTuple):
    """Line i is at start + (i % STREAMS) * across + (i // STREAMS) * along."""

    start: ir.Value
    across: ir.Value
    along: ir.Value

    @classmethod
    def in_streams(cls, e: Emitter, block: ir.Value, size: ir.Value, done: ir.Value) -> "Prefetcher":
        """Reads a block as STREAMS equal parts in turn, of which `done` bytes in all have been read."""
        start = e.b.add(block, e.b.udiv(done, I64(STREAMS)))
        return cls(start, across=e.b.udiv(size, I64(STREAMS)), along=I64(LINE))

    @classmethod
    def in_order(cls, e: Emitter, start: ir.Value, line: ir.Value) -> "Prefetcher":
        """`line` is LINE, or 0 to stay at `start`."""
        return cls(start, across=line, along=e.b.mul(line, I64(STREAMS)))

    def emit(self, e: Emitter, step: ir.Value, step_bytes: int) -> None:
        """The lines of one step of a loop that consumes `step_bytes` in each."""
        b = e.b
        first = b.udiv(b.mul(step, I64(step_bytes), flags=["nuw"]), I64(LINE))
        for i in range(-(-step_bytes // LINE)):
            e.prefetch(self._address(e, b.add(first, I64(i), flags=["nuw"])), INTO_L1)

    def paced(self, e: Emitter, step: ir.Value, step_bytes: int, call_bytes: int) -> Callable[[], None]:
        """As `emit`, with each call of the result for `call_bytes`. A step's lines must be a power of two."""
        first = self._address(e, e.b.mul(step, I64(step_bytes // LINE), flags=["nuw"]))
        offsets = count(0, call_bytes)
        stream = first

        def emit_next() -> None:
            nonlocal stream
            line, within = divmod(next(offsets), LINE)
            if not within:
                stream = e.opaque(e.b.add(stream, self.across)) if line % STREAMS else first
                if IS_AMD:  # or LLVM would issue all of a step's prefetches in one burst
                    e.scheduling_barrier()
                e.prefetch(e.at(stream, line // STREAMS, self.along), INTO_L1)

        return emit_next

    def _address(self, e: Emitter, line: ir.Value) -> ir.Value:
        stream = e.at(self.start, e.b.urem(line, I64(STREAMS)), self.across)
        return e.at(stream, e.b.udiv(line, I64(STREAMS)), self.along)
