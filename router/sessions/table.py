"""Which front end each request belongs to. It passes their commands to the scheduler, and collects what they lack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from router.errors import RequestError
from router.history import Milestone
from router.limits import NO_QUOTA, Quota
from router.link.messages import Details, End, Mask, Park, RequestUpdate
from router.link.packing import Mirror, mirrors_of
from router.scheduling.request import Finish, Request
from router.scheduling.scheduler import Scheduler
from router.sessions.parking import Parking
from router.sessions.quotas import Quotas

CLAIMED_MESSAGE = "The stream was resumed on another connection."


@dataclass(eq=False)
class Session:
    """The requests that came over one link."""

    calls: dict[int, "OpenCall"] = field(default_factory=dict)  # by the key of each request that has had no `End`
    updates: list[RequestUpdate] = field(default_factory=list)  # to send
    milestones: list[tuple[int, Milestone]] = field(default_factory=list)  # to send, each with its request's key
    wants_masks: bool = False  # some of the updated requests cannot go on without one

    @property
    def is_urgent(self) -> bool:
        """Whether the updates have more than further tokens: a request's start or end, or a need for a mask."""
        return self.wants_masks or any(update.details for update in self.updates)


@dataclass(eq=False)
class OpenCall:
    session: Session
    requests: Mapping[int, Request]  # all of them, by key
    resume_key: str
    num_open: int


class Owner(NamedTuple):
    session: Session
    mirror: Mirror


class RequestTable:
    def __init__(self, scheduler: Scheduler) -> None:
        self.parking = Parking(scheduler.metrics, scheduler.clock)
        self.quotas = Quotas(scheduler.clock)
        self._scheduler = scheduler
        self._owners: dict[Request, Owner] = {}
        self._resumable: dict[str, OpenCall] = {}

    def add(
        self,
        session: Session,
        requests: Mapping[int, Request],
        resume_key: str = "",
        is_new: bool = True,
        quota: Quota = NO_QUOTA,
    ) -> None:
        """Takes all the requests of one call, or refuses them all. Of a resumable call, some may have finished."""
        unfinished = {key: request for key, request in requests.items() if request.finish is None}
        mirrors = mirrors_of(requests)
        prompt_tokens = sum(mirror.request.prompt_len for mirror in mirrors if is_new and mirror.twin is None)
        if is_new:
            try:
                self.quotas.require_room(quota, len(unfinished), prompt_tokens)
                self._scheduler.require_room(len(unfinished))
            except RequestError as error:
                session.updates += [_failure(key, error) for key in unfinished]
                return
        call = OpenCall(session, requests, resume_key, num_open=len(unfinished))
        self.quotas.add(quota, unfinished.values(), prompt_tokens)
        for mirror in mirrors:
            mirror.skip()
            if mirror.key in unfinished:
                session.calls[mirror.key] = call
                self._owners[mirror.request] = Owner(session, mirror)
        if resume_key:
            self.parking.remove(resume_key)
            self._resumable[resume_key] = call
        if unfinished:
            self._scheduler.add(list(unfinished.values()))
        else:
            self._close(call)

    def set_mask(self, session: Session, mask: Mask) -> None:
        if call := session.calls.get(mask.key):
            request = call.requests[mask.key]
            if len(request.output_tokens) == mask.num_output_tokens:
                request.allowed = mask.allowed

    def end(self, session: Session, end: End) -> None:
        if call := session.calls.pop(end.key, None):
            request = call.requests[end.key]
            del self._owners[request]
            self._scheduler.end_at(request, end.num_output_tokens, end.finish)
            self._scheduler.metrics.finished(request, self._scheduler.clock())
            call.num_open -= 1
            if not call.num_open:
                self._close(call)

    def park(self, session: Session, park: Park) -> None:
        if call := session.calls.get(park.key):
            self._close(call)

    def close(self, session: Session) -> None:
        """The link is gone. A front end that still lives submits its requests again."""
        for call in dict.fromkeys(session.calls.values()):
            self._close(call)

    def claim(self, resume_key: str) -> list[Request] | None:
        """A resumable call's requests. A front end that has not yet noticed its client leave loses them."""
        if call := self._resumable.get(resume_key):
            error = RequestError(CLAIMED_MESSAGE, status=409)
            call.session.updates += [_failure(key, error) for key in call.requests if key in call.session.calls]
            self._close(call)
        return self.parking.get(resume_key)

    def abort(self, request_id: str | None) -> None:
        """Those with this id, or all."""
        self.parking.abort(request_id)
        for request in self._scheduler.requests:
            if request_id in (None, request.id):
                self._scheduler.end(request, Finish("abort"))

    def _close(self, call: OpenCall) -> None:
        scheduler = self._scheduler
        is_parked = self._resumable.get(call.resume_key) is call
        if is_parked:
            del self._resumable[call.resume_key]
            self.parking.put(call.resume_key, list(call.requests.values()))
        for key, request in call.requests.items():
            if call.session.calls.pop(key, None):
                del self._owners[request]
                may_go_on = is_parked and request.finish is None  # its end is counted when it comes
                scheduler.end(request, Finish("abort"))
                if not may_go_on:
                    scheduler.metrics.finished(request, scheduler.clock())

    def collect(self) -> None:
        """Turns the scheduler's news into each session's `updates`."""
        scheduler = self._scheduler
        now = scheduler.clock()
        for request, milestone in scheduler.journal.milestones:
            if owner := self._owners.get(request):
                owner.session.milestones.append((owner.mirror.key, milestone))
        scheduler.journal.milestones.clear()
        for request in scheduler.updated:
            if owner := self._owners.get(request):
                session, mirror = owner
                update = mirror.update()
                session.updates.append(update)
                if update.tokens:
                    scheduler.metrics.stepped_request(request, len(update.tokens), now)
                    if request.constrained and request.finish is None:
                        session.wants_masks = True
        scheduler.updated.clear()


def _failure(key: int, error: RequestError) -> RequestUpdate:
    return RequestUpdate(key, [], Details(finish=Finish("error", error=error)))
