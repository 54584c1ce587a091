"""The Ray actor that holds the engine. It imports neither torch nor transformers, so it starts in a second or two.

It stands by until a front end asks it to lead, which front ends do only while they find no router that leads.
"""

import asyncio
import logging
import os
import time
import uuid
from dataclasses import dataclass, replace

import ray

from router.cluster.ray_workers import RayDirectory
from router.cluster.transport import RayTransport
from router.engine import Engine, EngineOptions
from router.garbage import settle_garbage_collector
from router.json_types import Json
from router.limits import Overrides
from router.link.directory import Keys, RouterInfo
from router.link.links import QueuedLink, SocketLink
from router.link.messages import Process
from router.model_info import ModelInfo

CANDIDACY_SECONDS = 3.0  # after the last request to lead, a router that has not got the shards stands by again


@dataclass(frozen=True)
class RouterOptions:
    service: str
    model_name: str
    model_digest: str
    local_links: bool
    engine: EngineOptions


class Router:
    def __init__(self, options: RouterOptions, overrides: Overrides) -> None:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("lapstrake").setLevel(logging.INFO)
        self._options = options
        self._overrides = overrides
        self._process = Process(os.getpid(), ray.get_runtime_context().get_node_id())
        self._keys = Keys.of_environment()
        self._engine: Engine | None = None
        self._asked_at = 0.0
        self._queued_links: dict[str, QueuedLink] = {}
        settle_garbage_collector()

    async def describe(self) -> RouterInfo:
        """It is also its replica's health check."""
        engine = self._engine
        if engine and (engine.failure or (not engine.epoch and time.monotonic() > self._asked_at + CANDIDACY_SECONDS)):
            engine.close()
            engine = self._engine = None
        return RouterInfo(
            process=self._process,
            model_digest=self._options.model_digest,
            epoch=engine.epoch if engine else "",
            keys=self._keys,
            num_requests=engine.status.num_running if engine else 0,
        )

    async def shards(self) -> list[Json] | None:
        """As in /v1/shards, for a machine that joins. None while it stands by."""
        return self._engine.status.shards() if self._engine and self._engine.epoch else None

    async def wait_forever(self) -> None:
        """Its caller hears of this actor's death at once."""
        await asyncio.Event().wait()

    async def configure(self, overrides: Overrides) -> None:
        self._overrides = overrides
        if self._engine:
            self._engine.configure("router", overrides)

    async def lead(self, model: ModelInfo, dead_epoch: str) -> None:
        """Takes the shards once no other router uses them. The router of `dead_epoch` is known to be gone."""
        options = self._options
        self._asked_at = time.monotonic()
        if self._engine is None:
            transport = RayTransport()
            model = replace(model, name=options.model_name)  # a front end that is stopping may have an older one
            self._engine = Engine(model, options.engine, RayDirectory(options.service), transport, self._process)
            self._engine.configure("router", self._overrides)
            if options.local_links:
                await transport.listen()
        self._engine.succeed(dead_epoch)

    async def open_socket_link(self, address: str) -> str | None:
        """Returns the address of this end, or None if that of the front end cannot be reached."""
        link = SocketLink()
        own_address = await link.listen()
        if await link.connect(address) and self._engine and not self._engine.failure:
            self._engine.accept(link)
            return own_address
        link.close()
        return None

    async def open_queued_link(self) -> str | None:
        """Returns the link's name for `deliver` and `collect`, or None while it does not lead."""
        if self._engine is None or self._engine.failure:
            return None
        self._queued_links = {name: link for name, link in self._queued_links.items() if not link.inbox.is_closed}
        name = uuid.uuid4().hex
        self._queued_links[name] = QueuedLink()
        self._engine.accept(self._queued_links[name])
        return name

    async def deliver(self, name: str, messages: list[bytes]) -> None:
        """No messages close the link."""
        if link := self._queued_links.get(name):
            for message in messages:
                link.inbox.put(message)
            if not messages:
                link.close()

    async def collect(self, name: str) -> list[bytes]:
        """A long poll. It returns no messages once the link is closed."""
        link = self._queued_links.get(name)
        return await link.outbox.take() if link else []
