"""Builds the Serve applications. It runs as a Ray task on any node, so it imports no torch and reads no weights."""

import logging
from dataclasses import replace
from functools import partial

from ray import serve

from lapstrake.ingress import FrontEnd
from lapstrake.model.pin import pin_model
from lapstrake.placement.cluster import Cluster, Demand, read_actor_overrides, read_cluster
from lapstrake.placement.front import place_front
from lapstrake.placement.gpu_shares import demand_of, most_replicas, place
from lapstrake.placement.packing import why_unplaceable, why_unsure
from lapstrake.placement.spans import likely_spans
from lapstrake.retries import UNLIMITED, until_downloaded
from lapstrake.router_replica import RouterReplica
from lapstrake.settings import Autoscaling, JoinSettings, ModelSettings, Settings, ShardSettings
from router.json_types import Json
from shards.actor.deployment import ShardReplica
from shards.actor.worker import Worker
from shards.protocol.errors import SetupError
from shards.protocol.timeouts import DRAIN_SECONDS, FINISH_SECONDS

log = logging.getLogger("ray.serve")
TRIES = {"max_constructor_retry_count": UNLIMITED}  # only Serve's limit for each replica then counts


def build(args: Json) -> serve.Application:
    """A whole service: the front ends, the router and the shards."""
    return assemble(Settings.read(args), args=args)


def build_shard(args: Json) -> serve.Application:
    """One more shard for a running service, as an application of its own, so that nothing else restarts."""
    settings, shards = until_downloaded(lambda: pin_model(JoinSettings.read(args)))
    placed = _place(settings, shards, [], args)
    return _bind_shards(settings, placed, service=settings.service, worker_class=Worker)[0]


def assemble(settings: Settings, worker_class: type[Worker] = Worker, args: Json | None = None) -> serve.Application:
    """`args` are the settings as the Serve config has them. They identify this application among Serve's others."""
    settings, shards = until_downloaded(partial(pin_model, settings))
    front = place_front(settings, shards, read_actor_overrides("router", args))
    placed = _place(settings, shards, [front.router.demand, front.api.demand], args)
    router = serve.deployment(RouterReplica).options(
        **front.router.options,
        **TRIES,
        user_config={},
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS + 5,
    )
    api = serve.deployment(serve.ingress()(FrontEnd)).options(
        **front.api.options,
        **TRIES,
        user_config={},
        max_ongoing_requests=1_000_000,  # the router keeps the queue
        health_check_period_s=1,
        health_check_timeout_s=300,  # the check waits behind all requests; the watchdog ends a stuck front end
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=FINISH_SECONDS,
        logging_config={"enable_access_log": False},
    )
    bound_shards = _bind_shards(settings, placed, service=None, worker_class=worker_class)
    return api.bind(settings, router.bind(settings, bound_shards))


def _place(
    settings: ModelSettings, shards: list[ShardSettings], front: list[Demand], args: Json | None
) -> list[tuple[ShardSettings, float]]:
    """Each shard with its share of a GPU. What cannot be placed is refused, unless the cluster can grow."""
    cluster = read_cluster(args, [demand.name for demand in front] + [str(shard.name) for shard in shards])
    shares = place(shards, cluster)
    demands = [demand_of(shard, gpus) for shard, (gpus, _) in zip(shards, shares)] + front
    if cluster.nodes:  # there are none when the application is built without Ray
        _require_room(demands * cluster.twins, cluster)

    placed = []
    for shard, demand, (gpus, why_cpu) in zip(shards, demands, shares):
        if gpus:
            log.info("The shard %s takes %g of a GPU.", shard.name, gpus)
        else:
            log.info("The shard %s runs on the CPU%s.", shard.name, why_cpu and f", since {why_cpu}")
        if why_cpu and cluster.managed and not cluster.gpus:
            log.warning(
                "The shard %s runs on the CPU for good: if GPU nodes join later, set `device: cuda`.", shard.name
            )
        if cluster.nodes and isinstance(shard.replicas, Autoscaling):
            others = [other for other in demands if other is not demand]
            room = most_replicas(demand, shard.replicas.max, others, cluster)
            shard = _cap_replicas(shard, room, cluster.can_grow)
        placed.append((shard, gpus))
    return placed


def _require_room(demands: list[Demand], cluster: Cluster) -> None:
    if cause := why_unplaceable(demands, cluster.taken, cluster.nodes):
        if not cluster.can_grow:
            raise SetupError(cause)
        log.warning("The service waits for more nodes. %s", cause)
    elif doubt := why_unsure(demands, cluster.taken, cluster.nodes):
        log.warning("%s", doubt)


def _cap_replicas(shard: ShardSettings, room: int, can_grow: bool) -> ShardSettings:
    """Replicas that can never be placed would stay pending, and the application would never again be `RUNNING`."""
    assert isinstance(shard.replicas, Autoscaling)
    if room == shard.replicas.max:
        return shard
    log.warning(
        "The shard %s has room for %d of its %d replicas%s: ask for less for each, as with a smaller `num_gpus`.",
        shard.name,
        room,
        shard.replicas.max,
        " until more nodes join" if can_grow else "",
    )
    if can_grow:
        return shard
    capped = shard.replicas.model_copy(update={"max": room})
    return shard.model_copy(update={"replicas": capped})


def _bind_shards(
    settings: ModelSettings, placed: list[tuple[ShardSettings, float]], service: str | None, worker_class: type[Worker]
) -> list[serve.Application]:
    bound = []
    for shard, share in placed:
        actor = shard.actor_options() | {"num_gpus": share}
        if shard.accelerator_type:
            actor["accelerator_type"] = shard.accelerator_type
        options = _scaling(shard.replicas)
        if shard.max_replicas_per_node:
            options["max_replicas_per_node"] = shard.max_replicas_per_node
        deployment = serve.deployment(ShardReplica).options(
            name=shard.name,
            ray_actor_options=actor,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=DRAIN_SECONDS + 5,
            **TRIES,
            **options,
        )
        shard_options = settings.options(shard, device="cuda" if share else "cpu", gpu_share=share or 1.0)
        if share:
            hand_overs_move = not isinstance(settings, Settings) or settings.move_hand_overs
            spans = likely_spans(shard.layers, [each.layers for each, _ in placed], hand_overs_move)
            shard_options = replace(shard_options, spans=spans)
        bound.append(deployment.bind(shard_options, service, settings.settings_digest, worker_class))
    return bound


def _scaling(replicas: int | Autoscaling) -> Json:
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
        "policy": {"policy_function": "shards.actor.deployment:scale_by_demand"},
    }
    return {"autoscaling_config": config}
