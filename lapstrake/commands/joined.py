"""The shards that `lapstrake join` adds. Each is a Serve application of its own, so that nothing else restarts."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import ray
from ray import serve

from lapstrake.commands.check import describe_spares
from lapstrake.commands.log_relay import setup_error_in
from lapstrake.commands.plan_report import assumptions, headline, shard_table
from lapstrake.commands.terminal import ProgressLines, escape_controls
from lapstrake.graph import build_shard
from lapstrake.placement.cluster import NODE_ID
from lapstrake.planning.automatic import goal_of
from lapstrake.planning.devices import amount
from lapstrake.planning.discovery import local_devices
from lapstrake.planning.joining import plan_join, plan_layers
from lapstrake.planning.plan import Plan
from lapstrake.running import RunningService
from lapstrake.settings import ModelSettings
from router.json_types import Json
from router.scheduling.routes import format_spans, held_by_fewer
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span

POLL_SECONDS = 1.0
ROUTER_WAIT_POLLS = 60
APPLICATION = re.compile(r".*-joined-([0-9a-f]{12})-[0-9]+")  # holds the start of its node's id


class Joined:
    def __init__(self, service: RunningService, is_connected: Callable[[], bool]) -> None:
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        self._service = service
        self._is_connected = is_connected
        self._node_id = ray.get_runtime_context().get_node_id()
        self._applications: list[str] = []

    def start(self, flags: Json, device: str | None, layers: Span | None) -> None:
        """Returns once the service uses all of this machine's shards."""
        _forget_lost_machines()
        fields = self._service.settings().model_dump(include=set(ModelSettings.model_fields) - {"shards"}) | flags
        plan = self._plan(ModelSettings.read(fields), device, layers)
        targets = []
        for index in plan.ranges:
            shard = plan.shard(index) | {"label_selector": {NODE_ID: self._node_id}}
            application = build_shard(fields | {"service": self._service.name, "shards": [shard]})
            name = f"{self._service.name}-joined-{self._node_id[:12]}-{index}"
            targets.append(serve.RunTarget(application, name, route_prefix=None))
        self._applications = [target.name for target in targets]
        serve.run_many(targets, wait_for_applications_running=False)
        serving = _ranges(self._wait_until_used(), "ready")
        print(f"\nThis machine has joined {escape_controls(self._service.name)}. Ctrl-C hands its requests over.")
        print(describe_spares(format_spans(held_by_fewer(2, serving, plan.goal.footprint.num_layers))), flush=True)

    def _plan(self, settings: ModelSettings, device: str | None, layers: Span | None) -> Plan:
        if os.path.isabs(settings.model) and not os.path.isdir(settings.model):
            raise SetupError(f"This machine has no folder {settings.model!r}: copy the model there, or give --model.")
        config = ModelConfig.read(Source(settings.model, settings.revision))
        devices, why_no_gpu = local_devices(device or "auto")
        goal = goal_of(settings, config, devices)
        shards = self._shards()
        held = _ranges(shards, "ready", "loading")  # another machine may be joining too
        beside_gpus = any(shard["device"] == "cuda" for shard in shards)
        if layers:
            plan = plan_layers(goal, config.cuts.usable(layers), beside_gpus)
        else:
            plan = plan_join(goal, held, beside_gpus)
        if plan is None:
            room = max(0, *map(goal.room, range(len(devices))))
            what = f"layers {layers}" if layers else "a layer"
            raise SetupError(
                f"No device here has room for {what} and its cache (the most is {amount(room)}): free some."
            )
        no_gpu = [f"No GPU is used, since {why_no_gpu}."] if why_no_gpu else []
        lines = [headline(settings.model, settings, config), *no_gpu, *assumptions(plan, speeds=False)]
        print("\n".join([*lines, "", *shard_table(plan), "", *_reasons(plan, held)]), flush=True)
        return plan

    def _shards(self) -> list[Json]:
        for _ in range(ROUTER_WAIT_POLLS):
            if (shards := self._service.shards()) is not None:
                return shards
            time.sleep(POLL_SECONDS)
        raise SetupError(f"The service {self._service.name} has no router at work: wait until it is ready.")

    def _wait_until_used(self) -> list[Json]:
        """Shows the shards' progress. Returns all shards of the service."""
        output = ProgressLines(sys.stderr)
        shown: dict[str, str] = {}
        while True:
            self._require_deployed()
            shards = self._shards()
            own = [shard for shard in shards if shard["node_id"] == self._node_id]
            if sum(shard["state"] == "ready" for shard in own) >= len(self._applications):
                return shards
            for shard in own:
                if shard["state"] == "refused":
                    raise SetupError(f"The shard {shard['shard']} was refused. {escape_controls(shard['reason'])}")
                if shard["reason"] and shown.get(shard["shard"]) != shard["reason"]:
                    shown[shard["shard"]] = shard["reason"]
                    activity = shard["reason"].rpartition("Its log says: ")[2]
                    output.show(escape_controls(f"{shard['shard']}: {activity}"))
            time.sleep(POLL_SECONDS)

    def _require_deployed(self) -> None:
        known = serve.status().applications
        for app in (known[name] for name in self._applications if name in known):
            if app.status == "DEPLOY_FAILED":
                messages = "\n".join([app.message, *(each.message for each in app.deployments.values())])
                raise SetupError(setup_error_in(messages) or f"A shard did not start: {messages.strip()}")

    def watch(self) -> NoReturn:
        while self._is_connected():
            time.sleep(POLL_SECONDS)
        raise SetupError("This machine has lost the cluster: see whether the service still runs, then join again.")

    def leave(self) -> None:
        """Serve stops each shard only once it has handed its requests over."""
        if not (self._applications and self._is_connected()):
            return
        for name in self._applications:
            serve.delete(name, _blocking=False)
        while self._is_connected() and serve.status().applications.keys() & set(self._applications):
            time.sleep(POLL_SECONDS / 4)
        print("This machine has left.", flush=True)


def _forget_lost_machines() -> None:
    """The applications of a machine that did not leave in order would wait for its node for ever."""
    alive = {node["NodeID"][:12] for node in ray.nodes() if node["Alive"]}
    for name in serve.status().applications:
        match = APPLICATION.fullmatch(name)
        if match and match[1] not in alive:
            serve.delete(name, _blocking=False)


def _ranges(shards: list[Json], *states: str) -> list[Span]:
    return [Span(*shard["layers"]) for shard in shards if shard["state"] in states]


def _reasons(plan: Plan, held: list[Span]) -> list[str]:
    """For each new shard, what its layers lacked."""
    lines = []
    num_layers = plan.goal.footprint.num_layers
    for index, span in plan.ranges.items():
        copies = 0
        while not (short := _within(span, held_by_fewer(copies + 1, held, num_layers))):
            copies += 1
        had = {0: "no copy", 1: "one copy"}.get(copies, f"{copies} copies")
        lines.append(f"{plan.name(index)} takes layers {span}, of which {format_spans(short)} had {had}.")
        held = [*held, span]
    return lines


def _within(span: Span, others: list[Span]) -> list[Span]:
    clipped = (Span(max(span.first, other.first), min(span.last, other.last)) for other in others)
    return [each for each in clipped if each.first <= each.last]
