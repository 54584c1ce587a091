"""Bodies in, JSON and server-sent events out."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from router.api.long_json import dumps, fragments, take_slice
from router.errors import RequestError
from router.json_types import Json, JsonValue

log = logging.getLogger("lapstrake")
Body = TypeVar("Body", bound=BaseModel)
MAX_NESTING = 64
MAX_COMMAS = 1 << 22
MAX_BRACKETS = 1 << 20
MAX_UNCHUNKED_BYTES = 1 << 20  # a longer response is sent in chunks, without a Content-Length
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_UNION_TAGS = {"str", "int", "float", "bool", "Reasoning", "Thinking", "SamplingParams"}


def parse(data: bytes, schema: type[Body]) -> Body:
    return validate(read_json(data), schema)


def read_json(data: bytes) -> Json:
    # Parsed JSON takes up to 30 times its size in memory, so its values are counted before it is parsed.
    if data.count(b",") > MAX_COMMAS or data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise RequestError(f"The body has more than {MAX_COMMAS} commas or {MAX_BRACKETS} opening brackets: split it.")
    try:
        fields = json.loads(data or b"{}")
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        where = f" at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
        raise RequestError(f"The body is not valid JSON{where}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    if is_too_deep(fields):
        raise _too_deep()
    return fields


def is_too_deep(fields: Json) -> bool:
    """Breadth first, without recursion. `level` holds the objects and arrays at one depth."""
    level: list[JsonValue] = [fields]
    for _ in range(MAX_NESTING):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if type(value) in (dict, list)]
        if not level:
            return False
    return True


def _too_deep() -> RequestError:
    return RequestError(f"The body is nested more than {MAX_NESTING} deep.")


def validate(fields: Json, schema: type[Body]) -> Body:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        # A union gives an error for each of its members: report the first bad field's deepest. No value is quoted.
        errors = error.errors(include_input=False)
        of_first_field = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]]
        deepest = max(of_first_field, key=lambda each: len(each["loc"]))
        names = [str(part)[:64] for part in deepest["loc"]]
        param = ".".join(name for name in names if not _is_union_tag(name))
        raise RequestError(f"`{param}`: {deepest['msg'].removeprefix('Value error, ')}.", param) from None


def _is_union_tag(name: str) -> bool:
    """pydantic puts a union member's type, such as `list[int]` or `constrained-str`, into an error's path."""
    return "[" in name or "-" in name or name in _UNION_TAGS


def json_response(value: JsonValue, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


def error_body(error: RequestError) -> Json:
    error_type = "server_error" if error.status >= 500 else ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.status}}


class Dialect(NamedTuple):
    """How an API words an error, and ends a stream."""

    error_body: Callable[[RequestError], Json] = error_body
    error_event: str = ""  # its name
    last_event: str = "data: [DONE]\n\n"


OPENAI = Dialect()


def error_response(error: RequestError, dialect: Dialect = OPENAI) -> Response:
    response = json_response(dialect.error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def unexpected(error: Exception) -> RequestError:
    """Logs the traceback without the exception's message, which could quote a prompt."""
    log.error("Unexpected %s", type(error).__name__, exc_info=(Exception, Exception(), error.__traceback__))
    return RequestError(f"The server failed with {type(error).__name__}: see its log.", status=500)


async def _slices(text: Iterator[str], writer: Executor, *, start_on_loop: bool) -> AsyncGenerator[str, None]:
    """Serialises a slice at a time. All responses share `writer`'s single thread, which bounds their use of the GIL."""
    done = False
    if start_on_loop:
        piece, done = take_slice(text)
        yield piece
    while not done:
        piece, done = await asyncio.get_running_loop().run_in_executor(writer, take_slice, text)
        yield piece


async def long_json_response(value: JsonValue, writer: Executor, small: bool) -> Response:
    """`value` may hold `Long` values. A `small` response starts on the event loop, and mostly takes one slice."""
    slices = _slices(fragments(value), writer, start_on_loop=small)
    head = ""
    async for piece in slices:
        head += piece
        if len(head) > MAX_UNCHUNKED_BYTES:
            return StreamingResponse(_prepend(head, slices), media_type="application/json")
    return Response(head, media_type="application/json")


async def _prepend(head: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield head
    async for piece in rest:
        yield piece


class Event(NamedTuple):
    data: Json
    id: str = ""
    name: str = ""


# A string is written as it is. None marks work that makes no event, after which a slice may end.
Events = Iterable[Event | str | None]
KEEP_ALIVE_COMMENT = ": keep-alive\n\n"


def event_text(events: Events) -> Iterator[str]:
    for event in events:
        if not isinstance(event, Event):
            yield event or ""
            continue
        if event.name:
            yield f"event: {event.name}\n"
        yield f"id: {event.id}\ndata: " if event.id else "data: "
        yield from fragments(event.data)
        yield "\n\n"


class EventStream(StreamingResponse):
    """Server-sent events. A batch of short events is one write. `close` runs however the stream ends."""

    def __init__(
        self, batches: AsyncIterator[Events], writer: Executor, close: Callable[[], None], dialect: Dialect = OPENAI
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        self.close = close
        super().__init__(self._encode(batches, writer, dialect), headers=headers, media_type="text/event-stream")

    @staticmethod
    async def _encode(batches: AsyncIterator[Events], writer: Executor, dialect: Dialect) -> AsyncGenerator[str, None]:
        inside_event = False
        try:
            async for events in batches:
                async for piece in _slices(event_text(events), writer, start_on_loop=True):
                    if piece:
                        inside_event = not piece.endswith("\n\n")
                        yield piece
        except Exception as error:
            body = dialect.error_body(error if isinstance(error, RequestError) else unexpected(error))
            end_of_broken_event = "\n\n" if inside_event else ""
            yield "".join(event_text([end_of_broken_event, Event(body, name=dialect.error_event)]))
        if dialect.last_event:
            yield dialect.last_event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.close()
