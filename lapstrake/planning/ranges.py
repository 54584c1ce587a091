"""Chooses a range for each device: first the fewest layers that give enough copies, then as much overlap as fits."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lapstrake.planning.devices import MIB
from shards.protocol.messages import Span

BEAM = 80  # the beam search's width, which makes it exhaustive for up to eight different machines
Ranges = dict[int, Span]  # by device


@dataclass(frozen=True)
class Problem:
    num_layers: int
    need: Callable[[Span], int]  # bytes; never less for a range than for a part of it
    rooms: Sequence[int]  # bytes, by device
    groups: Sequence[Sequence[int]]  # devices that fail together
    copies: int  # of each layer, in different groups; at most their number


class _PartialCover(NamedTuple):
    end: int  # layers taken so far, counted through all copies of the model
    ranges: Ranges


def choose(problem: Problem) -> Ranges | None:
    """None where the model does not fit. A device too small for any layer gets no range."""

    def filled_to(percent: int) -> Ranges | None:
        return _cover(problem, [room * percent // 100 for room in problem.rooms])

    full = filled_to(100)
    if full is None:
        return None
    # The emptiest cover spreads the layers in proportion to the devices, and so leaves each some room to overlap.
    least = bisect_left(range(100), True, key=lambda percent: filled_to(percent) is not None)
    return _widen(problem, filled_to(least) or full)


def shortfall(problem: Problem) -> int:
    """The bytes, in whole MiB, that every device would need more."""
    enough = problem.need(Span(0, problem.num_layers - 1)) - min(problem.rooms)

    def fits(extra: int) -> bool:
        return _cover(problem, [room + extra * MIB for room in problem.rooms]) is not None

    return MIB * bisect_left(range(max(0, enough) // MIB + 1), True, key=fits)


def _cover(problem: Problem, rooms: Sequence[int]) -> Ranges | None:
    """Lays the copies of the model end to end, and lets one group after another take what it can of that line.

    The order of the groups is found by beam search. Groups with equal devices are of one kind, and need no order
    among them. So a search state is the number of groups used of each kind.
    """
    kinds: dict[tuple[int, ...], list[Sequence[int]]] = {}  # by the devices' rooms
    for group in problem.groups:
        kinds.setdefault(tuple(sorted(rooms[device] for device in group)), []).append(group)

    def bytes_per_layer(entry: tuple[tuple[int, ...], _PartialCover]) -> float:
        used, cover = entry
        return sum(num_used * sum(kind) for num_used, kind in zip(used, kinds)) / (cover.end + 1e-9)

    beam = {(0,) * len(kinds): _PartialCover(end=0, ranges={})}
    for _ in problem.groups:
        extended: dict[tuple[int, ...], _PartialCover] = {}
        for used, cover in beam.items():
            for kind, groups in enumerate(kinds.values()):
                if used[kind] == len(groups):
                    continue
                end, taken = _take(problem, rooms, groups[used[kind]], cover.end)
                if end == problem.copies * problem.num_layers:
                    return cover.ranges | taken
                state = (*used[:kind], used[kind] + 1, *used[kind + 1 :])
                if state not in extended or end > extended[state].end:
                    extended[state] = _PartialCover(end, cover.ranges | taken)
        beam = dict(sorted(extended.items(), key=bytes_per_layer)[:BEAM])
    return None


def _take(problem: Problem, rooms: Sequence[int], group: Sequence[int], at: int) -> tuple[int, Ranges]:
    """Fills a group's devices from position `at` of the line. Returns the position reached, and their ranges.

    A group stops one model's length after its start, where it would begin to hold a layer twice.
    """
    num_layers = problem.num_layers
    taken = {}
    stop = min(at + num_layers, problem.copies * num_layers)
    for device in group:
        first = at % num_layers
        spans = [Span(first, last) for last in range(first, min(num_layers, first + stop - at))]
        length = bisect_right(spans, rooms[device], key=problem.need)
        if length:
            taken[device] = spans[length - 1]
            at += length
    return at, taken


def _widen(problem: Problem, ranges: Ranges) -> Ranges:
    """Each device in turn takes one more layer: the one within reach that the fewest other groups hold."""
    ranges = dict(ranges)
    num_layers = problem.num_layers
    group_of = {device: index for index, group in enumerate(problem.groups) for device in group}

    middles = {device: sum(span) / 2 for device, span in ranges.items()}

    def rank(layer: int, device: int) -> tuple[int, int, float]:
        groups = [group_of[other] for other, span in ranges.items() if span.first <= layer <= span.last]
        return len({*groups, group_of[device]}), len(groups), abs(layer - middles.get(device, layer))

    growing = list(range(len(problem.rooms)))
    while growing:
        for device in list(growing):
            # The device's possible next ranges, by the layer that each adds.
            span = ranges.get(device)
            if span:
                wider = {
                    span.first - 1: Span(span.first - 1, span.last),
                    span.last + 1: Span(span.first, span.last + 1),
                }
            else:
                wider = {layer: Span(layer, layer) for layer in range(num_layers)}
            fit = [
                at for at, span in wider.items() if 0 <= at < num_layers and problem.need(span) <= problem.rooms[device]
            ]
            if fit:
                ranges[device] = wider[min(fit, key=lambda layer: rank(layer, device))]
            else:
                growing.remove(device)
    return dict(sorted(ranges.items(), key=lambda item: item[1]))
