"""POST /generate: SGLang's token-in, token-out route."""

import json
import uuid
from array import array
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import TypeVar, cast

from starlette.responses import Response

from router.api import experts, long_json, meta
from router.api.answer_format import answer_format
from router.api.call import Call, Choice
from router.api.generation import Service
from router.api.http import Event, EventStream, long_json_response
from router.api.input_processor import GenerationParams, InputProcessor, as_batch
from router.api.resumption import Ticket
from router.api.schemas import GenerateRequest, SamplingParams
from router.errors import RequestError
from router.json_types import Json
from router.text.replies.grammar import Grammar

T = TypeVar("T")

DEFAULT_MAX_TOKENS = 128
MAX_NAMED_IDS = 1 << 15  # they travel with the request to each hop
# SGLang's stream is cumulative: each chunk repeats the whole output. A chunk for every token would take quadratic time,
# so a chunk is sent only when the output has grown by 1/GROWTH_DIVISOR.
GROWTH_DIVISOR = 64
MAX_REPEATED_ENTRIES = 1 << 21  # tokens and top logprobs; a stream that has repeated more waits for each doubling


class GenerateResponder:
    """Serves one HTTP request, in the same two stages as `OpenAIResponder`."""

    service: Service  # set by `respond`

    def __init__(self, processor: InputProcessor, body: GenerateRequest, ticket: Ticket) -> None:
        processor.check_model(body.model)
        self.body = body
        self.ticket = ticket
        if body.text is not None and body.input_ids is None:
            self.param = "text"
            prompts, self.batched = as_batch(body.text)
        elif body.input_ids is not None and body.text is None:
            self.param = "input_ids"
            prompts, self.batched = as_batch(body.input_ids)
        else:
            raise RequestError("Send either `text` or `input_ids`.", "input_ids")
        wants_input_logprobs = body.return_logprob and body.logprob_start_len >= 0
        self.input_from = body.logprob_start_len if wants_input_logprobs else None
        fields: list[SamplingParams] = _per_prompt(body.sampling_params, len(prompts), "sampling_params")
        rids: list[str] = _per_prompt("" if body.rid is None else body.rid, len(prompts), "rid")
        encoded = processor.encode_prompts(prompts, fields, add_special_tokens=True, param=self.param)
        grammars = _grammars(processor, fields, encoded)
        named_ids = _named_ids(processor, body, len(prompts))
        self.per_prompt = [
            self._generation_params(processor, index, *each)
            for index, each in enumerate(zip(encoded, fields, rids, grammars, named_ids))
        ]
        body.drop("text", "input_ids", "token_ids_logprob")

    def _generation_params(
        self,
        processor: InputProcessor,
        index: int,
        tokens: "array[int]",
        fields: SamplingParams,
        rid: str,
        grammar: Grammar | None,
        named_ids: tuple[int, ...],
    ) -> GenerationParams:
        body = self.body
        if (self.input_from or 0) > len(tokens):
            raise RequestError(f"`logprob_start_len` is past the prompt's {len(tokens)} tokens.", "logprob_start_len")
        max_tokens = processor.resolve_max_tokens(
            prompt_len=len(tokens),
            requested=fields.max_new_tokens,
            default=DEFAULT_MAX_TOKENS,
            min_tokens=fields.min_new_tokens,
            prompt_param=self.param,
            limit_param="max_new_tokens",
        )
        sampling = processor.sampling_params(
            fields,
            defaults={},  # as in SGLang: the checkpoint's would put a trainer's rollouts off-policy
            seed=self.ticket.seed(fields.sampling_seed, index),
            constrained=grammar is not None,
            min_tokens=fields.min_new_tokens,
            logprobs=body.top_logprobs_num if body.return_logprob else None,
            scale_logprobs=True,
            report_kept=fields.custom_params.return_top_p_token_ids,
        )
        params = GenerationParams(
            tokens=tokens,
            param=self.param,
            fields=fields,
            sampling=replace(sampling, logprob_ids=named_ids),
            max_tokens=max_tokens,
            id=rid or uuid.uuid5(uuid.UUID(self.ticket.token), str(index)).hex,
            salt=json.dumps([body.cache_salt, body.extra_key]) if body.extra_key else body.cache_salt,
            prompt_logprobs_from=None if self.input_from is None else self.input_from + 1,
            grammar=grammar,
        )
        if body.return_routed_experts:
            params.rows_from = self._experts_start(processor, len(tokens))
            params.row_bytes = experts.wire_bytes(processor.model, experts.SGLANG_DTYPE)
        return params

    def _experts_start(self, processor: InputProcessor, prompt_len: int) -> int:
        return experts.resolve_start(
            processor.model, self.body.routed_experts_start_len, prompt_len, experts.SGLANG_START
        )

    async def respond(self, service: Service) -> Response:
        self.service = service
        call = await service.open(self.per_prompt, self.ticket)
        if self.body.stream:
            return EventStream(self._stream(call), service.writer, call.close)
        await call.wait()
        response: Json | long_json.Long
        if self.batched or len(call.choices) > 1:
            response = long_json.one_by_one(map(self._output, call.choices))
        else:
            response = self._output(call.choices[0])
        return await long_json_response(response, service.writer, call.is_small)

    async def _stream(self, call: Call) -> AsyncGenerator[list[Event], None]:
        num_named = max(len(params.sampling.logprob_ids) for params in self.per_prompt)
        entries_per_token = 1 + self.body.top_logprobs_num + num_named
        repeated_entries = 0
        async for changed in call.changes():
            chunks = []
            for index in changed:
                choice = call.choices[index]
                request = choice.request
                num_repeated = choice.shown + len(request.prompt_logprobs)
                num_new = len(request.output_tokens) - choice.shown
                divisor = GROWTH_DIVISOR if repeated_entries < MAX_REPEATED_ENTRIES else 1
                interval = cast(SamplingParams, choice.params.fields).stream_interval if choice.shown else 1
                if request.finish or num_new >= max(interval, num_repeated // divisor):
                    repeated_entries += num_repeated * entries_per_token
                    choice.shown = len(request.output_tokens)
                    event_id = call.choice_event_id(index, is_finished=meta.finish_reason(request) is not None)
                    chunks.append(Event(self._output(choice) | {"index": index}, event_id))
            yield chunks

    def _output(self, choice: Choice) -> Json:
        """All of a choice's output so far."""
        body = self.body
        service = self.service
        request = choice.request
        info = meta.meta_info(request, service.engine)
        if body.return_logprob:
            vocabulary = service.vocabulary if body.return_text_in_logprobs else None
            info |= meta.logprobs(request, self.input_from, vocabulary)
        if info["finish_reason"]:
            if request.sampling.report_kept:
                info |= meta.kept_tokens(request)
            if body.return_routed_experts:
                info |= service.experts.sglang(request, self._experts_start(service.processor, request.prompt_len))
        return {"text": choice.text, "output_ids": request.tokens[request.prompt_len :], "meta_info": info}


def _per_prompt(value: T | list[T], num_prompts: int, param: str) -> list[T]:
    """A field holds one value for all prompts, or a list with a value for each."""
    if not isinstance(value, list):
        return [value] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(f"`{param}` must have one entry for each prompt.", param)
    return value


def _named_ids(processor: InputProcessor, body: GenerateRequest, num_prompts: int) -> list[tuple[int, ...]]:
    """`token_ids_logprob`, for each prompt. As in SGLang, it does nothing without `return_logprob`."""
    param = "token_ids_logprob"
    if not (body.return_logprob and body.token_ids_logprob):
        return [()] * num_prompts
    given, is_per_prompt = as_batch(body.token_ids_logprob)
    if any(len(ids) > MAX_NAMED_IDS for ids in given):
        raise RequestError(f"`{param}` takes at most {MAX_NAMED_IDS} ids for a prompt.", param)
    checked = [tuple(processor.vocabulary.check(cast(list[int], ids), param)) for ids in given]
    return _per_prompt(checked if is_per_prompt else checked[0], num_prompts, param)


def _grammars(
    processor: InputProcessor, fields: list[SamplingParams], prompts: list["array[int]"]
) -> list[Grammar | None]:
    """A grammar for each prompt. A format that several prompts share is read once."""
    indices_by_format: dict[tuple[str | None, ...], list[int]] = {}
    for index, each in enumerate(fields):
        indices_by_format.setdefault((each.json_schema, each.regex, each.ebnf), []).append(index)
    grammars: dict[int, Grammar | None] = {}
    for indices in indices_by_format.values():
        answer = answer_format(fields[indices[0]], prefix="sampling_params.")
        shared = processor.grammars_for(answer, [prompts[index] for index in indices])
        grammars.update(zip(indices, shared))
    return [grammars[index] for index in range(len(prompts))]
