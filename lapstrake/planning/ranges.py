"""Chooses a range for each device: first the fewest layers that give enough copies, then as much overlap as fits."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lapstrake.planning.devices import MIB
from shards.protocol.messages import Span

BEAM = 80  # orders of machines kept at each length: all that can matter for up to eight different machines
Ranges = dict[int, Span]  # by device


@dataclass(frozen=True)
class Problem:
    num_layers: int
    need: Callable[[Span], int]  # bytes; never less for a range than for a part of it
    rooms: Sequence[int]  # bytes, by device
    groups: Sequence[Sequence[int]]  # devices that fail together
    copies: int  # of each layer, in different groups; at most their number


def choose(problem: Problem) -> Ranges | None:
    """None where the model does not fit. A device too small for any layer gets no range."""

    def filled_to(percent: int) -> Ranges | None:
        return _cover(problem, [room * percent // 100 for room in problem.rooms])

    if (full := filled_to(100)) is None:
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
    """Lays the copies of the model end to end, and lets one group after another take what it can of that line."""
    kinds: dict[tuple[int, ...], list[Sequence[int]]] = {}  # groups that are alike need no order among them
    for group in problem.groups:
        kinds.setdefault(tuple(sorted(rooms[device] for device in group)), []).append(group)
    reached: dict[tuple[int, ...], tuple[int, Ranges]] = {(0,) * len(kinds): (0, {})}  # by groups used of each kind
    for _ in problem.groups:
        further: dict[tuple[int, ...], tuple[int, Ranges]] = {}
        for used, (start, ranges) in reached.items():
            for kind, groups in enumerate(kinds.values()):
                if used[kind] == len(groups):
                    continue
                end, taken = _take(problem, rooms, groups[used[kind]], start)
                if end == problem.copies * problem.num_layers:
                    return ranges | taken
                key = (*used[:kind], used[kind] + 1, *used[kind + 1 :])
                if key not in further or end > further[key][0]:
                    further[key] = end, ranges | taken

        def waste(key: tuple[int, ...], ends: dict[tuple[int, ...], tuple[int, Ranges]] = further) -> float:
            return sum(count * sum(kind) for count, kind in zip(key, kinds)) / (ends[key][0] + 1e-9)

        reached = {key: further[key] for key in sorted(further, key=waste)[:BEAM]}
    return None


def _take(problem: Problem, rooms: Sequence[int], group: Sequence[int], at: int) -> tuple[int, Ranges]:
    """A group stops one model's length after its start, where it would begin to hold a layer twice."""
    count = problem.num_layers
    taken = {}
    stop = min(at + count, problem.copies * count)
    for device in group:
        first = at % count
        spans = [Span(first, last) for last in range(first, min(count, first + stop - at))]
        if length := bisect_right(spans, rooms[device], key=problem.need):
            taken[device] = spans[length - 1]
            at = at + length
    return at, taken


def _widen(problem: Problem, ranges: Ranges) -> Ranges:
    """Each device in turn takes one more layer: the one within reach that the fewest other groups hold."""
    ranges = dict(ranges)
    count = problem.num_layers
    group_of = {device: index for index, group in enumerate(problem.groups) for device in group}

    middles = {device: sum(span) / 2 for device, span in ranges.items()}

    def rank(layer: int, device: int) -> tuple[int, int, float]:
        groups = [group_of[other] for other, span in ranges.items() if span.first <= layer <= span.last]
        return len({*groups, group_of[device]}), len(groups), abs(layer - middles.get(device, layer))

    growing = list(range(len(problem.rooms)))
    while growing:
        for device in list(growing):
            if span := ranges.get(device):
                wider = {
                    span.first - 1: Span(span.first - 1, span.last),
                    span.last + 1: Span(span.first, span.last + 1),
                }
            else:
                wider = {layer: Span(layer, layer) for layer in range(count)}
            fit = [at for at, span in wider.items() if 0 <= at < count and problem.need(span) <= problem.rooms[device]]
            if fit:
                ranges[device] = wider[min(fit, key=lambda layer: rank(layer, device))]
            else:
                growing.remove(device)
    return dict(sorted(ranges.items(), key=lambda item: item[1]))
