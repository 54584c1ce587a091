"""The one scheduler. Prefill, decode, preemption and recovery are all "compute what is not computed yet".

Plain Python on token ids: it hands out steps, and is told how they ended. Text and grammars are the front ends'.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np

from router.errors import RequestError, context_exceeded, queue_full
from router.history import Milestone
from router.scheduling.admission import Admission
from router.scheduling.allocation import ScheduledChunk
from router.scheduling.drafting import take_drafts
from router.scheduling.journal import Journal
from router.scheduling.lookahead import Mode, should_lead, sources_in
from router.scheduling.metrics import Metrics
from router.scheduling.quarantine import GUILTY, SUSPECT, Quarantine
from router.scheduling.request import CallShare, Finish, Request
from router.scheduling.routes import (
    Chain,
    Route,
    chain_of,
    format_spans,
    is_connected,
    largest_cache,
    runs_each_layer_once,
    stages_of,
)
from router.scheduling.shard_state import ShardState
from router.scheduling.steps import PendingStep, pack
from router.scheduling.store_planner import StorePlanner
from shards.protocol.errors import StaleStep, StepError
from shards.protocol.messages import NOT_FINITE, Output, Token, Weights

log = logging.getLogger("lapstrake")
NOT_FINITE_MESSAGE = "The model's output for this request is not finite: check its weights, or use a wider `dtype`."


class Scheduler:
    def __init__(
        self,
        admission: Admission,
        metrics: Metrics,
        max_queued: int = 1024,
        recovery_timeout: float = 120.0,
        clock: Callable[[], float] = time.monotonic,
        async_scheduling: Mode = False,
    ) -> None:
        self.admission = admission
        self.metrics = metrics
        self.clock = clock
        self.max_queued = max_queued
        self.recovery_timeout = recovery_timeout
        self.async_scheduling = async_scheduling
        self.pending: dict[Route, list[PendingStep]] = {}  # oldest first
        self.updated: dict[Request, None] = {}  # have new tokens or have ended; the request table empties it
        self.paused = False
        self.weights = Weights()
        self.last_step_id = 0
        self.quarantine = Quarantine(admission)
        self.store = StorePlanner(admission, metrics, clock)
        self._absent: dict[str, tuple[ShardState, float]] = {}  # by name: shards that may come back, and when they went
        self._ticked_at = clock()
        self.journal = Journal()
        admission.on_preemption = metrics.preemptions.inc
        admission.on_requeue = self.journal.note

    @property
    def requests(self) -> list[Request]:
        return [*self.admission.running, *self.admission.waiting]

    def capacity(self) -> int:
        """The most positions that a request can hope for, once lost shards are back; 0 while there is no route."""
        if not self.admission.capacity():
            return 0
        shards = self.admission.shards
        present = {shard.name for shard in shards}
        absent = [shard for name, (shard, _) in self._absent.items() if name not in present]
        return largest_cache([*shards, *absent], self.admission.num_layers, mended=True)

    def add(self, requests: list[Request]) -> None:
        """The requests of one call."""
        call = CallShare(size=len(requests), turn=next(self.admission.orders))
        for request in requests:
            request.call = call
            request.order = next(self.admission.orders)
            self.admission.enqueue(request)
        self.admission.retry()  # it may have a claim to another call's sequence slots
        self._admit()

    def has_room(self, count: int) -> bool:
        num_waiting = len(self.admission.waiting)
        if not (num_waiting or self.admission.running):  # then even a call above the limit is taken
            return True
        if num_waiting >= max(1, self.max_queued):
            return False
        excess = num_waiting + count - self.max_queued
        return excess <= 0 or (not self.paused and excess <= self.admission.free_seq_slots())

    def require_room(self, count: int) -> None:
        if not self.has_room(count):
            self.metrics.rejections.inc()
            raise queue_full()

    def end(self, request: Request, finish: Finish) -> None:
        if request.finish is None:
            request.finish = finish
            self.admission.leave(request)
            self.quarantine.clear(request)
            self.updated[request] = None

    def end_at(self, request: Request, num_output_tokens: int, finish: Finish) -> None:
        """As its front end saw it end. A stop string replaces any end at a later token."""
        self.end(request, finish)
        request.finish = finish
        request.truncate(num_output_tokens)

    def fail(self, request: Request, error: RequestError) -> None:
        self.end(request, Finish("error", error=error))

    def schedule(self) -> list[PendingStep]:
        """The steps to send now."""
        if self.paused:
            return []
        self._admit()
        running_by_route = self.admission.running_by_route
        new = []
        on_trial = self.quarantine.on_trial()
        on_chain = Counter[Chain]()
        for route, on_route in running_by_route.items():
            on_chain[chain_of(route)] += len(on_route)
        for route in list(running_by_route):
            # Shards on the same cores get one large batch: each batch reads nearly all the experts again.
            stages = stages_of(route)
            quota = math.ceil(on_chain[chain_of(route)] / stages)
            while route in running_by_route and self._has_room(route, stages):
                allocations = self.quarantine.allowed(route, on_trial, self.pending)
                step = pack(route, allocations, quota, self.admission.make_room, sources={})
                if step is None:
                    break
                new.append(self._launch(step))
            for leader in [step for step in self.pending.get(route, ()) if step.wants_follower]:
                if route in running_by_route and (sources := sources_in(leader)):
                    allocations = self.quarantine.allowed(route, on_trial, self.pending)
                    if step := pack(route, allocations, quota, self.admission.make_room, sources):
                        new.append(self._launch(step, leader))
        return new

    def _has_room(self, route: Route, stages: int) -> bool:
        """Pipeline parallelism: a micro-batch for each stage. Pure prefill gets one more, to keep the first busy."""
        pending = [step for step in self.pending.get(route, ()) if not step.leader]  # a follower takes no stage yet
        is_pure_prefill = not any(step.num_samples for step in pending)
        return len(pending) < (stages + 1 if stages > 1 and is_pure_prefill else stages)

    def _admit(self) -> None:
        if self.paused:
            return
        for allocation in self.admission.admit():
            request = allocation.request
            request.stranded_at = None
            self.journal.admitted(allocation)
            self.store.on_admission(allocation, is_first=request.cached_tokens is None)
            if request.cached_tokens is None:
                request.cached_tokens = allocation.start
                request.loaded_at = self.weights.loaded_at
                self.metrics.started(request, self.clock())

    def _launch(self, step: PendingStep, leader: PendingStep | None = None) -> PendingStep:
        earlier = self.pending.setdefault(step.route, [])
        continued = {chunk.allocation for chunk in step.chunks if len(chunk.allocation.chunks) > 1}
        step.after = [other for other in earlier if continued and any(c.allocation in continued for c in other.chunks)]
        if leader:
            leader.is_followed = True
            step.leader = leader
            self.metrics.steps_ahead.inc()
            step.after = [other for other in step.after if other is not leader]
        step.leads = should_lead(step, self.async_scheduling, self.admission.balancer)
        step.live = tuple(other.id for pending in self.pending.values() for other in pending)
        self.last_step_id += 1
        step.id = self.last_step_id
        step.sent_at = step.deadline_from = self.clock()
        earlier.append(step)
        return step

    def on_result(self, step: PendingStep, outcome: Output | BaseException) -> list[PendingStep]:
        """Takes in a route's results in the order they were sent. Returns the steps that are no longer wanted."""
        if step.outcome is not None:  # it was given up as lost, and has come back after all
            return []
        step.outcome = outcome
        step.has_returned = True
        pending = [] if step.dropped else self.pending[step.route]
        while pending and (result := pending[0].outcome) is not None:
            if isinstance(result, BaseException):
                return self._failed(pending[0], result)
            if not runs_each_layer_once((hop.span for hop in result.hops), self.admission.num_layers):
                spans = format_spans(hop.span for hop in result.hops)
                return self._failed(pending[0], RuntimeError(f"The hops ran layers {spans}, not each layer once"))
            self._succeeded(pending.pop(0), result)
            if not pending:
                del self.pending[step.route]
        return []

    def _succeeded(self, step: PendingStep, output: Output) -> None:
        now = self.clock()
        for follower in (other for other in self.pending[step.route] if other.leader is step):
            follower.leader = None
            follower.sent_at = follower.deadline_from = now  # it could not start sooner
        first = 0  # the chunk's first row
        by_hop = [hop.experts for hop in output.hops if hop.experts is not None]
        rows = np.concatenate(by_hop, 1) if by_hop else None  # [tokens, layers, top_k]
        all_finite = _is_finite(chain(*output.sampled, *output.prompt_logprobs))
        for chunk, sampled, prompt_logprobs in zip(step.chunks, output.sampled, output.prompt_logprobs):
            is_finite = all_finite or _is_finite(sampled + prompt_logprobs)
            if not chunk.allocation.closed and not is_finite:
                chunk.allocation.withdraw()
                self.fail(chunk.allocation.request, RequestError(NOT_FINITE_MESSAGE, status=500))
            if not chunk.allocation.closed:
                chunk.allocation.request.prompt_logprobs += prompt_logprobs
                self._advance(chunk, None if rows is None else rows[first : first + chunk.length], sampled, now)
            chunk.allocation.settle(chunk)
            self.admission.sweep(chunk.allocation)
            first += chunk.length
        take_drafts(step.route, step.chunks, output, now - step.sent_at)
        for shard, _ in step.route:
            shard.step_limit.succeeded(step.tokens)
        self.admission.balancer.measure(step.route, step.tokens, sum(map(len, output.sampled)), output.hops)
        self.metrics.stepped(step.route, output.hops, rows, step.tokens, now - step.sent_at)

    def _advance(self, chunk: ScheduledChunk, rows: np.ndarray | None, sampled: list[Token], now: float) -> None:
        request = chunk.allocation.request
        before = len(request.output_tokens)
        finish = None
        for token in sampled:
            finish = request.append(token, self.weights.version)
            if finish:
                break
        num_new = len(request.output_tokens) - before
        num_accepted = chunk.length - chunk.drafts + max(0, num_new - 1)
        if rows is not None:
            request.routed_experts.write(chunk.position, rows[:num_accepted])
        chunk.allocation.confirm(chunk, num_accepted)
        self.store.on_confirmed(chunk.allocation, chunk)
        if chunk.position + num_accepted > request.max_computed:
            request.max_computed = chunk.position + num_accepted
            self.quarantine.clear(request)
        if chunk.drafts:
            self.metrics.drafted.inc(chunk.drafts)
            self.metrics.accepted.inc(num_new - 1)
        if num_new:
            self.updated[request] = None
            if not chunk.allocation.has_sampled:
                chunk.allocation.has_sampled = True
                self.journal.sampled(request, now)
                if not before:  # its call has had a prompt computed, so the others' prompts come next
                    request.call.turn = next(self.admission.orders)
        if not finish and len(request.tokens) > chunk.allocation.max_positions and self._too_long(request):
            finish = Finish("length")
        if finish:
            self.end(request, finish)

    def _too_long(self, request: Request) -> bool:
        return 0 < self.capacity() < len(request.tokens)

    def _failed(self, step: PendingStep, error: BaseException) -> list[PendingStep]:
        """A step failed, and its shards live. Its requests start over from their cached prefixes."""
        blamed = [chunk.allocation.request for chunk in step.chunks if not chunk.allocation.closed]
        shards = [shard for shard, span in step.route if not isinstance(error, StepError) or span == error.span]
        kind = error.kind if isinstance(error, StepError) else type(error).__name__
        cause = self.journal.failure(f"A step failed with {kind} on {', '.join(shard.name for shard in shards)}.")
        dropped = self._drop([step.route], cause)
        out_of_memory = isinstance(error, StepError) and error.out_of_memory
        lost = isinstance(error, TimeoutError)  # perhaps too large for a slow link
        log.error("A step of %d tokens failed on %s: %s", step.tokens, shards, error)
        if (out_of_memory or lost) and step.tokens > 1:
            for shard in shards:
                shard.step_limit.shrink(step.tokens, self.clock())
            if out_of_memory:
                return dropped
        if isinstance(error, StaleStep):  # the shard did not look at them
            blamed = [request for request in blamed if not self.quarantine.excuse(request)]
        for request in blamed:
            if self.quarantine.strike(request, 1 if lost else SUSPECT, shards):
                for shard in (*request.failed_on, *shards) if out_of_memory or lost else ():
                    shard.step_limit.reset()  # it was the request, and not the size
                self._give_up(request, f"its step failed with {kind} when it ran alone")
        return dropped

    def _give_up(self, request: Request, cause: str) -> None:
        self.fail(request, RequestError(f"The request was given up: {cause}.", status=500))

    def _drop(self, routes: list[Route], cause: str) -> list[PendingStep]:
        """Their cache is free at once: a shard refuses a dropped step after any later one (see `Step.live`)."""
        dropped = [step for route in routes for step in self.pending.pop(route)]
        for step in dropped:
            step.dropped = True
            for chunk in step.chunks:
                if not chunk.allocation.closed:
                    self.admission.requeue(chunk.allocation.request, Milestone("interrupted", cause))
                chunk.allocation.settle(chunk)
                self.admission.sweep(chunk.allocation)
        return dropped

    def lose(self, shard: ShardState, blame: bool = True) -> list[PendingStep]:
        """A shard died, hangs or was taken away. Its requests go back to the queue, with all they have made."""
        if shard not in self.admission.shards:
            return []
        self.admission.remove(shard)
        self._absent[shard.name] = shard, self.clock()
        allocations = self.admission.on(shard)
        blamed = [
            allocation.request
            for allocation in allocations
            if blame
            and allocation.chunks
            and not (allocation.recomputing and self.quarantine.excuse(allocation.request))
        ]
        cause = self.journal.lost(shard, has_failed=blame)
        for allocation in allocations:
            self._move(allocation.request, cause)
        dropped = self._drop([route for route in self.pending if shard in chain_of(route)], cause)
        for request in blamed:
            if self.quarantine.strike(request, 1):
                self._give_up(request, f"shards died {GUILTY} times in a row while computing it")
        return dropped

    def cut_link(self, sender: ShardState, receiver: ShardState) -> list[PendingStep]:
        """Activations do not get from one healthy shard to another. No route takes that link until it is mended."""
        sender.unreachable.add(receiver)
        cause = self.journal.failure(f"The link from {sender.name} to {receiver.name} broke.")
        for request, allocation in list(self.admission.running.items()):
            if not is_connected(allocation.route):
                self._move(request, cause)
        return self._drop([route for route in self.pending if not is_connected(route)], cause)

    def mend_link(self, sender: ShardState, receiver: ShardState) -> None:
        sender.unreachable.discard(receiver)
        self.journal.recovery(f"The link from {sender.name} to {receiver.name} works again.")
        self.admission.retry()

    def _move(self, request: Request, cause: str) -> None:
        self.admission.requeue(request, Milestone("interrupted", cause))
        self.metrics.recoveries.inc()
        if request.interrupted_at is None:
            request.interrupted_at = self.clock()

    def tick(self) -> None:
        """All that follows from the clock, and from shards that drain."""
        now = self.clock()
        admission = self.admission
        admission.balancer.age(admission.shards, now - self._ticked_at)
        self._ticked_at = now
        self._absent = {name: (shard, at) for name, (shard, at) in self._absent.items() if self._within_timeout(at)}
        admission.retry()
        capacity = admission.capacity()
        for shard in admission.shards:
            shard.step_limit.grow(now)
            for allocation in admission.on(shard) if shard.draining and not self.paused else ():
                if len(allocation.request.tokens) <= capacity:  # else it may still finish where it is
                    self._move(allocation.request, f"The shard {shard.name} is stopping.")
        for request in list(admission.waiting):
            if len(request.tokens) <= capacity:
                request.stranded_at = None
            else:
                self._wait_for_route(request)

    def _within_timeout(self, since: float) -> bool:
        return self.clock() - since < self.recovery_timeout

    def _wait_for_route(self, request: Request) -> None:
        """No route holds it now. It waits for as long as one may come back."""
        if request.stranded_at is None:
            request.stranded_at = self.clock()
        elif not self._within_timeout(request.stranded_at) or self._too_long(request):
            self.end(request, self._without_route(request))

    def _without_route(self, request: Request) -> Finish:
        if obstacle := self.admission.obstacle():
            error = RequestError(f"{obstacle}, after {self.recovery_timeout:g} s of waiting.", status=503)
        elif request.output_tokens:
            return Finish("length")
        else:
            detail = f"the prompt has {request.prompt_len} tokens: no route has more cache"
            error = context_exceeded(detail, self.admission.capacity(), "prompt")
        return Finish("error", error=error)


def _is_finite(tokens: Iterable[Token]) -> bool:
    return NOT_FINITE not in [token.id for token in tokens]
