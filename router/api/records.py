"""Follows one call from its arrival to its end, and sums it up. Nothing here runs for each token, or sees any text."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from starlette.requests import Request as HttpRequest

from router.api.callers import Caller
from router.errors import RequestError
from router.frontend.outputs import RequestStream
from router.frontend.timeline import Phase

MAX_REQUEST_ID_LENGTH = 128
CLIENT_LEFT = 499  # nginx's status


class Tokens(NamedTuple):
    """As `usage` counts them: a prompt once, however many choices it has."""

    prompt: int = 0
    cached: int = 0
    generation: int = 0


@dataclass(frozen=True)
class Summary:
    """An ended call. Its times are those of the front end's clock, but for `unix_time`."""

    request_id: str | None
    response_id: str | None  # this and `submitted_at` are None if it was refused before it had any choices
    path: str
    trace_headers: dict[str, str]
    key: str | None  # its name; None if the caller had none that is valid
    status: int  # also of a failure in the middle of a stream
    end: str
    error: RequestError | None
    is_resumed: bool
    tokens: Tokens
    new_tokens: Tokens  # without those that an earlier connection of a resumed stream has counted
    unix_time: float  # of its arrival
    arrived_at: float
    submitted_at: float | None
    admitted_at: float | None  # of its first choice to be, as is the next
    first_token_at: float | None
    ended_at: float
    phases: list[list[Phase]]  # by choice


class CallRecord:
    """It ends once the HTTP response has ended and the call is closed, whichever comes last."""

    def __init__(
        self,
        raw_request: HttpRequest,
        caller: Caller | None,
        clock: Callable[[], float],
        on_end: Callable[[Summary], None],
    ) -> None:
        self.caller = caller
        self.error: RequestError | None = None  # that the client was sent
        headers = raw_request.headers
        # Serve's proxy makes one up where the client sent none, and returns it.
        self._request_id = headers.get("x-request-id", "")[:MAX_REQUEST_ID_LENGTH] or None
        self._trace_headers = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        self._path = raw_request.scope["path"]
        self._clock = clock
        self._on_end = on_end
        self._unix_time = time.time()
        self._arrived_at = clock()
        self._submitted_at: float | None = None
        self._choices: Sequence[RequestStream] = ()
        self._first_of_each_prompt: Sequence[RequestStream] = ()
        self._is_resumed = False
        self._earlier_tokens = Tokens()
        self._is_cut_short = False
        self._num_open = 1  # the response and, from `opened` on, the call

    def opened(
        self, choices: Sequence[RequestStream], first_of_each_prompt: Sequence[RequestStream], is_resumed: bool
    ) -> None:
        self._submitted_at = self._clock()
        self._choices = choices
        self._first_of_each_prompt = first_of_each_prompt
        self._is_resumed = is_resumed
        self._earlier_tokens = self._tokens()
        self._num_open += 1

    def closed(self, error: RequestError | None) -> None:
        """Before its unfinished choices are aborted. `error` has ended the call, and is none of theirs."""
        self.error = self.error or error
        self._is_cut_short = any(choice.request.finish is None for choice in self._choices)
        self._release()

    def responded(self) -> None:
        self._release()

    def _release(self) -> None:
        self._num_open -= 1
        if not self._num_open:
            self._on_end(self._summary())
            self._choices = self._first_of_each_prompt = ()

    def _tokens(self) -> Tokens:
        """A prompt counts once it has been admitted, which `cached_tokens` or a milestone tells."""
        admitted = [
            choice.request
            for choice in self._first_of_each_prompt
            if choice.request.cached_tokens is not None or choice.timeline.first("admitted") is not None
        ]
        return Tokens(
            prompt=sum(request.prompt_len for request in admitted),
            cached=sum(request.cached_tokens or 0 for request in admitted),
            generation=sum(len(choice.request.output_tokens) for choice in self._choices),
        )

    def _ending(self) -> tuple[int, str, RequestError | None]:
        finishes = [choice.request.finish for choice in self._choices if choice.request.finish]
        if error := self.error or next((finish.error for finish in finishes if finish.error), None):
            return error.status, "error" if error.status >= 500 else "refused", error
        if self._is_cut_short or not finishes:
            return CLIENT_LEFT, "cancelled", None
        reasons = {finish.reason for finish in finishes}
        return 200, next(reason for reason in ("abort", "length", "stop") if reason in reasons), None

    def _first(self, kind: str) -> float | None:
        times = (choice.timeline.first(kind) for choice in self._choices)
        return min((at for at in times if at is not None), default=None)

    def _summary(self) -> Summary:
        now = self._clock()
        status, end, error = self._ending()
        tokens = self._tokens()
        return Summary(
            request_id=self._request_id,
            response_id=self._choices[0].request.id if self._choices else None,
            path=self._path,
            trace_headers=self._trace_headers,
            key=self.caller.name if self.caller else None,
            status=status,
            end=end,
            error=error,
            is_resumed=self._is_resumed,
            tokens=tokens,
            new_tokens=Tokens(*(max(0, total - earlier) for total, earlier in zip(tokens, self._earlier_tokens))),
            unix_time=self._unix_time,
            arrived_at=self._arrived_at,
            submitted_at=self._submitted_at,
            admitted_at=self._first("admitted"),
            first_token_at=self._first("sampled"),
            ended_at=now,
            phases=[choice.timeline.phases(self._submitted_at or now, now) for choice in self._choices],
        )
