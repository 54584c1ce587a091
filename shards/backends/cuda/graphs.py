"""CUDA graphs. Python takes several times as long to launch a small step's kernels as the GPU takes to run them."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from shards.backends.cuda.input_buffers import DeviceBatch

log = logging.getLogger("lapstrake")
KEPT = 256  # shapes of step; the one that was used longest ago goes
MOST_TOKENS = 2048  # a larger step keeps the GPU busy as it is, and its graph would hold much memory
RECORDED_AT = 2  # runs. Recording takes about as long as two, so a shape must first show that it recurs.


@dataclass
class GraphEntry:
    step: DeviceBatch  # also keeps the buffers alive that the graph points into
    runs: int = 0
    graph: torch.cuda.CUDAGraph | None = None


class Graphs:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.known: OrderedDict[Hashable, GraphEntry] = OrderedDict()
        self._stream: torch.cuda.Stream | None = None

    def find(self, shape: Hashable, make: Callable[[], DeviceBatch]) -> GraphEntry:
        if shape not in self.known:
            self.known[shape] = GraphEntry(make())
            if len(self.known) > KEPT:
                self.known.popitem(last=False)
        self.known.move_to_end(shape)
        return self.known[shape]

    def run(self, known: GraphEntry, queue: Callable[[], None]) -> None:
        known.runs += 1
        if self.enabled and known.runs == RECORDED_AT and len(known.step.x) <= MOST_TOKENS:
            try:
                known.graph = self._record(queue)
            except torch.OutOfMemoryError:
                log.warning("No memory is left for a CUDA graph, so steps of %d tokens run without", len(known.step.x))
        if known.graph is None:
            queue()
        else:
            known.graph.replay()

    def _record(self, queue: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Not `torch.cuda.graph`, which stops to empty the allocator's cache.

        The graphs share their scratch memory, since they run one at a time and leave their results in the stage.
        """
        pool = next((other.graph.pool() for other in self.known.values() if other.graph), None)
        graph = torch.cuda.CUDAGraph()
        self._stream = self._stream or torch.cuda.Stream()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                queue()
            finally:
                graph.capture_end()
        return graph
