"""A plan: which device holds which range, and the shards that a Serve config needs for that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from lapstrake.planning.cover import Host, Problem, Ranges
from lapstrake.planning.devices import Device, HostMemory, by_machine, host_memory, name_of
from lapstrake.planning.footprint import Footprint, as_cache_gib
from lapstrake.planning.ranges import choose, fits
from router.json_types import Json
from shards.model.range_cache import CacheSize
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.protocol.options import ExpertsSetting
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

    @cached_property
    def hosts(self) -> dict[int, HostMemory]:
        """For each GPU, if they keep experts in host memory."""
        gpus = [index for index, device in enumerate(self.devices) if device.is_gpu and self.footprint.host_experts]
        return {index: host_memory(self.devices, self.devices[index].machine) for index in gpus}

    def is_host(self, device: Device) -> bool:
        """Whether it is a CPU that works for its machine's GPUs. It then gets no shard of its own."""
        return not device.is_gpu and any(self.devices[index].machine == device.machine for index in self.hosts)

    def with_experts(self, setting: ExpertsSetting) -> "Goal":
        return replace(self, footprint=replace(self.footprint, host_experts=setting))

    def on_gpus(self) -> "Goal":
        """Without the CPUs that could get a shard."""
        return replace(self, devices=[device for device in self.devices if device.is_gpu or self.is_host(device)])

    def room(self, index: int) -> int:
        device = self.devices[index]
        return 0 if self.is_host(device) else device.usable(self.gpu_memory_utilization)

    def host_weights(self, index: int, span: Span) -> int:
        return self.footprint.host_weights(span) if index in self.hosts else 0

    def weights(self, index: int, span: Span) -> int:
        """Those on the device itself."""
        return self.footprint.weights(span) - self.host_weights(index, span)

    def can_hold(self, index: int, span: Span) -> bool:
        on_host = self.host_weights(index, span)
        fits_host = not on_host or on_host <= self.hosts[index].room
        return fits_host and self.footprint.need(span) - on_host <= self.room(index)

    @property
    def failure_groups(self) -> tuple[str, list[list[int]]]:
        """What is lost at once: a machine, or where there is only one, a device."""
        machines = by_machine(self.devices)
        if len(machines) > 1:
            return "machine", machines
        return "device", [[index] for index, device in enumerate(self.devices) if not self.is_host(device)]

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

        @cache
        def on_host(span: Span) -> tuple[int, int]:
            held = _layers_of(span, runs)
            return self.footprint.host_weights(held), self.footprint.host_read_per_token(held, held)

        return Problem(
            num_layers=len(runs),
            need=cache(lambda span: self.footprint.need(_layers_of(span, runs))),
            work=cache(lambda span: self.footprint.read_per_token(_layers_of(span, runs))),
            rooms=[self.room(index) for index in range(len(self.devices))],
            speeds=[device.bandwidth for device in self.devices],
            groups=groups,
            copies=self.survive + 1,
            gpus={index for index, device in enumerate(self.devices) if device.is_gpu},
            hosts={
                index: Host(host.room, slowdown=self.devices[index].bandwidth / host.bandwidth)
                for index, host in self.hosts.items()
            },
            on_host=on_host,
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

    def host_weights(self, machine: str) -> int:
        """The experts that a machine's GPUs keep in its memory."""
        own = (index for index in self.ranges if self.goal.devices[index].machine == machine)
        return sum(self.goal.host_weights(index, self.ranges[index]) for index in own)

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
        return self.goal.room(index) - self.goal.weights(index, self.ranges[index])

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
    if not plan.runs_on_gpus or plan.goal.hosts:
        return plan
    footprint = plan.goal.footprint.under(max_num_batched_tokens=GPU_STEP_TOKENS)
    larger = replace(plan.goal, footprint=footprint).solve()
    return larger if larger and larger.runs_on_gpus else plan
