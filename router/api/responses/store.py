"""The responses that a front end keeps in its memory. Any front end reaches them, by a question through the router.

A response is filed under its token signed with the caller's key, so no other key can name it.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from router.api.resumption import sign
from router.errors import RequestError
from router.frontend.client import EngineClient
from router.tasks import Tasks

MAX_BYTES = 256 << 20
MAX_INPUT_BYTES = 64 << 20  # of one response, with the items of all that came before it
RECORD_BYTES = 1024  # what a record costs besides its text
KEEP_SECONDS = 24 * 3600.0  # after its last use
POLL_SECONDS = 5.0  # for which a question about new events waits
EVENTS_PER_ANSWER = 4096
RESPONSE_ID = re.compile(r"resp_([0-9a-f]{32})")
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_[0-9]+")


def response_of_item(item_id: str) -> str:
    """An output item's id holds the token of its response."""
    found = ITEM_ID.fullmatch(item_id)
    return f"resp_{found[1]}" if found else ""


class NotStored(RequestError):
    """A body is parsed without the store at hand. This says what to fetch for a second try, and is then the 404."""

    response_ids: list[str]
    previous_id: str  # the one whose input is needed too

    @classmethod
    def of(cls, response_ids: list[str], previous_id: str, param: str | None) -> "NotStored":
        subject = f"What `{param}` refers to" if param else "The response"
        cause = "it was not stored, has expired, was lost with its front end, or is another key's"
        error = cls(f"{subject} is not found: {cause}.", param, status=404)
        error.response_ids = response_ids
        error.previous_id = previous_id
        return error


def name_of(response_id: str, key: str) -> str:
    """The name under which a response is filed, if `key` made it. It is the signature of that request's ticket."""
    found = RESPONSE_ID.fullmatch(response_id)
    if not found:
        raise NotStored.of([], "", param=None)
    return sign(found[1], key)


class History(NamedTuple):
    """What a request refers to, as JSON arrays of items."""

    outputs: dict[str, bytes]  # by response id
    input: bytes = b""  # of the previous response


NO_HISTORY = History({})


@dataclass(eq=False)
class Record:
    input: bytes  # JSON, as is all text here
    describe: Callable[[], str]  # the response as it now stands
    events: list[str] | None = None  # of a background response, by sequence number
    output: bytes | None = None  # None until it has ended
    task: asyncio.Task[None] | None = None
    size: int = 0
    used_at: float = 0.0
    news: asyncio.Event = field(default_factory=asyncio.Event)


class ResponseStore:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._records: dict[str, Record] = {}  # least recently used first
        self._bytes = 0
        self._running: set[Record] = set()
        self._tasks = Tasks()
        engine.on_question = self._answer

    # For the front end that makes a response

    def require_room(self, size: int) -> None:
        """A running response cannot be evicted."""
        if size + sum(record.size for record in self._running) > MAX_BYTES // 2:
            raise RequestError("Too many background responses are running: try again shortly.", status=429)

    def add(self, name: str, record: Record) -> None:
        record.used_at = self._engine.clock()
        self._records[name] = record
        self._running.add(record)
        self._charge(record, RECORD_BYTES + len(record.input))

    def run(self, record: Record, work: Coroutine[Any, Any, None]) -> None:
        """It outlives its HTTP request."""
        record.task = self._tasks.spawn(work)

    def append(self, record: Record, events: list[str]) -> None:
        assert record.events is not None
        record.events += events
        record.news.set()
        self._charge(record, sum(map(len, events)))

    def finish(self, record: Record, output: bytes) -> None:
        text = record.describe()
        record.describe = lambda: text
        record.output = output
        record.task = None
        record.news.set()
        self._charge(record, len(text) + len(output))
        self._running.remove(record)

    def _charge(self, record: Record, size: int) -> None:
        record.size += size
        self._bytes += size
        self._evict()

    def _evict(self) -> None:
        expired_before = self._engine.clock() - KEEP_SECONDS
        evicted = []
        for name, record in self._records.items():
            if self._bytes <= MAX_BYTES and record.used_at > expired_before:
                break
            if record not in self._running:
                self._bytes -= record.size
                evicted.append(name)
        for name in evicted:
            del self._records[name]

    # For any front end. Each raises a 404 if no front end has the response.

    async def read(self, name: str) -> str:
        return await self._ask(name, "read")

    async def cancel(self, name: str) -> str:
        response = await self._ask(name, "cancel")
        if not response:
            raise RequestError("Only a response that was made with `background` can be cancelled.")
        return response

    async def delete(self, name: str) -> None:
        await self._ask(name, "delete")

    async def events(self, name: str, start: int, wait: bool) -> tuple[list[str], bool]:
        """Some events from the sequence number `start` on, and whether they are the last."""
        events, are_last = await self._ask(name, "events", start, wait)
        if events is None:
            raise RequestError("Only a response that was made with `background` can be streamed again.", "stream")
        return events, are_last

    async def follow(self, name: str, start: int) -> AsyncGenerator[list[str], None]:
        """A background response's events from `start` to its end."""
        are_last = False
        while not are_last:
            events, are_last = await self.events(name, start, wait=True)
            start += len(events)
            yield events

    async def history(self, missing: NotStored, key: str) -> History:
        """What is stored of the missing responses."""
        outputs = {}
        input = b""
        for response_id in missing.response_ids:
            is_previous = response_id == missing.previous_id
            try:
                output, its_input = await self._ask(name_of(response_id, key), "items", is_previous)
            except NotStored:
                break
            if output is None:
                raise RequestError("The request refers to a response that has not ended.", missing.param)
            outputs[response_id] = output
            input = its_input or input
        return History(outputs, input)

    async def _ask(self, name: str, action: str, *args: object) -> Any:
        question = (name, action, *args)  # built-in types only: the router unpickles it, and the answer
        answer = await self._answer(question) if name in self._records else await self._engine.ask_front_ends(question)
        if answer is None:
            raise NotStored.of([], "", param=None)
        return answer

    async def _answer(self, question: tuple[Any, ...]) -> object:
        """None if the response is not here."""
        name, action, *args = question
        self._evict()
        record = self._records.pop(name, None)
        if record is None:
            return None
        self._records[name] = record
        record.used_at = self._engine.clock()
        match action:
            case "read":
                return record.describe()
            case "items":
                (with_input,) = args
                return record.output, record.input if with_input else b""
            case "events":
                return await self._events(record, *args)
            case "cancel":
                await self._stop(record)
                return "" if record.events is None else record.describe()
            case "delete":
                await self._stop(record)
                if self._records.pop(name, None):
                    self._bytes -= record.size
                return True
        return None

    @staticmethod
    async def _events(record: Record, start: int, wait: bool) -> tuple[list[str] | None, bool]:
        if record.events is None:
            return None, True
        if wait and start >= len(record.events) and record.output is None:
            record.news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await record.news.wait()
        end = start + EVENTS_PER_ANSWER
        return record.events[start:end], record.output is not None and end >= len(record.events)

    @staticmethod
    async def _stop(record: Record) -> None:
        if task := record.task:
            await asyncio.sleep(0)  # a task that is cancelled before its first step could not clean up
            task.cancel()
            await asyncio.wait([task])
