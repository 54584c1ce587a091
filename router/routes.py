"""Resolves overlapping ranges into routes on which every layer runs exactly once."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from router.peer import Peer
from shards.messages import BLOCK, Span

BEAM = 4  # chains kept for each layer that they reach


class Hop(NamedTuple):
    peer: Peer
    span: Span


Route = tuple[Hop, ...]
Chain = tuple[Peer, ...]


def chain_of(route: Route) -> Chain:
    return tuple(hop.peer for hop in route)


def stages_of(route: Route) -> int:
    """How many of its hops can work at the same time."""
    return len({hop.peer.info.hardware for hop in route})


def prompt_step(route: Route, tokens: int) -> int:
    """How many of these prompt tokens a step should hold.

    In steps of c they take tokens / c + stages - 1 turns of c + overhead each, which is least at this square root.
    """
    most, overhead = min(hop.peer.step_tokens for hop in route), max(hop.peer.info.step_overhead for hop in route)
    if (stages := stages_of(route)) == 1 or not overhead:
        return most
    return min(most, BLOCK * math.ceil(math.sqrt(tokens * overhead / (stages - 1)) / BLOCK))


def cut(chain: Chain, ends: Sequence[int] | None = None) -> Route:
    """Each hop stops at its entry of `ends`, by default the end of its range, and the next starts one later."""
    ends = ends or [peer.layers.last for peer in chain]
    return tuple(Hop(peer, Span(before + 1, end)) for peer, before, end in zip(chain, [-1, *ends], ends))


def chains(peers: Sequence[Peer], num_layers: int, price: Callable[[Hop], float]) -> list[Chain]:
    """The cheapest few ways through the model, cheapest first. Empty where a layer is missing."""
    reaching: dict[int, list[tuple[float, Chain]]] = {-1: [(0.0, ())]}
    for end in sorted({peer.layers.last for peer in peers}):
        found = [
            (total + price(Hop(peer, Span(before + 1, end))), (*chain, peer))
            for peer in peers
            if peer.layers.last == end
            for before, partial in reaching.items()
            if peer.layers.first <= before + 1
            for total, chain in partial
        ]
        reaching[end] = sorted(found, key=lambda item: item[0])[:BEAM]
    return [chain for _, chain in reaching.get(num_layers - 1, [])]


def tiles(spans: Iterable[Span], num_layers: int) -> bool:
    return [layer for span in spans for layer in span.layers] == list(range(num_layers))


def held_by_fewer(copies: int, ranges: Iterable[Span], num_layers: int) -> list[Span]:
    """The layers that fewer than `copies` of the ranges hold: 1 gives the gaps, and 2 the layers with no spare."""
    counts = [0] * num_layers
    for span in ranges:
        for layer in span.layers[: max(0, num_layers - span.first)]:
            counts[layer] += 1
    runs = [list(run) for short, run in groupby(range(num_layers), lambda layer: counts[layer] < copies) if short]
    return [Span(run[0], run[-1]) for run in runs]


def spell(spans: Iterable[Span]) -> str:
    return ", ".join(str(span.first) if span.first == span.last else str(span) for span in spans)
