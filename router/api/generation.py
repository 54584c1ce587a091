"""What all the generating routes share: turning each prompt's parameters into requests, and following them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from router.api.experts import ExpertWriter
from router.api.input_processor import GenerationParams, InputProcessor
from router.api.preparer import Preparer
from router.api.response_size import ResponseSize
from router.api.uploads import Uploads
from router.engine import Engine
from router.errors import context_exceeded
from router.frontend.outputs import RequestStream
from router.model_info import ModelInfo
from router.scheduling.request import Request
from router.text.detokenizer import Detokenizer
from router.text.replies.constraint import Constraint
from router.text.replies.grammar import Grammar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SMALL_CALL_TOKENS = 16384  # a call of at most so many is set up on the loop
CHOICE_TOKENS = 128  # what setting up a choice costs, in prompt tokens


@dataclass(eq=False)
class Choice(RequestStream):
    detokenizer: Detokenizer
    shown: int = 0  # tokens that a stream has sent

    @property
    def text(self) -> str:
        return "".join(self.detokenizer.pieces)


@dataclass
class Call:
    """The choices of one HTTP request, prompt by prompt."""

    engine: Engine
    choices: list[Choice]
    size: ResponseSize
    _changed: dict[int, None] = field(default_factory=dict)
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    async def start(self) -> None:
        """Returns at the first token, so that an earlier failure still gets a status code of its own."""
        for index, choice in enumerate(self.choices):
            choice.notify = partial(self._note, index)
        self.engine.add(self.choices)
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
            changed = [index for index in self._changed if index in running]
            self._changed = {}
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
            choice.notify = lambda: None  # breaks the cycle, so the memory goes at once


class Service:
    def __init__(
        self, model: ModelInfo, tokenizer: "PreTrainedTokenizerBase", engine: Engine, max_answer_bytes: int
    ) -> None:
        self.model = model
        self.engine = engine
        self.max_answer_bytes = max_answer_bytes
        self.processor = InputProcessor(model, tokenizer)
        self.vocabulary = self.processor.vocabulary
        self.replies = self.processor.replies
        self.uploads = Uploads()
        self.preparer = Preparer(self.processor)
        self.experts = ExpertWriter(model, engine.metrics.returned_experts)
        self.writer = ThreadPoolExecutor(1, "answers")
        self._large_calls = ThreadPoolExecutor(1, "choices")
        # One object for each id, which all prompts share: a token then takes 8 bytes in a list, not 40.
        self._ids = np.arange(model.vocab_size).astype(object)

    async def open(self, per_prompt: list[GenerationParams]) -> Call:
        """Returns at the call's first token."""
        self.engine.require_room(sum(params.fields.n for params in per_prompt))
        self._check_capacity(per_prompt)
        size = ResponseSize(per_prompt, self.model, self.max_answer_bytes)
        constraints = await self.preparer.constraints(per_prompt)
        making = (choice for params in per_prompt for choice in self._choices(params, constraints))
        if sum(params.fields.n * (len(params.tokens) + CHOICE_TOKENS) for params in per_prompt) <= SMALL_CALL_TOKENS:
            choices = list(making)
        else:
            choices = await asyncio.get_running_loop().run_in_executor(self._large_calls, lambda: list(making))
        call = Call(self.engine, choices, size)
        await call.start()
        return call

    def _check_capacity(self, per_prompt: list[GenerationParams]) -> None:
        """Only the prompt must fit the cache. The capacity is 0 while it is not known: the request then waits."""
        capacity = self.engine.capacity()
        for params in per_prompt:
            if 0 < capacity < len(params.tokens):
                detail = f"`{params.param}` has {len(params.tokens)} tokens: no route has more cache"
                raise context_exceeded(detail, capacity, params.param)

    def _choices(self, params: GenerationParams, constraints: dict[Grammar, list[Constraint]]) -> Iterator[Choice]:
        fields = params.fields
        stops = [stop for stop in fields.stop if stop]
        prompt = self._ids[np.frombuffer(params.tokens, np.int32)].tolist()
        request = None
        for index in range(fields.n):
            tokens = list(prompt)
            detokenizer = Detokenizer(
                self.vocabulary,
                stops,
                keep_stop=params.keep_stop or fields.no_stop_trim,
                skip_special=fields.skip_special_tokens,
                markers=params.markers,
                starts_text=params.starts_text,
            )
            request = Request(
                tokens,
                replace(params.sampling, seed=params.sampling.seed + (index << 65)),
                params.max_tokens,
                id=params.id,
                salt=params.salt,
                prompt_logprobs_from=params.prompt_logprobs_from,
                twin=request,
            )
            constraint = constraints[params.grammar].pop() if params.grammar else None
            yield Choice(request, detokenizer, constraint)
