"""Places the router and the front ends. Unless `api` says where, front ends go where the router may."""

from typing import NamedTuple

from lapstrake.placement.cluster import Demand
from lapstrake.settings import ReplicatedPlacement, Settings, ShardSettings, api_name
from router.json_types import Json

API_ENVIRONMENT = {
    # By default Serve runs user code on a second event loop, which costs each token two more hand-offs between threads.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",  # it would say that torch is missing
}
# A front end follows the router's custom resources by taking a sliver of each. The router leaves room for a hundred,
# so a config that gives it all of a node's still fits.
SLIVER = 0.0001  # the least that Ray counts
ROOM = 100 * SLIVER


class Deployment(NamedTuple):
    options: Json  # Serve's
    demand: Demand


class Front(NamedTuple):
    router: Deployment
    api: Deployment


def place_front(settings: Settings, shards: list[ShardSettings], router_overrides: Json) -> Front:
    """`router_overrides` are the `ray_actor_options` that the config's `deployments` give the router."""
    router = settings.router.actor_options()
    api = settings.api.actor_options()
    if settings.api.resources is None and settings.api.label_selector is None:
        if selector := (router_overrides or router).get("label_selector"):
            api["label_selector"] = selector
        shared = {name: amount for name, amount in router.get("resources", {}).items() if amount >= 2 * SLIVER}
        if shared and not router_overrides:
            api["resources"] = dict.fromkeys(shared, SLIVER)
            router["resources"] |= {name: round(max(amount - ROOM, amount / 2), 4) for name, amount in shared.items()}
    environment = router_overrides.get("runtime_env") or {}
    api["runtime_env"] = environment | {"env_vars": environment.get("env_vars", {}) | API_ENVIRONMENT}

    return Front(_deployment("router", settings.router, router), _deployment(api_name(shards), settings.api, api))


def _deployment(name: str, placement: ReplicatedPlacement, actor_options: Json) -> Deployment:
    options = {"name": name, "num_replicas": placement.replicas, "ray_actor_options": actor_options}
    if placement.max_replicas_per_node:
        options["max_replicas_per_node"] = placement.max_replicas_per_node
    return Deployment(
        options, Demand.of_actor(name, actor_options, placement.replicas, placement.max_replicas_per_node)
    )
