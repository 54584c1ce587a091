"""Builds the Serve applications. It runs as a Ray task on any node, so it imports no torch and reads no weights."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import ray
from ray import serve

from lapstrake.ingress import Router
from lapstrake.settings import Autoscaling, JoinSettings, ModelSettings, Settings, ShardSettings
from shards.checkpoint.config import count_layers
from shards.checkpoint.source import Source
from shards.replica import DRAIN_SECONDS, ShardReplica
from shards.worker import Worker

log = logging.getLogger("ray.serve")
# Tokens cross the router's event loop twice less when Serve does not keep a second one beside it.
ROUTER_ENVIRONMENT = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "TOKENIZERS_PARALLELISM": "false"}


def build(args: dict[str, Any]) -> serve.Application:
    """A whole service: the router and its shards."""
    return assemble(Settings.read(args))


def build_shard(args: dict[str, Any]) -> serve.Application:
    """One more shard for a running service, as an application of its own, so that nothing else restarts."""
    settings, shards = _resolve(JoinSettings.read(args))
    return _bind_shards(settings, shards, settings.service, settings.recipe, Worker)[0]


def assemble(settings: Settings, worker_class: type[Worker] = Worker) -> serve.Application:
    settings, shards = _resolve(settings)
    router = serve.deployment(serve.ingress()(Router)).options(
        name="router",
        max_ongoing_requests=1_000_000,  # the router keeps its own queue
        ray_actor_options=settings.router.actor_options() | {"runtime_env": {"env_vars": ROUTER_ENVIRONMENT}},
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
    )
    return router.bind(settings, _bind_shards(settings, shards, None, settings.recipe, worker_class))


def _resolve(settings: Any) -> tuple[Any, list[ShardSettings]]:
    """Pins what could change under a shard that restarts later: the hub's commit, and a relative path."""
    source = Source(settings.model, settings.revision)
    pinned = {"revision": source.revision} if source.on_hub else {"model": str(source.folder.absolute())}
    if isinstance(settings, Settings):
        pinned["served_model_name"] = settings.served_model_name or settings.model
    return settings.model_copy(update=pinned), settings.named_shards(count_layers(source))


def gpu_shares(shards: Sequence[ShardSettings], gpus: float) -> list[float]:
    """Each shard's part of a GPU; 0 is the CPU. Shards that outnumber the GPUs share them evenly."""
    wanting = [shard for shard in shards if shard.device == "cuda" or (shard.device == "auto" and gpus)]
    left = gpus - sum((shard.num_gpus or 0) * shard.least_replicas for shard in shards)
    count = sum(shard.least_replicas for shard in wanting if not shard.num_gpus)
    share = math.floor(1e4 / math.ceil(count / max(1, math.floor(left)))) / 1e4 if count and gpus else 1.0
    return [shard.num_gpus or (share if shard in wanting else 0.0) for shard in shards]


def _bind_shards(
    settings: ModelSettings, shards: list[ShardSettings], service: str | None, recipe: str, worker_class: type[Worker]
) -> list[serve.Application]:
    gpus, bound = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0, []
    for shard, share in zip(shards, gpu_shares(shards, gpus)):
        log.info("The shard %s runs on %s", shard.name, f"{share:g} of a GPU" if share else "the CPU")
        actor = shard.actor_options() | {"num_gpus": share}
        if shard.accelerator_type:
            actor["accelerator_type"] = shard.accelerator_type
        options = _scaling(shard.replicas)
        if shard.max_replicas_per_node:
            options["max_replicas_per_node"] = shard.max_replicas_per_node
        deployment = serve.deployment(ShardReplica).options(
            name=shard.name, ray_actor_options=actor, health_check_period_s=2, graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=DRAIN_SECONDS + 5, **options,
        )  # fmt: skip
        resolved = settings.options(shard, "cuda" if share else "cpu", share or 1.0)
        bound.append(deployment.bind(resolved, service, recipe, worker_class))
    return bound


def _scaling(replicas: int | Autoscaling) -> dict[str, Any]:
    if isinstance(replicas, int):
        return {"num_replicas": replicas}
    config = {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        "target_ongoing_requests": replicas.target_requests,
        "upscale_delay_s": replicas.upscale_delay_s,
        "downscale_delay_s": replicas.downscale_delay_s,
        "look_back_period_s": 5,
        "metrics_interval_s": 1,
        "policy": {"policy_function": "shards.replica:scale_by_demand"},
    }
    return {"autoscaling_config": config}
