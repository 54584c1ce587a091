"""What the scheduler tells of its decisions: milestones for each request's front end, and incidents for operators."""

from router.history import Incidents, Milestone
from router.scheduling.allocation import Allocation
from router.scheduling.request import Request
from router.scheduling.shard_state import ShardState

SAMPLED = Milestone("sampled")


class Journal:
    def __init__(self) -> None:
        self.milestones: list[tuple[Request, Milestone]] = []  # the request table empties it
        self.incidents = Incidents()

    def note(self, request: Request, milestone: Milestone) -> None:
        self.milestones.append((request, milestone))

    def admitted(self, allocation: Allocation) -> None:
        route = " > ".join(f"{shard.name}[{span.first}-{span.last}]" for shard, span in allocation.route)
        self.note(allocation.request, Milestone("admitted", route))

    def sampled(self, request: Request, now: float) -> None:
        """Its first token on this route."""
        self.note(request, SAMPLED)
        if request.interrupted_at is not None:
            self.incidents.note("recovery", "An interrupted request went on.", pause_s=now - request.interrupted_at)

    def lost(self, shard: ShardState, has_failed: bool) -> str:
        """Returns the cause, for the shard's requests."""
        if shard.draining:
            return self.change(f"The shard {shard.name} has stopped.")
        if has_failed:
            return self.failure(f"The shard {shard.name} was lost.")
        return self.change(f"The shard {shard.name} was taken off its routes, to join again.")

    def failure(self, cause: str) -> str:
        self.incidents.note("failure", cause)
        return cause

    def change(self, cause: str) -> str:
        self.incidents.note("change", cause)
        return cause

    def recovery(self, text: str) -> None:
        self.incidents.note("recovery", text)
