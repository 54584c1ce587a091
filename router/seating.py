"""Decides which requests run, and on which route: the queue, admission and preemption."""

from bisect import insort
from collections.abc import Iterator

from router.balance import TYPICAL_ANSWER, Balancer
from router.peer import Peer
from router.request import Request
from router.routes import Route, chain_of, held_by_fewer
from router.tenancy import Prefix, Tenancy, cached_prefix, fits
from shards.messages import BLOCK, Span

LONE_STEP_TOKENS = 4  # a step of its own costs a request at least as much as this many prompt tokens


class Seating:
    def __init__(self, num_layers: int, caching: bool = True, move_hand_overs: bool = True) -> None:
        self.num_layers, self.caching = num_layers, caching
        self.balancer = Balancer(num_layers, move_hand_overs)
        self.peers: list[Peer] = []
        self.waiting: list[Request] = []  # by arrival
        self.running: dict[Request, Tenancy] = {}
        self.lanes: dict[Route, dict[Tenancy, None]] = {}  # the running, by route
        self.leaving: set[Tenancy] = set()  # closed, with parts in flight
        self._starved: dict[Tenancy, Peer] = {}  # waits for a block there, so newcomers must not take it
        self._coming: dict[bytes, Tenancy] = {}  # prompt blocks that are being computed
        self._follows: dict[Request, tuple[Tenancy, int]] = {}  # waits until that tenancy has computed so much
        self._full = False  # the queue's head did not fit, and nothing has been freed since

    def join(self, peer: Peer) -> None:
        self.peers.append(peer)
        self._full = False

    def remove(self, peer: Peer) -> None:
        self.peers.remove(peer)
        self.balancer.forget(peer)
        self._full = False

    @property
    def ready(self) -> list[Peer]:
        return [peer for peer in self.peers if not peer.draining]

    def missing(self, copies: int = 1) -> list[Span]:
        return held_by_fewer(copies, (peer.layers for peer in self.ready), self.num_layers)

    def _holders(self) -> Iterator[list[Peer]]:
        """The shards that hold each stretch of layers."""
        ready = self.ready
        edges = {0} | {edge for peer in ready for edge in (peer.layers.first, peer.layers.last + 1)}
        return ([peer for peer in ready if layer in peer.layers.layers] for layer in edges - {self.num_layers})

    def capacity(self) -> int:
        """The most positions that some route could hold; 0 while layers are missing."""
        return min(max((peer.positions for peer in peers), default=0) for peers in self._holders())

    def free_seats(self) -> int:
        return min(sum(peer.seats.available for peer in peers) for peers in self._holders())

    def on(self, peer: Peer) -> list[Tenancy]:
        return [tenancy for route, lane in self.lanes.items() if peer in chain_of(route) for tenancy in lane]

    def next_route(self) -> Route | None:
        """The route that a short new request would take."""
        load = self._load()
        routes, _ = self.balancer.propose(self.ready, load, 1, TYPICAL_ANSWER)
        return min(routes, key=lambda route: self.balancer.cost(route, load, 1, TYPICAL_ANSWER), default=None)

    def _load(self) -> dict[Route, int]:
        return {route: len(lane) for route, lane in self.lanes.items()}

    def enqueue(self, request: Request) -> None:
        insort(self.waiting, request, key=lambda other: other.order)
        if self.waiting[0] is request:
            self._full = False

    def admit(self) -> list[Tenancy]:
        """Seats waiting requests in order. One that must wait for memory is not overtaken."""
        if self._full or not self.waiting or not (capacity := self.capacity()):
            return []
        seated, opened = [], []
        for request in self.waiting:
            if request.most_positions > capacity or self._following(request):
                continue
            if (choice := self._choose(request)) is None:
                self._full = True
                break
            route, prefix = choice
            if prefix.stored < request.reusable_blocks and (leader := self._coming.get(request.digest(prefix.stored))):
                self._follows[request] = leader, (prefix.stored + 1) * BLOCK
                if self._following(request):
                    continue
            if route not in self.lanes and not prefix.usable:
                opened.append(route)
            seated.append(self._seat(request, route, prefix))
        if seated:
            self.waiting = [request for request in self.waiting if request not in self.running]
        if behind := self._left_behind(opened):
            for request in behind:
                request.regrouped = True
                self.leave(request)
                self.enqueue(request)
            return [tenancy for tenancy in seated if not tenancy.closed] + self.admit()
        return seated

    def _left_behind(self, opened: list[Route]) -> list[Request]:
        """Requests on a hand-over that has just moved, for which starting again costs less than steps of their own.

        Such is a burst's first request, which was seated as if it would stay alone.
        """
        latest = {chain_of(route): route for route in opened}
        return [
            request
            for route, lane in self.lanes.items()
            if latest.get(chain_of(route), route) != route
            for tenancy in lane
            if not ((request := tenancy.request).made or request.regrouped or request.private or tenancy.start)
            and tenancy.sent <= LONE_STEP_TOKENS * min(request.max_tokens, TYPICAL_ANSWER)
        ]

    def _following(self, request: Request) -> bool:
        """Requests with one prompt, as in a rollout group, compute it once."""
        if request in self._follows:
            leader, positions = self._follows[request]
            if not leader.closed and leader.computed < positions and not leader.request.strikes:
                return True
            del self._follows[request]
        return False

    def _choose(self, request: Request) -> tuple[Route, Prefix] | None:
        starving = set(self._starved.values())
        peers = [
            peer
            for peer in self.ready
            if peer.seats.available and peer.positions >= request.most_positions and peer not in starving
            if peer.states.available or not peer.states.size
        ]
        load, length = self._load(), len(request.tokens)
        new_tokens = min(TYPICAL_ANSWER, max(1, request.max_tokens - len(request.made)))
        best, recent = self.balancer.propose(peers, load, length, new_tokens)
        choices = [(route, cached_prefix(request, route)) for route in (*best, *recent)]
        # A shared system prompt alone must not keep an outdated hand-over alive.
        enough = max((prefix.usable for _, prefix in choices[: len(best)]), default=0) + length // (2 * BLOCK)
        choices = choices[: len(best)] + [
            choice for choice in choices[len(best) :] if choice[1].usable >= max(1, enough)
        ]
        choices.sort(key=lambda item: self.balancer.cost(item[0], load, length - item[1].usable * BLOCK, new_tokens))
        return next((choice for choice in choices if fits(request, *choice)), None)

    def _seat(self, request: Request, route: Route, prefix: Prefix) -> Tenancy:
        tenancy = self.running[request] = Tenancy(request, route, prefix, self.caching)
        if route not in self.lanes or route in self.balancer.recent:
            self.balancer.remember(route)
        self.lanes.setdefault(route, {})[tenancy] = None
        self.balancer.count(chain_of(route), self._load())
        if self.caching and not request.private:
            for index in range(prefix.stored, request.prompt_len // BLOCK):
                self._coming[request.digest(index)] = tenancy
        return tenancy

    def make_room(self, tenancy: Tenancy, positions: int) -> list[Request]:
        """Grows a tenancy, at the cost of the latest arrivals, itself included. Returns those that were preempted.

        It may stay short until a preempted request's step is back: see `starved`.
        """
        preempted = []
        self._starved.pop(tenancy, None)
        while not tenancy.closed and (peer := tenancy.grow(positions)):
            if any(peer in chain_of(other.route) for other in self.leaving):
                self._starved[tenancy] = peer
                break
            victim = max(self.on(peer), key=lambda other: other.request.order).request
            self.requeue(victim)
            preempted.append(victim)
        return preempted

    def starved(self, tenancy: Tenancy) -> bool:
        return tenancy in self._starved

    def requeue(self, request: Request) -> None:
        if request in self.running:
            self.leave(request)
            request.restarts += 1
            self.enqueue(request)

    def leave(self, request: Request) -> None:
        self._follows.pop(request, None)
        self._full = False
        if (tenancy := self.running.pop(request, None)) is None:
            self.waiting.remove(request)
            return
        tenancy.closed = True
        self._starved.pop(tenancy, None)
        del self.lanes[tenancy.route][tenancy]
        if not self.lanes[tenancy.route]:
            del self.lanes[tenancy.route]
        for index in range(tenancy.start // BLOCK, request.prompt_len // BLOCK):
            if self._coming.get(request.digest(index)) is tenancy:
                del self._coming[request.digest(index)]
        self.leaving.add(tenancy)
        self.sweep(tenancy)

    def sweep(self, tenancy: Tenancy) -> None:
        """Frees a closed tenancy's cache, unless a step could still write to it."""
        if tenancy in self.leaving and not tenancy.parts:
            self.leaving.remove(tenancy)
            tenancy.vacate()
            self._full = False

    def retry(self) -> None:
        """Something other than a departure may have made room: a state slot, or a newly shared prefix."""
        self._full = False

    def flush(self) -> None:
        for peer in self.peers:
            peer.blocks.flush()
            peer.states.flush()
