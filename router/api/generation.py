"""What all the generating routes share: turning each prompt's parameters into requests, and submitting them."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from router.api.call import Call, Choice
from router.api.experts import ExpertWriter
from router.api.input_processor import GenerationParams, InputProcessor
from router.api.preparer import Preparer, Result
from router.api.response_size import ResponseSize
from router.api.responses.store import NotStored, ResponseStore
from router.api.resumption import HEADER, MAX_RESUMABLE_CHOICES, Ticket
from router.api.uploads import Upload, Uploads
from router.errors import RequestError, context_exceeded
from router.frontend.client import EngineClient
from router.link.messages import PackedRequest
from router.link.packing import TokenLists, unpack
from router.model_info import ModelInfo
from router.scheduling.request import Request
from router.text.detokenizer import Detokenizer
from router.text.replies.constraint import Constraint
from router.text.replies.grammar import Grammar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SMALL_CALL_TOKENS = 16384  # a call of at most so many is set up on the loop
CHOICE_TOKENS = 128  # what setting up a choice costs, in prompt tokens
KEEP_ALIVE_SECONDS = 10.0  # of silence in the stream of a conversation


class Service:
    def __init__(self, model: ModelInfo, tokenizer: "PreTrainedTokenizerBase", engine: EngineClient) -> None:
        self.model = model
        self.engine = engine
        self.processor = InputProcessor(model, tokenizer)
        self.vocabulary = self.processor.vocabulary
        self.replies = self.processor.replies
        self.uploads = Uploads()
        self.preparer = Preparer(self.processor)
        self.experts = ExpertWriter(model, engine.count_expert_bytes)
        self.responses = ResponseStore(engine)
        self.keep_alive_seconds = KEEP_ALIVE_SECONDS
        self.writer = ThreadPoolExecutor(1, "answers")
        self._large_calls = ThreadPoolExecutor(1, "choices")
        self._token_lists = TokenLists(model.vocab_size)

    async def prepare(self, upload: Upload, key: str, work: Callable[..., Result], *args: object) -> Result:
        """`Preparer.run`. If the body refers to stored responses, `work` runs again with those as `history`."""
        try:
            return await self.preparer.run(upload, work, *args)
        except NotStored as missing:
            history = await self.responses.history(missing, key)
        attached = [history.input, *history.outputs.values()]
        return await self.preparer.run(upload, partial(work, history=history), *args, attached=attached)

    async def open(self, per_prompt: list[GenerationParams], ticket: Ticket, patience: float | None = None) -> Call:
        """Returns at the first token or after `patience` seconds; if resumed, once it has all that its client has."""
        _check_resumable(ticket, num_choices=sum(params.fields.n for params in per_prompt))
        self._check_capacity(per_prompt)
        size = ResponseSize(per_prompt, self.model, self.engine.state.limits.max_answer_mib << 20)
        constraints = await self.preparer.constraints(per_prompt)
        claimed = await self.engine.claim(ticket.resume_key) if ticket.cursor else None
        for params in per_prompt:
            params.salt = ticket.caller.salt(params.salt)
        making = self._choices(per_prompt, constraints, claimed)
        num_tokens = sum(params.fields.n * (len(params.tokens) + CHOICE_TOKENS) for params in per_prompt)
        if num_tokens <= SMALL_CALL_TOKENS and not claimed:
            choices = list(making)
        else:
            choices = await asyncio.get_running_loop().run_in_executor(self._large_calls, lambda: list(making))
        call = Call(self.engine, ticket, choices, size)
        await call.start(is_new=not claimed, patience=patience)
        return call

    def _check_capacity(self, per_prompt: list[GenerationParams]) -> None:
        """Only the prompt must fit the cache. The capacity is 0 while it is not known: the request then waits."""
        capacity = self.engine.state.capacity
        for params in per_prompt:
            if 0 < capacity < len(params.tokens):
                detail = f"`{params.param}` has {len(params.tokens)} tokens: no route has more cache"
                raise context_exceeded(detail, capacity, params.param)

    def _choices(
        self,
        per_prompt: list[GenerationParams],
        constraints: dict[Grammar, list[Constraint]],
        claimed: list[PackedRequest] | None,
    ) -> Iterator[Choice]:
        """The tokens of a resumed call are replayed through fresh detokenisers and grammars."""
        per_choice = [params for params in per_prompt for _ in range(params.fields.n)]
        if claimed:
            requests = list(unpack(claimed, self._token_lists, self.engine.clock()).values())
        else:
            requests = [request for params in per_prompt for request in self._requests(params)]
        for params, request in zip(per_choice, requests):
            constraint = constraints[params.grammar].pop() if params.grammar else None
            choice = Choice(request, self._detokenizer(params), constraint, params=params)
            choice.read_tokens()
            yield choice

    def _requests(self, params: GenerationParams) -> Iterator[Request]:
        prompt = self._token_lists.of(params.tokens)
        request = None
        for index in range(params.fields.n):
            request = Request(
                list(prompt),
                replace(params.sampling, seed=params.sampling.seed + (index << 65)),
                params.max_tokens,
                id=params.id,
                salt=params.salt,
                prompt_logprobs_from=params.prompt_logprobs_from,
                returns_experts=params.row_bytes > 0,
                twin=request,
                arrived_at=self.engine.clock(),
            )
            yield request

    def _detokenizer(self, params: GenerationParams) -> Detokenizer:
        return Detokenizer(
            self.vocabulary,
            [stop for stop in params.fields.stop if stop],
            keep_stop=params.keep_stop or params.fields.no_stop_trim,
            skip_special=params.fields.skip_special_tokens,
            markers=params.markers,
            starts_text=params.starts_text,
        )


def _check_resumable(ticket: Ticket, num_choices: int) -> None:
    if ticket.resume_key and num_choices > MAX_RESUMABLE_CHOICES:
        raise RequestError(f"A `resumable` request has at most {MAX_RESUMABLE_CHOICES} choices.", "resumable")
    if ticket.cursor and len(ticket.cursor.places) != num_choices:
        raise RequestError(f"{HEADER} is not the id of an event of this request.", HEADER)
