"""Carries out the store planner's loads and saves, by calls to the workers beside the steps."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from router.cluster.workers import CallFailed, WorkerLost, unless_lost
from router.scheduling.allocation import Allocation
from router.scheduling.scheduler import Scheduler
from router.scheduling.shard_state import ShardState
from router.scheduling.store_planner import Save, snapshot_of
from router.tasks import Tasks
from shards.protocol.messages import BLOCK
from shards.protocol.transfers import LoadedRun

log = logging.getLogger("lapstrake")
Result = TypeVar("Result")

SNAPSHOT_TRIES = 3  # the latest may have lost a layer to eviction
NOTHING = LoadedRun(tags=[], experts=None, has_snapshot=[])


class StoreTransfers:
    def __init__(
        self, scheduler: Scheduler, tasks: Tasks, lose: Callable[[ShardState, bool], None], wake: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._planner = scheduler.store
        self._tasks = tasks
        self._lose = lose
        self._wake = wake

    def start(self) -> None:
        """Starts the transfers that are due."""
        for allocation in self._planner.take_loads():
            self._tasks.spawn(self._load(allocation))
        by_shard: dict[ShardState, list[Save]] = defaultdict(list)
        for save in self._planner.take_saves():
            by_shard[save.hop.shard].append(save)
        for shard, saves in by_shard.items():
            self._tasks.spawn(self._save(shard, saves))

    async def _save(self, shard: ShardState, saves: list[Save]) -> None:
        if shard.info.has_store:
            await self._call(shard, shard.worker.save_blocks([save.job for save in saves]))
        for save in saves:
            self._planner.on_saved(save)
        self._wake()

    async def _load(self, allocation: Allocation) -> None:
        planner = self._planner
        began = self._scheduler.clock()
        calls = []
        for hop in allocation.hops:
            load = hop.shard.worker.load_blocks(planner.scope(allocation, hop), planner.missing_run(allocation, hop))
            calls.append(self._call(hop.shard, load))
        runs = [run or NOTHING for run in await asyncio.gather(*calls)]
        blocks = [] if allocation.closed else planner.usable_blocks(allocation, runs)
        slots = []
        if blocks and allocation.takes_snapshots:
            # As in memory: the next request that leaves the shared prefix here will find a snapshot.
            allocation.pinned_snapshots.add(allocation.start + len(blocks) * BLOCK)
            slots = allocation.hold_restore_slots()
            del blocks[await self._load_snapshot(allocation, runs, len(blocks), slots) :]
        planner.on_loaded(allocation, blocks, slots, seconds=self._scheduler.clock() - began)
        self._wake()

    async def _load_snapshot(self, allocation: Allocation, runs: list[LoadedRun], most: int, slots: list[int]) -> int:
        """Fills `slots` with the latest state that all hops have. Returns how many of the loaded blocks lead to it."""
        counts = [count for count in range(most, 0, -1) if all(run.has_snapshot[count - 1] for run in runs)]
        for count in counts[:SNAPSHOT_TRIES]:
            calls = []
            for hop, slot in zip(allocation.hops, slots):
                if slot >= 0:
                    snapshot = snapshot_of(
                        allocation.request, allocation.published + count, runs[0].tags[count - 1], slot
                    )
                    load = hop.shard.worker.load_snapshot(self._planner.scope(allocation, hop), snapshot)
                    calls.append(self._call(hop.shard, load))
            if all(await asyncio.gather(*calls)):
                return count
        return 0

    async def _call(self, shard: ShardState, call: Awaitable[Result]) -> Result | None:
        """Returns only once the call can no longer touch the cache: it has ended, or the shard must be attached anew.

        It needs no deadline, since a worker bounds its own waits for the store.
        """
        try:
            return await unless_lost(call, lambda: shard not in self._scheduler.admission.shards)
        except CallFailed as error:
            log.warning("A transfer between %s and the prefix store failed: %s", shard, error)
        except WorkerLost:
            self._lose(shard, False)
        return None
