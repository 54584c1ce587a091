"""The router's record of one shard worker: its cache, its limits and its measured speed."""

from typing import Any

from router.scheduling.block_pool import BlockPool
from router.scheduling.draft_count import DraftCount
from router.scheduling.step_limit import StepLimit
from shards.protocol.messages import BLOCK, ShardInfo


class ShardState:
    """One incarnation: a worker that comes back gets a new state, with nothing cached."""

    def __init__(self, info: ShardInfo, worker: Any = None) -> None:
        self.info = info
        self.worker = worker  # the cluster's handle, which scheduling never touches
        self.name = info.name
        self.layers = info.layers
        self.seq_slots = BlockPool(info.seq_slots)
        self.blocks = BlockPool(info.blocks)
        self.states = BlockPool(info.states)
        self.step_limit = StepLimit(info.max_step_tokens)
        self.draft_count = DraftCount()  # for its head, if it has one
        self.unreachable: set[ShardState] = set()  # the shards that its activations do not get to
        self.address = ""  # of its local socket, where it shares the router's node
        self.draining = False
        self.slowness = 1.0  # its time for a layer, against the other shards'
        self.link_seconds = 0.0

    @property
    def running(self) -> int:
        return len(self.seq_slots.holders)

    @property
    def positions(self) -> int:
        return self.blocks.size * BLOCK

    @property
    def cache_used(self) -> float:
        """The share that running requests hold. Cached prefixes do not count, since they give way."""
        return max(len(pool.holders) / pool.size for pool in (self.blocks, self.states) if pool.size)

    def __repr__(self) -> str:
        return f"{self.name}[{self.layers}]"
