"""Sends the scheduler's steps to the workers, and brings their results back."""

import asyncio
import contextvars
import logging
import pickle
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayTaskError

from router.cluster.probes import Findings, examine, link_works
from router.scheduling.deadlines import Deadlines
from router.scheduling.request import Finish, Request
from router.scheduling.routes import chain_of
from router.scheduling.scheduler import Scheduler
from router.scheduling.shard_state import Peer
from router.scheduling.steps import Flight
from shards.errors import StaleStep, StepError
from shards.links import Links, Parcel

log = logging.getLogger("lapstrake")
TICK_SECONDS = 0.25
LINK_RETRY_SECONDS = 2.0
LINKED_TOKENS = 32  # the most in a step that takes the links: its activations should fit in a socket's buffer


class Engine:
    def __init__(self, scheduler: Scheduler, hang_timeout: float) -> None:
        self.scheduler, self.hang_timeout = scheduler, hang_timeout
        self.deadlines = Deadlines(scheduler, hang_timeout)
        self.epoch = ""  # the fleet chooses it, once no other router uses the workers
        self.loop = asyncio.get_running_loop()
        self.failure: BaseException | None = None  # a fault of our own: Serve then restarts the router
        self.links = Links(self._arrived, self._broken)
        self._linked: dict[int, Flight] = {}  # on their way over the links, by id
        self._tasks: set[asyncio.Task] = set()
        self._woken = False
        self.spawn(self._tick())

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task:
        """In a fresh context, or Serve would cancel it along with the HTTP request that happened to start it."""
        task = self.loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def shielded(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Runs to its end even if the caller is cancelled. Its errors are the caller's."""
        task = self.loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    def _ended(self, task: asyncio.Task) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        log.error("The router failed", exc_info=error)
        self.failure = error

    def close(self) -> None:
        self.links.close()
        for task in self._tasks:
            task.cancel()

    def add(self, requests: list[Request]) -> None:
        self.scheduler.add(requests)
        self.wake()

    def abort(self, requests: list[Request]) -> None:
        for request in requests:
            self.scheduler.end(request, Finish("abort"))
        self.wake()

    def lose(self, peer: Peer, blame: bool = True) -> None:
        self._cancel(self.scheduler.lose(peer, blame))
        self.wake()

    def resign(self) -> None:
        self._cancel(self.scheduler.resign())
        self._crash(RuntimeError("Another router has taken over the shards"))

    async def settled(self) -> None:
        while self.scheduler.flights:
            await asyncio.sleep(0.005)

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            self.loop.call_soon(self._pump, context=contextvars.Context())

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.scheduler.tick()
            for flight in self.deadlines.overdue():
                self.spawn(self._look_for(flight))
            self.wake()

    def _pump(self, flight: Flight | None = None, outcome: Any = None) -> None:
        """The next step leaves before any client is written to."""
        self._woken = False
        try:
            if flight:
                flight.handles.clear()
                self._cancel(self.scheduler.land(flight, outcome))
            for new in self.scheduler.schedule():
                self._send(new)
        except Exception as error:
            self._crash(error)

    def _send(self, flight: Flight) -> None:
        steps = [pickle.dumps(step, -1) for step in flight.steps(self.epoch, time.time())]
        addresses = [peer.address for peer, _ in flight.route]
        if (
            flight.tokens <= LINKED_TOKENS
            and all(each in self.links.open for each in addresses)
            and flight.stands_alone
        ):
            self._linked[flight.id] = flight
            self.links.send(addresses[0], Parcel(flight.id, list(zip(addresses, steps)), self.links.address))
        else:
            self._call(flight, steps)
        flight.after, flight.chunks = [], []

    def _call(self, flight: Flight, steps: list[bytes]) -> None:
        """All hops at once. Each gets the previous one's object ref, which the router never fetches."""
        previous = None
        for index, ((peer, _), step) in enumerate(zip(flight.route, steps)):
            after = [earlier.handles[index] for earlier in flight.after if earlier.handles]
            previous = peer.worker.step.remote(step, previous, *after)
            flight.handles.append(previous)
        flight.handles[-1].future().add_done_callback(partial(self._returned, flight))

    def _arrived(self, parcel: Parcel) -> None:
        if flight := self._linked.pop(parcel.id, None):
            if isinstance(parcel.outcome, bytes):
                self._pump(flight, pickle.loads(parcel.outcome))
            elif parcel.outcome:
                self.spawn(self._diagnose(flight, parcel.outcome))

    def _broken(self, address: str) -> None:
        """A worker's end of a link closes when it dies, and the steps that it held go with it."""
        for flight in list(self._linked.values()):
            if any(peer.address == address for peer, _ in flight.route):
                self._arrived(Parcel(flight.id, [], "", ConnectionError("A link to a shard closed")))

    def _returned(self, flight: Flight, future: Any) -> None:
        """On one of Ray's threads."""
        with suppress(RuntimeError):  # the loop has closed
            if (error := future.exception()) is None:
                output = pickle.loads(future.result())
                self.loop.call_soon_threadsafe(self._pump, flight, output, context=contextvars.Context())
            else:
                self.loop.call_soon_threadsafe(lambda: self.spawn(self._diagnose(flight, error)))

    async def _diagnose(self, flight: Flight, error: BaseException) -> None:
        """An error looks the same at the end of a chain whichever hop it came from, so ask each if it lives."""
        cause = cause_of(error)
        if not flight.dropped:
            await self._examine(flight, test_links=not isinstance(cause, StepError | StaleStep))
        self._pump(flight, cause)

    async def _look_for(self, flight: Flight) -> None:
        """For a step past its deadline."""
        findings = await self._examine(flight, test_links=True)
        if flight.dropped or flight.outcome is not None:
            return
        if not self.deadlines.extend(flight, (pulse.oldest_recent_step for pulse in findings.pulses.values())):
            self._cancel(self.scheduler.land(flight, TimeoutError("It is overdue, and no shard is working on it")))
            self.wake()

    async def _examine(self, flight: Flight, test_links: bool) -> Findings:
        """Takes the shards and links of a step's route out of service where they have failed."""
        chain = chain_of(flight.route)
        findings = await examine(chain, self.hang_timeout, test_links)
        for peer in chain:
            if peer not in findings.pulses:
                self.lose(peer)
            elif findings.pulses[peer].epoch != self.epoch:  # another router has attached it
                self.lose(peer, blame=False)
        for sender, receiver in findings.broken_links:
            if self._both_serve(sender, receiver) and receiver not in sender.unreachable:
                log.warning("The link from %s to %s is broken", sender, receiver)
                self._cancel(self.scheduler.cut_link(sender, receiver))
                self.spawn(self._retry_link(sender, receiver))
                self.wake()
        return findings

    def _both_serve(self, sender: Peer, receiver: Peer) -> bool:
        return sender in self.scheduler.seating.peers and receiver in self.scheduler.seating.peers

    async def _retry_link(self, sender: Peer, receiver: Peer) -> None:
        while self._both_serve(sender, receiver):
            await asyncio.sleep(LINK_RETRY_SECONDS)
            if await link_works(sender, receiver, self.hang_timeout):
                log.info("The link from %s to %s works again", sender, receiver)
                self.scheduler.mend_link(sender, receiver)
                return self.wake()

    def _cancel(self, flights: list[Flight]) -> None:
        for flight in flights:
            self._linked.pop(flight.id, None)
            for handle in flight.handles:
                ray.cancel(handle, recursive=False)
            flight.handles.clear()


def cause_of(error: BaseException) -> BaseException:
    while isinstance(error, RayTaskError):
        error = error.cause
    return error
