"""Passes one front end's question to the others. The router reads neither it nor the answer, and keeps nothing."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from router.link.messages import Answer, Question

# For so long after the router's start, or the loss of a link, a front end that lives may be without one.
RELINK_SECONDS = 3.0


@dataclass(eq=False)
class Listener:
    """One link."""

    questions: list[Question] = field(default_factory=list)  # to send


@dataclass(eq=False)
class _Poll:
    question: Question
    result: asyncio.Future[object]
    awaited: set[Listener] = field(default_factory=set)


class Relay:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` has the listeners' questions sent."""
        self._wake = wake
        self._listeners: set[Listener] = set()
        self._polls: dict[int, _Poll] = {}
        self._ids = count()
        self._seconds_since_change = 0.0

    async def ask(self, asker: Listener, content: object) -> object:
        """The first answer that is not None. None once every other front end has said so."""
        poll = _Poll(Question(next(self._ids), content), asyncio.get_running_loop().create_future())
        self._polls[poll.question.id] = poll
        for listener in self._listeners - {asker}:
            self._put(poll, listener)
        self._end_unanswered()
        try:
            return await poll.result
        finally:
            del self._polls[poll.question.id]

    def on_answer(self, listener: Listener, answer: Answer) -> None:
        poll = self._polls.get(answer.id)
        if poll is None or poll.result.done():
            return
        poll.awaited.discard(listener)
        if answer.value is not None:
            poll.result.set_result(answer.value)
        self._end_unanswered()

    def join(self, listener: Listener) -> None:
        self._listeners.add(listener)
        for poll in self._polls.values():
            self._put(poll, listener)

    def leave(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        self._seconds_since_change = 0.0
        for poll in self._polls.values():
            poll.awaited.discard(listener)

    def tick(self, seconds: float) -> None:
        self._seconds_since_change += seconds
        self._end_unanswered()

    def _put(self, poll: _Poll, listener: Listener) -> None:
        poll.awaited.add(listener)
        listener.questions.append(poll.question)
        self._wake()

    def _end_unanswered(self) -> None:
        if self._seconds_since_change < RELINK_SECONDS:
            return
        for poll in self._polls.values():
            if not (poll.awaited or poll.result.done()):
                poll.result.set_result(None)
