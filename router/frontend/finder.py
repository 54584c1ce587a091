"""Finds the router that leads among a service's Ray actors, or asks one to, and opens a link to it."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorDiedError, RayError

from router.link.directory import ROUTER_NAMESPACE, Keys, RouterInfo
from router.link.links import Link, QueuedLink, SocketLink
from router.model_info import ModelInfo
from router.tasks import Tasks
from shards.protocol.timeouts import wait_for_ticks

ROUND_SECONDS = 0.05
IDLE_ROUND_SECONDS = 1.0  # once the search has taken QUICK_ROUNDS
QUICK_ROUNDS = 200
OPEN_SECONDS = 5.0


class RouterFinder:
    def __init__(self, service: str, model: ModelInfo, model_digest: str, node_id: str, local_links: bool) -> None:
        self.keys = Keys()  # those of the latest router that has answered
        self.has_keys = asyncio.Event()
        self._service = service
        self._model = model
        self._model_digest = model_digest
        self._node_id = node_id
        self._local_links = local_links
        self._actors: dict[str, ActorHandle] = {}  # by name
        self._questions: dict[str, asyncio.Future[RouterInfo]] = {}  # a router that starts or hangs holds up no round
        self._leader = ""  # the name and the epoch of the router that was last linked
        self._epoch = ""
        self._dead_epoch = ""
        self._tasks = Tasks()

    async def connect(self) -> Link:
        self._questions.clear()
        rounds = 0
        while True:
            answers = await self._ask_around()
            if answers:
                # Where none leads, every front end asks the first by name.
                name, info = max(sorted(answers.items()), key=lambda answer: answer[1].epoch)
                self.keys = info.keys
                self.has_keys.set()
                if not info.epoch:
                    self._actors[name].lead.remote(self._model, self._dead_epoch)
                elif link := await self._open(self._actors[name], info):
                    self._leader = name
                    self._epoch = info.epoch
                    return link
            rounds += 1
            await asyncio.sleep(ROUND_SECONDS if rounds < QUICK_ROUNDS else IDLE_ROUND_SECONDS)

    async def _ask_around(self) -> dict[str, RouterInfo]:
        """The routers of this model that have answered since the last round."""
        with suppress(ValueError, RayError, TimeoutError):  # one has just died, or Ray's control store is away
            self._actors = await asyncio.to_thread(self._look_up)
        if self._leader not in self._actors:
            self._dead_epoch = self._epoch
        self._questions = {
            name: self._questions.get(name) or _quietly(actor.describe.remote()) for name, actor in self._actors.items()
        }
        if self._questions:
            await asyncio.wait(self._questions.values(), timeout=ROUND_SECONDS)
        answers = {}
        for name, question in list(self._questions.items()):
            if not question.done():
                continue
            del self._questions[name]
            error = question.exception()
            if isinstance(error, ActorDiedError) and name == self._leader:
                self._dead_epoch = self._epoch
            if not error and question.result().model_digest == self._model_digest:
                answers[name] = question.result()
        return answers

    def _look_up(self) -> dict[str, ActorHandle]:
        actors = ray.util.list_named_actors(all_namespaces=True)
        names = [actor["name"] for actor in actors if actor["namespace"] == ROUTER_NAMESPACE]
        return {
            name: self._actors.get(name) or ray.get_actor(name, ROUTER_NAMESPACE)
            for name in names
            if name.rpartition("/")[0] == self._service
        }

    async def _open(self, actor: ActorHandle, info: RouterInfo) -> Link | None:
        with suppress(RayError, TimeoutError):
            is_local = self._local_links and info.process.node_id == self._node_id
            if is_local and (link := await _open_socket_link(actor)):
                return link
            if name := await wait_for_ticks(actor.open_queued_link.remote(), OPEN_SECONDS):
                queued = QueuedLink()
                self._tasks.spawn(_deliver(actor, name, queued))
                self._tasks.spawn(_collect(actor, name, queued))
                return queued
        return None


def _quietly(answer: Awaitable[RouterInfo]) -> asyncio.Future[RouterInfo]:
    """A future whose error is not logged if nobody reads it."""
    future = asyncio.ensure_future(answer)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


async def _open_socket_link(actor: ActorHandle) -> SocketLink | None:
    link = SocketLink()
    is_open = False
    try:
        address = await wait_for_ticks(actor.open_socket_link.remote(await link.listen()), OPEN_SECONDS)
        is_open = bool(address) and await link.connect(address)
        return link if is_open else None
    finally:
        if not is_open:
            link.close()


async def _deliver(actor: ActorHandle, name: str, link: QueuedLink) -> None:
    """One call at a time, since an async actor keeps no order. The last has no messages, and closes the other end."""
    with suppress(RayError):
        while messages := await link.outbox.take():
            await actor.deliver.remote(name, messages)
        actor.deliver.remote(name, [])
    link.close()


async def _collect(actor: ActorHandle, name: str, link: QueuedLink) -> None:
    with suppress(RayError):
        while not link.inbox.is_closed and (messages := await actor.collect.remote(name)):
            for message in messages:
                link.inbox.put(message)
    link.close()
