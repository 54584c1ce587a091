"""The envelope that chat and completions share: choices, usage, routed experts, and the order of a stream."""

import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from router.api.fields import OpenAi
from router.api.meta import weight_versions
from router.api.service import Call, Choice, Order, Service
from router.api.transport import EventStream, json_response
from router.errors import RequestError

Json = dict[str, Any]


class Answer:
    """One call's answer. A subclass says how a choice looks."""

    prefix, kind, chunk_kind = "", "", ""

    def __init__(self, service: Service, body: OpenAi) -> None:
        self.service, self.body = service, body
        self.id = body.rid or body.request_id or f"{self.prefix}-{uuid.uuid4().hex}"
        self.created = int(time.time())
        self.experts_in_sglext = body.return_routed_experts

    def orders(self) -> list[Order]:
        """Runs in a thread."""
        raise NotImplementedError

    def whole(self, index: int, choice: Choice) -> Json:
        raise NotImplementedError

    def pieces(self, index: int, choice: Choice, at: int, last: bool) -> list[Json]:
        """What a stream sends for the token at `at`. Past the tokens, there is only text that was held back."""
        raise NotImplementedError

    def finish_reason(self, index: int, choice: Choice) -> str:
        assert choice.request.finish
        return choice.request.finish.reason

    def extras(self) -> Json:
        """Top-level fields of the answer, or of a stream's first chunk."""
        return {}

    def order(self, tokens: list[int], prompt_param: str, **wishes: Any) -> Order:
        body = self.body
        if None not in (body.max_tokens, body.max_completion_tokens) and body.max_tokens != body.max_completion_tokens:
            raise RequestError("`max_tokens` and `max_completion_tokens` differ: send one.", "max_tokens")
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if body.return_routed_experts:
            self._sglang_start(len(tokens))
        if body.routed_experts_prompt_start is not None:
            self.service.experts.start(body.routed_experts_prompt_start, len(tokens), "routed_experts_prompt_start")
        return Order(
            tokens, body, self.id, (prompt_param, limit), getattr(body, limit), min_tokens=body.min_tokens,
            seed=body.seed, salt=body.cache_salt, keep_stop=body.include_stop_str_in_output,
            defaults=self.service.card.defaults, **wishes,
        )  # fmt: skip

    def _sglang_start(self, prompt_len: int) -> int:
        return self.service.experts.start(self.body.routed_experts_start_len, prompt_len, "routed_experts_start_len")

    def sglang_experts(self, choice: Choice) -> Json:
        return self.service.experts.sglang(choice.request, self._sglang_start(choice.request.prompt_len))

    async def respond(self) -> Response:
        self.service.check_model(self.body.model)
        self.call: Call = await self.service.open(self.orders)
        await self.call.start()
        if self.body.stream:
            return EventStream(self._stream(), self.call.close)
        await self.call.wait()
        large = sum(len(choice.request.tokens) for choice in self.call.choices) > 2048
        return await self.service.in_thread(self._blocking) if large else self._blocking()

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        name = self.service.card.name
        return {"id": self.id, "object": kind, "created": self.created, "model": name, "choices": choices}

    def _blocking(self) -> Response:
        choices = [
            {"index": index, **self.whole(index, choice), **self._ending(index, choice)}
            for index, choice in enumerate(self.call.choices)
        ]
        answer = self._envelope(self.kind, choices) | {"usage": self._usage(False)} | self.extras()
        return json_response(answer | self._sglext(choices))

    def _ending(self, index: int, choice: Choice) -> Json:
        request, body = choice.request, self.body
        assert request.finish
        matched = request.finish.matched
        ending: Json = {
            "finish_reason": self.finish_reason(index, choice),
            "matched_stop": matched,
            "stop_reason": None if matched in self.service.card.eos_ids else matched,
        }
        if body.routed_experts_prompt_start is not None:
            ending["routed_experts"] = self.service.experts.vllm(request, body.routed_experts_prompt_start)
        if self.experts_in_sglext and len(self.call.choices) > 1:  # the top level has room for the first alone
            ending["sglext"] = self.sglang_experts(choice)
        if body.return_weight_versions:
            ending["weight_versions"] = weight_versions(request)
        return ending

    def _sglext(self, endings: list[Json]) -> Json:
        if not self.experts_in_sglext:
            return {}
        first = next((each["sglext"] for each in endings if each["index"] == 0 and "sglext" in each), None)
        return {"sglext": first or self.sglang_experts(self.call.choices[0])}

    def _usage(self, so_far: bool) -> Json:
        choices = self.call.choices
        firsts = [choice.request for choice in choices[:: self.body.n]]
        prompt = sum(request.prompt_len for request in firsts)
        made = sum(choice.shown if so_far else len(choice.request.made) for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens or 0 for request in firsts)},
        }

    async def _stream(self) -> AsyncGenerator[list[Json], None]:
        options, extras, first_ending = self.body.stream_options, self.extras(), []
        async for changed in self.call.changes():
            events = []
            for index in changed:
                choice = self.call.choices[index]
                finish, made = choice.request.finish, len(choice.request.made)
                ends = finish is not None and finish.error is None
                for at in range(choice.shown, max(made, choice.shown + ends)):
                    last = ends and at >= made - 1
                    pieces = [{"index": index, "finish_reason": None} | p for p in self.pieces(index, choice, at, last)]
                    choice.shown = min(at + 1, made)
                    if last:
                        pieces[-1] |= self._ending(index, choice)
                        first_ending += pieces[-1:] if index == 0 else []
                    for piece in pieces:
                        usage = {"usage": self._usage(True)} if options.continuous_usage_stats else {}
                        events.append(self._envelope(self.chunk_kind, [piece]) | usage | extras)
                        extras = {}
            yield events
        closing = [self._sglext(first_ending), {"usage": self._usage(False)} if options.include_usage else {}]
        yield [self._envelope(self.chunk_kind, []) | fields for fields in closing if fields]


def text_at(choice: Choice, at: int, last: bool) -> str:
    pieces = choice.transcript.pieces
    return "".join(pieces[at:]) if last else pieces[at]
