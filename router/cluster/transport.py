"""Carries a step along its route: by actor calls and object refs, or by local sockets where that is quicker."""

import asyncio
import contextvars
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import ray

from router.cluster.ray_workers import cause_of
from router.cluster.workers import Outcome
from router.scheduling.steps import PendingStep
from shards.protocol.envelope import Envelope, decode, encode
from shards.protocol.sockets import LocalSockets

MAX_SOCKET_TOKENS = 32  # larger activations go through Ray's object store


@dataclass
class InFlight:
    deliver: Callable[[Outcome], None]
    refs: list[ray.ObjectRef] = field(default_factory=list)  # each hop's result, for a step sent by actor calls
    addresses: list[str] = field(default_factory=list)  # each hop's address, for a step sent by sockets


class RayTransport:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._node_id = ray.get_runtime_context().get_node_id()
        self._sockets = LocalSockets(self._on_envelope, self._on_disconnect)
        self._in_flight: dict[int, InFlight] = {}  # by step id

    async def listen(self) -> None:
        """Until this is called, every step takes actor calls."""
        await self._sockets.listen()

    async def connect(self, node_id: str, address: str) -> bool:
        return node_id == self._node_id and await self._sockets.connect(address)

    def close(self) -> None:
        self._sockets.close()

    def send(self, step: PendingStep, epoch: str, deliver: Callable[[Outcome], None]) -> None:
        # Serialised here, since Ray passes bytes much faster than objects. msgpack cannot hold a seed of over 64 bits.
        messages = [pickle.dumps(message, pickle.HIGHEST_PROTOCOL) for message in step.messages(epoch, time.time())]
        addresses = [hop.shard.address for hop in step.route]
        is_local = all(map(self._sockets.is_connected, addresses))
        # Sockets and actor calls can overtake each other, so only a step with no ordering dependency takes sockets.
        if is_local and step.tokens <= MAX_SOCKET_TOKENS and step.is_independent:
            self._in_flight[step.id] = InFlight(deliver, addresses=addresses)
            envelope = Envelope(step.id, hops=list(zip(addresses, messages)), reply_to=self._sockets.address)
            self._sockets.send(addresses[0], encode(envelope))
        else:
            refs = self._call_actors(step, messages)
            self._in_flight[step.id] = InFlight(deliver, refs=refs)
            refs[-1].future().add_done_callback(partial(self._on_future, step.id))

    def cancel(self, step: PendingStep) -> None:
        if in_flight := self._in_flight.pop(step.id, None):
            for ref in in_flight.refs:
                ray.cancel(ref, recursive=False)

    def _call_actors(self, step: PendingStep, messages: list[bytes]) -> list[ray.ObjectRef]:
        """Submits all hops at once. Each gets the previous one's object ref, which the router never fetches."""
        earlier = [self._in_flight[other.id].refs for other in step.after if other.id in self._in_flight]
        refs: list[ray.ObjectRef] = []
        for index, (hop, message) in enumerate(zip(step.route, messages)):
            previous = refs[-1] if refs else None
            after = [others[index] for others in earlier if others]
            refs.append(hop.shard.worker.actor.step.remote(message, previous, *after))
        return refs

    def _on_future(self, step_id: int, future: Future[bytes]) -> None:
        """On one of Ray's threads."""
        error = future.exception()
        outcome = cause_of(error) if error else pickle.loads(future.result())
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._deliver, step_id, outcome, context=contextvars.Context())

    def _on_envelope(self, message: bytes) -> None:
        envelope = decode(message)
        outcome = envelope.error or envelope.output
        assert outcome
        self._deliver(envelope.step_id, pickle.loads(outcome))

    def _on_disconnect(self, address: str) -> None:
        """A worker's socket closes when it dies, and the steps that it held go with it."""
        for step_id, in_flight in list(self._in_flight.items()):
            if address in in_flight.addresses:
                self._deliver(step_id, ConnectionError("A socket to a shard closed"))

    def _deliver(self, step_id: int, outcome: Outcome) -> None:
        if in_flight := self._in_flight.pop(step_id, None):
            in_flight.deliver(outcome)
