"""The memory that any range of a model needs, from its config and the names of its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from shards.checkpoint.config import ModelConfig
from shards.model.range_cache import STATES_PER_SEQUENCE, LayerLayout, layout_of, size_cache
from shards.protocol.messages import BLOCK, Span, cdiv
from shards.protocol.options import ShardOptions
from shards.runtime.memory import GIB
from shards.runtime.shard import plan_range


@dataclass(frozen=True)
class Footprint:
    layers: Sequence[int]  # bytes of weights
    embedding: int
    head: int
    whole: int  # less than the sum where the head is tied to the embeddings
    layouts: Sequence[LayerLayout]
    context: int
    concurrency: int
    joined: tuple[int, ...] = ()  # the layers at which no range may start
    mapped: Mapping[int, int] = field(default_factory=dict)  # bytes that stay on disk, by layer

    @classmethod
    def measure(cls, config: ModelConfig, options: ShardOptions) -> "Footprint":
        context = config.max_model_len(options.max_model_len)
        last = config.num_layers - 1
        groups = config.cuts.groups
        plan = plan_range(config, replace(options, layers=Span(0, last)))
        model = plan.model
        with_embedding = plan_range(config, replace(options, layers=groups[0])).model
        with_head = plan_range(config, replace(options, layers=groups[-1])).model
        layers = [sum(tensor.nbytes for tensor in layer.state_dict().values()) for layer in model.layers.values()]
        return cls(
            layers=layers,
            embedding=with_embedding.weight_bytes - sum(layers[: groups[0].last + 1]),
            head=with_head.weight_bytes - sum(layers[groups[-1].first :]),
            whole=model.weight_bytes,
            layouts=[layout_of(model, index, context, options.max_step_tokens) for index in model.layers],
            context=context,
            concurrency=options.max_num_seqs,
            joined=config.cuts.joined,
            mapped=plan.mapped_bytes,
        )

    @cached_property
    def _weights_before(self) -> list[int]:
        """Prefix sums over the layers, in bytes."""
        return [0, *accumulate(self.layers)]

    @cached_property
    def _cache_before(self) -> list[int]:
        """Prefix sums over the layers, in bytes, with every request at the full context."""
        blocks = cdiv(self.context, BLOCK)
        per_request = [each.slot_bytes * STATES_PER_SEQUENCE + each.block_bytes * blocks for each in self.layouts]
        return [0, *accumulate(nbytes * self.concurrency for nbytes in per_request)]

    def weights(self, span: Span) -> int:
        has_embedding = span.first == 0
        has_head = span.last == len(self.layers) - 1
        if has_embedding and has_head:
            return self.whole
        nbytes = self._weights_before[span.last + 1] - self._weights_before[span.first]
        if has_embedding:
            nbytes += self.embedding
        if has_head:
            nbytes += self.head
        return nbytes

    def cache_gib(self, span: Span) -> float:
        """The setting that lets every request reach the full context on this shard, to the next 0.001 above."""
        nbytes = self._cache_before[span.last + 1] - self._cache_before[span.first]
        return (nbytes * 1000 // GIB + 1) / 1000

    def cache(self, span: Span) -> int:
        """What a shard takes of `cache_gib`."""
        layouts = [self.layouts[index] for index in span.layers]
        return size_cache(layouts, int(self.cache_gib(span) * GIB), self.concurrency, self.context).nbytes

    def need(self, span: Span) -> int:
        """What must be free for a shard to start."""
        return self.weights(span) + int(self.cache_gib(span) * GIB) + 1
