"""The memory that any range of a model needs and reads, from its config and the names of its tensors."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.cuts import Cuts
from shards.model.range_cache import STATES_PER_SEQUENCE, CacheSize, LayerLayout, layout_of, size_cache
from shards.protocol.messages import BLOCK, Span, cdiv
from shards.protocol.options import ExpertsSetting, ShardOptions
from shards.runtime.memory import GIB
from shards.runtime.shard import plan_range

CONCURRENCY = 16  # what a plan assumes unless it is told, as is the next
TYPICAL_LENGTH = 2048


class Load(NamedTuple):
    """What each shard's cache must hold: `concurrency` requests, one of `longest` tokens and the rest `typical`."""

    concurrency: int
    typical: int
    longest: int
    max_model_len: int  # the settings of these names, which shape the cache too
    max_num_seqs: int
    max_num_batched_tokens: int

    @property
    def blocks(self) -> int:
        return cdiv(self.longest, BLOCK) + (self.concurrency - 1) * cdiv(min(self.typical, self.longest), BLOCK)


@dataclass(frozen=True)
class Footprint:
    layers: Sequence[int]  # bytes of weights
    active: Sequence[int]  # of those, what one token reads: all but the experts that it does not choose
    experts: Sequence[int]  # of `layers`, the routed experts
    chosen_share: float  # of the experts, by one token
    embedding: int
    head: int
    draft_head: int  # with the embeddings that it reads; 0 without `speculation: mtp`
    draft_experts: int  # of that, its routed experts
    whole: int  # less than the sum where the head is tied to the embeddings
    cuts: Cuts
    mapped: Mapping[int, int]  # bytes that stay on disk, by layer
    layouts_for: Callable[[int, int], Sequence[LayerLayout]]  # by `max_model_len` and `max_num_batched_tokens`
    load: Load
    host_experts: ExpertsSetting  # the setting `experts`

    @classmethod
    def measure(cls, config: ModelConfig, options: ShardOptions, load: Load) -> "Footprint":
        groups = config.cuts.groups
        plan = plan_range(config, replace(options, layers=Span(0, config.num_layers - 1)))
        model = plan.model
        with_embedding = plan_range(config, replace(options, layers=groups[0])).model
        with_head = plan_range(config, replace(options, layers=groups[-1], draft_head=False)).model
        with_drafts = plan_range(config, replace(options, layers=groups[-1])).model if options.draft_head else with_head
        layers = [sum(tensor.nbytes for tensor in layer.state_dict().values()) for layer in model.layers.values()]
        active = list(layers)
        experts = [0] * len(layers)
        for name, module in model.experts():
            index = int(name.split(".")[2])
            experts[index] = nbytes = sum(tensor.nbytes for tensor in module.state_dict().values())
            active[index] -= nbytes - nbytes * config.top_k // config.num_experts

        @cache
        def layouts_for(max_len: int, step_tokens: int) -> list[LayerLayout]:
            layouts = [layout_of(model, index, max_len, step_tokens, options.kv_cache_dtype) for index in model.layers]
            if model.draft_head:  # its cache goes wherever the last layer's does
                parts = layout_of(model.draft_head, 0, max_len, step_tokens).parts
                layouts[-1] = LayerLayout(layouts[-1].parts | {f"draft_{name}": part for name, part in parts.items()})
            return layouts

        return cls(
            layers=layers,
            active=active,
            experts=experts,
            chosen_share=config.top_k / config.num_experts if config.top_k else 0,
            embedding=with_embedding.weight_bytes - sum(layers[: groups[0].last + 1]),
            head=with_head.weight_bytes - sum(layers[groups[-1].first :]),
            draft_head=with_drafts.weight_bytes - with_head.weight_bytes,
            draft_experts=model.draft_head.expert_bytes if model.draft_head else 0,
            whole=model.weight_bytes,
            cuts=config.cuts,
            mapped=plan.mapped_bytes,
            layouts_for=layouts_for,
            load=load,
            host_experts=options.experts,
        )

    def under(self, **changes: int) -> "Footprint":
        """The same model, with these fields of the load changed."""
        return replace(self, load=self.load._replace(**changes))

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def layouts(self) -> Sequence[LayerLayout]:
        return self.layouts_for(self.load.max_model_len, self.load.max_num_batched_tokens)

    @cached_property
    def _prefix_sums(self) -> dict[str, list[int]]:
        by_layer = {
            "weights": self.layers,
            "active": self.active,
            "experts": self.experts,
            "routed": [int(nbytes > 0) for nbytes in self.experts],
            "block": [layout.block_bytes for layout in self.layouts],
            "slot": [layout.slot_bytes for layout in self.layouts],
        }
        return {name: [0, *accumulate(sizes)] for name, sizes in by_layer.items()}

    def _sum(self, name: str, span: Span) -> int:
        sums = self._prefix_sums[name]
        return sums[span.last + 1] - sums[span.first]

    def weights(self, span: Span) -> int:
        has_embedding = span.first == 0
        has_head = span.last == self.num_layers - 1
        if has_embedding and has_head:
            return self.whole
        return self._sum("weights", span) + self.embedding * has_embedding + (self.head + self.draft_head) * has_head

    def read_per_token(self, span: Span) -> int:
        """The weights that decoding one token reads. Of the embeddings that is a single row, which is left out."""
        return self._sum("active", span) + self.head * (span.last == self.num_layers - 1)

    def host_layers(self, held: Span) -> Span:
        """The experts among these layers stay in host memory where a GPU holds `held`. It may be empty."""
        if self.host_experts == "cpu":
            return held
        routed = self._prefix_sums["routed"]
        end = bisect_left(routed, routed[held.first] + self.host_experts, lo=held.first)
        return Span(held.first, min(end - 1, held.last))

    def host_weights(self, held: Span) -> int:
        """The part of `weights` that a GPU shard keeps in host memory."""
        has_draft_head = self.host_experts == "cpu" and held.last == self.num_layers - 1  # a number leaves it out
        return self._sum("experts", self.host_layers(held)) + self.draft_experts * has_draft_head

    def host_read_per_token(self, span: Span, held: Span) -> int:
        """The part of `read_per_token(span)` that lies there."""
        last = min(span.last, self.host_layers(held).last)
        return round(self._sum("experts", Span(span.first, last)) * self.chosen_share) if span.first <= last else 0

    def least_cache(self, span: Span) -> int:
        """The budget that holds the load. State slots take up to half of any budget, and blocks the rest."""
        blocks = self._sum("block", span) * self.load.blocks
        per_request = self._sum("slot", span) * STATES_PER_SEQUENCE
        return blocks + min(per_request * self.load.max_num_seqs, max(blocks, per_request * self.load.concurrency))

    def cache(self, span: Span, budget: int) -> CacheSize:
        """What a shard makes of this budget."""
        layouts = [self.layouts[index] for index in span.layers]
        return size_cache(layouts, budget, self.load.max_num_seqs, self.load.max_model_len)

    def need(self, span: Span) -> int:
        """What must be free for a shard to start and hold the load."""
        return self.weights(span) + int(as_cache_gib(self.least_cache(span)) * GIB) + 1


def as_cache_gib(nbytes: int) -> float:
    """To the next 0.001 above."""
    return (nbytes * 1000 // GIB + 1) / 1000
