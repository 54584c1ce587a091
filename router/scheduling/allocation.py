"""A request's stay on one route: the seat, blocks and state slots that it holds on each hop."""

from dataclasses import dataclass, field
from typing import NamedTuple

from router.scheduling.request import Request
from router.scheduling.routes import Route
from router.scheduling.shard_state import Peer
from shards.messages import BLOCK, Chunk, Opening, Span


class Prefix(NamedTuple):
    """What all hops of a route have cached of a request, in blocks."""

    usable: int
    stored: int  # more than `usable` where a window or a recurrent state has no snapshot that far


def cached_prefix(request: Request, route: Route) -> Prefix:
    stored = 0
    while stored < request.reusable_blocks and _has_block(request, route, stored):
        stored += 1
    slotted, usable = [hop for hop in route if hop.peer.states.size], stored
    while usable and not all((request.digest(usable - 1), span) in peer.states.cached for peer, span in slotted):
        usable -= 1
    # A snapshot is copied into a slot of the request's own, so a lone free slot cannot be both.
    return Prefix(0 if any(peer.states.available < 2 for peer, _ in slotted) else usable, stored)


def _has_block(request: Request, route: Route, index: int) -> bool:
    """All hops must have used the same experts, and the same as the request has on record."""
    digest, rows = request.digest(index), None
    for peer, span in route:
        entry = peer.blocks.cached.get((digest, span))
        if entry is None or not (rows is None or rows is entry.rows or (rows == entry.rows).all()):
            return False
        rows = entry.rows
    return rows is None or request.rows.agrees(index, rows)


