"""Follows the choices of one HTTP request, from their submission to their end."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from router.api.input_processor import GenerationParams
from router.api.response_size import ResponseSize
from router.api.resumption import HEADER, Cursor, EventIds, Place, Ticket
from router.errors import RequestError
from router.frontend.client import EngineClient
from router.frontend.outputs import RequestStream, Submission
from router.text.detokenizer import Detokenizer


@dataclass(eq=False)
class Choice(RequestStream):
    detokenizer: Detokenizer
    params: GenerationParams = field(kw_only=True)
    shown: int = 0  # tokens that a stream has sent

    @property
    def text(self) -> str:
        return "".join(self.detokenizer.pieces)


class Call:
    def __init__(self, engine: EngineClient, ticket: Ticket, choices: list[Choice], size: ResponseSize) -> None:
        """`choices` go prompt by prompt."""
        self.ticket = ticket
        self.choices = choices
        self._engine = engine
        self._size = size
        self._ids = EventIds(ticket, [choice.request for choice in choices]) if ticket.resume_key else None
        self._submission: Submission | None = None
        self._running = set(range(len(choices)))  # those of which the client lacks something
        self._changed: dict[int, None] = {}
        self._news = asyncio.Event()
        self._has_failed = False

    async def start(self, is_new: bool, patience: float | None = None) -> None:
        """Returns at the first token, so that an earlier failure gets a status code, or after `patience` seconds."""
        for index, choice in enumerate(self.choices):
            choice.notify = partial(self._note, index)
        self._submission = self._engine.add(self.choices, self.ticket.resume_key, is_new, self.ticket.caller.quota)
        if record := self.ticket.record:
            first_of_each_prompt = {id(choice.params): choice for choice in reversed(self.choices)}
            record.opened(self.choices, list(first_of_each_prompt.values()), is_resumed=bool(self.ticket.cursor))
        try:
            if self.ticket.cursor:
                await self._catch_up(self.ticket.cursor)
            else:
                await self._await_news(patience)
                self._raise_failure(list(self._changed))
        except BaseException:
            self.close()
            raise

    async def _catch_up(self, cursor: Cursor) -> None:
        """Waits until it has all that the client has, which takes time only where the tokens must be made again."""
        assert self._ids
        for choice, place in zip(self.choices, cursor.places):
            request = choice.request
            while not request.finish and (place.is_finished or len(request.output_tokens) < place.num_tokens):
                self._news.clear()
                await self._news.wait()
        self._raise_failure(list(self._running))
        for index, place in enumerate(cursor.places):
            self._ids.after_choice(index, place)
            self.choices[index].shown = place.num_tokens
            if place.is_finished:
                self._running.remove(index)
        if self._ids.checksum != cursor.checksum:
            self._has_failed = True
            cause = "The stream's tokens were lost, and came out differently when they were made again"
            raise RequestError(f"{cause}: send the request without {HEADER}.", HEADER, status=409)
        for index in sorted(self._running):
            self._note(index)

    def _note(self, index: int) -> None:
        self._changed[index] = None
        self._news.set()

    def _raise_failure(self, indices: list[int]) -> None:
        for index in indices:
            if (finish := self.choices[index].request.finish) and finish.error:
                self._has_failed = True
                raise finish.error

    async def _await_news(self, patience: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._news.wait()

    async def changes(self, patience: float | None = None) -> AsyncIterator[list[int]]:
        """The choices with news, or none after `patience` seconds without any.

        A slow reader gets more at a time, so nothing queues up for it here.
        """
        while self._running:
            await self._await_news(patience)
            self._news.clear()
            changed = [index for index in self._changed if index in self._running]
            self._changed = {}
            ended = [index for index in changed if self.choices[index].request.finish]
            self._running.difference_update(ended)
            for index in changed:
                self._size.count(index, self.choices[index].request)
            yield changed
            self._raise_failure(ended)

    def choice_event_id(self, index: int, is_finished: bool) -> str:
        """For the event that has just brought a choice to its `shown`. Empty unless the call is resumable."""
        return self._ids.after_choice(index, Place(self.choices[index].shown, is_finished)) if self._ids else ""

    def closing_event_id(self, number: int) -> str:
        """For the events after the last choice has finished, counted from 1."""
        return self._ids.after_closing(number) if self._ids else ""

    @property
    def is_small(self) -> bool:
        """Whether its whole answer can be made on the loop."""
        return self._size.bytes < 1 << 20 and sum(len(choice.request.tokens) for choice in self.choices) <= 2048

    async def wait(self) -> None:
        try:
            async for _ in self.changes():
                pass
        finally:
            self.close()

    def close(self) -> None:
        for choice in self.choices:
            choice.notify = lambda: None  # breaks the cycle, so the memory goes at once
        if self._submission:
            if record := self.ticket.record:
                record.closed(self._size.error)
            self._engine.drop(self._submission, may_resume=not self._has_failed)
            self._submission = None
