"""The one scheduler. Prefill, decode, preemption and recovery are all "compute what is not computed yet".

Plain Python: it hands out flights, and is told how they ended.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from itertools import count

import numpy as np

from router.errors import RequestError
from router.flights import Flight, pack
from router.metrics import Metrics
from router.peer import Peer
from router.request import Finish, Request
from router.routes import Chain, Route, chain_of, spell, stages_of, tiles
from router.seating import Seating
from router.tenancy import Part, Tenancy
from shards.messages import Output, Token

log = logging.getLogger("lapstrake")
SUSPECT, GUILTY = 2, 4  # strikes at which a request must run alone, and at which it fails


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
        self.version = "default"  # of the weights
        self._suspects: set[Request] = set()
        self._orders, self._ids, self._ticked_at = count(), count(1), clock()

    @property
    def requests(self) -> list[Request]:
        return [*self.seating.running, *self.seating.waiting]

    def capacity(self) -> int:
        """The most positions that a request can hope for; 0 while that is not known."""
        return self.seating.capacity()

    def add(self, requests: list[Request]) -> None:
        """Takes all of them or none."""
        self.demand_room(len(requests))
        for request in requests:
            request.order, request.arrived_at = next(self._orders), self.clock()
            self.seating.enqueue(request)
        self._admit()

    def demand_room(self, count: int) -> None:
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
            self._suspects.discard(request)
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
        alone = min((each for each in self._suspects if each in self.seating.running), key=_order, default=None)
        suspect = self.seating.running[alone] if alone else None
        on_chain = Counter[Chain]()
        for route, lane in lanes.items():
            on_chain[chain_of(route)] += len(lane)
        for route in list(lanes):
            # Shards on the same cores get one large batch: each batch reads nearly all the experts again.
            stages = stages_of(route)
            while route in lanes and self._has_room(route, stages):
                tenancies = self._allowed(route, suspect) if self._suspects else list(lanes[route])
                quota = -(-on_chain[chain_of(route)] // stages)
                if (flight := pack(route, tenancies, quota, self._make_room, self.fail)) is None:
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

    def _allowed(self, route: Route, suspect: Tenancy | None) -> list[Tenancy]:
        """One suspect at a time has its shards to itself, so that the next failure is known to be its own."""
        if suspect and not set(chain_of(route)).isdisjoint(chain_of(suspect.route)):
            busy = {peer for other in self.flights for peer in chain_of(other)}
            return [suspect] if route == suspect.route and busy.isdisjoint(chain_of(route)) else []
        return [tenancy for tenancy in self.seating.lanes[route] if tenancy.request not in self._suspects]

    def _make_room(self, tenancy: Tenancy, positions: int) -> bool:
        if preempted := self.seating.make_room(tenancy, positions):
            self.metrics.preemptions.inc(len(preempted))
        return not tenancy.closed and not self.seating.starved(tenancy)

    def _launch(self, flight: Flight) -> Flight:
        earlier = self.flights.setdefault(flight.route, [])
        continued = {part.tenancy for part in flight.parts if len(part.tenancy.parts) > 1}
        flight.after = [other for other in earlier if continued and any(p.tenancy in continued for p in other.parts)]
        flight.live = tuple(other.id for flights in self.flights.values() for other in flights)
        flight.id, flight.sent_at = next(self._ids), self.clock()
        earlier.append(flight)
        return flight

    def land(self, flight: Flight, outcome: Output | BaseException) -> list[Flight]:
        """Takes in a route's results in the order they were sent. Returns the flights that are no longer wanted."""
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
            if not part.tenancy.closed:
                part.tenancy.request.scored += scored
                self._advance(part, None if rows is None else rows[first : first + part.length], drawn, now)
            part.tenancy.settle(part)
            self.seating.sweep(part.tenancy)
            first += part.length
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
            request.reached, request.strikes = part.position + stands, 0
            self._suspects.discard(request)
        if part.drafts and request.drafter:
            request.drafter.learn(part.drafts, len(drawn) - 1)
        if made:
            self.metrics.drew(request, made, part.drafts, now)
            request.token_at, request.interrupted_at = now, None
            request.notify()
        if finish:
            self.end(request, finish)

    def _failed(self, flight: Flight, error: BaseException) -> list[Flight]:
        """A step raised, and its shards live. Its requests start over from their cached prefixes."""
        blamed = [part.tenancy.request for part in flight.parts if not part.tenancy.closed]
        dropped = self._drop([flight.route])
        if isinstance(error, MemoryError) and flight.tokens > 1:
            log.warning("A step of %d tokens ran out of memory, so steps on its route are halved", flight.tokens)
            for peer in chain_of(flight.route):
                peer.step_tokens = min(peer.step_tokens, flight.tokens // 2)
            return dropped
        log.error("A step on %s failed: %s", chain_of(flight.route), error)
        for request in blamed:
            self._strike(request, SUSPECT, f"its step failed with {type(error).__name__} when it ran alone")
        return dropped

    def _strike(self, request: Request, strikes: int, cause: str) -> None:
        request.strikes = min(request.strikes + strikes, GUILTY if request in self._suspects else SUSPECT)
        if request.strikes >= GUILTY:
            self.fail(request, RequestError(f"The request was given up: {cause}.", status=500))
        elif request.strikes >= SUSPECT:
            self._suspects.add(request)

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

    def lose(self, peer: Peer) -> list[Flight]:
        """A shard died or hangs. Its requests go back to the queue, with all they have made."""
        if peer not in self.seating.peers:
            return []
        self.seating.remove(peer)
        tenancies = self.seating.on(peer)
        in_flight = [tenancy.request for tenancy in tenancies if tenancy.parts]
        for tenancy in tenancies:
            self._move(tenancy.request)
        dropped = self._drop([route for route in self.flights if peer in chain_of(route)])
        for request in in_flight:
            self._strike(request, 1, f"shards died {GUILTY} times in a row while computing it")
        return dropped

    def _move(self, request: Request) -> None:
        self.seating.requeue(request)
        self.metrics.recoveries.inc()
        if request.interrupted_at is None:
            request.interrupted_at = self.clock()

    def tick(self) -> None:
        """Hands over from draining shards, and gives up on requests that have had no route for too long."""
        now, seating = self.clock(), self.seating
        seating.balancer.age(seating.peers, now - self._ticked_at)
        self._ticked_at, capacity = now, seating.capacity()
        seating.retry()
        for peer in seating.peers:
            for tenancy in seating.on(peer) if peer.draining and not self.paused else ():
                if tenancy.request.most_positions <= capacity:  # else it may still finish where it is
                    self._move(tenancy.request)
        for request in list(seating.waiting):
            if request.most_positions <= capacity:
                request.stranded_at = None
            elif request.stranded_at is None:
                request.stranded_at = now
            elif now - request.stranded_at >= self.recovery_timeout:
                missing = seating.missing()
                cause = f"No shard holds layers {spell(missing)}" if missing else "No route has cache for the request"
                self.fail(request, RequestError(f"{cause}, after {self.recovery_timeout:g} s of waiting.", status=503))


def _order(request: Request) -> int:
    return request.order
