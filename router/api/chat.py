"""POST /v1/chat/completions."""

from collections import Counter
from dataclasses import replace

from router.api import long_json, meta
from router.api.call import Choice
from router.api.conversation import encode_conversation, tools_of
from router.api.input_processor import InputProcessor
from router.api.openai import OpenAIResponder, delta_text
from router.api.resumption import Ticket
from router.api.schemas import ChatCompletionRequest
from router.errors import RequestError
from router.json_types import Json, JsonValue
from router.scheduling.request import Finish
from router.text.replies.formats import Delta, ReplyParser, ToolCall
from shards.protocol.messages import Token

MAX_TOOL_VALUES = 1 << 18  # in all of `tools`, which the front end keeps for its reply parser


class ChatResponder(OpenAIResponder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatCompletionRequest

    def __init__(self, processor: InputProcessor, body: ChatCompletionRequest, ticket: Ticket) -> None:
        super().__init__(processor, body, ticket)
        self.experts_in_sglext = body.return_routed_experts and not body.return_meta_info
        self.tools = None if body.tool_choice == "none" else tools_of(body)
        self.must_call_tool = body.tool_choice not in ("none", "auto")
        self.parsers: dict[int, ReplyParser] = {}  # by choice, from its first delta on
        self.num_tool_calls: Counter[int] = Counter()  # by choice
        self.num_earlier_tool_calls = sum(len(message.tool_calls or ()) for message in body.messages)
        self._check(processor)

        if body.input_ids is None:
            param = "messages"
            token_ids = encode_conversation(body, processor.vocabulary, processor.model.max_model_len)
        else:
            param = "input_ids"
            token_ids = body.input_ids
        (self.prompt,) = processor.encode_prompts([token_ids], [body], add_special_tokens=False, param=param)
        self.prompt_tail = processor.prompt_tail(self.prompt)

        tool_choice = body.tool_choice
        grammar = processor.grammars.write(
            schema=body.json_schema,
            tools=self.tools,
            tool_choice=tool_choice if isinstance(tool_choice, str) else tool_choice.model_dump(exclude_none=True),
            parallel=body.parallel_tool_calls,
            prompt_tail=self.prompt_tail,
        )
        params = self.generation_params(
            processor,
            self.prompt,
            param,
            grammar=grammar,
            logprobs=body.top_logprobs if body.logprobs else None,
            scale_logprobs=body.return_meta_info,
        )
        params = replace(
            params,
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
        if self.must_call_tool and not self.tools:
            raise RequestError("`tool_choice` asks for a call, but there are no `tools`.", "tool_choice")
        if self.tools and not self.must_call_tool and not processor.replies.calls_tools:
            raise RequestError("The model has no known tool-call format: use a required `tool_choice`.", "tool_choice")
        if _count_values(self.tools) > MAX_TOOL_VALUES:
            raise RequestError(f"`tools` holds more than {MAX_TOOL_VALUES} JSON values.", "tools")

    def extra_fields(self) -> Json:
        return {"prompt_token_ids": long_json.array(self.prompt)} if self.body.return_token_ids else {}

    def finish_reason(self, index: int, choice: Choice) -> str:
        reason = super().finish_reason(index, choice)
        return "tool_calls" if reason == "stop" and self.num_tool_calls[index] else reason

    def full_choice(self, index: int, choice: Choice) -> Json:
        """The message is the whole output as one delta."""
        request = choice.request
        entry = self._delta_choice(index, choice.text, request.output_tokens, request.finish)
        message = entry.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self.body.return_token_ids:
            entry["response_token_ids"] = entry["token_ids"]
        if self.body.return_meta_info:
            entry["meta_info"] = meta.meta_info(request, self.service.engine)
            if self.body.logprobs:
                entry["meta_info"] |= meta.logprobs(request, input_from=None, vocabulary=self.service.vocabulary)
            if self.body.return_routed_experts:
                entry["meta_info"] |= self.sglang_experts(choice)
        return {"message": message, **entry}

    def stream_choice(self, index: int, choice: Choice, position: int, last: bool) -> Json:
        request = choice.request
        text = delta_text(choice, position, last)
        tokens = request.output_tokens[position : position + 1]
        return self._delta_choice(index, text, tokens, finish=request.finish if last else None)

    def _delta_choice(self, index: int, text: str, tokens: list[Token], finish: Finish | None) -> Json:
        """Parses new text into content, reasoning and tool calls. `finish` comes with the choice's last text."""
        body = self.body
        parsed: list[Delta] = []
        delta: Json = {}
        entry: Json = {"delta": delta, "logprobs": None}
        if index not in self.parsers:
            self.parsers[index] = self.service.replies.parser(self.prompt_tail, self.tools, self.must_call_tool)
            delta["role"] = "assistant"
            parsed.append(Delta(content=self.per_prompt[0].echo))
            if body.return_prompt_token_ids:
                entry["prompt_token_ids"] = long_json.array(self.prompt)
        parsed += self.parsers[index].feed(text)
        if finish:
            ended_by_stop_token = finish.reason == "stop" and not isinstance(finish.matched, str)
            parsed += self.parsers[index].finish(cut_off=not ended_by_stop_token)

        delta["content"] = "".join(part.content for part in parsed)
        reasoning = "".join(part.reasoning for part in parsed)
        if reasoning:
            delta["reasoning_content"] = reasoning
            delta["reasoning"] = reasoning
        for part in parsed:
            if part.call and (body.parallel_tool_calls or not self.num_tool_calls[index]):
                delta.setdefault("tool_calls", []).append(self._tool_call(part.call, self.num_tool_calls[index]))
                self.num_tool_calls[index] += 1
        if body.logprobs:
            entry["logprobs"] = {"content": long_json.array(tokens, self._logprob, weight=4 + 4 * body.top_logprobs)}
        if body.return_token_ids:
            entry["token_ids"] = [token.id for token in tokens]
        return entry

    def _logprob(self, token: Token) -> Json:
        vocabulary = self.service.vocabulary

        def describe(id: int, logprob: float | None) -> Json:
            return {"token": vocabulary.text_of(id), "logprob": logprob, "bytes": list(vocabulary.bytes_of(id))}

        return describe(token.id, token.logprob) | {"top_logprobs": [describe(*pair) for pair in token.top]}

    def _tool_call(self, call: ToolCall, index: int) -> Json:
        return {
            "index": index,
            "id": self.service.replies.call_id(call.name, self.num_earlier_tool_calls + index),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }


def _echo(body: ChatCompletionRequest) -> str:
    """In chat, `echo` repeats a final assistant message before the output."""
    if not (body.echo and body.messages and body.messages[-1].role == "assistant"):
        return ""
    content = body.messages[-1].content or ""
    if isinstance(content, str):
        return content
    return "\n".join(str(part.get("text", "")) for part in content)


def _count_values(value: JsonValue) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(_count_values, value)) if isinstance(value, list) else 1
