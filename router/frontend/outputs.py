"""The output processor: all work on text and grammars, between a step's result and the next step.

The scheduler knows only token ids. This detokenises them, ends a request at a stop string, and hands the scheduler
each grammar's next mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from router.errors import RequestError
from router.scheduling.request import Finish, Request
from router.scheduling.scheduler import Scheduler


class TokenReader(Protocol):
    """An incremental detokeniser."""

    def push(self, token: int, is_stop: bool, may_stop: bool) -> str | None:
        """Returns the stop string that this token completed."""

    def close(self) -> None: ...


class TokenMatcher(Protocol):
    """A request's place in its grammar. `mask` and `advance` may raise `RequestError`."""

    def ready(self) -> bool:
        """False while its call has used up its share of the router's time."""

    def mask(self) -> np.ndarray: ...

    def advance(self, token: int) -> None: ...


@dataclass(eq=False)
class RequestStream:
    """A request, and those who follow its tokens."""

    request: Request
    detokenizer: TokenReader | None = None
    constraint: TokenMatcher | None = None
    notify: Callable[[], None] = lambda: None  # called when there are new tokens, and at the end
    num_processed: int = 0  # output tokens


class OutputProcessor:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._streams: dict[Request, RequestStream] = {}
        self._awaiting_mask: dict[Request, TokenMatcher] = {}

    def add(self, streams: Sequence[RequestStream]) -> None:
        """Submits the requests of one call to the scheduler, which takes all or none."""
        self._scheduler.add([stream.request for stream in streams])
        for stream in streams:
            self._streams[stream.request] = stream
            if stream.constraint:
                stream.request.constrained = True
                self._awaiting_mask[stream.request] = stream.constraint

    def fill_masks(self) -> None:
        """Before scheduling. A request whose grammar must rest gets no mask, and so takes a later step."""
        for request, constraint in list(self._awaiting_mask.items()):
            if constraint.ready():
                del self._awaiting_mask[request]
                try:
                    request.allowed = constraint.mask()
                except RequestError as error:
                    self._scheduler.fail(request, error)
        self.process()

    def process(self) -> None:
        """Follows each change in the scheduler with no await between, or a client could see tokens without text."""
        scheduler = self._scheduler
        now = scheduler.clock()
        for request in list(scheduler.updated):
            stream = self._streams[request]
            num_before = stream.num_processed
            if finish := self._read_tokens(stream):
                scheduler.end_at(request, stream.num_processed, finish)
            if stream.num_processed > num_before:
                scheduler.metrics.generated(request, stream.num_processed - num_before, now)
            if request.finish:
                self._close(stream, now)
            elif stream.constraint:
                self._awaiting_mask[request] = stream.constraint
            stream.notify()
        scheduler.updated.clear()

    def _read_tokens(self, stream: RequestStream) -> Finish | None:
        """Reads the new tokens, up to a stop string or a failure of the grammar."""
        sampling = stream.request.sampling
        for token in stream.request.output_tokens[stream.num_processed :]:
            stream.num_processed += 1
            is_stop = token.id in sampling.stop_ids
            may_stop = stream.num_processed >= sampling.min_tokens
            if stream.detokenizer and (matched := stream.detokenizer.push(token.id, is_stop, may_stop)):
                return Finish("stop", matched)
            if stream.constraint and not is_stop:
                try:
                    stream.constraint.advance(token.id)
                except RequestError as error:
                    return Finish("error", error=error)
        return None

    def _close(self, stream: RequestStream, now: float) -> None:
        del self._streams[stream.request]
        self._awaiting_mask.pop(stream.request, None)
        if stream.detokenizer:
            stream.detokenizer.close()
        self._scheduler.metrics.finished(stream.request, now)
