"""A request's stay on one route: the sequence slot, blocks and state slots that it holds on each hop."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from router.scheduling.request import Request
from router.scheduling.routes import Route, positions_of
from router.scheduling.shard_state import ShardState
from shards.protocol.messages import BLOCK, Chunk, SequenceInit, Span, cdiv


class Prefix(NamedTuple):
    """What all hops of a route have cached of a request, in blocks."""

    usable: int
    stored: int  # more than `usable` where a window or a recurrent state has no snapshot that far


def cached_prefix(request: Request, route: Route) -> Prefix:
    stored = 0
    while stored < request.reusable_blocks and _has_block(request, route, stored):
        stored += 1
    stateful = [hop for hop in route if hop.shard.states.size]
    usable = stored
    while usable and not all((request.digest(usable - 1), span) in shard.states.cached for shard, span in stateful):
        usable -= 1
    # A snapshot is copied into a slot of the request's own, so a lone free slot cannot be both.
    return Prefix(0 if any(shard.states.available < 2 for shard, _ in stateful) else usable, stored)


def _has_block(request: Request, route: Route, index: int) -> bool:
    """All hops must have used the same experts, and the same as the request has on record."""
    digest = request.digest(index)
    rows = None
    for shard, span in route:
        entry = shard.blocks.cached.get((digest, span))
        if entry is None:
            return False
        if rows is not None and rows is not entry.routed_experts and (rows != entry.routed_experts).any():
            return False
        rows = entry.routed_experts
    return rows is None or request.routed_experts.agrees(index, rows)


def fits(request: Request, route: Route, prefix: Prefix) -> bool:
    """Leaves a block for each request that runs already, or it would be preempted at once."""
    for shard, span in route:
        numbers = (shard.blocks.cached[request.digest(index), span].number for index in range(prefix.usable))
        shared = sum(number in shard.blocks.holders for number in numbers)
        needed = cdiv(len(request.tokens), BLOCK) - shared
        if needed + shard.running > shard.blocks.available:
            return False
    return True


@dataclass(slots=True)
class HopAllocation:
    shard: ShardState
    span: Span
    seq_slot: int
    blocks: list[int] = field(default_factory=list)
    num_blocks_sent: int = 0  # how many of the blocks the shard knows of
    state: int = -1
    restore: int = -1  # held until the first step has copied it

    def take_unsent_blocks(self) -> list[int]:
        unsent = self.blocks[self.num_blocks_sent :]
        self.num_blocks_sent = len(self.blocks)
        return unsent


class ScheduledChunk(NamedTuple):
    """A request's share of a step."""

    allocation: "Allocation"
    position: int
    length: int
    drafts: int
    saves: list[int]  # per hop, the slot that takes a snapshot before the drafts, or -1; empty where none does

    def save_on(self, hop: int) -> int:
        return self.saves[hop] if self.saves else -1


