"""A shard's Serve replica. It holds the Ray resources, and owns and watches one worker on its own node."""

import asyncio
import logging
import math
import os
import signal
import time
import uuid
from contextlib import suppress
from dataclasses import replace

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError
from ray.serve.config import AutoscalingContext
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shards.actor.transfer.calls import CONCURRENCY_GROUPS
from shards.actor.worker import LOAD_TIMEOUTS, Worker
from shards.protocol.errors import SetupError
from shards.protocol.heartbeat import Heartbeat
from shards.protocol.messages import NAMESPACE
from shards.protocol.options import ShardOptions
from shards.protocol.timeouts import DRAIN_SECONDS, wait_for_ticks
from shards.runtime.gpus import GpuUnfit

log = logging.getLogger("ray.serve")
WATCH_SECONDS = 1.0
NOTICE_SECONDS = 2.5  # for the router to hear of a drain, and say what runs here


class ShardReplica:
    worker: ActorHandle  # set by `_spawn`

    async def __init__(  # type: ignore[misc]
        self, options: ShardOptions, service: str | None, settings_digest: str, worker_class: type[Worker] = Worker
    ) -> None:
        self.options = options
        self.service = service or serve.get_replica_context().app_name
        self.settings_digest = settings_digest
        self.actor_class = ray.remote(concurrency_groups={"control": 1, "store": 2} | CONCURRENCY_GROUPS)(worker_class)
        self.heartbeat: Heartbeat | None = None
        self.watching: asyncio.Task[None] | None = None
        await self._spawn()
        self.watching = asyncio.create_task(self._watch())

    async def _spawn(self) -> None:
        self.heartbeat = None
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "") if self.options.device == "cuda" else ""
        self.worker = self.actor_class.options(
            name=f"{self.service}/{uuid.uuid4().hex}",
            namespace=NAMESPACE,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
            # In order, a call that waits for a hung shard would block every later call to this one.
            allow_out_of_order_execution=True,
            enable_task_events=False,
        ).remote(self.options, gpus, self.settings_digest)
        try:
            await self._load()
        except RayTaskError as error:
            self._kill()
            if isinstance(error.cause, GpuUnfit):  # a fresh worker, since this one claimed its cores for a GPU
                log.warning("The shard %s runs on the CPU, since %s.", self.options.name, error.cause)
                self.options = replace(self.options, device="cpu")
                return await self._spawn()
            if isinstance(error.cause, SetupError):
                raise SetupError(str(error.cause)) from None
            raise
        except TimeoutError:
            self._kill()
            raise SetupError(
                f"The shard {self.options.name} made no progress in loading for {self._load_timeout:g} s: "
                "check its volume, the hub and its GPU, or raise `hang_timeout_s`."
            ) from None

    @property
    def _hang_timeout(self) -> float:
        return (self.heartbeat and self.heartbeat.hang_timeout_s) or self.options.hang_timeout_s

    @property
    def _load_timeout(self) -> float:
        return LOAD_TIMEOUTS * self._hang_timeout

    async def _load(self) -> None:
        loading = asyncio.ensure_future(self.worker.load.remote())
        try:
            while not loading.done():
                await asyncio.wait([loading], timeout=WATCH_SECONDS)
                self.heartbeat = await wait_for_ticks(self.worker.ping.remote(), self._load_timeout)
                if self.heartbeat and self.heartbeat.stalled:
                    raise TimeoutError
            loading.result()
        finally:
            loading.cancel()

    def _kill(self) -> None:
        """By SIGKILL too: `ray.kill` is a request, which a stopped process never reads."""
        if self.heartbeat:
            with suppress(ProcessLookupError):
                os.kill(self.heartbeat.pid, signal.SIGKILL)
        ray.kill(self.worker)

    async def _watch(self) -> None:
        """Replaces a dead or hung worker. Serve's slower health check takes over only when no new worker can start."""
        while True:
            try:
                while not (self.heartbeat and self.heartbeat.stalled):
                    await asyncio.sleep(WATCH_SECONDS)
                    # Twice the router's hang timeout: a worker that wakes up meanwhile need not load again.
                    self.heartbeat = await wait_for_ticks(self.worker.ping.remote(), 2 * self._hang_timeout)
                raise TimeoutError
            except TimeoutError:
                log.error("The worker of %s hangs, so it is killed", self.options.name)
                self._kill()
            except RayError:
                log.error("The worker of %s died", self.options.name)
                ray.kill(self.worker)
            await self._spawn()

    async def check_health(self) -> None:
        if self.watching and self.watching.done():
            self.watching.result()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"demand": self.heartbeat.demand if self.heartbeat else 0.0}

    async def __del__(self) -> None:
        """Serve awaits this, and the worker stays callable meanwhile: time for the router to move its requests."""
        watching = getattr(self, "watching", None)  # the constructor may have failed
        if not watching:
            return
        watching.cancel()
        self.watching = None
        began = time.monotonic()
        with suppress(RayError, TimeoutError):
            while (waited := time.monotonic() - began) < DRAIN_SECONDS:
                heartbeat = await wait_for_ticks(self.worker.ping.remote(draining=True), self._hang_timeout)
                is_count_current = waited > NOTICE_SECONDS or not heartbeat.epoch
                if is_count_current and not heartbeat.running:
                    break
                await asyncio.sleep(0.1)
            if self.options.prefix_store:
                await wait_for_ticks(self.worker.flush_store.remote(), self._hang_timeout)


def scale_by_demand(context: AutoscalingContext) -> tuple[int, dict]:
    """Serve's autoscaling policy. The default policy counts calls to replicas, but steps go to the workers."""
    demand = sum((context.aggregated_metrics or {}).get("demand", {}).values())
    return math.ceil(demand / context.config.target_ongoing_requests), {}
