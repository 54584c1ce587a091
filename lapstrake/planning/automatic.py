"""Plans for devices that were found, under settings that name no load: it takes the largest load that fits."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from lapstrake.planning.devices import Device
from lapstrake.planning.footprint import CONCURRENCY, TYPICAL_LENGTH, Footprint, Load
from lapstrake.planning.plan import Goal, Plan
from lapstrake.settings import ModelSettings, ShardSettings
from router.scheduling.routes import held_by_fewer
from shards.checkpoint.config import ModelConfig
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.protocol.options import INT8_CACHE

SHORTER_CONTEXTS = (32768, 8192)


def goal_of(settings: ModelSettings, config: ModelConfig, devices: Sequence[Device]) -> Goal:
    """With the usual load, and room for one full context."""
    max_len = config.max_model_len(settings.max_model_len)
    load = Load(
        concurrency=min(CONCURRENCY, settings.max_num_seqs),
        typical=TYPICAL_LENGTH,
        longest=max_len,
        max_model_len=max_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
    )
    kind = "cuda" if any(device.is_gpu for device in devices) else "cpu"
    options = settings.options(ShardSettings(layers=Span(0, config.num_layers - 1)), kind)
    return Goal(Footprint.measure(config, options, load), devices, settings.gpu_memory_utilization)


def quantized_footprints(settings: ModelSettings, config: ModelConfig, goal: Goal) -> dict[str, Footprint]:
    """Under each `quantization` and `kv_cache_dtype` that this model can take, by its flag."""
    footprints = {}
    for setting, value in (("quantization", "int8"), ("quantization", "int4"), ("kv_cache_dtype", INT8_CACHE)):
        with suppress(SetupError):
            other = goal_of(settings.model_copy(update={setting: value}), config, goal.devices)
            footprints[f"--{setting.replace('_', '-')} {value}"] = replace(other.footprint, load=goal.footprint.load)
    return footprints


def lighter_goals(goal: Goal) -> Iterator[Goal]:
    """The goal itself, then with ever less cache. Longer requests are still served, as far as the cache goes."""
    yield goal
    longest = goal.footprint.load.longest
    for length in SHORTER_CONTEXTS:
        if length < longest:
            yield replace(goal, footprint=goal.footprint.under(longest=length))
    yield replace(goal, footprint=goal.footprint.under(longest=min(longest, TYPICAL_LENGTH), concurrency=1))


def best_plan(goal: Goal) -> Plan | None:
    """A smaller cache on the GPUs comes before a CPU on the route."""
    goals = list(lighter_goals(goal))
    gpus = [device for device in goal.devices if device.is_gpu]
    for each in goals if gpus else ():
        if each.on_gpus().fits():
            return _with_spares(each)
    # Each byte of cache on a GPU now pushes weights onto the CPU, so a long context is not worth its room.
    candidates = [each for each in goals if not gpus or each.footprint.load.longest <= SHORTER_CONTEXTS[-1]]
    return next(filter(None, map(Goal.solve, candidates)), None)


def _with_spares(goal: Goal) -> Plan | None:
    """CPUs stand by where the GPUs leave a layer without a second copy. A spare takes half of what is free."""
    plan = goal.on_gpus().solve()
    if plan and not held_by_fewer(2, plan.ranges.values(), goal.footprint.num_layers):
        return plan
    kept = goal.on_gpus().devices
    halved = [device if device in kept else device._replace(size=device.size // 2) for device in goal.devices]
    return replace(goal, devices=halved).solve()
