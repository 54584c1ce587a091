"""What all the generating routes share: turning orders into requests, and following them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from router.api.answer_size import AnswerSize
from router.api.experts import ExpertWriter
from router.api.intake import Intake, Order
from router.api.preparer import Preparer
from router.api.uploads import Uploads
from router.errors import context_exceeded
from router.model_info import ModelCard
from router.scheduling.ngram_drafter import Drafter
from router.scheduling.request import Request
from router.text.detokenizer import Transcript
from router.text.replies.constraint import Constraint
from router.text.replies.grammar import Grammar

if TYPE_CHECKING:  # helper processes import this module, and have no use for Ray
    from router.cluster.step_loop import Engine

SMALL_CALL_TOKENS = 16384  # a call of at most so many is set up on the loop
CHOICE_TOKENS = 128  # what setting up a choice costs, in prompt tokens


@dataclass
class Choice:
    request: Request
    transcript: Transcript
    shown: int = 0  # tokens that a stream has sent

    @property
    def text(self) -> str:
        return "".join(self.transcript.pieces)


@dataclass
class Call:
    """The choices of one HTTP request, prompt by prompt."""

    engine: "Engine"
    choices: list[Choice]
    size: AnswerSize
    _changed: dict[int, None] = field(default_factory=dict)
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    async def start(self) -> None:
        """Returns at the first token, so that an earlier failure still gets a status code of its own."""
        for index, choice in enumerate(self.choices):
            choice.request.notify = lambda index=index: self._note(index)  # type: ignore[misc]
        self.engine.add([choice.request for choice in self.choices])
        try:
            await self._news.wait()
            self._raise_failure(list(self._changed))
        except BaseException:
            self.close()
            raise

    def _note(self, index: int) -> None:
        self._changed[index] = None
        self._news.set()

    def _raise_failure(self, indices: list[int]) -> None:
        for index in indices:
            if (finish := self.choices[index].request.finish) and finish.error:
                raise finish.error

    async def changes(self) -> AsyncIterator[list[int]]:
        """The choices with news. A slow reader gets more at a time, so nothing queues up for it here."""
        running = set(range(len(self.choices)))
        while running:
            await self._news.wait()
            self._news.clear()
            changed, self._changed = [index for index in self._changed if index in running], {}
            ended = [index for index in changed if self.choices[index].request.finish]
            running.difference_update(ended)
            for index in changed:
                self.size.count(index, self.choices[index].request)
            yield changed
            self._raise_failure(ended)

    @property
    def is_small(self) -> bool:
        """Whether its whole answer can be made on the loop."""
        return self.size.bytes < 1 << 20 and sum(len(choice.request.tokens) for choice in self.choices) <= 2048

    async def wait(self) -> None:
        try:
            async for _ in self.changes():
                pass
        finally:
            self.close()

    def close(self) -> None:
        self.engine.abort([choice.request for choice in self.choices])
        for choice in self.choices:
            choice.request.notify = lambda: None  # breaks the cycle, so the memory goes at once


class Service:
    def __init__(
        self, card: ModelCard, tokenizer: Any, engine: "Engine", speculate: bool, max_answer_bytes: int
    ) -> None:
        self.card = card
        self.engine = engine
        self.speculate = speculate
        self.max_answer_bytes = max_answer_bytes
        self.intake = Intake(card, tokenizer)
        self.vocabulary = self.intake.vocabulary
        self.replies = self.intake.replies
        self.uploads = Uploads()
        self.preparer = Preparer(self.intake)
        self.experts = ExpertWriter(card, engine.scheduler.metrics)
        self.writer = ThreadPoolExecutor(1, "answers")
        self._large_calls = ThreadPoolExecutor(1, "choices")
        # One object for each id, which all prompts share: a token then takes 8 bytes in a list, not 40.
        self._ids = np.arange(card.vocab_size).astype(object)

    async def open(self, orders: list[Order]) -> Call:
        """Returns at the call's first token."""
        self.engine.scheduler.demand_room(sum(order.sampled.n for order in orders))
        self._check_capacity(orders)
        size = AnswerSize(orders, self.card, self.max_answer_bytes)
        constraints = await self.preparer.constraints(orders)
        making = (choice for order in orders for choice in self._choices(order, constraints))
        if sum(order.sampled.n * (len(order.tokens) + CHOICE_TOKENS) for order in orders) <= SMALL_CALL_TOKENS:
            choices = list(making)
        else:
            choices = await asyncio.get_running_loop().run_in_executor(self._large_calls, lambda: list(making))
        call = Call(self.engine, choices, size)
        await call.start()
        return call

    def _check_capacity(self, orders: list[Order]) -> None:
        """Only the prompt must fit the cache. The capacity is 0 while it is not known: the request then waits."""
        capacity = self.engine.scheduler.capacity()
        for order in orders:
            if 0 < capacity < len(order.tokens):
                detail = f"`{order.param}` has {len(order.tokens)} tokens: no route has more cache"
                raise context_exceeded(detail, capacity, order.param)

    def _choices(self, order: Order, constraints: dict[Grammar, list[Constraint]]) -> Iterator[Choice]:
        sampled = order.sampled
        stops = [stop for stop in sampled.stop if stop]
        prompt = self._ids[np.frombuffer(order.tokens, np.int32)].tolist()
        request = None
        for index in range(sampled.n):
            tokens = list(prompt)
            transcript = Transcript(
                self.vocabulary,
                stops,
                keep_stop=order.keep_stop or sampled.no_stop_trim,
                skip_special=sampled.skip_special_tokens,
                markers=order.markers,
                starts_text=order.starts_text,
            )
            request = Request(
                tokens,
                replace(order.sampling, seed=order.sampling.seed + (index << 65)),
                order.max_tokens,
                id=order.id,
                salt=order.salt,
                score_from=order.score_from,
                reader=transcript,
                constraint=constraints[order.grammar].pop() if order.grammar else None,
                drafter=Drafter(tokens) if self.speculate else None,
                twin=request,
            )
            yield Choice(request, transcript)
