"""Chooses the ranges of a machine that joins a running service: the layers with the fewest copies come first."""

from collections import Counter
from collections.abc import Sequence

from lapstrake.planning.automatic import lighter_goals
from lapstrake.planning.cover import Ranges
from lapstrake.planning.plan import Goal, Plan
from router.scheduling.routes import held_by_fewer
from shards.protocol.messages import Span


def plan_join(goal: Goal, held: Sequence[Span], beside_gpus: bool) -> Plan | None:
    """`held` are the service's ranges, and `beside_gpus` says that some are on GPUs. None where no layer fits.

    The cache is as large as it can be without giving up a layer that has no copy, or only one.
    """
    num_layers = goal.footprint.num_layers

    def shortage(plan: Plan) -> list[int]:
        ranges = [*held, *plan.ranges.values()]
        return [sum(len(span.layers) for span in held_by_fewer(copies, ranges, num_layers)) for copies in (1, 2)]

    plans = [plan for each in lighter_goals(goal) if (plan := _plan(each, held, beside_gpus)).ranges]
    # The lightest load is for a machine that could otherwise take nothing.
    return min(plans[:-1] or plans, key=shortage, default=None)


def plan_layers(goal: Goal, span: Span, beside_gpus: bool) -> Plan | None:
    """One given range, on the first device that has room for it. None where none has."""
    for index, device in enumerate(goal.devices):
        for each in lighter_goals(goal):
            if each.can_hold(index, span):
                is_spare = beside_gpus and not device.is_gpu
                return Plan(each, {index: span}, parts={}, spares=frozenset([index] if is_spare else []))
    return None


def _plan(goal: Goal, held: Sequence[Span], beside_gpus: bool) -> Plan:
    """GPUs choose first. Beside GPUs a CPU is a spare, and beside its own it joins only to give a second copy."""
    ranges: Ranges = {}
    for index in sorted(range(len(goal.devices)), key=lambda index: not goal.devices[index].is_gpu):
        taken = [*held, *ranges.values()]
        if ranges and not goal.devices[index].is_gpu and not held_by_fewer(2, taken, goal.footprint.num_layers):
            continue
        if span := neediest_range(goal, index, taken):
            ranges[index] = span
    cpus = frozenset(index for index in ranges if not goal.devices[index].is_gpu)
    return Plan(goal, ranges, parts={}, spares=cpus if beside_gpus or len(cpus) < len(ranges) else frozenset())


def neediest_range(goal: Goal, index: int, held: Sequence[Span]) -> Span | None:
    """Of the ranges that fit the device, the one with the most layers that have no copy, then one copy, and so on.

    Among equals it is the earliest, so that machines that join one after another make a whole route.
    """
    copies = Counter(layer for span in held for layer in span.layers)
    runs = goal.footprint.cuts.groups
    spans = (Span(first.first, last.last) for first in runs for last in runs if first.first <= last.first)
    fitting = [span for span in spans if goal.can_hold(index, span)]

    def worth(span: Span) -> list[int]:
        layers_by_copies = Counter(copies[layer] for layer in span.layers)
        return [layers_by_copies[count] for count in range(len(held) + 1)]

    return max(fitting, key=worth, default=None)
