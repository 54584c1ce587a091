"""A running service, as a process that is connected to its Ray cluster sees it."""

from contextlib import suppress

import ray
from ray import serve
from ray.exceptions import RayError

from lapstrake.settings import Settings
from router.json_types import Json
from router.link.directory import ROUTER_NAMESPACE
from shards.protocol.errors import SetupError

ANSWER_SECONDS = 60


class RunningService:
    def __init__(self, name: str | None) -> None:
        """Without a name, the cluster's only one."""
        names = sorted({service for service, _ in list_routers()})
        if not names:
            raise SetupError("No Lapstrake service runs on this cluster: start one, and wait until it is ready.")
        if name not in names and (name or len(names) > 1):
            raise SetupError(f"The cluster's services are {', '.join(names)}: name one with --service.")
        self.name = name or names[0]

    def settings(self) -> Settings:
        """With the hub's commit pinned."""
        try:
            router = serve.get_deployment_handle("router", self.name)
            return router.pinned_settings.remote().result(timeout_s=ANSWER_SECONDS)
        except (RayError, TimeoutError):
            raise SetupError(
                f"The service {self.name} does not tell its settings: "
                "wait until it is ready, and install the same Lapstrake on both machines."
            ) from None

    def shards(self) -> list[Json] | None:
        """As in /v1/shards. None while no router leads."""
        for service, actor in list_routers():
            with suppress(ValueError, RayError):  # it has just died
                if service == self.name:
                    shards = ray.get(ray.get_actor(actor, ROUTER_NAMESPACE).shards.remote(), timeout=ANSWER_SECONDS)
                    if shards is not None:
                        return shards
        return None


def list_routers() -> list[tuple[str, str]]:
    """Each router's service, and its actor's name."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors if actor["namespace"] == ROUTER_NAMESPACE]
    return [(name.rpartition("/")[0], name) for name in names]
