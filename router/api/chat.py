"""POST /v1/chat/completions."""

from collections import Counter
from typing import Any

from router.agents.replies import Delta, ReplyParser, ToolCall
from router.api import meta
from router.api.conversation import encode_conversation, tools_of
from router.api.fields import ChatBody
from router.api.openai import Answer, Json, text_at
from router.api.service import Choice, Order, Service
from router.errors import RequestError
from shards.messages import Token


class Chat(Answer):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body)
        self.experts_in_sglext = body.return_routed_experts and not body.return_meta_info
        self.tools = None if body.tool_choice == "none" else tools_of(body)
        self.forced = body.tool_choice not in ("none", "auto")
        self.parsers: dict[int, ReplyParser] = {}  # by choice, once its stream has begun
        self.calls: Counter[int] = Counter()
        self.earlier_calls = sum(len(message.tool_calls or ()) for message in body.messages)

    def orders(self) -> list[Order]:
        body, service = self.body, self.service
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if body.stream and body.return_meta_info:
            raise RequestError("`return_meta_info` cannot go with `stream`.", "return_meta_info")
        if self.forced and not self.tools:
            raise RequestError("`tool_choice` asks for a call, but there are no `tools`.", "tool_choice")
        if self.tools and not self.forced and not service.replies.calls_tools:
            raise RequestError("The model has no known tool-call format: use a required `tool_choice`.", "tool_choice")
        if body.input_ids is None:
            self.prompt, param = encode_conversation(body, service.vocabulary), "messages"
        else:
            self.prompt, param = service.vocabulary.check(body.input_ids, "input_ids"), "input_ids"
        self.tail, choice = service.tail(self.prompt), body.tool_choice
        constraint = service.grammars.compile(
            schema=body.json_schema, tools=self.tools, parallel=body.parallel_tool_calls, prompt_tail=self.tail,
            tool_choice=choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        )  # fmt: skip
        order = self.order(
            self.prompt, param, logprobs=body.top_logprobs if body.logprobs else None, constraint=constraint,
            scale_logprobs=body.return_meta_info, markers=service.replies.markers,
            starts_text=not body.continue_final_message,
        )  # fmt: skip
        return [order]

    def extras(self) -> Json:
        return {"prompt_token_ids": self.prompt} if self.body.return_token_ids else {}

    def finish_reason(self, index: int, choice: Choice) -> str:
        reason = super().finish_reason(index, choice)
        return "tool_calls" if reason == "stop" and self.calls[index] else reason

    def whole(self, index: int, choice: Choice) -> Json:
        request, scheduler = choice.request, self.service.engine.scheduler
        piece = self._piece(index, choice.text, request.made, True)
        message = piece.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self.body.return_token_ids:
            piece["response_token_ids"] = piece["token_ids"]
        if self.body.return_meta_info:
            piece["meta_info"] = meta.meta_info(request, scheduler.version, scheduler.clock())
            if self.body.logprobs:
                piece["meta_info"] |= meta.logprobs(request, None, self.service.vocabulary)
            if self.body.return_routed_experts:
                piece["meta_info"] |= self.sglang_experts(choice)
        return {"message": message, **piece}

    def pieces(self, index: int, choice: Choice, at: int, last: bool) -> list[Json]:
        return [self._piece(index, text_at(choice, at, last), choice.request.made[at : at + 1], last)]

    def _piece(self, index: int, text: str, tokens: list[Token], last: bool) -> Json:
        body, deltas = self.body, []
        delta: Json = {}
        piece: Json = {"delta": delta, "logprobs": None}
        if index not in self.parsers:
            self.parsers[index] = self.service.replies.parser(self.tail, self.tools, self.forced)
            delta["role"] = "assistant"
            if body.echo and body.messages and body.messages[-1].role == "assistant":
                parts = body.messages[-1].content or ""
                deltas.append(Delta(parts if isinstance(parts, str) else "\n".join(p.get("text", "") for p in parts)))
            if body.return_prompt_token_ids:
                piece["prompt_token_ids"] = self.prompt
        deltas += self.parsers[index].feed(text) + (self.parsers[index].finish() if last else [])
        delta["content"] = "".join(each.content for each in deltas)
        if reasoning := "".join(each.reasoning for each in deltas):
            delta["reasoning_content"] = delta["reasoning"] = reasoning
        for call in (each.call for each in deltas if each.call):
            if body.parallel_tool_calls or not self.calls[index]:
                delta.setdefault("tool_calls", []).append(self._tool_call(call, self.calls[index]))
                self.calls[index] += 1
        if body.logprobs:
            piece["logprobs"] = {"content": [self._logprob(token) for token in tokens]}
        if body.return_token_ids:
            piece["token_ids"] = [token.id for token in tokens]
        return piece

    def _logprob(self, token: Token) -> Json:
        vocabulary = self.service.vocabulary

        def entry(id: int, logprob: float | None) -> dict[str, Any]:
            return {"token": vocabulary.text_of(id), "logprob": logprob, "bytes": list(vocabulary.bytes_of(id))}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top]}

    def _tool_call(self, call: ToolCall, index: int) -> Json:
        return {
            "index": index,
            "id": self.service.replies.call_id(call.name, self.earlier_calls + index),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
