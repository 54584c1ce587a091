"""What would make a model fit. Each remedy that is named has been planned, and does fit."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from lapstrake.planning.devices import MIB, amount, on_machines
from lapstrake.planning.footprint import Footprint
from lapstrake.planning.plan import Goal, Plan
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span

MOST_MIB = 1 << 24  # that a device might lack
MOST_MORE_DEVICES = 64
LEAST_CONTEXT = 256  # a shorter one is no remedy


def misfit(goal: Goal, quantized: Mapping[str, Footprint]) -> SetupError:
    """`quantized` has the model's footprint under each flag that would quantise its weights or its cache."""
    footprint = goal.footprint
    cache = footprint.least_cache(Span(0, footprint.num_layers - 1))
    times = f", {goal.survive + 1} times over" if goal.survive else ""
    remedies = [*_more_hardware(goal), *_less_load(goal)]
    if plan := with_host_experts(goal):
        remedies.insert(0, experts_flag(plan))
    remedies += [flag for flag, each in quantized.items() if replace(goal, footprint=each).fits()]
    return SetupError(
        f"The model does not fit (it has {amount(footprint.whole)} of weights and {amount(cache)} of cache{times}), "
        f"but would with any one of these: {'; '.join(remedies)}."
    )


def with_host_experts(goal: Goal) -> Plan | None:
    """The plan in which the GPUs suffice, with the fewest layers' experts in host memory. None where there is none."""
    if not any(device.is_gpu for device in goal.devices):
        return None
    num_routed = sum(map(bool, goal.footprint.experts))
    for count in range(1, num_routed + 1):  # no bisection: too many overflow the host
        candidate = goal.with_experts("cpu" if count == num_routed else count)
        on_gpus = candidate.on_gpus()
        if len(on_gpus.failure_groups[1]) > goal.survive and on_gpus.fits():
            return candidate.solve()
    return None


def experts_flag(plan: Plan) -> str:
    most = max(map(plan.host_weights, plan.machines))
    where = " on a machine" if len(plan.machines) > 1 else ""
    return f"--experts {plan.goal.footprint.host_experts}, which takes {amount(most)} of host memory{where}"


def _more_hardware(goal: Goal) -> Iterator[str]:
    def grown(mib: int) -> Goal:
        return replace(goal, devices=[device._replace(size=device.size + mib * MIB) for device in goal.devices])

    if mib := _first(range(1, MOST_MIB), grown):
        size = f"{mib} MiB" if mib < 1024 else f"{math.ceil(mib / 102.4) / 10} GiB"
        yield f"{size} more on each device"

    largest = max(goal.devices, key=lambda device: (device.is_gpu, device.size))
    unit, _ = goal.failure_groups
    another = largest._replace(machine="") if unit == "machine" else largest

    def joined(count: int) -> Goal:
        return replace(goal, devices=on_machines([*goal.devices, *[another] * count]))

    if count := _first(range(1, MOST_MORE_DEVICES + 1), joined):
        yield f"{count} more {largest.kind.upper()}{'s' if count > 1 else ''} of {amount(largest.size)}"


def _less_load(goal: Goal) -> Iterator[str]:
    load = goal.footprint.load

    def under(**changes: int) -> Goal:
        return replace(goal, footprint=goal.footprint.under(**changes))

    if count := _first(range(load.concurrency - 1, 0, -1), lambda count: under(concurrency=count)):
        yield f"--concurrency {count}"
    lengths = range((load.longest - 1) // LEAST_CONTEXT * LEAST_CONTEXT, 0, -LEAST_CONTEXT)
    if length := _first(lengths, lambda length: under(longest=length, max_model_len=length)):
        yield f"--max-model-len {length}"
    if (count := _first(range(goal.survive - 1, -1, -1), lambda count: replace(goal, survive=count))) is not None:
        yield f"--survive {count}"


def _first(values: range, goal_with: Callable[[int], Goal]) -> int | None:
    """The first value whose goal fits, by bisection."""
    index = bisect_left(values, True, key=lambda value: goal_with(value).fits())
    return values[index] if index < len(values) else None
