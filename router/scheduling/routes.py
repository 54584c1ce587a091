"""Resolves overlapping ranges into routes on which every layer runs exactly once."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from router.scheduling.shard_state import Peer
from shards.messages import BLOCK, Span

BEAM = 4  # chains kept for each shard that they end in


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


def max_step_tokens(route: Route) -> int:
    return min(hop.peer.step_limit.tokens for hop in route)


def positions_of(route: Route) -> int:
    """The most tokens of one request that its cache holds."""
    return min(hop.peer.positions for hop in route)


def is_connected(route: Route) -> bool:
    return not any(receiver in sender.unreachable for sender, receiver in pairwise(chain_of(route)))


def prompt_step(route: Route, tokens: int) -> int:
    """How many of these prompt tokens a step should hold.

    In steps of c they take tokens / c + stages - 1 turns of c + overhead each, which is least at this square root.
    """
    most = max_step_tokens(route)
    overhead = max(hop.peer.info.step_overhead for hop in route)
    if (stages := stages_of(route)) == 1 or not overhead:
        return most
    return min(most, BLOCK * math.ceil(math.sqrt(tokens * overhead / (stages - 1)) / BLOCK))


def cut(chain: Chain, ends: Sequence[int] | None = None) -> Route:
    """Each hop stops at its entry of `ends`, by default the end of its range, and the next starts one later."""
    ends = ends or [peer.layers.last for peer in chain]
    return tuple(Hop(peer, Span(before + 1, end)) for peer, before, end in zip(chain, [-1, *ends], ends))


def chains(peers: Sequence[Peer], num_layers: int, price: Callable[[Hop], float]) -> list[Chain]:
    """The cheapest few ways through the model, cheapest first. Empty where there is none."""
    reaching: dict[Peer, list[tuple[float, Chain]]] = {}
    for peer in sorted(peers, key=_last_layer):
        found: list[tuple[float, Chain]] = []
        if peer.layers.first == 0:
            found.append((price(Hop(peer, peer.layers)), (peer,)))
        for sender, partial in reaching.items():
            if _can_hand_over(sender, peer):
                cost = price(Hop(peer, Span(sender.layers.last + 1, peer.layers.last)))
                found += [(total + cost, (*chain, peer)) for total, chain in partial]
        reaching[peer] = _cheapest(found)
    whole = [item for peer, found in reaching.items() if peer.layers.last == num_layers - 1 for item in found]
    return [chain for _, chain in _cheapest(whole)]


def largest_cache(peers: Iterable[Peer], num_layers: int, mended: bool = False) -> int:
    """The most positions that a route over these shards holds (the widest path); 0 where there is no route.

    With `mended`, broken links count as whole.
    """
    widest: dict[Peer, int] = {}
    for peer in sorted(peers, key=_last_layer):
        before = [width for sender, width in widest.items() if _can_hand_over(sender, peer, mended)]
        widest[peer] = peer.positions if peer.layers.first == 0 else min(peer.positions, max(before, default=0))
    return max((width for peer, width in widest.items() if peer.layers.last == num_layers - 1), default=0)


def _can_hand_over(sender: Peer, receiver: Peer, mended: bool = False) -> bool:
    return sender.layers.last + 1 in receiver.layers.layers and (mended or receiver not in sender.unreachable)


def _last_layer(peer: Peer) -> int:
    return peer.layers.last


def _cheapest(found: list[tuple[float, Chain]]) -> list[tuple[float, Chain]]:
    return sorted(found, key=lambda item: item[0])[:BEAM]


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