class Allocation:
    def __init__(self, request: Request, route: Route, prefix: Prefix, caching: bool) -> None:
        self.request = request
        self.route = route
        self.caching = caching
        self.max_positions = positions_of(route)
        self.start = prefix.usable * BLOCK  # the positions before it were cached
        self.num_scheduled = self.start
        self.first_own_block = prefix.usable  # the blocks before it are shared with the prefix cache
        self.num_computed = self.start
        self.published = prefix.usable  # blocks that are in the prefix cache
        self.chunks: list[ScheduledChunk] = []  # in flight, oldest first
        self.loading = False  # from the prefix store, so it gets no step yet
        self.num_transfers = 0  # to or from the prefix store; as chunks in flight do, they pin its cache
        self.backlog = 0  # the peak prefill backlog of its route, in tokens, while it was prefilling
        self.has_sampled = False
        self.head_drafts: list[int] = []  # what the last hop's head expects after the latest sampled token
        self.closed = False  # its results are ignored, and its cache is freed once no chunk is in flight
        self.hops = [HopAllocation(shard, span, shard.seq_slots.take()) for shard, span in route]
        self.takes_snapshots = caching and any(shard.states.size for shard, _ in route)
        # Snapshots that stay: where this request leaves a shared prefix, and where its prompt ends.
        self.pinned_snapshots = {prefix.stored * BLOCK, (request.prompt_len - 1) // BLOCK * BLOCK}
        self.latest_snapshot: bytes | None = None  # digest of the latest other snapshot, which the next one replaces
        digests = [request.digest(index) for index in range(prefix.usable)]
        for hop in self.hops:
            blocks = hop.shard.blocks
            states = hop.shard.states
            entries = [blocks.cached[digest, hop.span] for digest in digests]
            hop.blocks = [blocks.hold(entry.number) for entry in entries]
            if states.size:
                if digests:
                    hop.restore = states.hold(states.cached[digests[-1], hop.span].number)
                hop.state = states.take()
        request.routed_experts.adopt([entry.routed_experts for entry in entries if entry.routed_experts is not None])
        if self.grow(len(request.tokens)):
            raise RuntimeError("A request was admitted where it does not fit")

    @property
    def is_cacheable(self) -> bool:
        return self.caching and not self.request.skip_prefix_cache

    @property
    def recomputing(self) -> bool:
        """It has made progress here, and all that is in flight was computed before, so that cannot be what fails."""
        return self.start < self.num_computed and self.num_scheduled <= self.request.max_computed

    def grow(self, positions: int) -> ShardState | None:
        """Takes blocks for this many positions. Returns the shard that has none left."""
        for hop in self.hops:
            while len(hop.blocks) * BLOCK < positions:
                if not hop.shard.blocks.available:
                    return hop.shard
                hop.blocks.append(hop.shard.blocks.take())
        return None

    def next_end(self, budget: int) -> int:
        """Where the next chunk ends. Snapshots can be taken only between chunks, and only at a block's end."""
        end = min(len(self.request.tokens), self.num_scheduled + budget)
        if self.takes_snapshots and end - self.num_scheduled > 1:
            if end < len(self.request.tokens) and end // BLOCK * BLOCK > self.num_scheduled:
                end -= end % BLOCK
            end = min([end, *(mark for mark in self.pinned_snapshots if mark > self.num_scheduled)])
        return end

    def send(self, end: int, drafts: list[int], num_drafts: int = 0) -> tuple[ScheduledChunk, list[Chunk]]:
        """Schedules the positions up to `end` and then the drafts. Returns that, and the message for each hop."""
        request = self.request
        position = self.num_scheduled
        tokens = request.tokens[position:end] + drafts
        num_samples = 1 + len(drafts) if end == len(request.tokens) else 0
        allowed = request.allowed if num_samples else None
        targets = self._logprob_targets(position, end)
        forced = self._forced_experts(position, end)
        chunk = self._schedule(end, len(drafts))
        hop_chunks = [
            Chunk(
                seq_slot=hop.seq_slot,
                position=position,
                tokens=tokens,
                blocks=hop.take_unsent_blocks(),
                init=self._sequence_init(hop) if position == self.start else None,
                num_samples=num_samples,
                targets=targets,
                experts=None if forced is None else forced[:, hop.span.first : hop.span.last + 1],
                allowed=allowed if hop is self.hops[-1] else None,
                save=chunk.save_on(index),
                num_drafts=num_drafts,
                next_token=-1 if num_samples else request.tokens[end],
            )
            for index, hop in enumerate(self.hops)
        ]
        return chunk, hop_chunks

    def send_ahead(self, source: int, num_drafts: int) -> tuple[ScheduledChunk, list[Chunk]]:
        """As `send`, for the token that chunk `source` of a step in flight is about to sample."""
        chunk = self._schedule(self.num_scheduled + 1, drafts=0)
        hop_chunks = [
            Chunk(
                seq_slot=hop.seq_slot,
                position=chunk.position,
                tokens=[],
                blocks=hop.take_unsent_blocks(),
                num_samples=1,
                save=chunk.save_on(index),
                source=source,
                num_drafts=num_drafts,
            )
            for index, hop in enumerate(self.hops)
        ]
        return chunk, hop_chunks

    def _schedule(self, end: int, drafts: int) -> ScheduledChunk:
        position = self.num_scheduled
        self.num_scheduled = end + drafts
        chunk = ScheduledChunk(self, position, self.num_scheduled - position, drafts, self._take_saves(end))
        self.chunks.append(chunk)
        return chunk

    def _sequence_init(self, hop: HopAllocation) -> SequenceInit:
        request = self.request
        history = request.tokens[: self.start] if request.sampling.needs_history else []
        return SequenceInit(request.sampling, request.prompt_len, history, hop.state, hop.restore)

    def _logprob_targets(self, position: int, end: int) -> tuple[int, list[int]] | None:
        """The prompt tokens whose logprobs this chunk gives, and the row that predicts the first of them."""
        request = self.request
        if request.next_prompt_logprob is None:
            return None
        first = max(request.next_prompt_logprob, position + 1)
        last = min(end, request.prompt_len - 1)
        return (first - 1 - position, request.tokens[first : last + 1]) if first <= last else None

    def _forced_experts(self, position: int, end: int) -> np.ndarray | None:
        """Routing replay: a position that is computed again takes the experts that were recorded for it."""
        recorded = self.request.routed_experts
        return recorded.read(position, min(end, recorded.length)) if position < recorded.length else None

    def _take_saves(self, end: int) -> list[int]:
        if not self.takes_snapshots or end % BLOCK or self.request.skip_prefix_cache:
            return []
        pools = [hop.shard.states for hop in self.hops]
        if not all(pool.available for pool in pools if pool.size):
            return []
        return [pool.take() if pool.size else -1 for pool in pools]

    def confirm(self, chunk: ScheduledChunk, count: int) -> None:
        """The first `count` positions of a chunk are accepted. Offers what is complete to the prefix cache."""
        request = self.request
        self.num_computed = chunk.position + count
        self.num_scheduled -= chunk.length - count
        if not self.is_cacheable:
            return
        if self.num_computed // BLOCK > self.published:
            self._publish_blocks()
        if chunk.saves:  # its drafts complete no further block
            digest = request.digest(self.published - 1)
            for hop, slot in zip(self.hops, chunk.saves):
                if slot >= 0:
                    hop.shard.states.publish(slot, (digest, hop.span))
                    if self.latest_snapshot:
                        hop.shard.states.withdraw((self.latest_snapshot, hop.span))
            self.latest_snapshot = None if self.published * BLOCK in self.pinned_snapshots else digest

    def _publish_blocks(self) -> None:
        request = self.request
        for index in range(self.published, self.num_computed // BLOCK):
            rows = request.routed_experts.blocks[index] if request.routed_experts.length else None
            for hop in self.hops:
                hop.shard.blocks.publish(hop.blocks[index], (request.digest(index), hop.span), rows)
        self.published = self.num_computed // BLOCK

    def hold_restore_slots(self) -> list[int]:
        """For each hop, a slot to load a snapshot into: a free one, or else its own. -1 where the hop has no state."""
        slots = []
        for hop in self.hops:
            states = hop.shard.states
            if not states.size:
                slots.append(-1)
            else:
                slots.append(states.take() if states.available else states.hold(hop.state))
        return slots

    def resume_after(self, blocks: list[np.ndarray | None], slots: list[int]) -> None:
        """Before its first step: its next blocks, with these routed experts, have come from the prefix store."""
        request = self.request
        recorded = request.routed_experts
        recorded.adopt([*recorded.blocks[: self.published], *(rows for rows in blocks if rows is not None)])
        self.start += len(blocks) * BLOCK
        self.num_scheduled = self.start
        self.num_computed = self.start
        if self.is_cacheable:
            self._publish_blocks()
        self._drop_restores()
        for hop, slot in zip(self.hops, slots):
            if slot >= 0:
                hop.restore = hop.shard.states.hold(slot)
                if self.is_cacheable and slot != hop.state:
                    hop.shard.states.publish(slot, (request.digest(self.published - 1), hop.span))

    def settle(self, chunk: ScheduledChunk) -> None:
        """The chunk has come back, or will never run."""
        self.chunks.remove(chunk)
        for index, slot in enumerate(chunk.saves):
            if slot >= 0:
                self.hops[index].shard.states.release(slot)
        if chunk.position == self.start:
            self._drop_restores()

    def _drop_restores(self) -> None:
        for hop in self.hops:
            if hop.restore >= 0:
                hop.shard.states.release(hop.restore)
                hop.restore = -1

    def withdraw(self) -> None:
        """Takes its blocks out of the prefix cache, since they may hold anything."""
        for hop in self.hops:
            for index in range(self.published):
                key = self.request.digest(index), hop.span
                hop.shard.blocks.withdraw(key)
                hop.shard.states.withdraw(key)

    def vacate(self) -> None:
        self._drop_restores()
        for hop in self.hops:
            for number in reversed(hop.blocks):  # so a prefix is evicted from its end
                hop.shard.blocks.release(number)
            if hop.state >= 0:
                hop.shard.states.release(hop.state)
            hop.shard.seq_slots.release(hop.seq_slot)
