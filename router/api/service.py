"""What all the generating routes share: turning checked fields into requests, and following them."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from router.agents.grammar import Constraint, Grammars
from router.agents.replies import ReplyFormat
from router.api.experts import ExpertWriter
from router.api.fields import MAX_CHOICES, Sampled
from router.card import ModelCard
from router.drafts import Drafter
from router.engine import Engine
from router.errors import RequestError, context_exceeded
from router.request import Request
from router.transcript import Transcript
from router.vocabulary import Vocabulary
from shards.messages import Sampling

Result = TypeVar("Result")
PROMPT_TAIL = 64  # tokens that tell a reply parser or a grammar where the prompt left off


@dataclass
class Order:
    """One prompt's wishes, in the same words for every route."""

    tokens: list[int]
    sampled: Sampled
    id: str
    params: tuple[str, str]  # what the route calls its prompt and its token limit
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # None: as many as fit
    defaults: dict[str, Any] = field(default_factory=dict)  # for the sampling fields that the client left out
    min_tokens: int = 0
    seed: int | None = None
    salt: str = ""
    logprobs: int | None = None
    scale_logprobs: bool = False
    report_kept: bool = False
    score_from: int | None = None
    keep_stop: bool = False
    starts_text: bool = False
    markers: frozenset[int] = frozenset()
    constraint: Constraint | None = None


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

    engine: Engine
    choices: list[Choice]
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
            yield changed
            self._raise_failure(ended)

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
    def __init__(self, card: ModelCard, tokenizer: Any, engine: Engine, speculate: bool) -> None:
        self.card, self.engine, self.speculate = card, engine, speculate
        self.vocabulary = Vocabulary(tokenizer, card.vocab_size, card.allow_control_tokens)
        self.replies = ReplyFormat.of(tokenizer, card.model_type)
        self.grammars = Grammars(tokenizer, card.vocab_size, sorted(card.eos_ids), self.replies)
        self.experts = ExpertWriter(card, engine.scheduler.metrics)
        self._threads = ThreadPoolExecutor(4, "prepare")

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.card.name):
            raise RequestError(f"`model` names no model that is served here: use {self.card.name!r}.", "model", 404)

    async def in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        """For tokenising, templates and grammars, whose time depends on the input."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def open(self, orders: Callable[[], list[Order]]) -> Call:
        self.engine.scheduler.demand_room(1)
        capacity = self.engine.scheduler.capacity()
        choices = await self.in_thread(lambda: [each for order in orders() for each in self._choices(order, capacity)])
        return Call(self.engine, choices)

    def encode(self, prompts: list[Any], choices: int, add_special_tokens: bool, param: str) -> list[list[int]]:
        if not 0 < choices <= MAX_CHOICES:
            raise RequestError(f"`{param}` must hold at least one prompt, and with `n` at most {MAX_CHOICES}.", param)
        vocabulary = self.vocabulary
        return [
            vocabulary.encode(each, add_special_tokens, param)
            if isinstance(each, str)
            else vocabulary.check(each, param)
            for each in prompts
        ]

    def tail(self, tokens: list[int]) -> str:
        return self.vocabulary.decode(tokens[-PROMPT_TAIL:])

    def constraint(self, tokens: list[int], schema: dict[str, Any] | None) -> Constraint | None:
        if schema is None:
            return None
        return self.grammars.compile(
            schema=schema, tools=None, tool_choice="none", parallel=False, prompt_tail=self.tail(tokens)
        )

    def _choices(self, order: Order, capacity: int) -> list[Choice]:
        sampled, max_tokens, sampling = order.sampled, self._max_tokens(order, capacity), self._sampling(order)
        stops, choices = [stop for stop in sampled.stop if stop], []
        for index in range(sampled.n):
            tokens, keep_stop = list(order.tokens), order.keep_stop or sampled.no_stop_trim
            transcript = Transcript(
                self.vocabulary, stops, keep_stop, sampled.skip_special_tokens, order.markers, order.starts_text
            )
            request = Request(
                tokens, replace(sampling, seed=sampling.seed + (index << 65)), max_tokens, order.id, order.salt,
                order.score_from, transcript, order.constraint.copy() if order.constraint else None,
                Drafter(tokens) if self.speculate else None,
            )  # fmt: skip
            choices.append(Choice(request, transcript))
        return choices

    def _max_tokens(self, order: Order, capacity: int) -> int:
        """Only the prompt must fit the cache. `capacity` is 0 while that is not known: the request then waits."""
        prompt, limit = order.params
        length, context = len(order.tokens), self.card.max_model_len
        if not length:
            raise RequestError(f"`{prompt}` is empty.", prompt)
        if length + (order.max_tokens != 0) > context:
            raise context_exceeded(f"`{prompt}` has {length} tokens, which leaves none for an answer", context, prompt)
        if capacity and length > capacity:
            raise context_exceeded(f"`{prompt}` has {length} tokens: no route has more cache", capacity, prompt)
        max_tokens = order.max_tokens
        if max_tokens is None:
            default = order.defaults.get("max_tokens") or order.default_max_tokens or context
            max_tokens = min(max(default, order.min_tokens), context - length)
        if length + max_tokens > context:
            raise context_exceeded(f"{length} prompt tokens and `{limit}` of {max_tokens} exceed it", context, limit)
        if order.min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is more than the {max_tokens} tokens allowed.", "min_tokens")
        return max_tokens

    def _sampling(self, order: Order) -> Sampling:
        sampled, vocabulary = order.sampled, self.vocabulary
        chosen = {
            name: value
            for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
            if (value := getattr(sampled, name)) is not None or (value := order.defaults.get(name)) is not None
        }
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in sampled.logit_bias):
            raise RequestError("The keys of `logit_bias` must be token ids.", "logit_bias")
        bias = {int(key): float(value) for key, value in sampled.logit_bias.items()}
        vocabulary.check(list(bias), "logit_bias")
        if order.constraint and sampled.ignore_eos:
            raise RequestError("`ignore_eos` cannot go with a format that must end.", "ignore_eos")
        stop_ids = frozenset(vocabulary.check(sampled.stop_token_ids, "stop_token_ids"))
        return Sampling(
            **chosen, seed=secrets.randbits(64) if order.seed is None else order.seed, logit_bias=bias,
            frequency_penalty=sampled.frequency_penalty, presence_penalty=sampled.presence_penalty,
            min_tokens=order.min_tokens, stop_ids=stop_ids if sampled.ignore_eos else stop_ids | self.card.eos_ids,
            logprobs=order.logprobs, scale_logprobs=order.scale_logprobs, report_kept=order.report_kept,
        )  # fmt: skip
