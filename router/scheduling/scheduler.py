"""The one scheduler. Prefill, decode, preemption and recovery are all "compute what is not computed yet".

Plain Python: it hands out flights, and is told how they ended.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from router.errors import RequestError, context_exceeded
from router.scheduling.admission import Seating
from router.scheduling.allocation import Part
from router.scheduling.metrics import Metrics
from router.scheduling.quarantine import GUILTY, SUSPECT, Quarantine
from router.scheduling.request import Call, Finish, Request
from router.scheduling.routes import (
    Chain,
    Route,
    chain_of,
    is_connected,
    largest_cache,
    positions_of,
    spell,
    stages_of,
    tiles,
)
from router.scheduling.shard_state import Peer
from router.scheduling.steps import Flight, pack
from shards.errors import StaleStep, StepError
from shards.messages import NOT_FINITE, Output, Token

log = logging.getLogger("lapstrake")
SUPERSEDED_MESSAGE = "Another router has taken over the shards: send the request again."
NOT_FINITE_MESSAGE = "The model's output for this request is not finite: check its weights, or use a wider `dtype`."


class Scheduler:
    def __init__(
        self,
        seating: Seating,
        metrics: Metrics,
        max_queued: int = 1024,
        recovery_timeout: float = 120.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.seating, self.metrics, self.clock = seating, metrics, clock
        self.max_queued, self.recovery_timeout = max_queued, recovery_timeout
        self.flights: dict[Route, list[Flight]] = {}  # oldest first
        self.paused = False
        self.superseded = False  # by another router
        self.version = "default"  # of the weights
        self.last_step_id = 0
        self.quarantine = Quarantine(seating)
        self._absent: dict[str, tuple[Peer, float]] = {}  # by name: shards that may come back, and when they went
        self._ticked_at = clock()
        seating.on_preemption = metrics.preemptions.inc

    @property
    def requests(self) -> list[Request]:
        return [*self.seating.running, *self.seating.waiting]

    def capacity(self) -> int:
        """The most positions that a request can hope for, once lost shards are back; 0 while there is no route."""
        if not self.seating.capacity():
            return 0
        peers = self.seating.peers
        present = {peer.name for peer in peers}
        absent = [peer for name, (peer, _) in self._absent.items() if name not in present]
        return largest_cache([*peers, *absent], self.seating.num_layers, mended=True)

    def add(self, requests: list[Request]) -> None:
        """Takes all the requests of one call, or none."""
        self.demand_room(len(requests))
        call = Call(size=len(requests), turn=next(self.seating.orders))
        for request in requests:
            request.call = call
            request.order = next(self.seating.orders)
            request.arrived_at = self.clock()
            self.seating.enqueue(request)
        self.seating.retry()  # it may have a claim to another call's seats
        self._admit()

    def demand_room(self, count: int) -> None:
        if self.superseded:
            raise RequestError(SUPERSEDED_MESSAGE, status=503)
        seating, waiting = self.seating, len(self.seating.waiting)
        seats = 0 if self.paused else seating.free_seats()
        if (waiting or seating.running) and (
            waiting >= max(1, self.max_queued) or waiting + count > self.max_queued + seats
        ):
            self.metrics.rejections.inc()
            raise RequestError("The queue is full: try again shortly.", status=429)

    def end(self, request: Request, finish: Finish) -> None:
        if request.finish is None:
            request.finish = finish
            self.seating.leave(request)
            self.quarantine.clear(request)
            if request.reader:
                request.reader.close()
            self.metrics.finished(request, self.clock())
            request.notify()

    def fail(self, request: Request, error: RequestError) -> None:
        self.end(request, Finish("error", error=error))

    def schedule(self) -> list[Flight]:
        """The steps to send now."""
        if self.paused:
            return []
        self._admit()
        lanes, new = self.seating.lanes, []
        on_trial = self.quarantine.on_trial()
        on_chain = Counter[Chain]()
        for route, lane in lanes.items():
            on_chain[chain_of(route)] += len(lane)
        for route in list(lanes):
            # Shards on the same cores get one large batch: each batch reads nearly all the experts again.
            stages = stages_of(route)
            while route in lanes and self._has_room(route, stages):
                tenancies = self.quarantine.allowed(route, on_trial, self.flights)
                quota = -(-on_chain[chain_of(route)] // stages)
                if (flight := pack(route, tenancies, quota, self.seating.make_room, self.fail)) is None:
                    break
                new.append(self._launch(flight))
        return new

    def _has_room(self, route: Route, stages: int) -> bool:
        """A step for each stage. While none awaits a token, one more: the first stage then never waits for us."""
        flights = self.flights.get(route, ())
        return len(flights) < stages or (1 < stages == len(flights) and not any(each.draws for each in flights))

    def _admit(self) -> None:
        for tenancy in [] if self.paused else self.seating.admit():
            request = tenancy.request
            request.stranded_at = None
            if request.cached_tokens is None:
                request.cached_tokens = tenancy.start
                self.metrics.started(request, self.clock())

    def _launch(self, flight: Flight) -> Flight:
        earlier = self.flights.setdefault(flight.route, [])
        continued = {part.tenancy for part in flight.parts if len(part.tenancy.parts) > 1}
        flight.after = [other for other in earlier if continued and any(p.tenancy in continued for p in other.parts)]
        flight.live = tuple(other.id for flights in self.flights.values() for other in flights)
        self.last_step_id += 1
        flight.id = self.last_step_id
        flight.sent_at = flight.deadline_from = self.clock()
        earlier.append(flight)
        return flight

    def land(self, flight: Flight, outcome: Output | BaseException) -> list[Flight]:
        """Takes in a route's results in the order they were sent. Returns the flights that are no longer wanted."""
        if flight.outcome is not None:  # it was given up as lost, and has come back after all
            return []
        flight.outcome = outcome
        flights = [] if flight.dropped else self.flights[flight.route]
        while flights and (result := flights[0].outcome) is not None:
            if isinstance(result, BaseException):
                return self._failed(flights[0], result)
            if not tiles((hop.span for hop in result.hops), self.seating.num_layers):
                spans = spell(hop.span for hop in result.hops)
                return self._failed(flights[0], RuntimeError(f"The hops ran layers {spans}, not each layer once"))
            self._succeeded(flights.pop(0), result)
            if not flights:
                del self.flights[flight.route]
        return []

    def _succeeded(self, flight: Flight, output: Output) -> None:
        now, first = self.clock(), 0
        by_hop = [hop.experts for hop in output.hops if hop.experts is not None]
        rows = np.concatenate(by_hop, 1) if by_hop else None
        for part, drawn, scored in zip(flight.parts, output.drawn, output.scored):
            if not part.tenancy.closed and (drawn or scored) and NOT_FINITE in (each.id for each in drawn + scored):
                part.tenancy.withdraw()
                self.fail(part.tenancy.request, RequestError(NOT_FINITE_MESSAGE, status=500))
            if not part.tenancy.closed:
                part.tenancy.request.scored += scored
                self._advance(part, None if rows is None else rows[first : first + part.length], drawn, now)
            part.tenancy.settle(part)
            self.seating.sweep(part.tenancy)
            first += part.length
        for peer, _ in flight.route:
            peer.step_limit.succeeded(flight.tokens)
        self.seating.balancer.measure(flight.route, flight.tokens, sum(map(len, output.drawn)), output.hops)
        self.metrics.stepped(flight.route, output.hops, rows, flight.tokens, now - flight.sent_at)

    def _advance(self, part: Part, rows: np.ndarray | None, drawn: list[Token], now: float) -> None:
        request, finish, before = part.tenancy.request, None, len(part.tenancy.request.made)
        try:
            for token in drawn:
                if finish := request.append(token, self.version):
                    break
        except RequestError as error:
            finish = Finish("error", error=error)
        made = len(request.made) - before
        stands = part.length - part.drafts + max(0, made - 1)
        if rows is not None:
            request.rows.write(part.position, rows[:stands])
        part.tenancy.confirm(part, stands)
        if part.position + stands > request.reached:
            request.reached = part.position + stands
            self.quarantine.clear(request)
        if part.drafts and request.drafter:
            request.drafter.learn(part.drafts, len(drawn) - 1)
        if made:
            self.metrics.drew(request, made, part.drafts, now)
            request.token_at, request.interrupted_at = now, None
            if not before:  # its call has had a prompt computed, so the others' prompts come next
                request.call.turn = next(self.seating.orders)
            request.notify()
        if not finish and len(request.tokens) > positions_of(part.tenancy.route) and self._too_long(request):
            finish = Finish("length")
        if finish:
            self.end(request, finish)

    def _too_long(self, request: Request) -> bool:
        return 0 < self.capacity() < len(request.tokens)

    def _failed(self, flight: Flight, error: BaseException) -> list[Flight]:
        """A step failed, and its shards live. Its requests start over from their cached prefixes."""
        blamed = [part.tenancy.request for part in flight.parts if not part.tenancy.closed]
        dropped = self._drop([flight.route])
        shards = [peer for peer, span in flight.route if not isinstance(error, StepError) or span == error.span]
        out_of_memory = isinstance(error, StepError) and error.out_of_memory
        lost = isinstance(error, TimeoutError)  # perhaps too large for a slow link
        log.error("A step of %d tokens failed on %s: %s", flight.tokens, shards, error)
        if (out_of_memory or lost) and flight.tokens > 1:
            for peer in shards:
                peer.step_limit.shrink(flight.tokens, self.clock())
            if out_of_memory:
                return dropped
        if isinstance(error, StaleStep):  # the shard did not look at them
            blamed = [request for request in blamed if not self.quarantine.excuse(request)]
        kind = error.kind if isinstance(error, StepError) else type(error).__name__
        for request in blamed:
            if self.quarantine.strike(request, 1 if lost else SUSPECT, shards):
                for peer in (*request.failed_on, *shards) if out_of_memory or lost else ():
                    peer.step_limit.reset()  # it was the request, and not the size
                self._give_up(request, f"its step failed with {kind} when it ran alone")
        return dropped

    def _give_up(self, request: Request, cause: str) -> None:
        self.fail(request, RequestError(f"The request was given up: {cause}.", status=500))

    def _drop(self, routes: list[Route]) -> list[Flight]:
        """Their cache is free at once: a shard refuses a dropped step after any later one (see `Step.live`)."""
        dropped = [flight for route in routes for flight in self.flights.pop(route)]
        for flight in dropped:
            flight.dropped = True
            for part in flight.parts:
                if not part.tenancy.closed:
                    self.seating.requeue(part.tenancy.request)
                part.tenancy.settle(part)
                self.seating.sweep(part.tenancy)
        return dropped

    def lose(self, peer: Peer, blame: bool = True) -> list[Flight]:
        """A shard died, hangs or was taken away. Its requests go back to the queue, with all they have made."""
        if peer not in self.seating.peers:
            return []
        self.seating.remove(peer)
        self._absent[peer.name] = peer, self.clock()
        tenancies = self.seating.on(peer)
        blamed = [
            tenancy.request
            for tenancy in tenancies
            if blame and tenancy.parts and not (tenancy.recomputing and self.quarantine.excuse(tenancy.request))
        ]
        for tenancy in tenancies:
            self._move(tenancy.request)
        dropped = self._drop([route for route in self.flights if peer in chain_of(route)])
        for request in blamed:
            if self.quarantine.strike(request, 1):
                self._give_up(request, f"shards died {GUILTY} times in a row while computing it")
        return dropped

    def cut_link(self, sender: Peer, receiver: Peer) -> list[Flight]:
        """Activations do not get from one healthy shard to another. No route takes that link until it is mended."""
        sender.unreachable.add(receiver)
        for request, tenancy in list(self.seating.running.items()):
            if not is_connected(tenancy.route):
                self._move(request)
        return self._drop([route for route in self.flights if not is_connected(route)])

    def mend_link(self, sender: Peer, receiver: Peer) -> None:
        sender.unreachable.discard(receiver)
        self.seating.retry()

    def resign(self) -> list[Flight]:
        """Another router has taken the shards."""
        self.superseded = True
        dropped = [flight for peer in list(self.seating.peers) for flight in self.lose(peer, blame=False)]
        for request in self.requests:
            self.fail(request, RequestError(SUPERSEDED_MESSAGE, status=503))
        return dropped

    def _move(self, request: Request) -> None:
        self.seating.requeue(request)
        self.metrics.recoveries.inc()
        if request.interrupted_at is None:
            request.interrupted_at = self.clock()

    def tick(self) -> None:
        """All that follows from the clock, and from shards that drain."""
        now, seating = self.clock(), self.seating
        seating.balancer.age(seating.peers, now - self._ticked_at)
        self._ticked_at = now
        self._absent = {name: (peer, at) for name, (peer, at) in self._absent.items() if self._within_timeout(at)}
        seating.retry()
        capacity = seating.capacity()
        for peer in seating.peers:
            peer.step_limit.grow(now)
            for tenancy in seating.on(peer) if peer.draining and not self.paused else ():
                if len(tenancy.request.tokens) <= capacity:  # else it may still finish where it is
                    self._move(tenancy.request)
        for request in list(seating.waiting):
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
        if obstacle := self.seating.obstacle():
            error = RequestError(f"{obstacle}, after {self.recovery_timeout:g} s of waiting.", status=503)
        elif request.made:
            return Finish("length")
        else:
            detail = f"the prompt has {request.prompt_len} tokens: no route has more cache"
            error = context_exceeded(detail, self.seating.capacity(), "prompt")
        return Finish("error", error=error)
