"""A plan: which device holds which range, and the shards that a Serve config needs for that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from lapstrake.planning.cover import Problem, Ranges
from lapstrake.planning.devices import Device, by_machine, name_of
from lapstrake.planning.footprint import Footprint, as_cache_gib
from lapstrake.planning.ranges import choose, fits
from router.json_types import Json
from shards.model.range_cache import CacheSize
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.runtime.memory import GIB, default_cache_bytes

MACHINE_LABEL = "lapstrake/machine"
GPU_STEP_TOKENS = 2048  # a prompt's step reads every expert, which a GPU does in the time of thousands of tokens


@dataclass(frozen=True)
class Goal:
    """What a plan is asked to meet."""

    footprint: Footprint
    devices: Sequence[Device]
    gpu_memory_utilization: float
    survive: int = 0

    def room(self, index: int) -> int:
        return self.devices[index].usable(self.gpu_memory_utilization)

    @property
    def failure_groups(self) -> tuple[str, list[list[int]]]:
        """What is lost at once: a machine, or where there is only one, a device."""
        machines = by_machine(self.devices)
        if len(machines) > 1:
            return "machine", machines
        return "device", [[index] for index in range(len(self.devices))]

    def fits(self) -> bool:
        return fits(self._problem())

    def solve(self) -> "Plan | None":
        """None where the model does not fit."""
        choice = choose(self._problem())
        if choice is None:
            return None
        runs = self.footprint.cuts.groups
        ranges = {device: _layers_of(span, runs) for device, span in choice.ranges.items()}
        parts = {device: _layers_of(span, runs) for device, span in choice.parts.items()}
        return Plan(self, ranges, parts, choice.spares)

    def _problem(self) -> Problem:
        """The search takes each run of layers that allows no cut for one layer."""
        unit, groups = self.failure_groups
        if self.survive >= len(groups):
            raise SetupError(
                f"--survive {self.survive} needs at least {self.survive + 1} {unit}s, not {len(groups)}: "
                "add some, or lower it."
            )
        runs = self.footprint.cuts.groups
        return Problem(
            num_layers=len(runs),
            need=cache(lambda span: self.footprint.need(_layers_of(span, runs))),
            work=cache(lambda span: self.footprint.read_per_token(_layers_of(span, runs))),
            rooms=[self.room(index) for index in range(len(self.devices))],
            speeds=[device.bandwidth for device in self.devices],
            groups=groups,
            copies=self.survive + 1,
            gpus={index for index, device in enumerate(self.devices) if device.is_gpu},
        )


def _layers_of(span: Span, runs: Sequence[Span]) -> Span:
    return Span(runs[span.first].first, runs[span.last].last)


@dataclass(frozen=True)
class Plan:
    goal: Goal
    ranges: Ranges
    parts: Ranges  # within those, the layers that each device runs when all are busy
    spares: frozenset[int] = frozenset()

    @property
    def machines(self) -> dict[str, list[Device]]:
        """The machines in use, each with its devices in use."""
        used = [self.goal.devices[index] for index in sorted(self.ranges)]
        return {used[group[0]].machine: [used[index] for index in group] for group in by_machine(used)}

    @property
    def on_duty(self) -> Ranges:
        return {index: span for index, span in self.ranges.items() if index not in self.spares}

    @property
    def runs_on_gpus(self) -> bool:
        return all(self.goal.devices[index].is_gpu for index in self.on_duty)

    def name(self, index: int) -> str:
        return name_of(self.goal.devices, index)

    def cache_gib(self, index: int) -> float | None:
        """None on a GPU, whose shard takes what is left. A CPU gets no less than it would take by itself."""
        if self.goal.devices[index].is_gpu:
            return None
        least = self.goal.footprint.least_cache(self.ranges[index])
        return as_cache_gib(max(least, default_cache_bytes(self._left(index), on_gpu=False)))

    def cache(self, index: int) -> CacheSize:
        cache_gib = self.cache_gib(index)
        budget = int(cache_gib * GIB) if cache_gib else self._left(index)
        return self.goal.footprint.cache(self.ranges[index], budget)

    def _left(self, index: int) -> int:
        return self.goal.room(index) - self.goal.footprint.weights(self.ranges[index])

    def shard(self, index: int) -> Json:
        shard: Json = {"name": self.name(index), "layers": str(self.ranges[index])}
        if self.goal.devices[index].is_gpu:
            shard |= {"device": "cuda", "num_gpus": 1}
        else:
            shard |= {"device": "cpu", "cache_gib": self.cache_gib(index)}
        if index in self.spares:
            shard["standby"] = True
        return shard

    def serve_config(self, args: Json, pinned: bool, host: str = "127.0.0.1") -> Json:
        shards = [self.shard(index) for index in self.ranges]
        for index, shard in zip(self.ranges, shards):
            if pinned:
                shard["label_selector"] = {MACHINE_LABEL: self.goal.devices[index].machine}
        app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": args | {"shards": shards}}
        return {"http_options": {"host": host, "port": 8000}, "applications": [app]}


def with_gpu_steps(plan: Plan) -> Plan:
    """The plan with steps that suit a GPU, where no CPU is on its routes and the windows' larger rings fit."""
    if not plan.runs_on_gpus:
        return plan
    footprint = plan.goal.footprint.under(max_num_batched_tokens=GPU_STEP_TOKENS)
    larger = replace(plan.goal, footprint=footprint).solve()
    return larger if larger and larger.runs_on_gpus else plan
