"""Keeps steps that the router has given up on away from cache that it has handed out again."""

from shards.errors import StaleStep
from shards.messages import Step


class Fence:
    """Calls arrive in any order. A late step is harmless before any newer one has run, and refused after."""

    def __init__(self, epoch: str = "") -> None:
        self.epoch = epoch
        self.newest: tuple[int, tuple[int, ...]] = 0, ()  # the latest step's id, and the steps it said were wanted

    def admit(self, step: Step) -> None:
        if step.epoch != self.epoch or (step.id < self.newest[0] and step.id not in self.newest[1]):
            raise StaleStep(f"Step {step.id} is no longer wanted")
        self.newest = max(self.newest, (step.id, step.live))
