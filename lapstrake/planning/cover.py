"""Covers a model's layers, once or several times, with one range for each device."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shards.protocol.messages import Span

BEAM = 80  # the beam search's width, which makes it exhaustive for up to eight different machines
Ranges = dict[int, Span]  # by device


class Host(NamedTuple):
    """The host memory in which a GPU keeps experts."""

    room: float  # bytes
    slowdown: float  # how many times as long a byte there takes to read


NO_HOST = Host(room=0, slowdown=0)


class Limit(NamedTuple):
    """What one device may take, in bytes."""

    room: int
    work: float = float("inf")  # read for each token
    host: Host = NO_HOST


@dataclass(frozen=True)
class Problem:
    num_layers: int
    need: Callable[[Span], int]  # bytes; never less for a range than for a part of it, as is the next
    work: Callable[[Span], int]  # bytes read for each token
    rooms: Sequence[int]  # bytes, by device
    speeds: Sequence[int]  # bytes a second, by device
    groups: Sequence[Sequence[int]]  # devices that fail together
    copies: int  # of each layer, in different groups; at most their number
    gpus: Collection[int] = ()
    hosts: Mapping[int, Host] = field(default_factory=dict)  # by device
    on_host: Callable[[Span], tuple[int, int]] = lambda span: (0, 0)  # the parts of `need` and `work` that go there

    def limit(self, device: int) -> Limit:
        return Limit(self.rooms[device], host=self.hosts.get(device, NO_HOST))

    def is_within(self, limit: Limit, span: Span) -> bool:
        host_need, host_work = (0, 0) if limit.host == NO_HOST else self.on_host(span)
        work = self.work(span) + host_work * (limit.host.slowdown - 1)
        return self.need(span) - host_need <= limit.room and host_need <= limit.host.room and work <= limit.work

    def mirror(self, span: Span) -> Span:
        return Span(self.num_layers - 1 - span.last, self.num_layers - 1 - span.first)

    def mirrored(self) -> "Problem":
        """The same, with the layers counted from the last."""
        return replace(
            self,
            need=lambda span: self.need(self.mirror(span)),
            work=lambda span: self.work(self.mirror(span)),
            on_host=lambda span: self.on_host(self.mirror(span)),
        )


class Cover(NamedTuple):
    end: int  # layers taken so far, counted through all copies of the model
    ranges: Ranges

    def is_whole(self, problem: Problem) -> bool:
        return self.end == problem.copies * problem.num_layers


def extend(problem: Problem, limits: dict[int, Limit], start: Cover) -> Cover:
    """Lays the copies of the model end to end, and lets one group after another take what it can of that line.

    It goes on from `start` with the devices in `limits`, and returns the cover that gets furthest.

    The order of the groups is found by beam search. Groups with equal devices are of one kind, and need no order
    among them. So a search state is the number of groups used of each kind.
    """
    kinds: dict[tuple[tuple[Limit, ...], frozenset[int]], list[list[int]]] = {}  # by limits, and layers held before
    for group in problem.groups:
        devices = [device for device in group if device in limits]
        held = frozenset(layer for device in group if device in start.ranges for layer in start.ranges[device].layers)
        if devices:
            kinds.setdefault((tuple(sorted(limits[device] for device in devices)), held), []).append(devices)
    sizes = [sum(limit.room for limit in kind_limits) for kind_limits, _ in kinds]

    def bytes_per_layer(entry: tuple[tuple[int, ...], Cover]) -> float:
        used, cover = entry
        return sum(num_used * size for num_used, size in zip(used, sizes)) / (cover.end + 1e-9)

    beam = {(0,) * len(kinds): start}
    for _ in range(sum(map(len, kinds.values()))):
        extended: dict[tuple[int, ...], Cover] = {}
        for used, cover in beam.items():
            for kind, ((_, held), groups) in enumerate(kinds.items()):
                if used[kind] == len(groups):
                    continue
                longer = _take(problem, limits, groups[used[kind]], held, cover)
                if longer.is_whole(problem):
                    return longer
                state = (*used[:kind], used[kind] + 1, *used[kind + 1 :])
                if state not in extended or longer.end > extended[state].end:
                    extended[state] = longer
        beam = dict(sorted(extended.items(), key=bytes_per_layer)[:BEAM])
    (furthest,) = beam.values()
    return furthest


def _take(
    problem: Problem, limits: dict[int, Limit], group: Sequence[int], held: Collection[int], cover: Cover
) -> Cover:
    """Fills a group's devices from the cover's end. It stops where the group would begin to hold a layer twice."""
    num_layers = problem.num_layers
    at = cover.end
    stop = min(at + num_layers, problem.copies * num_layers)
    if held:
        stop = next((position for position in range(at, stop) if position % num_layers in held), stop)
    ranges = dict(cover.ranges)
    for device in group:
        first = at % num_layers
        length = _longest(problem, limits[device], first, most=min(num_layers - first, stop - at))
        if length:
            ranges[device] = Span(first, first + length - 1)
            at += length
    return Cover(at, ranges)


def _longest(problem: Problem, limit: Limit, first: int, most: int) -> int:
    def exceeds(last: int) -> bool:
        return not problem.is_within(limit, Span(first, last))

    return bisect_right(range(first, first + most), False, key=exceeds)
