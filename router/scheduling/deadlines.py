"""Every step has a deadline that follows its size. A step that misses it is looked for, and not simply failed:
it may be slower than any before it, or queued behind one that is."""

from collections.abc import Iterable

from router.scheduling.scheduler import Scheduler
from router.scheduling.steps import Flight

MARGIN = 4  # times the expected computing time


class Deadlines:
    def __init__(self, scheduler: Scheduler, hang_timeout: float) -> None:
        self.scheduler = scheduler
        self.hang_timeout = hang_timeout

    def overdue(self) -> list[Flight]:
        """The steps to look for now. Results are taken in order, so only a route's oldest step counts."""
        balancer, found = self.scheduler.seating.balancer, []
        for route, (flight, *_) in self.scheduler.flights.items():
            if flight.deadline_from is None:
                continue
            allowed = self.hang_timeout + MARGIN * balancer.expected_seconds(route, flight.tokens)
            if self.scheduler.clock() - flight.deadline_from > allowed:
                flight.deadline_from = None
                found.append(flight)
        return found

    def extend(self, flight: Flight, oldest_recent_steps: Iterable[int | None]) -> bool:
        """Gives an overdue step more time, unless it is lost. Each hop says the oldest step that it has run lately.

        A step is on its way while a hop works on it, or on a step that was sent before it was last seen.
        """
        oldest = min((step for step in oldest_recent_steps if step is not None), default=None)
        if oldest is None or (flight.excused_up_to is not None and oldest > flight.excused_up_to):
            return False
        if flight.excused_up_to is None or oldest <= flight.id:
            flight.excused_up_to = self.scheduler.last_step_id
        flight.deadline_from = self.scheduler.clock()
        return True
