"""POST /generate: SGLang's token-in, token-out route."""

import json
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from router.api import meta
from router.api.fields import GenerateBody, SamplingParams
from router.api.service import Call, Choice, Order, Service
from router.api.transport import EventStream, json_response
from router.errors import RequestError

DEFAULT_MAX_TOKENS = 128
GROWTH = 64  # each chunk repeats the whole answer, so past this length one is sent per 1/GROWTH of growth


class Generation:
    def __init__(self, service: Service, body: GenerateBody) -> None:
        self.service, self.body = service, body
        if (body.text is None) == (body.input_ids is None):
            raise RequestError("Send either `text` or `input_ids`.", "input_ids")
        given: Any = body.input_ids if body.text is None else body.text
        self.param = "input_ids" if body.text is None else "text"
        self.batched = not isinstance(given, str) and not (given and isinstance(given[0], int))
        self.prompts: list[Any] = given if self.batched else [given]
        self.input_from = body.logprob_start_len if body.return_logprob and body.logprob_start_len >= 0 else None

    def _each(self, value: Any, param: str) -> list[Any]:
        if isinstance(value, list) and len(value) != len(self.prompts):
            raise RequestError(f"`{param}` must have one entry for each prompt.", param)
        return value if isinstance(value, list) else [value] * len(self.prompts)

    def orders(self) -> list[Order]:
        body = self.body
        params: list[SamplingParams] = self._each(body.sampling_params, "sampling_params")
        prompts = self.service.encode(self.prompts, sum(each.n for each in params), True, self.param)
        return [self._order(*each) for each in zip(prompts, params, self._each(body.rid, "rid"))]

    def _order(self, tokens: list[int], params: SamplingParams, rid: str | None) -> Order:
        body = self.body
        if body.return_routed_experts:
            self._experts_start(len(tokens))
        if (self.input_from or 0) > len(tokens):
            raise RequestError(f"`logprob_start_len` is past the prompt's {len(tokens)} tokens.", "logprob_start_len")
        try:
            schema = None if params.json_schema is None else dict(json.loads(params.json_schema))
        except (ValueError, TypeError, RecursionError):
            raise RequestError("`json_schema` is not a JSON object.", "sampling_params.json_schema") from None
        return Order(
            tokens, params, rid or uuid.uuid4().hex, (self.param, "max_new_tokens"), params.max_new_tokens,
            DEFAULT_MAX_TOKENS, min_tokens=params.min_new_tokens, seed=params.sampling_seed,
            salt=json.dumps([body.cache_salt, body.extra_key]) if body.extra_key else body.cache_salt,
            logprobs=body.top_logprobs_num if body.return_logprob else None, scale_logprobs=True,
            report_kept=params.custom_params.return_top_p_token_ids,
            score_from=None if self.input_from is None else self.input_from + 1,
            constraint=self.service.constraint(tokens, schema),
        )  # fmt: skip

    def _experts_start(self, prompt_len: int) -> int:
        return self.service.experts.start(self.body.routed_experts_start_len, prompt_len, "routed_experts_start_len")

    async def respond(self) -> Response:
        self.service.check_model(self.body.model)
        call = await self.service.open(self.orders)
        await call.start()
        if self.body.stream:
            return EventStream(self._stream(call), call.close)
        await call.wait()
        return await self.service.in_thread(self._blocking, call.choices)

    def _blocking(self, choices: list[Choice]) -> Response:
        answers = [self._answer(choice) for choice in choices]
        return json_response(answers if self.batched or len(answers) > 1 else answers[0])

    async def _stream(self, call: Call) -> AsyncGenerator[list[Any], None]:
        async for changed in call.changes():
            events = []
            for index in changed:
                choice = call.choices[index]
                request = choice.request
                size = choice.shown + len(request.scored)
                if request.finish or len(request.made) - choice.shown >= size // GROWTH:
                    choice.shown = len(request.made)
                    events.append(self._answer(choice) | {"index": index})
            yield events

    def _answer(self, choice: Choice) -> dict[str, Any]:
        body, service, request = self.body, self.service, choice.request
        scheduler = service.engine.scheduler
        info = meta.meta_info(request, scheduler.version, scheduler.clock())
        if body.return_logprob:
            info |= meta.logprobs(
                request, self.input_from, service.vocabulary if body.return_text_in_logprobs else None
            )
        if info["finish_reason"]:
            if request.sampling.report_kept:
                info |= meta.kept_tokens(request)
            if body.return_routed_experts:
                info |= service.experts.sglang(request, self._experts_start(request.prompt_len))
        return {"text": choice.text, "output_ids": request.tokens[request.prompt_len :], "meta_info": info}
