"""POST /v1/chat/completions."""

from dataclasses import replace

from router.api import long_json, meta
from router.api.answer_format import answer_format
from router.api.call import Choice
from router.api.conversation import conversation_of
from router.api.input_processor import InputProcessor
from router.api.openai import OpenAIResponder, delta_text
from router.api.reply import Block, Reply, ReplyEvent
from router.api.resumption import Ticket
from router.api.schemas import LARGE_FIELDS, ChatCompletionRequest, Reasoning
from router.api.turn import Turn
from router.errors import RequestError
from router.json_types import Json
from router.scheduling.request import Finish
from shards.protocol.messages import Token


class ChatResponder(OpenAIResponder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    keeps_alive = True
    body: ChatCompletionRequest

    def __init__(self, processor: InputProcessor, body: ChatCompletionRequest, ticket: Ticket) -> None:
        super().__init__(processor, body, ticket)
        self.experts_in_sglext = body.return_routed_experts and not body.return_meta_info
        excludes_reasoning = isinstance(body.reasoning, Reasoning) and body.reasoning.exclude
        self.shows_reasoning = body.include_reasoning and not excludes_reasoning
        self.replies: dict[int, Reply] = {}  # by choice, from its first delta on
        self._check()
        conversation = conversation_of(body)
        conversation.tool_choice = body.tool_choice
        conversation.parallel_tool_calls = body.parallel_tool_calls
        self.turn = Turn(processor, conversation)

        kept = self.kept_tokens(processor)
        if body.input_ids is None:
            param = "messages"
            token_ids = conversation.encode(processor.vocabulary, processor.token_limit(kept))
        else:
            param = "input_ids"
            token_ids = body.input_ids
        (self.prompt,) = processor.encode_prompts([token_ids], [body], add_special_tokens=False, param=param, kept=kept)
        params = self.generation_params(
            processor,
            self.prompt,
            param,
            grammar=self.turn.begin(processor, self.prompt, answer_format(body, body.response_schema)),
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
        body.drop("messages", "tools", "tool_choice", "input_ids", "response_format")
        body.drop("chat_template_kwargs", "documents", *LARGE_FIELDS)

    def _check(self) -> None:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if body.stream and body.return_meta_info:
            raise RequestError("`return_meta_info` cannot go with `stream`.", "return_meta_info")

    def extra_fields(self) -> Json:
        fields = {"prompt_token_ids": long_json.array(self.prompt)} if self.body.return_token_ids else {}
        return fields | self.prompt_logprobs(self.call.choices[0])

    def finish_reason(self, index: int, choice: Choice) -> str:
        reason = super().finish_reason(index, choice)
        return "tool_calls" if reason == "stop" and self.replies[index].num_whole_calls else reason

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
        delta: Json = {"content": ""}
        entry: Json = {"delta": delta, "logprobs": None}
        if index not in self.replies:
            in_pieces = self.service.model.tool_stream if body.tool_stream is None else body.tool_stream
            self.replies[index] = Reply(self.turn, self.service.replies, streams_calls=body.stream and in_pieces)
            delta["role"] = "assistant"
            delta["content"] = self.per_prompt[0].echo
            if body.return_prompt_token_ids:
                entry["prompt_token_ids"] = long_json.array(self.prompt)
        events = self.replies[index].read(text, finish)

        delta["content"] += "".join(event.text for event in events if event.block.kind == "text")
        reasoning = "".join(event.text for event in events if event.block.kind == "reasoning")
        if reasoning and self.shows_reasoning:
            delta["reasoning_content"] = reasoning
            delta["reasoning"] = reasoning
        if calls := _tool_calls(events):
            delta["tool_calls"] = calls
        if body.logprobs:
            entry["logprobs"] = {"content": long_json.array(tokens, self._logprob, weight=4 + 4 * body.top_logprobs)}
        if body.return_token_ids:
            entry["token_ids"] = [token.id for token in tokens]
        return entry

    def _logprob(self, token: Token) -> Json:
        vocabulary = self.service.vocabulary

        def describe(id: int, logprob: float | None) -> Json:
            return {"token": self.token_text(id), "logprob": logprob, "bytes": list(vocabulary.bytes_of(id))}

        return describe(token.id, token.logprob) | {"top_logprobs": [describe(*pair) for pair in token.top]}


def _tool_calls(events: list[ReplyEvent]) -> list[Json]:
    """An entry for each call with news. Only a call's first entry has its id and its name."""
    entries: dict[Block, Json] = {}
    for kind, block, text in events:
        if block.kind != "call" or kind == "end":
            continue
        call_type, field = ("custom", "input") if block.is_custom else ("function", "arguments")
        entry = entries.setdefault(block, {"index": block.call_index, call_type: {field: ""}})
        entry[call_type][field] += text
        if kind == "start":
            entry |= {"id": block.call_id, "type": call_type}
            entry[call_type]["name"] = block.name
    return list(entries.values())


def _echo(body: ChatCompletionRequest) -> str:
    """In chat, `echo` repeats a final assistant message before the output."""
    if not (body.echo and body.messages and body.messages[-1].role == "assistant"):
        return ""
    content = body.messages[-1].content or ""
    if isinstance(content, str):
        return content
    return "\n".join(str(part.get("text", "")) for part in content)
