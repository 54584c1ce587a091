"""A plan: which device holds which range, as a drawing and as a Serve config."""

from collections.abc import Sequence
from dataclasses import dataclass

from lapstrake.planning.devices import Device, amount, by_machine
from lapstrake.planning.footprint import Footprint
from lapstrake.planning.ranges import Problem, Ranges, choose, shortfall
from router.json_types import Json
from shards.checkpoint.cuts import Cuts
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.runtime.memory import GPU_USABLE

MACHINE_LABEL = "lapstrake/machine"


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    devices: Sequence[Device]
    ranges: Ranges
    survive: int

    @classmethod
    def make(cls, footprint: Footprint, devices: Sequence[Device], survive: int) -> "Plan":
        unit, groups = failure_groups(devices)
        if survive >= len(groups):
            raise SetupError(
                f"--survive {survive} needs at least {survive + 1} {unit}s, not {len(groups)}: add some, or lower it."
            )
        num_layers = len(footprint.layers)
        # The search takes each run of layers that allows no cut for one layer.
        uncut = Cuts(num_layers, footprint.joined).groups

        def layers_of(runs: Span) -> Span:
            return Span(uncut[runs.first].first, uncut[runs.last].last)

        problem = Problem(
            num_layers=len(uncut),
            need=lambda runs: footprint.need(layers_of(runs)),
            rooms=[device.usable for device in devices],
            groups=groups,
            copies=survive + 1,
        )
        ranges = choose(problem)
        if ranges is None:
            usable_share = GPU_USABLE if any(device.kind == "gpu" for device in devices) else 1
            more = shortfall(problem) / usable_share
            whole = Span(0, num_layers - 1)
            times = f", {survive + 1} times over" if survive else ""
            raise SetupError(
                f"The model does not fit by {amount(more * len(devices))}, or {amount(more)} on each device (it has "
                f"{amount(footprint.whole)} of weights and {amount(footprint.cache(whole))} of cache{times}): "
                "add a device, lower --context or --concurrency, or use quantised weights."
            )
        return cls(footprint, devices, {device: layers_of(runs) for device, runs in ranges.items()}, survive)

    @property
    def machines(self) -> dict[str, list[Device]]:
        """The machines in use, each with its devices in use."""
        used = [self.devices[index] for index in sorted(self.ranges)]
        return {used[group[0]].machine: [used[index] for index in group] for group in by_machine(used)}

    def name(self, index: int) -> str:
        device = self.devices[index]
        number = sum((other.kind, other.machine) == (device.kind, device.machine) for other in self.devices[:index])
        return f"{device.machine}-{device.kind}{number}"

    def shards(self, pinned: bool) -> list[Json]:
        shards = []
        for index, span in self.ranges.items():
            device = self.devices[index]
            shard = {"name": self.name(index), "layers": str(span), "cache_gib": self.footprint.cache_gib(span)}
            shard |= {"device": "cuda", "num_gpus": 1} if device.kind == "gpu" else {"device": "cpu"}
            if pinned:
                shard["label_selector"] = {MACHINE_LABEL: device.machine}
            shards.append(shard)
        return shards

    def serve_config(self, args: Json, pinned: bool, host: str = "127.0.0.1") -> Json:
        app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": args | {"shards": self.shards(pinned)}}
        return {"http_options": {"host": host, "port": 8000}, "applications": [app]}


def failure_groups(devices: Sequence[Device]) -> tuple[str, list[list[int]]]:
    """What is lost at once: a machine, or where there is only one, a device."""
    machines = by_machine(devices)
    if len(machines) > 1:
        return "machine", machines
    return "device", [[index] for index in range(len(devices))]
