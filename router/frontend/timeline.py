"""Where one request's time went, by its front end's clock."""

from typing import Literal, NamedTuple

from router.history import Milestone

PhaseName = Literal["queue", "prefill", "decode", "preemption", "recovery"]


class Phase(NamedTuple):
    name: PhaseName
    start: float
    end: float
    route: str = ""
    cause: str = ""  # of a recovery


class Timeline:
    def __init__(self) -> None:
        self.milestones: list[tuple[float, Milestone]] = []
        self.ended_at: float | None = None

    def note(self, now: float, milestone: Milestone) -> None:
        self.milestones.append((now, milestone))

    def first(self, kind: str) -> float | None:
        return next((at for at, milestone in self.milestones if milestone.kind == kind), None)

    def phases(self, submitted_at: float, now: float) -> list[Phase]:
        """They follow each other without a gap.

        Once there is a token, a recovery or a preemption lasts until the next one, and so includes the recomputing.
        """
        end = self.ended_at or now
        phases = [Phase("queue", submitted_at, end)]
        has_sampled = False
        route = ""
        for at, (kind, detail) in self.milestones:
            if kind == "admitted":
                route = detail
                if has_sampled:
                    phases[-1] = phases[-1]._replace(route=route)
                    continue
                following = Phase("prefill", at, end, route)
            elif kind == "sampled":
                has_sampled = True
                following = Phase("decode", at, end, route)
            else:
                following = Phase("preemption" if kind == "preempted" else "recovery", at, end, cause=detail)
            phases[-1] = phases[-1]._replace(end=at)
            phases.append(following)
        return phases
