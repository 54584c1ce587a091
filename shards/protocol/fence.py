"""Keeps steps that the router has given up on away from cache that it has handed out again."""

import uuid

from shards.protocol.errors import StaleStep
from shards.protocol.messages import Step


def epoch_after(epoch: str) -> str:
    """A router's fencing token. It counts on from what the workers hold, since a clock can be set back.

    Epochs compare as strings. The random part decides between two routers that start together.
    """
    return f"{int(epoch.partition('-')[0] or 0) + 1:020d}-{uuid.uuid4().hex}"


class Fence:
    """Calls arrive in any order. A late step is harmless before any newer one has run, and refused after."""

    def __init__(self, epoch: str = "") -> None:
        self.epoch = epoch
        self.newest: tuple[int, tuple[int, ...]] = 0, ()  # the latest step's id, and the steps it said were wanted

    def attach(self, epoch: str) -> None:
        if epoch < self.epoch:
            raise StaleStep("A later router has attached this shard")
        if epoch > self.epoch:
            self.epoch = epoch
            self.newest = 0, ()

    def admit(self, step: Step) -> None:
        if step.epoch != self.epoch or (step.id < self.newest[0] and step.id not in self.newest[1]):
            raise StaleStep(f"Step {step.id} is no longer wanted")
        self.newest = max(self.newest, (step.id, step.live))
