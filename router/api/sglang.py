"""POST /generate: SGLang's token-in, token-out route."""

import json
import uuid
from array import array
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from router.api import experts, long_json, meta
from router.api.generation import Call, Choice, Service
from router.api.http import MAX_NESTING, EventStream, answer_response, is_too_deep
from router.api.input_processor import GenerationParams, InputProcessor
from router.api.schemas import GenerateRequest, SamplingParams
from router.errors import RequestError
from router.text.replies.grammar import Grammar

DEFAULT_MAX_TOKENS = 128
GROWTH = 64  # each chunk repeats the whole answer, so past this length one is sent per 1/GROWTH of growth
REPEATED_ENTRIES = 1 << 21  # once a stream has repeated so many tokens and alternatives, one is sent per doubling


class GenerateResponder:
    """It may be made in a helper process. So its constructor fills `per_prompt`, and drops the body's large fields."""

    service: Service  # from `respond` on

    def __init__(self, processor: InputProcessor, body: GenerateRequest) -> None:
        processor.check_model(body.model)
        self.body = body
        if (body.text is None) == (body.input_ids is None):
            raise RequestError("Send either `text` or `input_ids`.", "input_ids")
        given: Any = body.input_ids if body.text is None else body.text
        self.param = "input_ids" if body.text is None else "text"
        self.batched = not isinstance(given, str) and not (given and isinstance(given[0], int))
        self.input_from = body.logprob_start_len if body.return_logprob and body.logprob_start_len >= 0 else None
        given = given if self.batched else [given]
        fields: list[SamplingParams] = _each(body.sampling_params, len(given), "sampling_params")
        rids = _each(body.rid, len(given), "rid")
        prompts = processor.encode(given, fields, True, self.param)
        grammars = _grammars(processor, fields, prompts)
        self.per_prompt = [self._params(processor, *each) for each in zip(prompts, fields, rids, grammars)]
        body.drop("text", "input_ids")

    def _params(
        self,
        processor: InputProcessor,
        tokens: "array[int]",
        fields: SamplingParams,
        rid: str | None,
        grammar: Grammar | None,
    ) -> GenerationParams:
        body = self.body
        if (self.input_from or 0) > len(tokens):
            raise RequestError(f"`logprob_start_len` is past the prompt's {len(tokens)} tokens.", "logprob_start_len")
        max_tokens = processor.max_tokens(
            len(tokens),
            fields.max_new_tokens,
            default=DEFAULT_MAX_TOKENS,
            min_tokens=fields.min_new_tokens,
            field_names=(self.param, "max_new_tokens"),
        )
        sampling = processor.sampling(
            fields,
            defaults={},  # as in SGLang: the checkpoint's would put a trainer's rollouts off-policy
            seed=fields.sampling_seed,
            constrained=grammar is not None,
            min_tokens=fields.min_new_tokens,
            logprobs=body.top_logprobs_num if body.return_logprob else None,
            scale_logprobs=True,
            report_kept=fields.custom_params.return_top_p_token_ids,
        )
        params = GenerationParams(
            tokens,
            self.param,
            fields,
            sampling,
            max_tokens,
            rid or uuid.uuid4().hex,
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
        call = await service.open(self.per_prompt)
        if self.body.stream:
            return EventStream(self._chunks(call), service.writer, call.close)
        await call.wait()
        if self.batched or len(call.choices) > 1:
            answer: Any = long_json.one_by_one(map(self._answer, call.choices))
        else:
            answer = self._answer(call.choices[0])
        return await answer_response(answer, service.writer, call.is_small)

    async def _chunks(self, call: Call) -> AsyncGenerator[list[Any], None]:
        entry_weight = 1 + self.body.top_logprobs_num
        repeated = 0
        async for changed in call.changes():
            events = []
            for index in changed:
                choice = call.choices[index]
                request = choice.request
                size = choice.shown + len(request.prompt_logprobs)
                growth = GROWTH if repeated < REPEATED_ENTRIES else 1
                if request.finish or len(request.output_tokens) - choice.shown >= size // growth:
                    repeated += size * entry_weight
                    choice.shown = len(request.output_tokens)
                    events.append(self._answer(choice) | {"index": index})
            yield events

    def _answer(self, choice: Choice) -> dict[str, Any]:
        body = self.body
        service = self.service
        request = choice.request
        info = meta.meta_info(request, service.engine)
        if body.return_logprob:
            info |= meta.logprobs(
                request, self.input_from, service.vocabulary if body.return_text_in_logprobs else None
            )
        if info["finish_reason"]:
            if request.sampling.report_kept:
                info |= meta.kept_tokens(request)
            if body.return_routed_experts:
                info |= service.experts.sglang(request, self._experts_start(service.processor, request.prompt_len))
        return {"text": choice.text, "output_ids": request.tokens[request.prompt_len :], "meta_info": info}


def _each(value: Any, count: int, param: str) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        raise RequestError(f"`{param}` must have one entry for each prompt.", param)
    return value if isinstance(value, list) else [value] * count


def _grammars(
    processor: InputProcessor, fields: list[SamplingParams], prompts: list["array[int]"]
) -> list[Grammar | None]:
    """One for each prompt. A schema that several share is read once."""
    by_schema: dict[str | None, list[int]] = {}
    for at, each in enumerate(fields):
        by_schema.setdefault(each.json_schema, []).append(at)
    grammars: dict[int, Grammar | None] = {}
    for text, places in by_schema.items():
        schema = None if text is None else _read_schema(text)
        grammars.update(zip(places, processor.grammars_for(schema, [prompts[at] for at in places])))
    return [grammars[at] for at in range(len(prompts))]


def _read_schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict) or is_too_deep(schema):
        message = f"`json_schema` must be a JSON object, nested at most {MAX_NESTING} deep."
        raise RequestError(message, "sampling_params.json_schema")
    return schema
