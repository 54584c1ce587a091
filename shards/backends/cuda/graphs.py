"""CUDA graphs, one for each shape of step. Those of decode steps are recorded at the start, and others on demand.

Python takes several times as long to launch a small step's kernels as the GPU takes to run them.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.piecewise import PiecewiseGraph

log = logging.getLogger("lapstrake")
MAX_SHAPES = 256  # besides those of the start. The least recently used is evicted
MAX_GRAPH_TOKENS = 2048  # a larger step keeps the GPU busy without a graph, and its graph would hold much memory
CAPTURE_AT_RUN = 2  # a capture takes about as long as two eager runs, so a shape must first show that it recurs


@dataclass
class GraphEntry:
    batch: DeviceBatch  # also keeps the buffers alive that the graph points into
    runs: int = 0
    graph: PiecewiseGraph | None = None
    is_permanent: bool = False


class GraphCache:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.entries: OrderedDict[Hashable, GraphEntry] = OrderedDict()
        self._stream: torch.cuda.Stream | None = None

    def entry(self, shape: Hashable, make_batch: Callable[[], DeviceBatch]) -> GraphEntry:
        if shape not in self.entries:
            self.entries[shape] = GraphEntry(make_batch())
            evictable = [key for key, entry in self.entries.items() if not entry.is_permanent]
            if len(evictable) > MAX_SHAPES:
                del self.entries[evictable[0]]
        self.entries.move_to_end(shape)
        return self.entries[shape]

    def run(self, entry: GraphEntry, launch: Callable[[], None]) -> None:
        """Calls `launch`, or replays the graph that was captured from it."""
        entry.runs += 1
        is_due = entry.graph is None and entry.runs == CAPTURE_AT_RUN
        if self.enabled and is_due and len(entry.batch.x) <= MAX_GRAPH_TOKENS:
            try:
                entry.graph = self._capture(entry.batch, launch)
            except torch.OutOfMemoryError:
                log.warning("No memory is left for a CUDA graph, so steps of %d tokens run without", len(entry.batch.x))
        if entry.graph is None or not self.enabled:
            launch()
        else:
            entry.graph.replay()

    def record(self, entry: GraphEntry, launch: Callable[[], None]) -> None:
        """Captures `launch` now, for good. It runs before and after, so it must change nothing that matters."""
        launch()  # compiles and loads its kernels, which a capture must not do
        entry.graph = self._capture(entry.batch, launch)
        entry.is_permanent = True
        entry.graph.replay()  # the first replay uploads the graph, and is slower

    def _capture(self, batch: DeviceBatch, launch: Callable[[], None]) -> PiecewiseGraph:
        """Avoids `torch.cuda.graph`, which synchronises and empties the allocator's cache.

        All graphs share one memory pool, since they run one at a time and leave their results in the input buffers.
        """
        pool = next((other.graph.pool() for other in self.entries.values() if other.graph), None)
        graph = PiecewiseGraph()
        self._stream = self._stream or torch.cuda.Stream()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            batch.capturing = graph
            try:
                launch()
            finally:
                batch.capturing = None
                graph.capture_end()
        return graph
