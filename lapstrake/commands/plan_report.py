"""A plan in words: what it assumed, its shards, a bound on its speed, and what survives which loss."""

import math
from collections.abc import Collection, Iterator

from lapstrake.commands.terminal import bar, escape_controls, table
from lapstrake.planning.advice import experts_flag, with_host_experts
from lapstrake.planning.devices import ASSUMED_BANDWIDTH, amount
from lapstrake.planning.plan import Plan
from lapstrake.planning.speed import PlannedRoute, fastest_route
from lapstrake.settings import ModelSettings
from router.scheduling.routes import format_layers, format_spans, held_by_fewer
from shards.checkpoint.config import ModelConfig
from shards.protocol.messages import BLOCK

COLUMNS = ["shard", "layers", "", "weights", "cache", "usable", "tokens", "runs"]


def headline(model: str, settings: ModelSettings, config: ModelConfig) -> str:
    precision = config.precision(settings.dtype, settings.quantization, settings.kv_cache_dtype)
    return f"{escape_controls(model)}: {config.num_layers} layers in {precision}"


def describe(plan: Plan) -> list[str]:
    return [*assumptions(plan), "", *shard_table(plan), "", *_notes(plan), *_speed(plan), *_losses(plan), *_offer(plan)]


def assumptions(plan: Plan, speeds: bool = True) -> Iterator[str]:
    goal = plan.goal
    load = goal.footprint.load
    if load.concurrency == 1:
        requests = f"one request of {load.longest:,} tokens"
    else:
        typical = min(load.typical, load.longest)
        requests = f"{load.concurrency} requests at once, one of {load.longest:,} tokens and the others of {typical:,}"
    yield f"Assumed: {requests}, in steps of up to {load.max_num_batched_tokens:,} tokens."
    if any(device.is_gpu for device in goal.devices):
        yield f"Assumed: shards take {100 * goal.gpu_memory_utilization:g}% of a GPU's free memory."
    guessed = {device.kind: device.bandwidth for device in goal.devices if not device.known_bandwidth}
    if unknown := sorted({goal.devices[index].machine for index, host in goal.hosts.items() if math.isinf(host.room)}):
        yield f"Assumed: the host memory of {', '.join(unknown)} has room for the experts."
        guessed["cpu"] = ASSUMED_BANDWIDTH["cpu"]
    if guessed and speeds:
        rates = " and ".join(f"{bandwidth / 1e9:,.0f} GB/s on a {kind.upper()}" for kind, bandwidth in guessed.items())
        yield f"Assumed: memory is read at {rates}."


def shard_table(plan: Plan) -> list[str]:
    footprint = plan.goal.footprint
    rows = [COLUMNS]
    for index, span in plan.ranges.items():
        cache = plan.cache(index)
        sizes = plan.goal.weights(index, span), cache.nbytes, plan.goal.room(index)
        runs = "spare" if index in plan.spares else str(plan.parts.get(index, "any"))
        drawing = bar(span, footprint.num_layers)
        rows.append([plan.name(index), str(span), drawing, *map(amount, sizes), f"{cache.blocks * BLOCK:,}", runs])
    return [*table(rows), *_host_experts(plan)]


def _host_experts(plan: Plan) -> Iterator[str]:
    footprint = plan.goal.footprint
    for index, span in plan.ranges.items():
        if nbytes := plan.goal.host_weights(index, span):
            layers = format_layers(layer for layer in footprint.host_layers(span).layers if footprint.experts[layer])
            yield f"{plan.name(index)} also keeps {amount(nbytes)} in host memory: the experts of layers {layers}."


def _notes(plan: Plan) -> Iterator[str]:
    for layer, nbytes in plan.goal.footprint.mapped.items():
        holders = ", ".join(plan.name(index) for index, span in plan.ranges.items() if layer in span.layers)
        yield f"Layer {layer} maps a table of {amount(nbytes)}, which needs a fast local disk on {holders}."
    usable = (index for index, device in enumerate(plan.goal.devices) if not plan.goal.is_host(device))
    idle = [plan.name(index) for index in usable if index not in plan.ranges]
    if idle:
        yield f"Too small for any layer, and left out: {', '.join(idle)}."


def _route(plan: Plan, lost: Collection[int] = ()) -> PlannedRoute | None:
    """As the router would take it: over a spare only where there is no other."""
    for ranges in (plan.on_duty, plan.ranges):
        left = {index: span for index, span in ranges.items() if index not in lost}
        if route := fastest_route(plan.goal, left):
            return route
    return None


def _rate(route: PlannedRoute) -> str:
    rate = 1 / route.seconds
    return f"at most {rate:,.{0 if rate >= 10 else 1}f} tokens/s"


def _speed(plan: Plan) -> Iterator[str]:
    route = _route(plan)
    assert route
    yield "Main route: " + " -> ".join(f"{plan.name(index)} [{span}]" for index, span in route.hops)
    read = sum(plan.goal.footprint.read_per_token(span) for _, span in route.hops)
    yield f"One stream decodes {_rate(route)}, since each token reads {amount(read)} of weights."


def _offer(plan: Plan) -> Iterator[str]:
    """Where a CPU runs whole layers for want of room on the GPUs."""
    if not plan.runs_on_gpus and (other := with_host_experts(plan.goal)) and (route := _route(other)):
        yield f"With {experts_flag(other)}, all else runs on GPUs: {_rate(route)}."


def _losses(plan: Plan) -> Iterator[str]:
    goal = plan.goal
    unit, groups = goal.failure_groups
    names: dict[str, list[str]] = {}  # by what their loss leads to
    for group in groups:
        if plan.ranges.keys() & set(group):
            name = goal.devices[group[0]].machine if unit == "machine" else plan.name(group[0])
            names.setdefault(_outcome(plan, lost=group), []).append(name)
    for outcome, each in names.items():
        lost = each[0] if len(each) == 1 else f"any one of {', '.join(each)}"
        yield f"Without {lost}: {outcome}."
    if goal.survive:
        yield f"Every layer outlives the loss of any {goal.survive} {unit}{'s' if goal.survive > 1 else ''}."


def _outcome(plan: Plan, lost: Collection[int]) -> str:
    route = _route(plan, lost)
    if route is None:
        left = [span for index, span in plan.ranges.items() if index not in lost]
        return f"requests wait for layers {format_spans(held_by_fewer(1, left, plan.goal.footprint.num_layers))}"
    spares = [plan.name(index) for index, _ in route.hops if index in plan.spares]
    over = f" over the spare {', '.join(spares)}" if spares else ""
    return f"streams go on{over}, {_rate(route)}"
