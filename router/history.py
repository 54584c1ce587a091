"""What has happened to a request, and to the service. Neither holds any of a request's text."""

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

MAX_INCIDENTS = 50
REPEAT_SECONDS = 60.0  # within which a repeat moves an incident up, and is not listed beside it


class Milestone(NamedTuple):
    """A turn in one request's life. `sampled` is its first token after each admission."""

    kind: Literal["admitted", "sampled", "preempted", "interrupted"]
    detail: str = ""  # the route that it was admitted to, or what interrupted it


class Incident(NamedTuple):
    since: float  # Unix time of its first occurrence
    time: float  # and of its latest
    kind: Literal["failure", "recovery", "change"]
    text: str
    times: int = 1
    pause_s: float | None = None  # the longest, where requests went on
    request_id: str | None = None  # the latest, where requests failed


class Incidents:
    """The latest failures and recoveries. Front ends keep a copy, and pass it on to the next router."""

    def __init__(self) -> None:
        self.recent: tuple[Incident, ...] = ()  # oldest first

    def note(
        self,
        kind: Literal["failure", "recovery", "change"],
        text: str,
        *,
        pause_s: float | None = None,
        request_id: str | None = None,
    ) -> None:
        now = time.time()
        self.add(Incident(now, now, kind, text, pause_s=pause_s, request_id=request_id))

    def add(self, new: Incident) -> None:
        """A flood of one failure must not push out its cause."""
        for old in reversed(self.recent):
            if old.text == new.text and new.time - old.time < REPEAT_SECONDS:
                pause_s = max(old.pause_s or 0.0, new.pause_s or 0.0) or None
                new = new._replace(since=old.since, times=old.times + new.times, pause_s=pause_s)
                break
        self.merge([new])

    def merge(self, copies: Iterable[Incident]) -> None:
        """Of two copies of one incident, the one with the higher count is the later."""
        by_count = sorted([*self.recent, *copies], key=lambda incident: incident.times)
        latest = {(incident.since, incident.text): incident for incident in by_count}
        self.recent = tuple(sorted(latest.values(), key=lambda incident: incident.time)[-MAX_INCIDENTS:])
