"""Every step has a deadline that follows its size. A step that misses it is looked for, and not simply failed:
it may be slower than any before it, or queued behind one that is."""

from collections.abc import Iterable

from router.scheduling.scheduler import Scheduler
from router.scheduling.steps import PendingStep

MARGIN = 4  # times the expected computing time


class Deadlines:
    def __init__(self, scheduler: Scheduler, hang_timeout: float) -> None:
        self.scheduler = scheduler
        self.hang_timeout = hang_timeout

    def overdue(self) -> list[PendingStep]:
        """The steps to look for now. Results are taken in order, so only a route's oldest step counts."""
        balancer = self.scheduler.admission.balancer
        found = []
        for route, (step, *_) in self.scheduler.pending.items():
            if step.deadline_from is None:
                continue
            allowed = self.hang_timeout + MARGIN * balancer.expected_seconds(route, step.tokens)
            if self.scheduler.clock() - step.deadline_from > allowed:
                step.deadline_from = None
                found.append(step)
        return found

    def extend(self, step: PendingStep, oldest_recent_steps: Iterable[int | None]) -> bool:
        """Gives an overdue step more time, unless it is lost. Each hop says the oldest step that it has run lately.

        A step is on its way while a hop works on it, or on a step that was sent before it was last seen.
        """
        oldest = min((step_id for step_id in oldest_recent_steps if step_id is not None), default=None)
        if oldest is None or (step.excused_up_to is not None and oldest > step.excused_up_to):
            return False
        if step.excused_up_to is None or oldest <= step.id:
            step.excused_up_to = self.scheduler.last_step_id
        step.deadline_from = self.scheduler.clock()
        return True
