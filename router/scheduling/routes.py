"""Resolves overlapping ranges into routes on which every layer runs exactly once."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from router.scheduling.shard_state import ShardState
from shards.protocol.messages import BLOCK, Span

BEAM = 4  # chains kept for each shard that they end in


class Hop(NamedTuple):
    shard: ShardState
    span: Span


Route = tuple[Hop, ...]
Chain = tuple[ShardState, ...]  # a route's shards, before its hand-overs are chosen


def chain_of(route: Route) -> Chain:
    return tuple(hop.shard for hop in route)


def stages_of(route: Route) -> int:
    """How many of its hops can work at the same time."""
    return len({hop.shard.info.hardware for hop in route})


def max_step_tokens(route: Route) -> int:
    return min(hop.shard.step_limit.tokens for hop in route)


def positions_of(route: Route) -> int:
    """The most tokens of one request that its cache holds."""
    return min(hop.shard.positions for hop in route)


def is_connected(route: Route) -> bool:
    return not any(receiver in sender.unreachable for sender, receiver in pairwise(chain_of(route)))


def prompt_step(route: Route, tokens: int) -> int:
    """How many of these prompt tokens a step should hold.

    The micro-batch size c that minimises the pipeline's time, (tokens / c + stages - 1) * (c + overhead).
    """
    most = max_step_tokens(route)
    overhead = max(hop.shard.info.step_overhead for hop in route)
    stages = stages_of(route)
    if stages == 1 or not overhead:
        return most
    return min(most, BLOCK * math.ceil(math.sqrt(tokens * overhead / (stages - 1)) / BLOCK))


def cut(chain: Chain, ends: Sequence[int] | None = None) -> Route:
    """Each hop stops at its entry of `ends`, by default the end of its range, and the next starts one later.

    A shard's range starts and ends at legal cuts, so the default is always legal.
    """
    ends = ends or [shard.layers.last for shard in chain]
    return tuple(Hop(shard, Span(before + 1, end)) for shard, before, end in zip(chain, [-1, *ends], ends))


def chains(shards: Sequence[ShardState], num_layers: int, price: Callable[[Hop], float]) -> list[Chain]:
    """Beam search for the cheapest few ways through the model, cheapest first. Empty where there is none."""
    reaching: dict[ShardState, list[tuple[float, Chain]]] = {}
    for shard in sorted(shards, key=_last_layer):
        found: list[tuple[float, Chain]] = []
        if shard.layers.first == 0:
            found.append((price(Hop(shard, shard.layers)), (shard,)))
        for sender, partial in reaching.items():
            if _can_hand_over(sender, shard):
                cost = price(Hop(shard, Span(sender.layers.last + 1, shard.layers.last)))
                found += [(total + cost, (*chain, shard)) for total, chain in partial]
        reaching[shard] = _cheapest(found)
    whole = [item for shard, found in reaching.items() if shard.layers.last == num_layers - 1 for item in found]
    return [chain for _, chain in _cheapest(whole)]


def largest_cache(shards: Iterable[ShardState], num_layers: int, mended: bool = False) -> int:
    """The most positions that a route over these shards holds (the widest path); 0 where there is no route.

    With `mended`, broken links count as whole.
    """
    widest: dict[ShardState, int] = {}
    for shard in sorted(shards, key=_last_layer):
        before = [width for sender, width in widest.items() if _can_hand_over(sender, shard, mended)]
        widest[shard] = shard.positions if shard.layers.first == 0 else min(shard.positions, max(before, default=0))
    return max((width for shard, width in widest.items() if shard.layers.last == num_layers - 1), default=0)


def _can_hand_over(sender: ShardState, receiver: ShardState, mended: bool = False) -> bool:
    return sender.layers.last + 1 in receiver.layers.layers and (mended or receiver not in sender.unreachable)


def _last_layer(shard: ShardState) -> int:
    return shard.layers.last


def _cheapest(found: list[tuple[float, Chain]]) -> list[tuple[float, Chain]]:
    return sorted(found, key=lambda item: item[0])[:BEAM]


def runs_each_layer_once(spans: Iterable[Span], num_layers: int) -> bool:
    return [layer for span in spans for layer in span.layers] == list(range(num_layers))


def held_by_fewer(copies: int, ranges: Iterable[Span], num_layers: int) -> list[Span]:
    """The layers that fewer than `copies` of the ranges hold: 1 gives the gaps, and 2 the layers with no spare."""
    counts = [0] * num_layers
    for span in ranges:
        for layer in span.layers[: max(0, num_layers - span.first)]:
            counts[layer] += 1
    runs = [list(run) for short, run in groupby(range(num_layers), lambda layer: counts[layer] < copies) if short]
    return [Span(run[0], run[-1]) for run in runs]


def format_layers(layers: Iterable[int]) -> str:
    """Ascending numbers, with neighbours as a range."""
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return format_spans(Span(run[0], run[-1]) for run in runs)


def format_spans(spans: Iterable[Span]) -> str:
    return ", ".join(str(span.first) if span.first == span.last else str(span) for span in spans)
