"""POST /v1/messages and /v1/messages/count_tokens."""

from router.api import long_json
from router.api.agent import AgentResponder
from router.api.answer_format import answer_format
from router.api.anthropic.request import MessagesRequest, Translation
from router.api.http import ERROR_TYPES, Dialect, Event, parse
from router.api.input_processor import MAX_COUNTED_TOKENS, InputProcessor
from router.api.reply import Block, ReplyEvent
from router.api.resumption import Ticket
from router.errors import ContextExceeded, RequestError
from router.json_types import Json

SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
# The SDKs complete unfinished JSON, and would run a malformed call with a part of its input. After this they cannot.
SPOILER = "\n<malformed>"
_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _error_body(error: RequestError) -> Json:
    """Claude Code recognises an overlong prompt by its first words."""
    message = f"prompt is too long: {error.message}" if isinstance(error, ContextExceeded) else error.message
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


ANTHROPIC = Dialect(_error_body, error_event="error", last_event="")


class MessagesResponder(AgentResponder):
    dialect = ANTHROPIC

    def __init__(self, processor: InputProcessor, body: MessagesRequest, ticket: Ticket) -> None:
        translation = Translation(body)
        body.stop = body.stop + body.stop_sequences
        format = body.output_config.format or body.output_format
        format_param = "output_config.format" if body.output_config.format else "output_format"
        super().__init__(
            processor,
            body,
            ticket,
            translation.conversation,
            answer=answer_format(body, format.schema_ if format else None, format_param),
            max_tokens=body.max_tokens,
            skipped=translation.skipped,
        )
        body.drop("messages", "system", "tools", "output_config", "output_format")

    @property
    def id(self) -> str:
        return f"msg_{self.ticket.token}"

    def whole_response(self) -> Json:
        return self._message([_content_block(block, is_whole=True) for block in self.reply.blocks]) | self._ending()

    def opening_events(self) -> list[Event]:
        message = self._message([])
        message["usage"]["output_tokens"] = 0
        return [_event("message_start", message=message)]

    def events_of(self, event: ReplyEvent) -> list[Event]:
        block = event.block
        if event.kind == "start":
            content_block = _content_block(block, is_whole=False)
            return [_event("content_block_start", index=block.index, content_block=content_block)]
        if event.kind == "delta":
            return [_delta(block, *_DELTAS[block.kind], event.text)]
        last = []
        if block.kind == "reasoning":
            last = [_delta(block, "signature_delta", "signature", SIGNATURE)]
        elif block.state == "malformed":
            last = [_delta(block, *_DELTAS["call"], SPOILER)]
        return [*last, _event("content_block_stop", index=block.index)]

    def keep_alive_event(self) -> Event:
        return _event("ping")

    def closing_events(self) -> list[Event]:
        return [_event("message_delta", delta=self._ending(), usage=self._usage()), _event("message_stop")]

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.service.model.name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` leave out those that were cached."""
        cached_tokens = self.request.cached_tokens or 0
        return {
            "input_tokens": self.request.prompt_len - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.request.output_tokens),
        }

    def _ending(self) -> Json:
        finish = self.request.finish
        assert finish
        if finish.reason == "abort":  # by a trainer's control
            reason = "pause_turn"
        elif finish.reason == "length":
            reason = "model_context_window_exceeded" if self.is_limited_by_context else "max_tokens"
        elif self.reply.num_whole_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(finish.matched, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": finish.matched if reason == "stop_sequence" else None}


def _content_block(block: Block, is_whole: bool) -> Json:
    text = block.text if is_whole else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if is_whole else ""}
    arguments = long_json.Long(iter([text or "{}"]))  # as written, so that numbers keep their digits
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _event(name: str, **fields: object) -> Event:
    return Event({"type": name, **fields}, name=name)


def _delta(block: Block, kind: str, field: str, text: str) -> Event:
    return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})


def count_tokens(processor: InputProcessor, data: bytes) -> bytes:
    """It may run in a helper process, so it returns its response as bytes."""
    body = parse(data, MessagesRequest)
    processor.check_model(body.model)
    tokens = Translation(body).conversation.encode(processor.vocabulary, MAX_COUNTED_TOKENS)
    return long_json.dumps({"input_tokens": len(tokens)}).encode()
