"""POST /v1/responses and /v1/responses/input_tokens."""

import asyncio
import time
from collections.abc import AsyncGenerator

from starlette.responses import Response

from router.api.agent import AgentResponder
from router.api.answer_format import answer_format
from router.api.generation import Service
from router.api.http import Dialect, Event, EventStream, error_body, event_text, json_response, parse, unexpected
from router.api.input_processor import MAX_COUNTED_TOKENS, InputProcessor
from router.api.long_json import dumps
from router.api.reply import ReplyEvent
from router.api.responses.items import ItemWriter
from router.api.responses.request import ResponsesRequest, Translation
from router.api.responses.store import MAX_INPUT_BYTES, NO_HISTORY, History, Record
from router.api.resumption import Ticket
from router.api.schemas import Reasoning
from router.errors import RequestError
from router.json_types import Json

ROOM_AFTER_TRUNCATION = 4096  # tokens for the answer, where the request names no number; at most half the context


def _error_event(error: RequestError) -> Json:
    """The SDKs raise where an event has `error`."""
    fields = {"type": "error", "code": _error_code(error), "message": error.message, "param": error.param}
    return fields | error_body(error)


def _error_code(error: RequestError) -> str:
    return {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")


RESPONSES_STREAM = Dialect(_error_event, error_event="error", last_event="")


class ResponsesResponder(AgentResponder):
    dialect = RESPONSES_STREAM

    def __init__(
        self, processor: InputProcessor, body: ResponsesRequest, ticket: Ticket, history: History = NO_HISTORY
    ) -> None:
        if body.background and not body.store:
            raise RequestError("`background` needs `store` to be true.", "background")
        if "message.output_text.logprobs" in body.include:
            raise RequestError("Logprobs are offered by chat completions, and not here.", "include")
        translation = _translate(processor, body, history)
        super().__init__(
            processor,
            body,
            ticket,
            translation.conversation,
            answer=answer_format(body, body.response_schema, "text.format"),
            max_tokens=body.max_output_tokens,
            skipped=translation.skipped,
        )
        self.is_background = body.background
        self.stored_input = dumps(translation.items).encode() if body.store else None
        if self.stored_input and len(self.stored_input) > MAX_INPUT_BYTES:
            raise RequestError(f"A stored conversation has at most {MAX_INPUT_BYTES >> 20} MiB of items.", "input")
        self._items = ItemWriter(ticket.token, translation.tool_names, "reasoning.encrypted_content" in body.include)
        self._settings = self._settings_of(body)
        self._ending: Json = {}  # the fields that a response gets at its end
        self._num_events = 0
        body.drop("input", "instructions", "tools", "tool_choice", "text")

    def _settings_of(self, body: ResponsesRequest) -> Json:
        """What a response repeats of its request."""
        return {
            "background": body.background,
            "instructions": body.instructions or None,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id or None,
            "reasoning": {"effort": body.reasoning.effort if isinstance(body.reasoning, Reasoning) else None},
            "store": body.store,
            "temperature": self.params.sampling.temperature,
            "text": {"format": {"type": "text"}} | body.text.model_dump(by_alias=True, exclude_none=True),
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_p": self.params.sampling.top_p,
            "truncation": body.truncation,
        }

    @property
    def id(self) -> str:
        return f"resp_{self.ticket.token}"

    # The response

    def whole_response(self) -> Json:
        self._end_as_finished()
        return self._response()

    def _response(self) -> Json:
        response = {
            "id": self.id,
            "object": "response",
            "created_at": self.ticket.created,
            "model": self.service.model.name,
            "status": "in_progress",
            "output": self._output(),
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        return response | self._settings | self._ending

    def _output(self) -> list[Json]:
        return [self._items.item(block) for block in self.reply.blocks]

    def _end_as_finished(self) -> None:
        assert self.request.finish
        match self.request.finish.reason:
            case "stop":
                self._end("completed", completed_at=int(time.time()))
            case "length":
                self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})
            case _:  # a trainer's control has aborted it
                self._end("cancelled")

    def _end(self, status: str, **fields: object) -> None:
        """Stores the response before its client hears of its end, and so before the next request can name it."""
        request = self.request
        usage = {
            "input_tokens": request.prompt_len,
            "input_tokens_details": {"cached_tokens": request.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": len(request.output_tokens),
            "output_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
            "total_tokens": request.prompt_len + len(request.output_tokens),
        }
        self.reply.break_off()
        self._ending = {"status": status, "usage": usage, **fields}
        if self.stored_input and not self.is_background:
            self._finish_record(self._add_record())

    # Events

    def opening_events(self) -> list[Event]:
        return [self._event("response.created", {"response": self._response()}), self.keep_alive_event()]

    def events_of(self, event: ReplyEvent) -> list[Event]:
        return [self._event(name, fields) for name, fields in self._items.events(event)]

    def keep_alive_event(self) -> Event:
        """A real event, since Codex's idle timer does not see comments."""
        return self._event("response.in_progress", {"response": self._response()})

    def closing_events(self) -> list[Event]:
        self._end_as_finished()
        return [self._last_event()]

    def _last_event(self) -> Event:
        status = self._ending["status"]
        name = f"response.{'incomplete' if status == 'cancelled' else status}"
        return self._event(name, {"response": self._response()})

    def _event(self, name: str, fields: Json) -> Event:
        self._num_events += 1
        return Event({"type": name, "sequence_number": self._num_events - 1} | fields, name=name)

    async def stream(self) -> AsyncGenerator[list[Event], None]:
        try:
            async for events in super().stream():
                yield events
        except Exception as cause:
            error = cause if isinstance(cause, RequestError) else unexpected(cause)
            self._end("failed", error={"code": _error_code(error), "message": error.message})
            yield [self._event("error", _error_event(error)), self._last_event()]

    # The store, and the background

    def _add_record(self) -> Record:
        assert self.stored_input
        record = Record(self.stored_input, lambda: dumps(self._response()), events=[] if self.is_background else None)
        self.service.responses.add(self.ticket.signature, record)
        return record

    def _finish_record(self, record: Record) -> None:
        self.service.responses.finish(record, dumps(self._output()).encode())

    async def respond(self, service: Service) -> Response:
        if not self.is_background:
            return await super().respond(service)
        store = service.responses
        store.require_room(len(self.stored_input or b""))
        await self.open(service, patience=0)
        record = self._add_record()
        store.run(record, self._run_in_background(record))
        response: Response
        if self.is_streamed:
            events = store.follow(self.ticket.signature, start=0)
            response = EventStream(events, service.writer, lambda: None, self.dialect)
        else:
            response = json_response(self._response())
        response.headers.update(self.headers)
        return response

    async def _run_in_background(self, record: Record) -> None:
        def keep(events: list[Event]) -> None:
            self.service.responses.append(record, ["".join(event_text([event])) for event in events])

        try:
            async for events in self.stream():
                keep(events)
        except asyncio.CancelledError:
            self._end("cancelled")
            keep([self._last_event()])
            raise
        finally:
            self.call.close()
            self._finish_record(record)


def _translate(processor: InputProcessor, body: ResponsesRequest, history: History) -> Translation:
    translation = Translation(body, history)
    if body.truncation == "auto":
        context = processor.model.max_model_len
        room = min(body.max_output_tokens or ROOM_AFTER_TRUNCATION, context // 2)
        translation.drop_oldest_turns(processor.vocabulary, context - room)
    return translation


def count_input_tokens(processor: InputProcessor, data: bytes, history: History = NO_HISTORY) -> bytes:
    """It may run in a helper process, so it returns its response as bytes."""
    body = parse(data, ResponsesRequest)
    processor.check_model(body.model)
    tokens = _translate(processor, body, history).conversation.encode(processor.vocabulary, MAX_COUNTED_TOKENS)
    return dumps({"object": "response.input_tokens", "input_tokens": len(tokens)}).encode()
