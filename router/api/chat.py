"""POST /v1/chat/completions."""

from collections import Counter
from typing import Any

from router.api import meta
from router.api.conversation import encode_conversation, tools_of
from router.api.generation import Choice
from router.api.input_processor import InputProcessor
from router.api.long_json import array
from router.api.openai import Json, OpenAIResponder, text_at
from router.api.schemas import ChatCompletionRequest
from router.errors import RequestError
from router.scheduling.request import Finish
from router.text.replies.formats import Delta, ReplyParser, ToolCall
from shards.protocol.messages import Token

MAX_TOOL_VALUES = 1 << 18  # in all of `tools`, which the router keeps for its reply parser


class ChatResponder(OpenAIResponder):
    prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    body: ChatCompletionRequest

    def __init__(self, processor: InputProcessor, body: ChatCompletionRequest) -> None:
        super().__init__(processor, body)
        self.experts_in_sglext = body.return_routed_experts and not body.return_meta_info
        self.tools = None if body.tool_choice == "none" else tools_of(body)
        self.forced = body.tool_choice not in ("none", "auto")
        self.parsers: dict[int, ReplyParser] = {}  # by choice, once its stream has begun
        self.calls: Counter[int] = Counter()
        self.earlier_calls = sum(len(message.tool_calls or ()) for message in body.messages)
        self._check(processor)
        if body.input_ids is None:
            param = "messages"
            given = encode_conversation(body, processor.vocabulary, processor.model.max_model_len)
        else:
            param = "input_ids"
            given = body.input_ids
        (self.prompt,) = processor.encode([given], [body], False, param)
        self.tail = processor.tail(self.prompt)
        choice = body.tool_choice
        grammar = processor.grammars.write(
            schema=body.json_schema,
            tools=self.tools,
            tool_choice=choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            parallel=body.parallel_tool_calls,
            prompt_tail=self.tail,
        )
        params = self.params(
            processor,
            self.prompt,
            param,
            grammar=grammar,
            logprobs=body.top_logprobs if body.logprobs else None,
            scale_logprobs=body.return_meta_info,
            markers=processor.replies.markers,
            starts_text=not body.continue_final_message,
            echo=_echo(body),
            returns_prompt=body.return_prompt_token_ids,
        )
        self.per_prompt = [params]
        body.drop("messages", "tools", "tool_choice", "input_ids", "chat_template_kwargs", "response_format")

    def _check(self, processor: InputProcessor) -> None:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if body.stream and body.return_meta_info:
            raise RequestError("`return_meta_info` cannot go with `stream`.", "return_meta_info")
        if self.forced and not self.tools:
            raise RequestError("`tool_choice` asks for a call, but there are no `tools`.", "tool_choice")
        if self.tools and not self.forced and not processor.replies.calls_tools:
            raise RequestError("The model has no known tool-call format: use a required `tool_choice`.", "tool_choice")
        if _count_values(self.tools) > MAX_TOOL_VALUES:
            raise RequestError(f"`tools` holds more than {MAX_TOOL_VALUES} JSON values.", "tools")

    def extras(self) -> Json:
        return {"prompt_token_ids": array(self.prompt)} if self.body.return_token_ids else {}

    def finish_reason(self, index: int, choice: Choice) -> str:
        reason = super().finish_reason(index, choice)
        return "tool_calls" if reason == "stop" and self.calls[index] else reason

    def whole(self, index: int, choice: Choice) -> Json:
        request = choice.request
        piece = self._piece(index, choice.text, request.output_tokens, request.finish)
        message = piece.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self.body.return_token_ids:
            piece["response_token_ids"] = piece["token_ids"]
        if self.body.return_meta_info:
            piece["meta_info"] = meta.meta_info(request, self.service.engine)
            if self.body.logprobs:
                piece["meta_info"] |= meta.logprobs(request, None, self.service.vocabulary)
            if self.body.return_routed_experts:
                piece["meta_info"] |= self.sglang_experts(choice)
        return {"message": message, **piece}

    def piece(self, index: int, choice: Choice, at: int, last: bool) -> Json:
        request = choice.request
        return self._piece(
            index, text_at(choice, at, last), request.output_tokens[at : at + 1], request.finish if last else None
        )

    def _piece(self, index: int, text: str, tokens: list[Token], finish: Finish | None) -> Json:
        """`finish` comes with the reply's last piece."""
        body = self.body
        deltas = []
        delta: Json = {}
        piece: Json = {"delta": delta, "logprobs": None}
        if index not in self.parsers:
            self.parsers[index] = self.service.replies.parser(self.tail, self.tools, self.forced)
            delta["role"] = "assistant"
            deltas.append(Delta(self.per_prompt[0].echo))
            if body.return_prompt_token_ids:
                piece["prompt_token_ids"] = array(self.prompt)
        deltas += self.parsers[index].feed(text)
        if finish:
            model_ended_it = finish.reason == "stop" and not isinstance(finish.matched, str)
            deltas += self.parsers[index].finish(cut_off=not model_ended_it)
        delta["content"] = "".join(each.content for each in deltas)
        if reasoning := "".join(each.reasoning for each in deltas):
            delta["reasoning_content"] = delta["reasoning"] = reasoning
        for call in (each.call for each in deltas if each.call):
            if body.parallel_tool_calls or not self.calls[index]:
                delta.setdefault("tool_calls", []).append(self._tool_call(call, self.calls[index]))
                self.calls[index] += 1
        if body.logprobs:
            piece["logprobs"] = {"content": array(tokens, self._logprob, 4 + 4 * body.top_logprobs)}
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


def _echo(body: ChatCompletionRequest) -> str:
    if not (body.echo and body.messages and body.messages[-1].role == "assistant"):
        return ""
    parts = body.messages[-1].content or ""
    return parts if isinstance(parts, str) else "\n".join(str(part.get("text", "")) for part in parts)


def _count_values(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(_count_values, value)) if isinstance(value, list) else 1
