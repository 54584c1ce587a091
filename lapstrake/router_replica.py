"""The router's Serve replica. As a shard's does, it holds the Ray resources, and owns and watches one actor."""

import asyncio
import logging
import os
import signal
import time
import uuid
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lapstrake.settings import Settings
from lapstrake.user_config import read_overrides
from router.actor import Router, RouterOptions
from router.engine import EngineOptions
from router.json_types import JsonValue
from router.limits import Overrides
from router.link.directory import ROUTER_NAMESPACE, RouterInfo
from router.link.messages import LEAST_SILENCE_SECONDS
from shards.protocol.timeouts import DRAIN_SECONDS, wait_for_ticks

log = logging.getLogger("ray.serve")
WATCH_SECONDS = 1.0


class RouterReplica:
    actor: ActorHandle  # both are set by `_spawn`
    info: RouterInfo

    async def __init__(self, settings: Settings, shards: list[Any]) -> None:  # type: ignore[misc]
        """`shards` only makes them part of the application: the router finds their workers by name."""
        self.settings = settings
        self.overrides = Overrides()
        await self._spawn()
        self.watching: asyncio.Task[None] | None = asyncio.create_task(self._watch())

    async def reconfigure(self, user_config: JsonValue) -> None:
        self.overrides = read_overrides(user_config, "router", self.overrides)
        self.actor.configure.remote(self.overrides)

    async def pinned_settings(self) -> Settings:
        """For a machine that joins."""
        return self.settings

    async def _spawn(self) -> None:
        options = _router_options(self.settings, serve.get_replica_context().app_name)
        self.actor = (
            ray.remote(Router)
            .options(
                name=f"{options.service}/{uuid.uuid4().hex}",
                namespace=ROUTER_NAMESPACE,
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
                enable_task_events=False,
            )
            .remote(options, self.overrides)
        )
        self.info = await self.actor.describe.remote()

    async def _describe(self) -> RouterInfo:
        """Front ends give up on it after half this time. If it wakes up meanwhile, it keeps its prefix cache."""
        hang_timeout = self.overrides.values.get("hang_timeout_s", self.settings.hang_timeout_s)
        return await wait_for_ticks(self.actor.describe.remote(), 2 * max(hang_timeout, LEAST_SILENCE_SECONDS))

    async def _watch(self) -> None:
        """Replaces a dead or hung router. Serve's slower health check takes over only when no new one can start."""
        while True:
            death = asyncio.ensure_future(self.actor.wait_forever.remote())
            try:
                while True:
                    await asyncio.wait([death], timeout=WATCH_SECONDS)
                    self.info = await self._describe()
            except TimeoutError:
                log.error("The router hangs, so it is killed")
                with suppress(ProcessLookupError):
                    os.kill(self.info.process.pid, signal.SIGKILL)  # a stopped process never reads `ray.kill`
            except RayError:
                log.error("The router died")
            ray.kill(self.actor)
            await asyncio.gather(death, return_exceptions=True)
            await self._spawn()

    async def check_health(self) -> None:
        if self.watching and self.watching.done():
            self.watching.result()

    async def __del__(self) -> None:
        """Serve awaits this. Running requests get as long to finish as the shards give them, and then move."""
        watching = getattr(self, "watching", None)  # the constructor may have failed
        if not watching:
            return
        watching.cancel()
        self.watching = None
        deadline = time.monotonic() + DRAIN_SECONDS
        with suppress(RayError, TimeoutError):
            while time.monotonic() < deadline and (await self._describe()).num_requests:
                await asyncio.sleep(0.1)


def _router_options(settings: Settings, service: str) -> RouterOptions:
    engine = EngineOptions(
        settings_digest=settings.settings_digest,
        enable_prefix_caching=settings.enable_prefix_caching,
        move_hand_overs=settings.move_hand_overs,
        speculation=bool(settings.speculation),
        weight_folders=settings.weight_folders,
        weights_archive=settings.weights_archive,
        limits=settings.limits,
        async_scheduling=settings.async_scheduling,
        stream_interval_s=settings.stream_interval_s,
    )
    return RouterOptions(
        service=service,
        model_name=settings.served_model_name or settings.model,
        model_digest=settings.model_digest,
        local_links=settings.local_links,
        engine=engine,
    )
