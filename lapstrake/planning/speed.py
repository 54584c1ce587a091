"""A bound on one stream's speed: each token must read its weights from memory, on one device after another."""

from typing import NamedTuple

from lapstrake.planning.cover import Ranges
from lapstrake.planning.plan import Goal
from shards.protocol.messages import Span

HOP_SECONDS = 1e-6  # only so that of two equal routes the one with fewer hops wins


class PlannedRoute(NamedTuple):
    seconds: float  # for a token
    hops: tuple[tuple[int, Span], ...]  # a device, and the layers that it runs


def fastest_route(goal: Goal, ranges: Ranges) -> PlannedRoute | None:
    """A shortest path over the legal cuts. As in the router, each hop's range ends after the one before."""
    footprint = goal.footprint
    cuts = [group.first for group in footprint.cuts.groups] + [footprint.num_layers]
    unlike = {(span, _token_seconds(goal, device, span, span)): device for device, span in reversed(ranges.items())}
    ranges = {device: ranges[device] for device in sorted(unlike.values())}
    reaching = {0: PlannedRoute(0.0, ())}  # by the layer that comes next
    for last in sorted({span.last for span in ranges.values()}):
        before = dict(reaching)
        for device in (device for device, span in ranges.items() if span.last == last):
            inside = [cut for cut in cuts if ranges[device].first <= cut <= last + 1]
            for first in filter(before.__contains__, inside):
                for end in (cut for cut in inside if cut > first):
                    span = Span(first, end - 1)
                    seconds = _token_seconds(goal, device, span, held=ranges[device])
                    route = PlannedRoute(before[first].seconds + seconds, (*before[first].hops, (device, span)))
                    reaching[end] = min(reaching.get(end, route), route, key=_cost)
    return reaching.get(footprint.num_layers)


def _token_seconds(goal: Goal, device: int, span: Span, held: Span) -> float:
    read = goal.footprint.read_per_token(span)
    bandwidth = goal.devices[device].bandwidth
    if device not in goal.hosts:
        return read / bandwidth
    on_host = goal.footprint.host_read_per_token(span, held)
    return (read - on_host) / bandwidth + on_host / goal.hosts[device].bandwidth


def _cost(route: PlannedRoute) -> tuple[float, list[int]]:
    """Among equals, a hop runs as far as it can."""
    return round(route.seconds + HOP_SECONDS * len(route.hops), 12), [-span.last for _, span in route.hops]
