"""Reads what a Ray cluster has, and what Serve's applications ask of it. Ray's private parts are called here."""

import json
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import ray
from ray._common.usage.usage_lib import is_ray_init_cluster
from ray._raylet import node_labels_match_selector  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.serve.context import _get_global_client

from lapstrake.config_file import IMPORT_PATH
from router.json_types import Json

NODE_ID = "ray.io/node-id"  # one of Ray's own node labels, as is the next
NODE_GROUP = "ray.io/node-group"
TURN_SECONDS = 300  # the longest wait for another application's builder


@dataclass(frozen=True)
class Node:
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)

    def matches(self, selector: Mapping[str, str]) -> bool:
        return bool(node_labels_match_selector(dict(self.labels), dict(selector)))


@dataclass(frozen=True)
class Demand:
    """What the replicas of one deployment ask for."""

    name: str
    copies: int = 1  # replicas
    gpus: float = 0  # for each replica, as are `resources`
    resources: Mapping[str, float] = field(default_factory=dict)
    selector: Mapping[str, str] = field(default_factory=dict)
    max_per_node: int | None = None

    @classmethod
    def of_actor(cls, name: str, options: Json, copies: int = 1, max_per_node: int | None = None) -> "Demand":
        """From Serve's `ray_actor_options`."""
        resources = {"CPU": options.get("num_cpus"), "memory": options.get("memory")} | (options.get("resources") or {})
        if accelerator := options.get("accelerator_type"):
            resources[f"accelerator_type:{accelerator}"] = 0.001  # as Ray asks for it
        return cls(
            name=name,
            copies=copies,
            gpus=options.get("num_gpus") or 0,
            resources={resource: amount for resource, amount in resources.items() if amount},
            selector=options.get("label_selector") or {},
            max_per_node=max_per_node,
        )


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    can_grow: bool = True  # false where `lapstrake serve` or `serve run` started it on one machine
    managed: bool = False  # by KubeRay or an autoscaler, which bring the nodes that are waited for
    taken: Sequence[Demand] = ()  # by Serve's other applications
    twins: int = 1  # applications being built from the same `args`, whose builders cannot tell which is theirs

    @property
    def gpus(self) -> float:
        return sum(node.resources.get("GPU", 0) for node in self.nodes)


def read_nodes() -> list[Node]:
    return [Node(node["Resources"], node.get("Labels") or {}) for node in ray.nodes() if node["Alive"]]


def read_demands() -> list[Demand]:
    """The demands of every deployment in every Serve application."""
    return [_demand(each) for app in _applications().values() for each in app["deployments"].values()]


def read_cluster(args: Json | None, deployments: Collection[str]) -> Cluster:
    """The cluster as one builder sees it. `args` and the names of its `deployments` identify its own application."""
    if not ray.is_initialized():
        return Cluster(nodes=[])
    nodes = read_nodes()
    gcs = internal_kv_get_gcs_client()  # Ray Client has none
    can_grow = gcs is None or not is_ray_init_cluster(gcs)
    managed = "KUBERNETES_SERVICE_HOST" in os.environ or any(NODE_GROUP in node.labels for node in nodes)
    cluster = Cluster(nodes, can_grow=can_grow, managed=can_grow and managed)
    if can_grow and not cluster.gpus:
        return cluster  # nothing depends on the other applications

    apps = _applications()
    own = _being_built(apps, args)
    if own:
        if cluster.gpus:
            apps = _await_turn(own[0])
        others = list(apps.values())  # Serve lists no deployments for an application that it is building
        # `deployments` in a config override what the builder asks for, so it must then refuse nothing.
        overridden = any(_config(app).get("deployments") for app in own)
        cluster = replace(cluster, can_grow=can_grow or overridden, twins=max(1, len(_being_built(apps, args))))
    else:  # called from Python: the application's name is unknown, and it may replace any with like deployments
        others = [app for app in apps.values() if not _may_replace(app["deployments"], deployments)]
    return replace(cluster, taken=[demand for app in others for demand in _holdings(app)])


def read_actor_overrides(deployment: str, args: Json | None) -> Json:
    """The `ray_actor_options` that the config being built gives one of its deployments."""
    apps = _being_built(_applications(), args) if args is not None and ray.is_initialized() else []
    overrides = _config(apps[0]).get("deployments") or [] if apps else []
    return next((each.get("ray_actor_options") or {} for each in overrides if each["name"] == deployment), {})


def read_unstarted(service: str) -> list[tuple[Demand, str]]:
    """The deployments of a service, and of the shards that join it, that lack a replica.

    With each, the replicas that have no node yet, and what Serve says of it.
    """
    found = []
    for name, app in _applications().items():
        config = _config(app)
        is_spare = config.get("import_path", "").endswith("build_shard")
        if service != ((config.get("args") or {}).get("service", "lapstrake") if is_spare else name):
            continue
        for deployment in app["deployments"].values():
            if deployment["status"] != "HEALTHY":
                unplaced = [
                    each for each in deployment["replicas"] if each["state"] == "STARTING" and not each.get("node_id")
                ]
                found.append((replace(_demand(deployment), copies=len(unplaced)), deployment["message"]))
    return found


def _applications() -> dict[str, Json]:
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


def _config(app: Json) -> Json:
    return app.get("deployed_app_config") or {}


def _is_building(app: Json) -> bool:
    ours = IMPORT_PATH.fullmatch(_config(app).get("import_path", ""))
    return bool(ours) and app["status"] in ("NOT_STARTED", "DEPLOYING") and not app["deployments"]


def _being_built(apps: dict[str, Json], args: Json | None) -> list[Json]:
    return [app for app in apps.values() if _is_building(app) and _config(app).get("args") == args]


def _may_replace(theirs: Collection[str], ours: Collection[str]) -> bool:
    return set(theirs) == set(ours) or ("router" in theirs and "router" in ours)


def _turn(app: Json) -> tuple[bool, str]:
    """Services go first, then spares. Twins share a turn."""
    return _config(app)["import_path"].endswith("build_shard"), json.dumps(_config(app).get("args"), default=str)


def _await_turn(own: Json) -> dict[str, Json]:
    """The builders of one config run at once, and would all count on the same GPUs."""
    deadline = time.monotonic() + TURN_SECONDS
    while True:
        apps = _applications()
        earlier_is_building = any(_is_building(app) and _turn(app) < _turn(own) for app in apps.values())
        if not earlier_is_building or time.monotonic() > deadline:
            return apps
        time.sleep(0.5)


def _demand(deployment: Json) -> Demand:
    config = deployment["deployment_config"]
    return Demand.of_actor(
        deployment["name"],
        config["ray_actor_options"],
        copies=deployment["target_num_replicas"],
        max_per_node=config.get("max_replicas_per_node"),
    )


def _holdings(app: Json) -> Iterator[Demand]:
    """An application's demands, with each running replica tied to its node."""
    if app["status"] == "DELETING":
        return
    for deployment in app["deployments"].values():
        demand = _demand(deployment)
        node_ids = [replica["node_id"] for replica in deployment["replicas"] if replica["state"] == "RUNNING"]
        for node_id in node_ids[: demand.copies]:
            yield replace(demand, copies=1, selector={NODE_ID: node_id})
        if demand.copies > len(node_ids) and deployment["status"] != "DEPLOY_FAILED":
            yield replace(demand, copies=demand.copies - len(node_ids))
