"""What the router knows of one worker."""

from dataclasses import dataclass

from router.cluster.workers import WorkerHandle
from router.scheduling.shard_state import ShardState
from shards.protocol.heartbeat import Heartbeat
from shards.protocol.messages import ShardInfo

# A refused shard is tried again with exponential back-off.
FIRST_RETRY_SECONDS = 2.0
LONGEST_RETRY_SECONDS = 60.0


@dataclass(eq=False)
class Member:
    """A worker, whether or not it serves."""

    worker: WorkerHandle
    heartbeat: Heartbeat | None = None
    info: ShardInfo | None = None  # once attached
    shard: ShardState | None = None  # while it serves
    refusal: str | None = None
    refused_at: int = 0  # the weights' serial then: newer ones get it another try
    retry_at: float = 0.0
    retry_seconds: float = FIRST_RETRY_SECONDS
    waits_for: str | None = None  # what keeps it from joining, where that is no fault of its own
    silent: bool = False

    @property
    def state(self) -> str:
        if self.shard:
            return "draining" if self.shard.draining else "ready"
        if self.silent:
            return "lost"
        return "refused" if self.refusal else "loading"

    @property
    def reason(self) -> str | None:
        """Why it does not serve, or not on every route."""
        if self.shard:
            others = ", ".join(sorted(other.name for other in self.shard.unreachable))
            return f"Its activations do not reach {others}: check the network between their nodes." if others else None
        if self.silent:
            return "It does not answer, or makes no progress."
        if self.refusal:
            return self.refusal
        if self.heartbeat and self.is_loading:
            if activity := self.heartbeat.activity.removeprefix(f"{self.heartbeat.name}: "):
                return f"It is loading. Its log says: {activity}"
            return "It is loading its weights and compiling its kernels."
        return self.waits_for or "It is about to join."

    @property
    def is_loading(self) -> bool:
        return self.heartbeat is not None and not self.heartbeat.loaded

    @property
    def router_epoch(self) -> str | None:
        """Of the router that it has just heard from."""
        return self.heartbeat.epoch if self.heartbeat and self.heartbeat.router_alive and not self.silent else None

    def refuse(self, refusal: str, weights_serial: int, now: float) -> None:
        """It is tried again, since the cause may go: a folder comes back, or a file is replaced."""
        if refusal != self.refusal:
            self.retry_seconds = FIRST_RETRY_SECONDS
        self.refusal = refusal
        self.refused_at = weights_serial
        self.retry_at = now + self.retry_seconds
        self.retry_seconds = min(2 * self.retry_seconds, LONGEST_RETRY_SECONDS)

    def is_backing_off(self, weights_serial: int, now: float) -> bool:
        return self.refusal is not None and self.refused_at == weights_serial and now < self.retry_at
