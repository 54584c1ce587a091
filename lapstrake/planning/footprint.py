"""The memory that any range of a model needs, from its config and the names of its tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from shards.checkpoint.config import ModelConfig
from shards.model.cache import STATES_PER_SEQUENCE, Layout, layout_of, size_cache
from shards.protocol.messages import BLOCK, Span
from shards.protocol.options import ShardOptions
from shards.runtime.memory import GIB
from shards.runtime.shard import plan_range


@dataclass(frozen=True)
class Footprint:
    layers: Sequence[int]  # bytes of weights
    embedding: int
    head: int
    whole: int  # less than the sum where the head is tied to the embeddings
    layouts: Sequence[Layout]
    context: int
    concurrency: int

    @classmethod
    def measure(cls, config: ModelConfig, options: ShardOptions) -> "Footprint":
        context = config.max_model_len(options.max_model_len)
        last = config.num_layers - 1
        model, first_alone, last_alone = (
            plan_range(config, replace(options, layers=span)).model
            for span in (Span(0, last), Span(0, 0), Span(last, last))
        )
        layers = [sum(tensor.nbytes for tensor in layer.state_dict().values()) for layer in model.layers.values()]
        return cls(
            layers, first_alone.weight_bytes - layers[0], last_alone.weight_bytes - layers[-1], model.weight_bytes,
            [layout_of(model, index, context, options.max_step_tokens) for index in model.layers],
            context, options.max_num_seqs,
        )  # fmt: skip

    @cached_property
    def _sums(self) -> tuple[list[int], list[int]]:
        """Of weights and of cache, over the layers before each index."""
        blocks = math.ceil(self.context / BLOCK)
        caches = (
            each.nbytes * self.concurrency * (STATES_PER_SEQUENCE if each.slotted else blocks) for each in self.layouts
        )
        return [0, *accumulate(self.layers)], [0, *accumulate(caches)]

    def weights(self, span: Span) -> int:
        starts = span.first == 0
        ends = span.last == len(self.layers) - 1
        if starts and ends:
            return self.whole
        sums = self._sums[0]
        return sums[span.last + 1] - sums[span.first] + starts * self.embedding + ends * self.head

    def cache_gib(self, span: Span) -> float:
        """The setting that lets every request reach the full context on this shard."""
        sums = self._sums[1]
        return ((sums[span.last + 1] - sums[span.first]) * 1000 // GIB + 1) / 1000

    def cache(self, span: Span) -> int:
        """What a shard takes of `cache_gib`."""
        layouts = [self.layouts[index] for index in span.layers]
        return size_cache(layouts, int(self.cache_gib(span) * GIB), self.concurrency, self.context).nbytes

    def need(self, span: Span) -> int:
        """What must be free for a shard to start."""
        return self.weights(span) + int(self.cache_gib(span) * GIB) + 1
