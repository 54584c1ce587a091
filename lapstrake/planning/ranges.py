"""Chooses a range for each device: first its part of the work, by its speed, then as much overlap as fits."""

import math
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from lapstrake.planning.cover import Cover, Problem, Ranges, extend
from shards.protocol.messages import Span

EMPTY = Cover(end=0, ranges={})
TIME_STEPS = 1000  # a stage's time is searched in steps of one per cent, which spans a factor of 20,000


class Choice(NamedTuple):
    ranges: Ranges  # a device too small for any layer has none
    parts: Ranges  # within those, the layers that each device runs when all are busy
    spares: frozenset[int]  # the CPUs that no route needs while the GPUs live


def fits(problem: Problem) -> bool:
    return any(_fullest(*way).is_whole(problem) for way in _ways(problem))


def choose(problem: Problem) -> Choice | None:
    """None where the model does not fit."""
    parts = _parts(problem)
    if parts is None:
        return None
    problem = _with_least_hosts(problem, parts)
    gpus = set(problem.gpus)
    cpus = set(range(len(problem.rooms))) - gpus
    if not gpus & parts.keys():
        return Choice(_widen(problem, parts, gpus | cpus), parts, frozenset())
    ranges = _widen(problem, parts, gpus)
    on_gpus = {layer for device in gpus & ranges.keys() for layer in ranges[device].layers}
    # A hop runs to the end of its range until the router has measured it, so a CPU on the route gets no overlap.
    spares = {device for device in cpus if device not in parts or on_gpus.issuperset(parts[device].layers)}
    ranges = _widen(problem, ranges, spares)
    return Choice(ranges, parts, frozenset(spares & ranges.keys()))


def _with_least_hosts(problem: Problem, parts: Ranges) -> Problem:
    """Host memory of unknown size is not spent on overlap."""
    hosts = dict(problem.hosts)
    for device, host in hosts.items():
        if math.isinf(host.room):
            hosts[device] = host._replace(room=problem.on_host(parts[device])[0] if device in parts else 0)
    return replace(problem, hosts=hosts)


def _ways(problem: Problem) -> list[tuple[Problem, list[list[int]]]]:
    """Orders in which to fill the devices, best first. Each is a list of tiers: a later one takes what is left."""
    devices = list(range(len(problem.rooms)))
    gpus = [device for device in devices if device in problem.gpus]
    cpus = [device for device in devices if device not in problem.gpus]
    if not gpus or not cpus:
        return [(problem, [devices])]
    # The GPUs fill from the last layer: each token reads all of the head, but only one row of the embeddings.
    return [(problem, [gpus]), (problem.mirrored(), [gpus, cpus]), (problem, [devices])]


def _parts(problem: Problem) -> Ranges | None:
    for view, tiers in _ways(problem):
        fullest = _fullest(view, tiers)
        if fullest.is_whole(problem):
            balanced = _balanced(view, tiers[-1], start=_fullest(view, tiers[:-1]))
            ranges = (balanced if balanced.is_whole(problem) else fullest).ranges  # a beam search may miss it
            return ranges if view is problem else {device: problem.mirror(span) for device, span in ranges.items()}
    return None


def _fullest(problem: Problem, tiers: list[list[int]]) -> Cover:
    cover = EMPTY
    for devices in tiers:
        cover = extend(problem, {device: problem.limit(device) for device in devices}, cover)
    return cover


def _balanced(problem: Problem, devices: list[int], start: Cover) -> Cover:
    """The whole cover whose slowest device is quickest, since that one sets a pipeline's pace.

    Of those it is the emptiest, which leaves each device some room to overlap.
    """
    slowest = min(problem.speeds[device] / max(1, problem.limit(device).host.slowdown) for device in devices)
    most_seconds = 1.01 * problem.work(Span(0, problem.num_layers - 1)) / slowest

    def within(time_step: int, percent: int) -> Cover:
        seconds = most_seconds * 0.99 ** (TIME_STEPS - time_step)
        limits = {
            device: problem.limit(device)._replace(
                room=problem.rooms[device] * percent // 100, work=problem.speeds[device] * seconds
            )
            for device in devices
        }
        return extend(problem, limits, start)

    time_step = bisect_left(range(TIME_STEPS), True, key=lambda step: within(step, 100).is_whole(problem))
    percent = bisect_left(range(100), True, key=lambda percent: within(time_step, percent).is_whole(problem))
    return within(time_step, percent)


def _widen(problem: Problem, ranges: Ranges, devices: Collection[int]) -> Ranges:
    """Each of the devices in turn takes one more layer: the one within reach that the fewest other groups hold."""
    ranges = dict(ranges)
    num_layers = problem.num_layers
    group_of = {device: index for index, group in enumerate(problem.groups) for device in group}

    middles = {device: sum(span) / 2 for device, span in ranges.items()}

    def rank(layer: int, device: int) -> tuple[int, int, float]:
        groups = [group_of[other] for other, span in ranges.items() if span.first <= layer <= span.last]
        return len({*groups, group_of[device]}), len(groups), abs(layer - middles.get(device, layer))

    growing = sorted(devices)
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
            limit = problem.limit(device)
            fit = [at for at, span in wider.items() if 0 <= at < num_layers and problem.is_within(limit, span)]
            if fit:
                ranges[device] = wider[min(fit, key=lambda layer: rank(layer, device))]
            else:
                growing.remove(device)
    return dict(sorted(ranges.items(), key=lambda item: item[1]))
