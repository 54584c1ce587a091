"""The envelope that chat and completions share: choices, usage, routed experts, and the order of a stream."""

import time
import uuid
from array import array
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any

from starlette.responses import Response

from router.api import experts
from router.api.generation import Call, Choice, Service
from router.api.http import EventStream, answer_response
from router.api.input_processor import GenerationParams, InputProcessor
from router.api.long_json import one_by_one
from router.api.meta import weight_versions
from router.api.schemas import OpenAIRequest
from router.errors import RequestError
from router.text.replies.grammar import Grammar

Json = dict[str, Any]


class OpenAIResponder:
    """One call's answer. A subclass says how a choice looks.

    It may be made in a helper process, so its constructor fills `per_prompt` and drops all large parts of the body.
    """

    prefix = ""
    kind = ""
    chunk_kind = ""
    service: Service  # from `respond` on
    call: Call

    def __init__(self, processor: InputProcessor, body: OpenAIRequest) -> None:
        processor.check_model(body.model)
        self.body = body
        self.id = body.rid or body.request_id or f"{self.prefix}-{uuid.uuid4().hex}"
        self.created = int(time.time())
        self.experts_in_sglext = body.return_routed_experts
        self.per_prompt: list[GenerationParams] = []

    def whole(self, index: int, choice: Choice) -> Json:
        raise NotImplementedError

    def piece(self, index: int, choice: Choice, at: int, last: bool) -> Json:
        """What a stream sends for the token at `at`. Past the tokens, there is only text that was held back."""
        raise NotImplementedError

    def finish_reason(self, index: int, choice: Choice) -> str:
        assert choice.request.finish
        return choice.request.finish.reason

    def extras(self) -> Json:
        """Top-level fields of the answer, or of a stream's first chunk."""
        return {}

    def params(
        self,
        processor: InputProcessor,
        tokens: "array[int]",
        param: str,
        *,
        grammar: Grammar | None,
        logprobs: int | None,
        scale_logprobs: bool = False,
        default_max_tokens: int | None = None,
        **sampling_fields: Any,
    ) -> GenerationParams:
        body = self.body
        defaults = processor.model.defaults
        if None not in (body.max_tokens, body.max_completion_tokens) and body.max_tokens != body.max_completion_tokens:
            raise RequestError("`max_tokens` and `max_completion_tokens` differ: send one.", "max_tokens")
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        row_bytes, rows_from = self._rows_wanted(processor, len(tokens))
        max_tokens = processor.max_tokens(
            len(tokens),
            getattr(body, limit),
            default=defaults.get("max_tokens") or default_max_tokens,
            min_tokens=body.min_tokens,
            field_names=(param, limit),
        )
        sampling = processor.sampling(
            body,
            defaults,
            seed=body.seed,
            constrained=grammar is not None,
            min_tokens=body.min_tokens,
            logprobs=logprobs,
            scale_logprobs=scale_logprobs,
        )
        return GenerationParams(
            tokens,
            param,
            body,
            sampling,
            max_tokens,
            self.id,
            salt=body.cache_salt,
            keep_stop=body.include_stop_str_in_output,
            grammar=grammar,
            row_bytes=row_bytes,
            rows_from=rows_from,
            **sampling_fields,
        )

    def _rows_wanted(self, processor: InputProcessor, prompt_len: int) -> tuple[int, int]:
        """The bytes of a row in the forms that are asked for, and the first row of any."""
        body = self.body
        model = processor.model
        row_bytes = 0
        starts = [prompt_len]
        if body.return_routed_experts:
            row_bytes += experts.wire_bytes(model, experts.SGLANG_DTYPE)
            starts.append(experts.resolve_start(model, body.routed_experts_start_len, prompt_len, experts.SGLANG_START))
        if (offset := body.routed_experts_prompt_start) is not None:
            row_bytes += experts.wire_bytes(model, experts.vllm_dtype(model))
            starts.append(experts.resolve_start(model, offset, prompt_len, "routed_experts_prompt_start"))
        return row_bytes, min(starts)

    def sglang_experts(self, choice: Choice) -> Json:
        request = choice.request
        offset = self.body.routed_experts_start_len
        start = experts.resolve_start(self.service.model, offset, request.prompt_len, experts.SGLANG_START)
        return self.service.experts.sglang(request, start)

    async def respond(self, service: Service) -> Response:
        self.service = service
        self.call = await service.open(self.per_prompt)
        if self.body.stream:
            return EventStream(self._stream(), service.writer, self.call.close)
        await self.call.wait()
        return await answer_response(self._blocking(), service.writer, self.call.is_small)

    def _envelope(self, kind: str, choices: Any) -> Json:
        name = self.service.model.name
        return {"id": self.id, "object": kind, "created": self.created, "model": name, "choices": choices}

    def _blocking(self) -> Json:
        choices = one_by_one(
            {"index": index, **self.whole(index, choice), **self._ending(index, choice)}
            for index, choice in enumerate(self.call.choices)
        )
        return self._envelope(self.kind, choices) | {"usage": self._usage(False)} | self.extras() | self._sglext()

    def _ending(self, index: int, choice: Choice) -> Json:
        request = choice.request
        body = self.body
        assert request.finish
        matched = request.finish.matched
        ending: Json = {
            "finish_reason": self.finish_reason(index, choice),
            "matched_stop": matched,
            "stop_reason": None if matched in self.service.model.eos_ids else matched,
        }
        if body.routed_experts_prompt_start is not None:
            ending["routed_experts"] = self.service.experts.vllm(request, body.routed_experts_prompt_start)
        if self.experts_in_sglext and len(self.call.choices) > 1:  # the top level has room for the first alone
            ending["sglext"] = self.sglang_experts(choice)
        if body.return_weight_versions:
            ending["weight_versions"] = weight_versions(request)
        return ending

    def _sglext(self) -> Json:
        return {"sglext": self.sglang_experts(self.call.choices[0])} if self.experts_in_sglext else {}

    def _usage(self, so_far: bool) -> Json:
        choices = self.call.choices
        firsts = [choice.request for choice in choices[:: self.body.n]]
        prompt = sum(request.prompt_len for request in firsts)
        made = sum(choice.shown if so_far else len(choice.request.output_tokens) for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens or 0 for request in firsts)},
        }

    async def _stream(self) -> AsyncGenerator[Iterable[Json], None]:
        extras = self.extras()
        async for changed in self.call.changes():
            # Generation goes on while a long batch is written, so the batch covers only what is there now.
            requests = [self.call.choices[index].request for index in changed]
            news = [
                (index, len(request.output_tokens), request.finish is not None and request.finish.error is None)
                for index, request in zip(changed, requests)
            ]
            yield self._chunks(news, extras)
        usage = {"usage": self._usage(False)} if self.body.stream_options.include_usage else {}
        yield [self._envelope(self.chunk_kind, []) | fields for fields in (self._sglext(), usage) if fields]

    def _chunks(self, news: list[tuple[int, int, bool]], extras: Json) -> Iterator[Json]:
        """`news` holds (choice, its tokens so far, whether it has ended). The stream's first chunk takes `extras`."""
        for index, made, ends in news:
            choice = self.call.choices[index]
            for at in range(choice.shown, max(made, choice.shown + ends)):
                last = ends and at >= made - 1
                piece = {"index": index, "finish_reason": None} | self.piece(index, choice, at, last)
                choice.shown = min(at + 1, made)
                if last:
                    piece |= self._ending(index, choice)
                usage = {"usage": self._usage(True)} if self.body.stream_options.continuous_usage_stats else {}
                yield self._envelope(self.chunk_kind, [piece]) | usage | extras
                extras.clear()


def text_at(choice: Choice, at: int, last: bool) -> str:
    pieces = choice.detokenizer.pieces
    return "".join(pieces[at:]) if last else pieces[at]
