"""Decides what goes to the shards' prefix stores, and what is loaded from them in place of recomputing it.

router/cluster/store_transfers.py carries it out. A transfer pins its allocation, so that the blocks keep their owner.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from router.scheduling.admission import Admission
from router.scheduling.allocation import Allocation, HopAllocation, ScheduledChunk
from router.scheduling.metrics import Metrics
from router.scheduling.request import Request
from router.scheduling.routes import max_step_tokens
from shards.protocol.messages import BLOCK
from shards.protocol.transfers import TAG_BYTES, BlockRun, LoadedRun, SaveJob, Scope, Snapshot

MIN_LOAD_BLOCKS = 2  # fewer are recomputed sooner than a shard can be asked
SAVE_SECONDS = 0.25  # saves are batched for this long, since each call costs a shard milliseconds
MAX_SAVE_BLOCKS = 64  # of one request in one batch: the copy holds up the shard's steps
SNAPSHOT_BLOCKS = 32  # between stored snapshots, which are far larger than blocks
# A prefix that is only ever hit in memory would age out of the store. It is written again after one to two of these.
REFRESH_SECONDS = 300.0
LOAD_TIME_HALF_LIFE = 60.0  # seconds; so a store that was once slow is tried again


class Save(NamedTuple):
    allocation: Allocation
    hop: HopAllocation
    job: SaveJob


@dataclass
class Progress:
    """How much of an allocation is in the store."""

    namespace: bytes  # as at admission: the weights may change before its blocks are saved
    num_saved: int  # blocks
    snapshot_at: int  # in blocks, of the last snapshot that was kept for saving
    snapshots: list[tuple[int, list[int]]] = field(default_factory=list)  # to save: in blocks, and each hop's held slot


class StorePlanner:
    def __init__(self, admission: Admission, metrics: Metrics, clock: Callable[[], float]) -> None:
        self.admission = admission
        self.namespace: Callable[[], bytes] = bytes  # the membership sets it
        self._metrics = metrics
        self._clock = clock
        self._progress: WeakKeyDictionary[Allocation, Progress] = WeakKeyDictionary()
        self._to_load: list[Allocation] = []
        self._to_save: dict[Allocation, None] = {}
        self._first_admission: set[Allocation] = set()  # of those that load: their hits count as `cached_tokens`
        self._saved_at = self._aged_at = clock()
        self._fresh: tuple[set[bytes], set[bytes]] = (set(), set())  # blocks stored or loaded lately, and before that
        self._seconds_per_block = 0.0  # of the last load
        self._measured_at = 0.0

    def on_admission(self, allocation: Allocation, is_first: bool) -> None:
        request = allocation.request
        has_store = [hop.shard.info.has_store for hop in allocation.hops]
        if not any(has_store) or not allocation.is_cacheable:
            return
        namespace = self.namespace()
        num_cached = allocation.published
        stale = (index for index in range(num_cached) if not self._is_fresh(namespace + request.digest(index)))
        self._progress[allocation] = Progress(namespace, num_saved=next(stale, num_cached), snapshot_at=num_cached)
        if all(has_store) and self._beats_recomputing(allocation, request.reusable_blocks - num_cached):
            allocation.loading = True
            allocation.num_transfers += 1
            self._to_load.append(allocation)
            if is_first:
                self._first_admission.add(allocation)

    def _is_fresh(self, key: bytes) -> bool:
        return any(key in keys for keys in self._fresh)

    def _beats_recomputing(self, allocation: Allocation, num_blocks: int) -> bool:
        if num_blocks < MIN_LOAD_BLOCKS:
            return False
        step_tokens = min(num_blocks * BLOCK, max_step_tokens(allocation.route))
        computing = self.admission.balancer.expected_seconds(allocation.route, step_tokens) * BLOCK / step_tokens
        loading = self._seconds_per_block * 0.5 ** ((self._clock() - self._measured_at) / LOAD_TIME_HALF_LIFE)
        return not computing or loading < computing  # 0: no step has been measured yet

    # Loading

    def take_loads(self) -> list[Allocation]:
        """Each must be ended with `on_loaded`."""
        loads, self._to_load = self._to_load, []
        return loads

    def scope(self, allocation: Allocation, hop: HopAllocation) -> Scope:
        return Scope(hop.shard.info.attachment, self._progress[allocation].namespace, hop.span)

    def missing_run(self, allocation: Allocation, hop: HopAllocation) -> BlockRun:
        return _run(allocation, hop, range(allocation.published, allocation.request.reusable_blocks))

    def usable_blocks(self, allocation: Allocation, runs: list[LoadedRun]) -> list[np.ndarray | None]:
        """The routed experts of each block that all hops have loaded from one routing, which is the request's own."""
        usable: list[np.ndarray | None] = []
        for offset, tags in enumerate(zip(*(run.tags for run in runs))):
            by_hop = [run.experts[offset] for run in runs if run.experts is not None]
            rows = np.concatenate(by_hop, axis=1) if by_hop else None  # [BLOCK, layers, top_k]
            if len(set(tags)) > 1:
                break
            if rows is not None and not allocation.request.routed_experts.agrees(allocation.published + offset, rows):
                break
            usable.append(rows)
        return usable

    def on_loaded(
        self, allocation: Allocation, blocks: list[np.ndarray | None], slots: list[int], seconds: float
    ) -> None:
        """`blocks` are the routed experts of those to use. `slots` are held, and have each hop's state at their end."""
        request = allocation.request
        if blocks and not allocation.closed:
            progress = self._progress[allocation]
            loaded = range(allocation.published, allocation.published + len(blocks))
            allocation.resume_after(blocks, slots)
            self._fresh[0].update(progress.namespace + request.digest(index) for index in loaded)
            progress.snapshot_at = loaded.stop
            if progress.num_saved == loaded.start:
                progress.num_saved = loaded.stop
            self._seconds_per_block = seconds / max(len(blocks), MAX_SAVE_BLOCKS)  # a short load is mostly latency
            self._measured_at = self._clock()
            self._metrics.store_hits.inc(len(blocks) * BLOCK)
            if allocation in self._first_admission:
                request.cached_tokens = allocation.start
                self._metrics.cache_hits.inc(len(blocks) * BLOCK)
        self._first_admission.discard(allocation)
        for hop, slot in zip(allocation.hops, slots):
            if slot >= 0:
                hop.shard.states.release(slot)
        allocation.loading = False
        self.admission.retry()  # others may wait for this prefix
        self._unpin(allocation)

    # Saving

    def on_confirmed(self, allocation: Allocation, chunk: ScheduledChunk) -> None:
        progress = self._progress.get(allocation)
        if progress is None:
            return
        end = chunk.position + chunk.length - chunk.drafts
        has_snapshot = chunk.saves and end == allocation.published * BLOCK
        is_due = end in allocation.pinned_snapshots or allocation.published >= progress.snapshot_at + SNAPSHOT_BLOCKS
        if has_snapshot and is_due:
            slots = [
                hop.shard.states.hold(slot) if slot >= 0 else -1 for hop, slot in zip(allocation.hops, chunk.saves)
            ]
            progress.snapshots.append((allocation.published, slots))
            progress.snapshot_at = allocation.published
        if (progress.snapshots or progress.num_saved < allocation.published) and allocation not in self._to_save:
            allocation.num_transfers += 1
            self._to_save[allocation] = None

    def take_saves(self) -> list[Save]:
        """Each must be ended with `on_saved`. A finished request waits for no batch: others need its blocks."""
        now = self._clock()
        if now - self._aged_at > REFRESH_SECONDS:
            self._fresh = (set(), self._fresh[0] if now - self._aged_at < 2 * REFRESH_SECONDS else set())
            self._aged_at = now
        is_due = now - self._saved_at >= SAVE_SECONDS
        if is_due:
            self._saved_at = now
        ready = [allocation for allocation in self._to_save if is_due or allocation.closed]
        return [save for allocation in ready for save in self._next_saves(allocation)]

    def _next_saves(self, allocation: Allocation) -> list[Save]:
        request = allocation.request
        progress = self._progress[allocation]
        indices = range(progress.num_saved, min(allocation.published, progress.num_saved + MAX_SAVE_BLOCKS))
        progress.num_saved = indices.stop
        self._fresh[0].update(progress.namespace + request.digest(index) for index in indices)
        tags = [_tag(request, index) for index in indices]
        rows = request.routed_experts.blocks[indices.start : indices.stop]
        experts = np.stack(rows) if rows else None  # [blocks, BLOCK, layers, top_k]
        num_blocks, slots = progress.snapshots.pop(0) if progress.snapshots else (0, [-1] * len(allocation.hops))
        saves = []
        for hop, slot in zip(allocation.hops, slots):
            job = SaveJob(
                scope=self.scope(allocation, hop),
                run=_run(allocation, hop, indices),
                tags=tags,
                experts=None if experts is None else experts[:, :, hop.span.first : hop.span.last + 1],
                snapshot=snapshot_of(request, num_blocks, _tag(request, num_blocks - 1), slot) if slot >= 0 else None,
            )
            saves.append(Save(allocation, hop, job))
        allocation.num_transfers += len(saves)
        if not progress.snapshots and progress.num_saved == allocation.published:
            del self._to_save[allocation]
            self._unpin(allocation)
        return saves

    def on_saved(self, save: Save) -> None:
        if save.job.snapshot:
            save.hop.shard.states.release(save.job.snapshot.slot)
        self._unpin(save.allocation)

    def _unpin(self, allocation: Allocation) -> None:
        allocation.num_transfers -= 1
        self.admission.sweep(allocation)


def snapshot_of(request: Request, num_blocks: int, tag: bytes, slot: int) -> Snapshot:
    return Snapshot(digest=request.digest(num_blocks - 1), tag=tag, num_blocks=num_blocks, slot=slot)


def _run(allocation: Allocation, hop: HopAllocation, indices: range) -> BlockRun:
    digests = [allocation.request.digest(index) for index in indices]
    return BlockRun(digests, hop.blocks[indices.start : indices.stop])


def _tag(request: Request, index: int) -> bytes:
    """Backends list a token's experts in different orders, which mean the same."""
    recorded = request.routed_experts
    rows = np.sort(recorded.blocks[index]).astype("<u2").tobytes() if recorded.length else b""
    return hashlib.blake2b(rows, digest_size=TAG_BYTES).digest()
