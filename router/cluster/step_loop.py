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
from router.scheduling.shard_state import ShardState
from router.scheduling.steps import PendingStep
from shards.errors import StaleStep, StepError
from shards.links import Links, Parcel

log = logging.getLogger("lapstrake")
TICK_SECONDS = 0.25
LINK_RETRY_SECONDS = 2.0
LINKED_TOKENS = 32  # the most in a step that takes the links: its activations should fit in a socket's buffer


class StepLoop:
    def __init__(self, scheduler: Scheduler, hang_timeout: float) -> None:
        self.scheduler, self.hang_timeout = scheduler, hang_timeout
        self.deadlines = Deadlines(scheduler, hang_timeout)
        self.epoch = ""  # the fleet chooses it, once no other router uses the workers
        self.loop = asyncio.get_running_loop()
        self.failure: BaseException | None = None  # a fault of our own: Serve then restarts the router
        self.links = Links(self._arrived, self._broken)
        self._linked: dict[int, PendingStep] = {}  # on their way over the links, by id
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

    def lose(self, shard: ShardState, blame: bool = True) -> None:
        self._cancel(self.scheduler.lose(shard, blame))
        self.wake()

    def resign(self) -> None:
        self._cancel(self.scheduler.resign())
        self._crash(RuntimeError("Another router has taken over the shards"))

    async def settled(self) -> None:
        while self.scheduler.pending:
            await asyncio.sleep(0.005)

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            self.loop.call_soon(self._pump, context=contextvars.Context())

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.scheduler.tick()
            for step in self.deadlines.overdue():
                self.spawn(self._look_for(step))
            self.wake()

    def _pump(self, step: PendingStep | None = None, outcome: Any = None) -> None:
        """The next step leaves before any client is written to."""
        self._woken = False
        try:
            if step:
                step.handles.clear()
                self._cancel(self.scheduler.on_result(step, outcome))
            for new in self.scheduler.schedule():
                self._send(new)
        except Exception as error:
            self._crash(error)

    def _send(self, step: PendingStep) -> None:
        messages = [pickle.dumps(message, -1) for message in step.messages(self.epoch, time.time())]
        addresses = [shard.address for shard, _ in step.route]
        if step.tokens <= LINKED_TOKENS and all(each in self.links.open for each in addresses) and step.stands_alone:
            self._linked[step.id] = step
            self.links.send(addresses[0], Parcel(step.id, list(zip(addresses, messages)), self.links.address))
        else:
            self._call(step, messages)
        step.after, step.hop_chunks = [], []

    def _call(self, step: PendingStep, messages: list[bytes]) -> None:
        """All hops at once. Each gets the previous one's object ref, which the router never fetches."""
        previous = None
        for index, ((shard, _), message) in enumerate(zip(step.route, messages)):
            after = [earlier.handles[index] for earlier in step.after if earlier.handles]
            previous = shard.worker.step.remote(message, previous, *after)
            step.handles.append(previous)
        step.handles[-1].future().add_done_callback(partial(self._returned, step))

    def _arrived(self, parcel: Parcel) -> None:
        if step := self._linked.pop(parcel.id, None):
            if isinstance(parcel.outcome, bytes):
                self._pump(step, pickle.loads(parcel.outcome))
            elif parcel.outcome:
                self.spawn(self._diagnose(step, parcel.outcome))

    def _broken(self, address: str) -> None:
        """A worker's end of a link closes when it dies, and the steps that it held go with it."""
        for step in list(self._linked.values()):
            if any(shard.address == address for shard, _ in step.route):
                self._arrived(Parcel(step.id, [], "", ConnectionError("A link to a shard closed")))

    def _returned(self, step: PendingStep, future: Any) -> None:
        """On one of Ray's threads."""
        with suppress(RuntimeError):  # the loop has closed
            if (error := future.exception()) is None:
                output = pickle.loads(future.result())
                self.loop.call_soon_threadsafe(self._pump, step, output, context=contextvars.Context())
            else:
                self.loop.call_soon_threadsafe(lambda: self.spawn(self._diagnose(step, error)))

    async def _diagnose(self, step: PendingStep, error: BaseException) -> None:
        """An error looks the same at the end of a chain whichever hop it came from, so ask each if it lives."""
        cause = cause_of(error)
        if not step.dropped:
            await self._examine(step, test_links=not isinstance(cause, StepError | StaleStep))
        self._pump(step, cause)

    async def _look_for(self, step: PendingStep) -> None:
        """For a step past its deadline."""
        findings = await self._examine(step, test_links=True)
        if step.dropped or step.outcome is not None:
            return
        if not self.deadlines.extend(step, (pulse.oldest_recent_step for pulse in findings.pulses.values())):
            self._cancel(self.scheduler.on_result(step, TimeoutError("It is overdue, and no shard is working on it")))
            self.wake()

    async def _examine(self, step: PendingStep, test_links: bool) -> Findings:
        """Takes the shards and links of a step's route out of service where they have failed."""
        chain = chain_of(step.route)
        findings = await examine(chain, self.hang_timeout, test_links)
        for shard in chain:
            if shard not in findings.pulses:
                self.lose(shard)
            elif findings.pulses[shard].epoch != self.epoch:  # another router has attached it
                self.lose(shard, blame=False)
        for sender, receiver in findings.broken_links:
            if self._both_serve(sender, receiver) and receiver not in sender.unreachable:
                log.warning("The link from %s to %s is broken", sender, receiver)
                self._cancel(self.scheduler.cut_link(sender, receiver))
                self.spawn(self._retry_link(sender, receiver))
                self.wake()
        return findings

    def _both_serve(self, sender: ShardState, receiver: ShardState) -> bool:
        return sender in self.scheduler.admission.shards and receiver in self.scheduler.admission.shards

    async def _retry_link(self, sender: ShardState, receiver: ShardState) -> None:
        while self._both_serve(sender, receiver):
            await asyncio.sleep(LINK_RETRY_SECONDS)
            if await link_works(sender, receiver, self.hang_timeout):
                log.info("The link from %s to %s works again", sender, receiver)
                self.scheduler.mend_link(sender, receiver)
                return self.wake()

    def _cancel(self, pending: list[PendingStep]) -> None:
        for step in pending:
            self._linked.pop(step.id, None)
            for handle in step.handles:
                ray.cancel(handle, recursive=False)
            step.handles.clear()


def cause_of(error: BaseException) -> BaseException:
    while isinstance(error, RayTaskError):
        error = error.cause
    return error
