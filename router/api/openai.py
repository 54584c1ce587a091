"""What OpenAI's chat and completions routes share: the response's frame, usage, routed experts and streaming."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from typing import NamedTuple

from starlette.responses import Response

from router.api import experts, long_json
from router.api.call import Call, Choice
from router.api.generation import Service
from router.api.http import KEEP_ALIVE_COMMENT, Event, Events, EventStream, long_json_response
from router.api.input_processor import GenerationParams, InputProcessor
from router.api.meta import weight_versions
from router.api.resumption import Cursor, Ticket
from router.api.schemas import OpenAIRequest
from router.errors import RequestError
from router.json_types import Json
from router.text.replies.grammar import Grammar
from shards.protocol.messages import Token


class _Progress(NamedTuple):
    """How far one choice had come when a batch of chunks was begun."""

    choice_index: int
    num_output_tokens: int
    finished: bool  # without an error


class OpenAIResponder(ABC):
    """Serves one HTTP request. A subclass gives the JSON of a choice.

    The constructor checks and tokenises the body, in a thread or a helper process. It must fill `per_prompt` and drop
    the body's large fields, since the object may be pickled back. `respond` then runs on the event loop.
    """

    id_prefix: str
    response_object: str  # the `object` field of a response
    chunk_object: str  # and of a stream's chunk
    keeps_alive = False  # with comments, which the readers of plain completions often cannot skip
    service: Service  # set by `respond`, as is `call`
    call: Call

    def __init__(self, processor: InputProcessor, body: OpenAIRequest, ticket: Ticket) -> None:
        processor.check_model(body.model)
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("`prompt_logprobs` cannot go with `stream`.", "prompt_logprobs")
        self.body = body
        self.ticket = ticket
        self.id = body.rid or body.request_id or f"{self.id_prefix}-{ticket.token}"
        self.experts_in_sglext = body.return_routed_experts
        self.per_prompt: list[GenerationParams] = []

    async def respond(self, service: Service) -> Response:
        self.service = service
        self.call = await service.open(self.per_prompt, self.ticket, self._patience)
        if self.body.stream:
            return EventStream(self._stream(), service.writer, self.call.close)
        await self.call.wait()
        return await long_json_response(self._full_response(), service.writer, self.call.is_small)

    @property
    def _patience(self) -> float | None:
        return self.service.keep_alive_seconds if self.keeps_alive and self.body.stream else None

    # What a subclass supplies

    @abstractmethod
    def full_choice(self, index: int, choice: Choice) -> Json:
        """A finished choice, for a response that is not streamed."""

    @abstractmethod
    def stream_choice(self, index: int, choice: Choice, position: int, last: bool) -> Json:
        """The choice in the chunk for one output token. A `position` past the tokens has only held-back text."""

    def finish_reason(self, index: int, choice: Choice) -> str:
        assert choice.request.finish
        return choice.request.finish.reason

    def extra_fields(self) -> Json:
        """Top-level fields of the response, or of a stream's first chunk."""
        return {}

    # From the body to generation parameters

    def _token_limit(self) -> tuple[int | None, str]:
        """The most tokens that the client wants, and the field that says so."""
        body = self.body
        if body.max_completion_tokens is None:
            return body.max_tokens, "max_tokens"
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise RequestError("`max_tokens` and `max_completion_tokens` differ: send one.", "max_tokens")
        return body.max_completion_tokens, "max_completion_tokens"

    def kept_tokens(self, processor: InputProcessor) -> slice | None:
        """The part of a prompt that `truncate_prompt_tokens` keeps. With -1, it is all that leaves room to answer."""
        count = self.body.truncate_prompt_tokens
        if count is None:
            return None
        if count == 0:
            raise RequestError("`truncate_prompt_tokens` must be -1, or at least 1.", "truncate_prompt_tokens")
        if count == -1:
            requested, _ = self._token_limit()
            count = max(1, processor.model.max_model_len - (1 if requested in (None, -1) else requested or 0))
        return slice(-count, None) if self.body.truncation_side == "left" else slice(count)

    def generation_params(
        self,
        processor: InputProcessor,
        tokens: "array[int]",
        param: str,
        *,
        grammar: Grammar | None,
        logprobs: int | None,
        scale_logprobs: bool = False,
        default_max_tokens: int | None = None,
    ) -> GenerationParams:
        """For the next prompt. `param` names the field that the prompt came from."""
        body = self.body
        defaults = processor.model.defaults
        requested, limit_param = self._token_limit()
        fills_context = requested == -1
        row_bytes, rows_from = self._routed_experts_wanted(processor, len(tokens))
        max_tokens = processor.resolve_max_tokens(
            prompt_len=len(tokens),
            requested=None if fills_context else requested,
            default=None if fills_context else defaults.get("max_tokens") or default_max_tokens,
            min_tokens=body.min_tokens,
            prompt_param=param,
            limit_param=limit_param,
        )
        logprobs_mode = body.logprobs_mode or processor.model.logprobs_mode
        sampling = processor.sampling_params(
            body,
            defaults=defaults,
            seed=self.ticket.seed(body.seed, prompt_index=len(self.per_prompt)),
            constrained=grammar is not None,
            min_tokens=body.min_tokens,
            logprobs=logprobs,
            scale_logprobs=scale_logprobs or logprobs_mode == "processed_logprobs",
        )
        return GenerationParams(
            tokens=tokens,
            param=param,
            fields=body,
            sampling=replace(sampling, prompt_logprobs=body.prompt_logprobs),
            max_tokens=max_tokens,
            id=self.id,
            salt=body.cache_salt,
            prompt_logprobs_from=None if body.prompt_logprobs is None else 1,
            keep_stop=body.include_stop_str_in_output,
            grammar=grammar,
            row_bytes=row_bytes,
            rows_from=rows_from,
        )

    def _routed_experts_wanted(self, processor: InputProcessor, prompt_len: int) -> tuple[int, int]:
        """A client may ask for SGLang's form, vLLM's or both. Returns the bytes per position and the first position."""
        body = self.body
        model = processor.model
        row_bytes = 0
        starts = [prompt_len]
        if body.return_routed_experts:
            row_bytes += experts.wire_bytes(model, experts.SGLANG_DTYPE)
            starts.append(experts.resolve_start(model, body.routed_experts_start_len, prompt_len, experts.SGLANG_START))
        if body.routed_experts_prompt_start is not None:
            row_bytes += experts.wire_bytes(model, experts.vllm_dtype(model))
            starts.append(
                experts.resolve_start(model, body.routed_experts_prompt_start, prompt_len, experts.VLLM_START)
            )
        return row_bytes, min(starts)

    # From outputs to a response or a stream

    def _full_response(self) -> Json:
        choices = long_json.one_by_one(
            {"index": index, **self.full_choice(index, choice), **self._final_fields(index, choice)}
            for index, choice in enumerate(self.call.choices)
        )
        response = self._frame(self.response_object, choices)
        response["usage"] = self._usage(streamed_only=False)
        return response | self.extra_fields() | self._sglext()

    async def _stream(self) -> AsyncGenerator[Events, None]:
        """Yields a batch of chunks whenever there are new tokens."""
        cursor = self.ticket.cursor
        extra_fields = {} if cursor else self.extra_fields()
        if cursor:
            yield self._replay(cursor)
        async for changed in self.call.changes(self._patience):
            # Generation goes on while a long batch is written, so the batch's extent is fixed here.
            progress = [self._progress(index) for index in changed]
            yield self._chunks(progress, extra_fields) if changed else [KEEP_ALIVE_COMMENT]
        usage = {"usage": self._usage(streamed_only=False)} if self.body.stream_options.include_usage else {}
        closing = [self._frame(self.chunk_object, []) | fields for fields in (self._sglext(), usage) if fields]
        events = [Event(chunk, self.call.closing_event_id(number)) for number, chunk in enumerate(closing, 1)]
        yield events[cursor.num_closing if cursor else 0 :]

    def _replay(self, cursor: Cursor) -> Iterator[None]:
        """Makes again the chunks that a resuming client has, which brings the reply parsers to where they were."""
        for index, place in enumerate(cursor.places):
            for position in range(0 if place.is_finished else place.num_tokens):
                entry = self.stream_choice(index, self.call.choices[index], position, last=False)
                for _ in long_json.fragments(entry):  # its lazy values count text offsets
                    yield None

    def _progress(self, index: int) -> _Progress:
        request = self.call.choices[index].request
        finished = request.finish is not None and request.finish.error is None
        return _Progress(index, len(request.output_tokens), finished)

    def _chunks(self, progress: list[_Progress], extra_fields: Json) -> Iterator[Event]:
        """One chunk for each new token. The stream's first chunk takes `extra_fields`, and empties it."""
        for index, num_tokens, finished in progress:
            choice = self.call.choices[index]
            end = num_tokens
            if finished:  # with no new token, a chunk must still carry the finish reason
                end = max(end, choice.shown + 1)
            for position in range(choice.shown, end):
                last = finished and position >= num_tokens - 1
                entry = {"index": index, "finish_reason": None} | self.stream_choice(index, choice, position, last)
                choice.shown = min(position + 1, num_tokens)
                if last:
                    entry |= self._final_fields(index, choice)
                chunk = self._frame(self.chunk_object, [entry])
                if self.body.stream_options.continuous_usage_stats:
                    chunk["usage"] = self._usage(streamed_only=True)
                yield Event(chunk | extra_fields, self.call.choice_event_id(index, is_finished=last))
                extra_fields.clear()

    def _frame(self, object_type: str, choices: list[Json] | long_json.Long) -> Json:
        name = self.service.model.name
        created = self.ticket.created
        return {"id": self.id, "object": object_type, "created": created, "model": name, "choices": choices}

    def _final_fields(self, index: int, choice: Choice) -> Json:
        """The fields that a choice gets when it has finished."""
        request = choice.request
        body = self.body
        assert request.finish
        matched = request.finish.matched
        fields: Json = {
            "finish_reason": self.finish_reason(index, choice),
            "matched_stop": matched,
            "stop_reason": None if matched in self.service.model.eos_ids else matched,
        }
        if body.routed_experts_prompt_start is not None:
            fields["routed_experts"] = self.service.experts.vllm(request, body.routed_experts_prompt_start)
        if self.experts_in_sglext and len(self.call.choices) > 1:  # the top-level `sglext` holds only the first choice
            fields["sglext"] = self.sglang_experts(choice)
        if body.return_weight_versions:
            fields["weight_versions"] = weight_versions(request)
        return fields

    def _usage(self, *, streamed_only: bool) -> Json:
        choices = self.call.choices
        first_of_each_prompt = [choice.request for choice in choices[:: self.body.n]]
        prompt_tokens = sum(request.prompt_len for request in first_of_each_prompt)
        cached_tokens = sum(request.cached_tokens or 0 for request in first_of_each_prompt)
        if streamed_only:
            completion_tokens = sum(choice.shown for choice in choices)
        else:
            completion_tokens = sum(len(choice.request.output_tokens) for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def token_text(self, token_id: int) -> str:
        """How logprobs name a token."""
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self.service.vocabulary.text_of(token_id)

    def prompt_logprobs(self, choice: Choice) -> Json:
        """vLLM's field: at each position but the first, the prompt's token and then the likeliest ones, by id."""
        if self.body.prompt_logprobs is None:
            return {}

        def describe(token: Token | None) -> Json | None:
            if token is None:
                return None
            ranked = [(token.id, token.logprob, token.rank)]
            ranked += [(id, logprob, rank) for rank, (id, logprob) in enumerate(token.top, 1) if id != token.id]
            return {
                str(id): {"logprob": logprob, "rank": rank, "decoded_token": self.service.vocabulary.text_of(id)}
                for id, logprob, rank in ranked
            }

        tokens = [None, *choice.request.prompt_logprobs]
        return {"prompt_logprobs": long_json.array(tokens, describe, weight=4 + 4 * self.body.prompt_logprobs)}

    def _sglext(self) -> Json:
        """SGLang's top-level field for its extensions to OpenAI's API."""
        return {"sglext": self.sglang_experts(self.call.choices[0])} if self.experts_in_sglext else {}

    def sglang_experts(self, choice: Choice) -> Json:
        request = choice.request
        offset = self.body.routed_experts_start_len
        start = experts.resolve_start(self.service.model, offset, request.prompt_len, experts.SGLANG_START)
        return self.service.experts.sglang(request, start)


def delta_text(choice: Choice, position: int, last: bool) -> str:
    """The text that one output token released. The last chunk also takes the text that was held back."""
    pieces = choice.detokenizer.pieces
    return "".join(pieces[position:]) if last else pieces[position]
