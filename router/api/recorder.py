"""Gives each generating call a record, and at its end a log line, a trace and a place in the metrics."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.api.access import Access
from router.api.endpoint import Handler
from router.api.records import CallRecord, Summary
from router.api.request_log import write_line
from router.frontend.client import EngineClient

if TYPE_CHECKING:
    from router.api.traces import Tracer


class Recorder:
    def __init__(
        self, engine: EngineClient, access: Access, log_requests: bool = True, tracer: "Tracer | None" = None
    ) -> None:
        self.tracer = tracer
        self._engine = engine
        self._access = access
        self._log_requests = log_requests

    def recorded(self, handler: Handler) -> Handler:
        """The handler finds its record with `record_of`."""

        async def recording(raw_request: HttpRequest) -> Response:
            record = CallRecord(raw_request, self._access.caller(raw_request), self._engine.clock, self._on_end)
            raw_request.scope["lapstrake.record"] = record
            try:
                return _Followed(await handler(raw_request), record.responded)
            except BaseException:  # Serve cancels the handler of a client that leaves
                record.responded()
                raise

        return recording

    def _on_end(self, call: Summary) -> None:
        if call.key is not None:
            report = self._engine.pending_report
            report.count(call.key, call.status, call.new_tokens._asdict())
            if call.error and call.status >= 500:
                report.note_failure(call.error.message, call.request_id)
        trace_id = self.tracer.trace(call) if self.tracer else None
        if self._log_requests:
            write_line(call, trace_id)


def record_of(raw_request: HttpRequest) -> CallRecord | None:
    """None on a route that does not generate."""
    return raw_request.scope.get("lapstrake.record")


class _Followed(Response):
    """Calls `after` however a response ends. A `BackgroundTask` would not run once the client has left."""

    def __init__(self, response: Response, after: Callable[[], None]) -> None:
        self._response = response
        self._after = after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._response(scope, receive, send)
        finally:
            self._after()
