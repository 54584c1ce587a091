"""Software prefetch of the weights that a thread reads next."""

from typing import NamedTuple

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import I64, Emitter

LINE = 64
# The hardware's prefetcher follows each page by itself, so a core reads up to a third faster from several at once.
STREAMS = 4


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
            line = b.add(first, I64(i), flags=["nuw"])
            address = e.at(self.start, b.urem(line, I64(STREAMS)), self.across)
            e.prefetch(e.at(address, b.udiv(line, I64(STREAMS)), self.along))
