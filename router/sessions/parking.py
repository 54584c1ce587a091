"""Keeps the requests of resumable calls that no front end holds: those whose client has left, and finished ones.

A parked request computes nothing and holds no cache. A finished one stays too, since its last events may be lost.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

from router.scheduling.metrics import Metrics
from router.scheduling.request import Finish, Request
from router.scheduling.routed_experts import RoutedExperts

MAX_PARKED_BYTES = 256 << 20
# As Python objects:
REQUEST_BYTES = 2048
PROMPT_TOKEN_BYTES = 12
OUTPUT_TOKEN_BYTES = 150
ALTERNATIVE_BYTES = 110


class Parked(NamedTuple):
    requests: list[Request]
    since: float
    nbytes: int


class Parking:
    def __init__(self, metrics: Metrics, clock: Callable[[], float], timeout: float = 60.0) -> None:
        self.timeout = timeout
        self._metrics = metrics
        self._clock = clock
        self._began = clock()
        self._calls: dict[str, Parked] = {}  # by resume key, oldest first
        self._finished: dict[str, None] = {}  # those of them that have ended, whose clients most likely have it all
        self._nbytes = 0

    @property
    def is_young(self) -> bool:
        """A call that it does not know may then have been lost with an earlier router, and not have expired."""
        return self._clock() - self._began < self.timeout

    def put(self, key: str, requests: list[Request]) -> None:
        """Keeps copies of the requests as they are now."""
        self.remove(key)
        parked = Parked(list(map(_essentials, requests)), self._clock(), sum(map(_nbytes, requests)))
        self._calls[key] = parked
        self._nbytes += parked.nbytes
        if all(request.finish for request in requests):
            self._finished[key] = None
        while self._nbytes > MAX_PARKED_BYTES:
            self._discard(next(iter(self._finished or self._calls)))

    def get(self, key: str) -> list[Request] | None:
        self.expire()
        return self._calls[key].requests if key in self._calls else None

    def remove(self, key: str) -> None:
        if parked := self._calls.pop(key, None):
            self._finished.pop(key, None)
            self._nbytes -= parked.nbytes

    def abort(self, request_id: str | None) -> None:
        """Those with this id, or all."""
        for parked in self._calls.values():
            self._abort(parked, request_id)

    def expire(self) -> None:
        while self._calls:
            key, parked = next(iter(self._calls.items()))
            if self._clock() - parked.since < self.timeout:
                return
            self._discard(key)

    def _discard(self, key: str) -> None:
        self._abort(self._calls[key], None)
        self.remove(key)

    def _abort(self, parked: Parked, request_id: str | None) -> None:
        for request in parked.requests:
            if request.finish is None and request_id in (None, request.id):
                request.finish = Finish("abort")
                self._metrics.finished(request, parked.since)


def _essentials(request: Request) -> Request:
    kept = copy.copy(request)
    kept.drafter = None
    kept.allowed = None
    kept.failed_on = set()
    if not request.returns_experts:
        kept.routed_experts = RoutedExperts()
    return kept


def _nbytes(request: Request) -> int:
    """An estimate, in which blocks that requests share count for each."""
    per_token = OUTPUT_TOKEN_BYTES + (request.sampling.logprobs or 0) * ALTERNATIVE_BYTES
    size = REQUEST_BYTES + request.prompt_len * PROMPT_TOKEN_BYTES
    size += (len(request.output_tokens) + len(request.prompt_logprobs)) * per_token
    if request.sampling.report_kept:
        size += sum(token.kept.nbytes for token in request.output_tokens if token.kept is not None)
    if request.returns_experts and (blocks := request.routed_experts.blocks):
        size += len(blocks) * blocks[0].nbytes
    return size
