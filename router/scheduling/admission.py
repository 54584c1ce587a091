"""Decides which requests run, and on which route: the queue, admission and preemption."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterator
from itertools import count

from router.history import Milestone
from router.scheduling.allocation import Allocation, Prefix, cached_prefix, fits
from router.scheduling.balancer import TYPICAL_ANSWER, Balancer
from router.scheduling.fairness import Shares
from router.scheduling.request import CallShare, Request
from router.scheduling.routes import Route, chain_of, format_spans, held_by_fewer, largest_cache, positions_of
from router.scheduling.shard_state import ShardState
from shards.protocol.messages import BLOCK, Span

LONE_STEP_TOKENS = 4  # a step of its own costs a request at least as much as this many prompt tokens
PREEMPTED = Milestone("preempted")


class Admission:
    def __init__(self, num_layers: int, caching: bool = True, move_hand_overs: bool = True) -> None:
        self.num_layers = num_layers
        self.caching = caching
        self.balancer = Balancer(num_layers, move_hand_overs)
        self.shards: list[ShardState] = []
        self.on_preemption: Callable[[], None] = lambda: None
        self.on_requeue: Callable[[Request, Milestone], None] = lambda request, why: None
        self.waiting: list[Request] = []  # by `order`
        self.orders = count()
        self.running: dict[Request, Allocation] = {}
        self.running_by_route: dict[Route, dict[Allocation, None]] = {}  # the values are ordered sets
        self.leaving: set[Allocation] = set()  # closed, with chunks or transfers in flight
        self._starved: dict[Allocation, ShardState] = {}  # waits for a block there, so newcomers must not take it
        self._prefilling_blocks: dict[bytes, Allocation] = {}  # prompt blocks that are being computed, by digest
        # Who computes the prefix that a request shares, and how many positions that is.
        self._waiting_on_prefix: dict[Request, tuple[Allocation, int]] = {}
        self._full = False  # the queue's head did not fit, and nothing has been freed since

    def join(self, shard: ShardState) -> None:
        self.shards.append(shard)
        self._full = False

    def remove(self, shard: ShardState) -> None:
        self.shards.remove(shard)
        for other in self.shards:
            other.unreachable.discard(shard)
        self.balancer.forget(shard)
        self._full = False

    @property
    def ready(self) -> list[ShardState]:
        return [shard for shard in self.shards if not shard.draining]

    def _standing_by(self, positions: int = 1, avoided: Collection[ShardState] = ()) -> set[ShardState]:
        """The `standby` shards, while a route without them and without `avoided` could hold this many positions."""
        standby = {shard for shard in self.ready if shard.info.standby}
        others = (shard for shard in self.ready if shard not in standby and shard not in avoided)
        return standby if standby and largest_cache(others, self.num_layers) >= positions else set()

    @property
    def _on_duty(self) -> list[ShardState]:
        standing_by = self._standing_by()
        return [shard for shard in self.ready if shard not in standing_by]

    def missing(self, copies: int = 1) -> list[Span]:
        return held_by_fewer(copies, (shard.layers for shard in self.ready), self.num_layers)

    def _holders(self) -> Iterator[list[ShardState]]:
        """The shards that hold each stretch of layers."""
        ready = self._on_duty
        edges = {0} | {edge for shard in ready for edge in (shard.layers.first, shard.layers.last + 1)}
        return ([shard for shard in ready if layer in shard.layers.layers] for layer in edges - {self.num_layers})

    def capacity(self) -> int:
        """The most positions that some route could hold; 0 while there is no route."""
        return largest_cache(self.ready, self.num_layers)

    def obstacle(self) -> str | None:
        """Why there is no route, as a sentence without its full stop."""
        if missing := self.missing():
            return f"No shard is ready with layers {format_spans(missing)}"
        if self.capacity():
            return None
        links = sorted(f"{shard.name} to {other.name}" for shard in self.ready for other in shard.unreachable)
        return f"Every route crosses a broken link ({', '.join(links)})"

    def can_avoid(self, request: Request, shards: set[ShardState]) -> bool:
        """Whether a route without these shards could hold it."""
        others = (shard for shard in self.ready if shard not in shards)
        return largest_cache(others, self.num_layers) >= len(request.tokens)

    def free_seq_slots(self) -> int:
        return min(sum(shard.seq_slots.available for shard in shards) for shards in self._holders())

    def on(self, shard: ShardState) -> list[Allocation]:
        return [
            allocation
            for route, on_route in self.running_by_route.items()
            if shard in chain_of(route)
            for allocation in on_route
        ]

    def next_route(self) -> Route | None:
        """The route that a short new request would take."""
        load = self._load()
        routes, _ = self.balancer.propose(self._on_duty, load, 1, TYPICAL_ANSWER)
        return min(routes, key=lambda route: self.balancer.cost(route, load, 1, TYPICAL_ANSWER), default=None)

    def _load(self) -> dict[Route, int]:
        return {route: len(on_route) for route, on_route in self.running_by_route.items()}

    def enqueue(self, request: Request) -> None:
        insort(self.waiting, request, key=lambda other: other.order)
        if self.waiting[0] is request:
            self._full = False

    def admit(self) -> list[Allocation]:
        """Admits waiting requests in order. One that must wait is overtaken only if its call has its share."""
        if self._full or not self.waiting or not (capacity := self.capacity()):
            return []
        admitted = self._admit_in_order(capacity)
        while self._full:
            num_running = len(self.running)
            if self._share_slots(capacity):
                admitted += self._admit_in_order(capacity)
            if len(self.running) >= num_running:  # else sequence slots were yielded, but too few for a long prompt
                break
        return [allocation for allocation in admitted if not allocation.closed]

    def _admissible(self, request: Request, capacity: int) -> bool:
        return len(request.tokens) <= capacity and not self._following(request)

    def _admit_in_order(self, capacity: int) -> list[Allocation]:
        self._full = False
        admitted = []
        opened = []
        for request in self.waiting:
            if not self._admissible(request, capacity):
                continue
            if (choice := self._choose(request, capacity)) is None:
                self._full = True
                break
            route, prefix = choice
            if self._starts_following(request, prefix):
                continue
            if route not in self.running_by_route and not prefix.usable:
                opened.append(route)
            admitted.append(self._allocate(request, route, prefix))
        if admitted:
            self.waiting = [request for request in self.waiting if request not in self.running]
        if behind := self._left_behind(opened):
            for request in behind:
                request.regrouped = True
                self.leave(request)
                self.enqueue(request)
            return admitted + self._admit_in_order(capacity)
        return admitted

    def _share_slots(self, capacity: int) -> bool:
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

    def _send_to_back(self, calls: set[CallShare]) -> None:
        for request in self.waiting:
            if request.call in calls:
                request.order = next(self.orders)
        self.waiting.sort(key=lambda request: request.order)

    def _left_behind(self, opened: list[Route]) -> list[Request]:
        """Requests on a hand-over that has just moved, for which starting again costs less than steps of their own.

        The usual case is the first request of a burst, whose route was chosen for a batch of one.
        """
        latest = {chain_of(route): route for route in opened}
        return [
            allocation.request
            for route, on_route in self.running_by_route.items()
            if latest.get(chain_of(route), route) != route
            for allocation in on_route
            if _is_cheap_to_restart(allocation)
        ]

    def _starts_following(self, request: Request, prefix: Prefix) -> bool:
        """Makes it wait, if another request is computing the next block of its prompt."""
        if prefix.stored >= request.reusable_blocks:
            return False
        if leader := self._prefilling_blocks.get(request.digest(prefix.stored)):
            self._waiting_on_prefix[request] = leader, _shared_blocks(request, leader.request) * BLOCK
        return self._following(request)

    def _following(self, request: Request) -> bool:
        """Requests with one prompt, as in a rollout group, compute it once."""
        if request in self._waiting_on_prefix:
            leader, positions = self._waiting_on_prefix[request]
            if not leader.closed and leader.num_computed < positions and not leader.request.strikes:
                return True
            del self._waiting_on_prefix[request]
        return False

    def _choose(self, request: Request, capacity: int) -> tuple[Route, Prefix] | None:
        """Admits by the tokens that it holds. If it outgrows the route, it moves to a larger one."""
        avoided = set(self._starved.values())
        positions = len(request.tokens)
        if request.failed_on and self.can_avoid(request, request.failed_on):
            avoided |= request.failed_on | self._standing_by(positions, request.failed_on)
        else:
            positions = max(positions, min(request.wanted_positions, capacity))
            avoided |= self._standing_by(positions)
        shards = [
            shard
            for shard in self.ready
            if shard.seq_slots.available and shard.positions >= positions and shard not in avoided
            if shard.states.available or not shard.states.size
        ]
        load = self._load()
        length = len(request.tokens)
        new_tokens = min(TYPICAL_ANSWER, max(1, request.max_tokens - len(request.output_tokens)))
        best, recent = self.balancer.propose(shards, load, length, new_tokens)
        choices = [(route, cached_prefix(request, route)) for route in best]
        # An outdated hand-over must save half the prompt: a shared system prompt alone must not keep it alive.
        enough = max((prefix.usable for _, prefix in choices), default=0) + length // (2 * BLOCK)
        outdated = [(route, cached_prefix(request, route)) for route in recent]
        choices += [(route, prefix) for route, prefix in outdated if prefix.usable >= max(1, enough)]
        choices.sort(key=lambda item: self.balancer.cost(item[0], load, length - item[1].usable * BLOCK, new_tokens))
        choices.sort(key=lambda item: positions_of(item[0]) < length + new_tokens - 1)  # it would soon have to move
        return next((choice for choice in choices if fits(request, *choice)), None)

    def _allocate(self, request: Request, route: Route, prefix: Prefix) -> Allocation:
        allocation = self.running[request] = Allocation(request, route, prefix, self.caching)
        if route not in self.running_by_route or route in self.balancer.recent:
            self.balancer.remember(route)
        self.running_by_route.setdefault(route, {})[allocation] = None
        self.balancer.count(chain_of(route), self._load())
        if allocation.is_cacheable:
            for index in range(prefix.stored, request.prompt_len // BLOCK):
                self._prefilling_blocks[request.digest(index)] = allocation
        return allocation

    def make_room(self, allocation: Allocation, positions: int) -> bool:
        """Grows an allocation by preempting the latest arrivals, itself included. Returns whether it has the room.

        It may stay short until a preempted request's step is back.
        """
        request = allocation.request
        self._starved.pop(allocation, None)
        while not allocation.closed and (shard := allocation.grow(positions)):
            if positions > positions_of(allocation.route):  # no preemption would help
                request.wanted_positions = min(2 * positions, request.most_positions)
                victim = request
            elif any(shard in chain_of(other.route) for other in self.leaving):
                self._starved[allocation] = shard
                return False
            else:
                victim = max(self.on(shard), key=lambda other: other.request.order).request
            self.requeue(victim)
            self.on_preemption()
        return not allocation.closed

    def requeue(self, request: Request, why: Milestone = PREEMPTED) -> None:
        if request in self.running:
            self.leave(request)
            request.restarts += 1
            self.on_requeue(request, why)
            self.enqueue(request)

    def leave(self, request: Request) -> None:
        self._waiting_on_prefix.pop(request, None)
        self._full = False
        if (allocation := self.running.pop(request, None)) is None:
            self.waiting.remove(request)
            return
        allocation.closed = True
        self._starved.pop(allocation, None)
        del self.running_by_route[allocation.route][allocation]
        if not self.running_by_route[allocation.route]:
            del self.running_by_route[allocation.route]
        for index in range(allocation.first_own_block, request.prompt_len // BLOCK):
            if self._prefilling_blocks.get(request.digest(index)) is allocation:
                del self._prefilling_blocks[request.digest(index)]
        self.leaving.add(allocation)
        self.sweep(allocation)

    def sweep(self, allocation: Allocation) -> None:
        """Frees a closed allocation's cache, unless a step or the prefix store could still use it."""
        if allocation in self.leaving and not allocation.chunks and not allocation.num_transfers:
            self.leaving.remove(allocation)
            allocation.vacate()
            self._full = False

    def retry(self) -> None:
        """Something other than a departure may have made room: a state slot, a newly shared prefix, a mended link."""
        self._full = False

    def flush(self) -> None:
        for shard in self.shards:
            shard.blocks.flush()
            shard.states.flush()


def _is_cheap_to_restart(allocation: Allocation) -> bool:
    request = allocation.request
    if request.output_tokens or request.regrouped or request.skip_prefix_cache or allocation.start:
        return False
    return allocation.num_scheduled <= LONE_STEP_TOKENS * min(request.max_tokens, TYPICAL_ANSWER)


def _shared_blocks(request: Request, leader: Request) -> int:
    """How many blocks of a leader's prompt the request can reuse. Digests are chained, so this is a binary search."""
    most = min(request.reusable_blocks, leader.prompt_len // BLOCK)
    return bisect_left(range(most), True, key=lambda index: request.digest(index) != leader.digest(index))
