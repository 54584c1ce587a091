"""Decides which requests run, and on which route: the queue, admission and preemption."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import count

from router.scheduling.allocation import Prefix, Tenancy, cached_prefix, fits
from router.scheduling.balancer import TYPICAL_ANSWER, Balancer
from router.scheduling.fairness import Shares
from router.scheduling.request import Call, Request
from router.scheduling.routes import Route, chain_of, held_by_fewer, largest_cache, positions_of, spell
from router.scheduling.shard_state import Peer
from shards.messages import BLOCK, Span

LONE_STEP_TOKENS = 4  # a step of its own costs a request at least as much as this many prompt tokens


class Seating:
    def __init__(self, num_layers: int, caching: bool = True, move_hand_overs: bool = True) -> None:
        self.num_layers, self.caching = num_layers, caching
        self.balancer = Balancer(num_layers, move_hand_overs)
        self.peers: list[Peer] = []
        self.on_preemption: Callable[[], None] = lambda: None
        self.waiting: list[Request] = []  # by `order`
        self.orders = count()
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
        for other in self.peers:
            other.unreachable.discard(peer)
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
        """The most positions that some route could hold; 0 while there is no route."""
        return largest_cache(self.ready, self.num_layers)

    def obstacle(self) -> str | None:
        """Why there is no route, as a sentence without its full stop."""
        if missing := self.missing():
            return f"No shard is ready with layers {spell(missing)}"
        if self.capacity():
            return None
        links = sorted(f"{peer.name} to {other.name}" for peer in self.ready for other in peer.unreachable)
        return f"Every route crosses a broken link ({', '.join(links)})"

    def can_avoid(self, request: Request, shards: set[Peer]) -> bool:
        """Whether a route without these shards could hold it."""
        others = (peer for peer in self.ready if peer not in shards)
        return largest_cache(others, self.num_layers) >= len(request.tokens)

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
        """Seats waiting requests in order. One that must wait is overtaken only if its call has its share."""
        if self._full or not self.waiting or not (capacity := self.capacity()):
            return []
        seated = self._admit_in_order(capacity)
        while self._full:
            num_running = len(self.running)
            if self._share_seats(capacity):
                seated += self._admit_in_order(capacity)
            if len(self.running) >= num_running:  # else seats were yielded, but too few for a long prompt
                break
        return [tenancy for tenancy in seated if not tenancy.closed]

    def _admissible(self, request: Request, capacity: int) -> bool:
        return len(request.tokens) <= capacity and not self._following(request)

    def _admit_in_order(self, capacity: int) -> list[Tenancy]:
        self._full = False
        seated, opened = [], []
        for request in self.waiting:
            if not self._admissible(request, capacity):
                continue
            if (choice := self._choose(request, capacity)) is None:
                self._full = True
                break
            route, prefix = choice
            if prefix.stored < request.reusable_blocks and (leader := self._coming.get(request.digest(prefix.stored))):
                self._follows[request] = leader, _shared_blocks(request, leader.request) * BLOCK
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
            return seated + self._admit_in_order(capacity)
        return seated

    def _share_seats(self, capacity: int) -> bool:
        """Round robin: calls that have their share go to the back of the queue, and yield what they hold beyond it."""
        if all(request.call.size == 1 for request in self.running):
            return False
        waiting = [request for request in self.waiting if self._admissible(request, capacity)]
        shares = Shares(self.running, waiting)
        if not (giving_way := shares.giving_way()):
            return False
        first = next(request for request in waiting if request.call not in giving_way)
        displaced = [] if self.leaving else shares.displaced_by(first.call)  # those that are leaving may be enough
        if not displaced and not any(request.call in giving_way for request in waiting):
            return False
        for request in displaced:
            self.requeue(request)
            self.on_preemption()
        self._send_to_back(giving_way)
        return True

    def _send_to_back(self, calls: set[Call]) -> None:
        for request in self.waiting:
            if request.call in calls:
                request.order = next(self.orders)
        self.waiting.sort(key=lambda request: request.order)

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

    def _choose(self, request: Request, capacity: int) -> tuple[Route, Prefix] | None:
        """Admits by the tokens that it holds. If it outgrows the route, it moves to a larger one."""
        avoided = set(self._starved.values())
        positions = len(request.tokens)
        if request.failed_on and self.can_avoid(request, request.failed_on):
            avoided |= request.failed_on
        else:
            positions = max(positions, min(request.wanted_positions, capacity))
        peers = [
            peer
            for peer in self.ready
            if peer.seats.available and peer.positions >= positions and peer not in avoided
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
        choices.sort(key=lambda item: positions_of(item[0]) < length + new_tokens - 1)  # it would soon have to move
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

    def make_room(self, tenancy: Tenancy, positions: int) -> bool:
        """Grows a tenancy, at the cost of the latest arrivals, itself included. Returns whether it has the room now.

        It may stay short until a preempted request's step is back.
        """
        request = tenancy.request
        self._starved.pop(tenancy, None)
        while not tenancy.closed and (peer := tenancy.grow(positions)):
            if positions > positions_of(tenancy.route):  # no preemption would help
                request.wanted_positions = min(2 * positions, request.most_positions)
                victim = request
            elif any(peer in chain_of(other.route) for other in self.leaving):
                self._starved[tenancy] = peer
                return False
            else:
                victim = max(self.on(peer), key=lambda other: other.request.order).request
            self.requeue(victim)
            self.on_preemption()
        return not tenancy.closed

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
        """Something other than a departure may have made room: a state slot, a newly shared prefix, a mended link."""
        self._full = False

    def flush(self) -> None:
        for peer in self.peers:
            peer.blocks.flush()
            peer.states.flush()


def _shared_blocks(request: Request, leader: Request) -> int:
    """How many blocks of a leader's prompt the request can reuse. Digests are chained, so this is a binary search."""
    most = min(request.reusable_blocks, leader.prompt_len // BLOCK)
    return bisect_left(range(most), True, key=lambda index: request.digest(index) != leader.digest(index))
