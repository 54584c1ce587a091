"""The router's main loop: schedule, run, take the results. It also finds out why a step failed or is overdue."""

import asyncio
import logging
from collections import deque
from functools import partial

from router.cluster.front_ends import FrontEnds
from router.cluster.probes import Findings, examine, link_works
from router.cluster.store_transfers import StoreTransfers
from router.cluster.workers import Outcome, Transport
from router.scheduling.deadlines import Deadlines
from router.scheduling.request import Finish, Request
from router.scheduling.routes import chain_of
from router.scheduling.scheduler import Scheduler
from router.scheduling.shard_state import ShardState
from router.scheduling.steps import PendingStep
from router.tasks import Tasks
from shards.protocol.errors import StaleStep, StepError

log = logging.getLogger("lapstrake")
TICK_SECONDS = 0.25
LINK_RETRY_SECONDS = 2.0
LEAST_MASK_SECONDS = 0.002
MOST_MASK_SECONDS = 0.05


class StepLoop:
    def __init__(self, scheduler: Scheduler, transport: Transport, front_ends: FrontEnds, tasks: Tasks) -> None:
        self.scheduler = scheduler
        self.transport = transport
        self.front_ends = front_ends
        self.tasks = tasks
        self.epoch = ""  # the membership chooses it, once no other router uses the workers
        self._deadlines = Deadlines(scheduler, hang_timeout=0.0)  # the engine sets it
        self._store = StoreTransfers(scheduler, tasks, lose=self.lose, wake=self.wake)
        self._results: deque[tuple[PendingStep, Outcome]] = deque()
        self._news = asyncio.Event()
        tasks.spawn(self._run())
        tasks.spawn(self._tick())

    @property
    def hang_timeout(self) -> float:
        return self._deadlines.hang_timeout

    @hang_timeout.setter
    def hang_timeout(self, seconds: float) -> None:
        self._deadlines.hang_timeout = seconds

    async def _run(self) -> None:
        """The next step leaves before the front ends hear of the last, unless it needs their grammar masks."""
        while True:
            await self._news.wait()
            self._news.clear()
            if self._results:
                trip_seconds = self.scheduler.clock() - self._results[0][0].sent_at
                while self._results:
                    step, outcome = self._results.popleft()
                    self._cancel(self.scheduler.on_result(step, outcome))
                await self.front_ends.await_masks(min(MOST_MASK_SECONDS, max(LEAST_MASK_SECONDS, trip_seconds)))
            for step in self.scheduler.schedule():
                self.transport.send(step, self.epoch, partial(self._on_outcome, step))
                step.forget_inputs()
            self._store.start()
            self.front_ends.publish()

    def wake(self) -> None:
        """Follows each change to the scheduler from outside the loop: requests may have ended, or may now run."""
        self._news.set()

    def abort(self, requests: list[Request]) -> None:
        for request in requests:
            self.scheduler.end(request, Finish("abort"))
        self.wake()

    async def settled(self) -> None:
        """Returns when no step is in flight."""
        while self.scheduler.pending:
            await asyncio.sleep(0.005)

    def lose(self, shard: ShardState, blame: bool = True) -> None:
        self._cancel(self.scheduler.lose(shard, blame))
        self.wake()

    def resign(self) -> None:
        """Its links close, and the front ends take their requests to the other router."""
        self.tasks.fail(RuntimeError("Another router has taken over the shards"))

    def _cancel(self, steps: list[PendingStep]) -> None:
        for step in steps:
            self.transport.cancel(step)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.scheduler.tick()
            self.front_ends.tick(TICK_SECONDS, self.hang_timeout)
            for step in self._deadlines.overdue():
                self.tasks.spawn(self._look_for(step))
            self.wake()

    def _on_outcome(self, step: PendingStep, outcome: Outcome) -> None:
        step.has_returned = True
        if isinstance(outcome, BaseException):
            self.tasks.spawn(self._diagnose(step, outcome))
        else:
            self._put(step, outcome)

    def _put(self, step: PendingStep, outcome: Outcome) -> None:
        self._results.append((step, outcome))
        self.wake()

    async def _diagnose(self, step: PendingStep, error: BaseException) -> None:
        """A death looks the same at the end of a route whichever hop it was, so each is asked whether it lives."""
        if not step.dropped:
            await self._examine(step, test_links=not isinstance(error, StepError | StaleStep))
        self._put(step, error)

    async def _look_for(self, step: PendingStep) -> None:
        """For a step past its deadline."""
        findings = await self._examine(step, test_links=True)
        if step.dropped or step.outcome is not None:
            return
        if not self._deadlines.extend(
            step, (heartbeat.oldest_recent_step for heartbeat in findings.heartbeats.values())
        ):
            self._put(step, TimeoutError("It is overdue, and no shard is working on it"))

    async def _examine(self, step: PendingStep, test_links: bool) -> Findings:
        """Takes the shards and links of a step's route out of service where they have failed."""
        chain = chain_of(step.route)
        findings = await examine(chain, self.hang_timeout, test_links)
        for shard in chain:
            if shard not in findings.heartbeats:
                self.lose(shard)
            elif findings.heartbeats[shard].epoch != self.epoch:  # another router has attached it
                self.lose(shard, blame=False)
        for sender, receiver in findings.broken_links:
            if self._both_serve(sender, receiver) and receiver not in sender.unreachable:
                log.warning("The link from %s to %s is broken", sender, receiver)
                self._cancel(self.scheduler.cut_link(sender, receiver))
                self.tasks.spawn(self._retry_link(sender, receiver))
                self.wake()
        return findings

    def _both_serve(self, sender: ShardState, receiver: ShardState) -> bool:
        serving = self.scheduler.admission.shards
        return sender in serving and receiver in serving

    async def _retry_link(self, sender: ShardState, receiver: ShardState) -> None:
        while self._both_serve(sender, receiver):
            await asyncio.sleep(LINK_RETRY_SECONDS)
            if await link_works(sender, receiver, self.hang_timeout):
                log.info("The link from %s to %s works again", sender, receiver)
                self.scheduler.mend_link(sender, receiver)
                return self.wake()
