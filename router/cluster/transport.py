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
from router.scheduling.routes import Route
from router.scheduling.steps import PendingStep
from shards.protocol.envelope import Envelope, decode, encode
from shards.protocol.feedback import feedback_of
from shards.protocol.messages import Output
from shards.protocol.sockets import LocalSockets

MAX_SOCKET_TOKENS = 32  # of a step with prompts: larger activations go through Ray's object store


@dataclass(eq=False)
class InFlight:
    step_id: int
    route: Route
    messages: list[bytes]  # each hop's pickled `Step`
    addresses: list[str]  # each hop's address, for a step that takes sockets
    after: list[int]  # as `PendingStep` has these three
    leads: bool
    leader: "InFlight | None"
    deliver: Callable[[Outcome], None]
    refs: list[ray.ObjectRef] = field(default_factory=list)  # each hop's result, for a step sent by actor calls
    feedback_ref: ray.ObjectRef | None = None  # for its follower
    has_left: bool = False
    output: Output | None = None  # once it is back


class RayTransport:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._node_id = ray.get_runtime_context().get_node_id()
        self._sockets = LocalSockets(self._on_envelope, self._on_disconnect)
        self._in_flight: dict[int, InFlight] = {}  # by step id
        self._held: list[InFlight] = []  # those of them that have not left yet, oldest first

    async def listen(self) -> None:
        """Until this is called, every step takes actor calls."""
        await self._sockets.listen()

    async def connect(self, node_id: str, address: str) -> bool:
        return node_id == self._node_id and await self._sockets.connect(address)

    def close(self) -> None:
        self._sockets.close()

    def send(self, step: PendingStep, epoch: str, deliver: Callable[[Outcome], None]) -> None:
        addresses = [hop.shard.address for hop in step.route]
        is_local = all(map(self._sockets.is_connected, addresses))
        passes_prompts = len(step.route) > 1 and step.tokens > max(MAX_SOCKET_TOKENS, step.num_samples)
        # Sockets and actor calls can overtake each other, so only a step with no ordering dependency takes sockets.
        takes_sockets = is_local and step.is_independent and not passes_prompts
        in_flight = self._in_flight[step.id] = InFlight(
            step_id=step.id,
            route=step.route,
            # Ray passes bytes much faster than objects. msgpack cannot hold a seed of over 64 bits.
            messages=[pickle.dumps(message, pickle.HIGHEST_PROTOCOL) for message in step.messages(epoch, time.time())],
            addresses=addresses if takes_sockets else [],
            after=[other.id for other in step.after],
            leads=step.leads,
            leader=self._in_flight[step.leader.id] if step.leader else None,
            deliver=deliver,
        )
        if self._must_wait(in_flight):
            self._held.append(in_flight)
        else:
            self._submit(in_flight)

    def cancel(self, step: PendingStep) -> None:
        if in_flight := self._in_flight.pop(step.id, None):
            self._held = [other for other in self._held if other is not in_flight]
            for ref in in_flight.refs:
                ray.cancel(ref, recursive=False)

    def _must_wait(self, step: InFlight) -> bool:
        """Samples cannot pass between a socket and an actor call: where the way changes, the router passes them."""
        leader = step.leader
        if leader and not leader.output and not (leader.has_left and bool(leader.addresses) == bool(step.addresses)):
            return True
        return any(other.step_id in step.after for other in self._held)

    def _submit_held(self) -> None:
        for step in list(self._held):
            if not self._must_wait(step):
                self._held.remove(step)
                self._submit(step)

    def _submit(self, step: InFlight) -> None:
        leader = step.leader
        feedback = pickle.dumps(feedback_of(leader.output)) if leader and leader.output else None
        if step.addresses:
            self._send_envelope(step, feedback, follows=leader.step_id if leader and not feedback else 0)
        else:
            self._call_actors(step, feedback or (leader.feedback_ref if leader else None))
        step.has_left = True
        step.leader = None  # or a chain of followers would keep all its steps alive

    def _send_envelope(self, step: InFlight, feedback: bytes | None, follows: int) -> None:
        hops = list(zip(step.addresses, step.messages))
        envelope = Envelope(
            step.step_id, hops, reply_to=self._sockets.address, output=feedback, follows=follows, leads=step.leads
        )
        address = step.addresses[-1 if follows else 0]
        if self._sockets.is_connected(address):  # else it has closed while the step was held, which fails the step
            self._sockets.send(address, encode(envelope))

    def _call_actors(self, step: InFlight, previous: bytes | ray.ObjectRef | None) -> None:
        """Submits all hops at once. Each gets the previous one's object ref, which the router never fetches."""
        earlier = [self._in_flight[step_id].refs for step_id in step.after if step_id in self._in_flight]
        for index, (hop, message) in enumerate(zip(step.route, step.messages)):
            actor = hop.shard.worker.actor
            after = [refs[index] for refs in earlier if refs]
            if step.leads and hop is step.route[-1]:
                previous, step.feedback_ref = actor.leading_step.remote(message, previous, *after)
            else:
                previous = actor.step.remote(message, previous, *after)
            step.refs.append(previous)
        step.refs[-1].future().add_done_callback(partial(self._on_future, step.step_id))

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
            if in_flight in self._held:
                self._held.remove(in_flight)
            if not isinstance(outcome, BaseException):  # after a failure its followers stay here, and are cancelled
                in_flight.output = outcome
                self._submit_held()
            in_flight.deliver(outcome)
