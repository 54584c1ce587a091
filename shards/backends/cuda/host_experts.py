"""Routed experts in host memory: the GPU routes, and the CPU's kernels multiply.

A layer's tokens go to the host and back through pinned buffers. Those copies are part of the CUDA graph, which
breaks between them while the CPU works.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shards.backends.cuda.graphs import MAX_GRAPH_TOKENS
from shards.backends.cuda.input_buffers import NO_EXPERT, DeviceBatch
from shards.backends.cuda.norms import BlockOutput
from shards.backends.reference import RunExperts, on_host
from shards.model.layer_range import LayerRange
from shards.model.spec import ExpertsSpec


def cpu_kernel(spec: ExpertsSpec, threads: int) -> RunExperts:
    """Loads Numba, which a GPU shard otherwise does without."""
    from shards.backends.cpu.feed_forward import ExpertsKernel
    from shards.backends.cpu.jit import use_threads

    return ExpertsKernel(spec, use_threads(threads))


class PinnedRows:
    """Page-locked memory for [T, width]. Graphs hold its address, so it is never reallocated."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._allocate = partial(torch.empty, dtype=dtype, pin_memory=device.type == "cuda")
        self._memory = self._allocate((MAX_GRAPH_TOKENS, width))

    def fetch(self, source: Tensor) -> Tensor:
        """Queues a copy of `source`, which is valid once the stream has been waited for."""
        fits = len(source) <= len(self._memory)  # a larger step is in no graph
        target = self._memory[: len(source)] if fits else self._allocate(source.shape)
        return target.copy_(source, non_blocking=True)


class Host:
    """What the layers of a shard share. One set of buffers is enough, since each layer waits for the one before."""

    def __init__(self, model: LayerRange, threads: int) -> None:
        self.model = model
        self.threads = threads
        self.progress: Callable[[], None] = lambda: None  # the running step's: a replay may take minutes here
        self.layers: list[HostExperts] = []
        self._buffers: dict[tuple[str, int], PinnedRows] = {}

    def buffer(self, name: str, width: int, dtype: torch.dtype) -> PinnedRows:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = PinnedRows(width, dtype, self.model.device)
        return self._buffers[name, width]

    def refresh(self) -> None:
        """The CPU's kernels hold copies of the biases. The graphs stay, since they call the layers and not those."""
        for layer in self.layers:
            layer.kernel = cpu_kernel(layer.spec, self.threads)


class HostExperts:
    """Used like the GPU's `ExpertsKernel`."""

    def __init__(self, spec: ExpertsSpec, host: Host) -> None:
        model = host.model
        self.spec = spec
        self.host = host
        self.kernel = cpu_kernel(spec, host.threads)
        self.rows = host.buffer("rows", spec.down.out_features, model.dtype)  # the inputs, and then the outputs
        self.ids = host.buffer("ids", model.config.top_k, torch.int32)
        self.weights = host.buffer("weights", model.config.top_k, torch.float32)
        host.layers.append(self)

    def routed(self, x: Tensor, batch: DeviceBatch, ids: Tensor, weights: Tensor, distinct: bool) -> BlockOutput:
        """The host takes the weighted sum, which then stands as one expert's output."""
        rows = self.rows.fetch(x)
        batch.on_host(partial(self._multiply, rows, self.ids.fetch(ids), self.weights.fetch(weights)))
        summed = x.new_empty(x.shape).copy_(rows, non_blocking=True)
        return BlockOutput(expert_outputs=summed, expert_weights=weights.new_ones((len(x), 1)))

    def _multiply(self, rows: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Overwrites `rows`. A graph keeps these arguments, so none is on the GPU, where it would hold memory."""
        device = self.host.model.device
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        count = int(np.count_nonzero(ids.numpy()[:, 0] != NO_EXPERT))  # the padding comes last
        if count:
            rows[:count] = self.kernel(rows[:count], ids[:count].long(), weights[:count])
        if count < len(rows):
            rows[count:] = 0
        self.host.progress()

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Stands in for `forward` of transformers' experts."""
        return on_host(self.kernel, x, ids, weights)