def fits(request: Request, route: Route, prefix: Prefix) -> bool:
    """Leaves a block for each request that runs already, or it would be preempted at once."""
    for peer, span in route:
        numbers = (peer.blocks.cached[request.digest(index), span].number for index in range(prefix.usable))
        shared = sum(number in peer.blocks.holders for number in numbers)
        if -(-len(request.tokens) // BLOCK) - shared + peer.running > peer.blocks.available:
            return False
    return True


@dataclass
class Lease:
    peer: Peer
    span: Span
    seat: int
    blocks: list[int] = field(default_factory=list)
    told: int = 0  # how many of the blocks the shard knows of
    state: int = -1
    restore: int = -1  # held until the first step has copied it


class Part(NamedTuple):
    """A request's share of a step."""

    tenancy: "Tenancy"
    position: int
    length: int
    drafts: int
    saves: list[int]  # per hop, the slot that takes a snapshot, or -1; empty where none does


class Tenancy:
    def __init__(self, request: Request, route: Route, prefix: Prefix, caching: bool) -> None:
        self.request, self.route, self.caching = request, route, caching
        self.start = self.sent = self.computed = prefix.usable * BLOCK
        self.published = prefix.usable
        self.parts: list[Part] = []  # in flight, oldest first
        self.backlog = 0  # the most prompt tokens that its route has had to compute while its own were among them
        self.closed = False  # its results are ignored, and its cache is freed once no part is in flight
        self.leases = [Lease(peer, span, peer.seats.take()) for peer, span in route]
        self.slotted = caching and any(peer.states.size for peer, _ in route)
        # Snapshots that stay: where this request leaves a shared prefix, and where its prompt ends.
        self.landmarks = {prefix.stored * BLOCK, (request.prompt_len - 1) // BLOCK * BLOCK}
        self.rolling: bytes | None = None  # digest of the latest other snapshot, which the next one replaces
        digests = [request.digest(index) for index in range(prefix.usable)]
        for lease in self.leases:
            blocks, states = lease.peer.blocks, lease.peer.states
            entries = [blocks.cached[digest, lease.span] for digest in digests]
            lease.blocks = [blocks.hold(entry.number) for entry in entries]
            if states.size:
                if digests:
                    lease.restore = states.hold(states.cached[digests[-1], lease.span].number)
                lease.state = states.take()
        request.rows.adopt([entry.rows for entry in entries if entry.rows is not None])
        if self.grow(len(request.tokens)):
            raise RuntimeError("A request was seated where it does not fit")

    @property
    def recomputing(self) -> bool:
        """It has made progress here, and all that is in flight was computed before, so that cannot be what fails."""
        return self.start < self.computed and self.sent <= self.request.reached

    def grow(self, positions: int) -> Peer | None:
        """Takes blocks for this many positions. Returns the shard that has none left."""
        for lease in self.leases:
            while len(lease.blocks) * BLOCK < positions:
                if not lease.peer.blocks.available:
                    return lease.peer
                lease.blocks.append(lease.peer.blocks.take())
        return None

    def next_end(self, budget: int) -> int:
        """Where the next chunk ends. Snapshots can be taken only between chunks, and only at a block's end."""
        end = min(len(self.request.tokens), self.sent + budget)
        if self.slotted and end - self.sent > 1:
            if end < len(self.request.tokens) and end // BLOCK * BLOCK > self.sent:
                end -= end % BLOCK
            end = min([end, *(mark for mark in self.landmarks if mark > self.sent)])
        return end

    def send(self, end: int, drafts: list[int]) -> tuple[Part, list[Chunk]]:
        """Positions sent:end and then the drafts, as one chunk for each hop."""
        request, position = self.request, self.sent
        draws = 1 + len(drafts) if end == len(request.tokens) else 0
        allowed = request.constraint.mask() if draws and request.constraint else None
        tokens, targets = request.tokens[position:end] + drafts, None
        if (wanted := request.next_scored) is not None and max(wanted, position + 1) <= min(
            end, request.prompt_len - 1
        ):
            first = max(wanted, position + 1)
            targets = first - 1 - position, request.tokens[first : min(end + 1, request.prompt_len)]
        known = request.rows.read(position, min(end, request.rows.length)) if position < request.rows.length else None
        part = Part(self, position, len(tokens), len(drafts), self._take_saves(position + len(tokens)))
        chunks = []
        for index, lease in enumerate(self.leases):
            opening = None
            if position == self.start:
                history = request.tokens[:position] if request.sampling.penalised else []
                opening = Opening(request.sampling, request.prompt_len, history, lease.state, lease.restore)
            experts = None if known is None else known[:, lease.span.first : lease.span.last + 1]
            mask = allowed if lease is self.leases[-1] else None
            blocks, lease.told = lease.blocks[lease.told :], len(lease.blocks)
            save = part.saves[index] if part.saves else -1
            chunks.append(Chunk(lease.seat, position, tokens, blocks, opening, draws, targets, experts, mask, save))
        self.sent = end + len(drafts)
        self.parts.append(part)
        return part, chunks

    def _take_saves(self, end: int) -> list[int]:
        if not self.slotted or end % BLOCK or self.request.private:
            return []
        pools = [lease.peer.states for lease in self.leases]
        if not all(pool.available for pool in pools if pool.size):
            return []
        return [pool.take() if pool.size else -1 for pool in pools]

    def confirm(self, part: Part, count: int) -> None:
        """The first `count` positions of a part stand. Offers what is complete to the prefix cache."""
        request = self.request
        self.computed = part.position + count
        self.sent -= part.length - count
        if not self.caching or request.private:
            return
        for index in range(self.published, self.computed // BLOCK):
            rows = request.rows.blocks[index] if request.rows.length else None
            for lease in self.leases:
                lease.peer.blocks.publish(lease.blocks[index], (request.digest(index), lease.span), rows)
        self.published = self.computed // BLOCK
        if part.saves and count == part.length:
            digest = request.digest(self.published - 1)
            for lease, slot in zip(self.leases, part.saves):
                if slot >= 0:
                    lease.peer.states.publish(slot, (digest, lease.span))
                    if self.rolling:
                        lease.peer.states.withdraw((self.rolling, lease.span))
            self.rolling = None if self.computed in self.landmarks else digest

    def settle(self, part: Part) -> None:
        """The part has come back, or will never run."""
        self.parts = [other for other in self.parts if other is not part]
        for lease, slot in zip(self.leases, part.saves):
            if slot >= 0:
                lease.peer.states.release(slot)
        if part.position == self.start:
            self._drop_restores()

    def _drop_restores(self) -> None:
        for lease in self.leases:
            if lease.restore >= 0:
                lease.peer.states.release(lease.restore)
                lease.restore = -1

    def withdraw(self) -> None:
        """Takes its blocks out of the prefix cache, since they may hold anything."""
        for lease in self.leases:
            for index in range(self.published):
                key = self.request.digest(index), lease.span
                lease.peer.blocks.withdraw(key)
                lease.peer.states.withdraw(key)

    def vacate(self) -> None:
        self._drop_restores()
        for lease in self.leases:
            for number in reversed(lease.blocks):  # so a prefix is evicted from its end
                lease.peer.blocks.release(number)
            if lease.state >= 0:
                lease.peer.states.release(lease.state)
            lease.peer.seats.release(lease.seat)
