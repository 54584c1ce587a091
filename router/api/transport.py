"""Bodies in, JSON and server-sent events out."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request as Http
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from router.errors import RequestError

log = logging.getLogger("lapstrake")
Body = TypeVar("Body", bound=BaseModel)
MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
DISCARD_SECONDS = 1.0
INLINE_BYTES = 16 << 10  # a larger body is handled in a thread, so that it stalls no stream
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


async def read_bytes(http: Http) -> bytes:
    declared, data, pieces = http.headers.get("content-length", ""), bytearray(), http.stream()
    if not (declared.isdecimal() and int(declared) > MAX_BODY_BYTES):
        async for piece in pieces:
            data += piece
            if len(data) > MAX_BODY_BYTES:
                break
        else:
            return bytes(data)
    with suppress(TimeoutError):  # most clients read no answer until they have sent everything
        async with asyncio.timeout(DISCARD_SECONDS):
            async for _ in pieces:
                pass
    raise RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)


async def read(http: Http, kind: type[Body]) -> Body:
    data = await read_bytes(http)
    return parse(data, kind) if len(data) < INLINE_BYTES else await asyncio.to_thread(parse, data, kind)


def parse(data: bytes, kind: type[Body]) -> Body:
    too_deep = RequestError(f"The body is nested more than {MAX_NESTING} deep.")
    try:
        fields = json.loads(data or b"{}")
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        where = f" at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
        raise RequestError(f"The body is not valid JSON{where}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if type(value) in (dict, list)]
    if level:
        raise too_deep
    return validate(fields, kind)


def validate(fields: dict[str, Any], kind: type[Body]) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # Of a union's complaints, the one that got furthest. The value itself is never quoted.
        errors = error.errors(include_input=False)
        worst = max((each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"]))
        names = [str(part)[:64] for part in worst["loc"]]
        param = ".".join(name for name in names if "[" not in name and name not in _UNION_TAGS and "-" not in name)
        raise RequestError(f"`{param}`: {worst['msg'].removeprefix('Value error, ')}.", param) from None


_UNION_TAGS = {"str", "int", "float", "bool", "NamedTool", "SamplingParams"}


def dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Any, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.status}}


def error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def unexpected(error: Exception) -> RequestError:
    """Logs where it happened but not its message, which could quote a prompt."""
    log.error("Unexpected %s", type(error).__name__, exc_info=(Exception, Exception(), error.__traceback__))
    return RequestError(f"The server failed with {type(error).__name__}: see its log.", status=500)


class EventStream(StreamingResponse):
    """Each list of events is one write. `close` runs however the stream ends."""

    def __init__(self, batches: AsyncGenerator[list[Any], None], close: Callable[[], None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._encode(batches), headers=headers, media_type="text/event-stream")
        self.close = close

    @staticmethod
    async def _encode(batches: AsyncGenerator[list[Any], None]) -> AsyncGenerator[str, None]:
        try:
            async for events in batches:
                if events:
                    yield "".join(f"data: {dumps(event)}\n\n" for event in events)
        except Exception as error:
            yield f"data: {dumps(error_body(error if isinstance(error, RequestError) else unexpected(error)))}\n\n"
        yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.close()
