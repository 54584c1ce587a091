"""What the Responses and Messages APIs share: tolerant requests, and one reply whose events a subclass words."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import closing
from typing import Literal

from pydantic import ConfigDict
from starlette.responses import Response

from router.api.answer_format import AnswerFormat
from router.api.call import Call
from router.api.conversation import Conversation
from router.api.generation import Service
from router.api.http import Dialect, Event, EventStream, long_json_response
from router.api.input_processor import GenerationParams, InputProcessor
from router.api.reply import Reply, ReplyEvent
from router.api.resumption import Ticket
from router.api.schemas import LARGE_FIELDS, NEUTRAL_VALUES, NEVER_BLANK, TemplateFields, TextRequest, asks_nothing
from router.api.turn import Turn
from router.errors import RequestError
from router.json_types import Json, JsonValue
from router.scheduling.request import Request

IGNORED_HEADER = "Lapstrake-Ignored"
MAX_NAMES_IN_HEADER = 32
# Stands for an image or a file in a tool's result. A refusal would end the agent's session, since it sends it again.
OMITTED = "[{} omitted: this model reads only text]"


class AgentRequest(TextRequest, TemplateFields):
    """Agents gain fields with every release. So an unknown one is refused only if it is known to change the answer."""

    model_config = ConfigDict(extra="allow")
    refused_fields = frozenset(
        {
            *NEUTRAL_VALUES,
            *NEVER_BLANK,
            *("conversation", "prompt", "moderation", "mcp_servers", "container"),
            # Those of the other APIs
            *("messages", "input", "system", "instructions", "response_format", "stop_sequences"),
            *("max_tokens", "max_completion_tokens", "max_output_tokens", "truncate_prompt_tokens"),
            *("logprobs", "prompt_logprobs", "return_token_ids", "return_routed_experts"),
        }
    )
    n: Literal[1] = 1
    resumable: Literal[False] = False


class AgentResponder(ABC):
    """Serves one HTTP request, in the same two stages as `OpenAIResponder`. It keeps only the body's small fields."""

    dialect: Dialect
    service: Service  # set by `open`, as are the next three
    call: Call
    request: Request
    reply: Reply

    def __init__(
        self,
        processor: InputProcessor,
        body: AgentRequest,
        ticket: Ticket,
        conversation: Conversation,
        *,
        answer: AnswerFormat | None,
        max_tokens: int | None,
        skipped: Iterable[str],
    ) -> None:
        """`max_tokens` shrinks to the room in the context. `skipped` are the types of tools and items left out."""
        processor.check_model(body.model)
        self.ticket = ticket
        self.is_streamed = body.stream
        self._streams_calls = body.stream and body.tool_stream is not False
        self.turn = Turn(processor, conversation)
        self.num_reasoning_tokens = 0
        self.params = self._generation_params(processor, body, conversation, answer, max_tokens)
        self.is_limited_by_context = max_tokens is not None and self.params.max_tokens < max_tokens
        unknown = body.model_extra or {}
        ignored = [*(name for name, value in unknown.items() if not asks_nothing(name, value)), *skipped]
        self.headers = _ignored_header(ignored)
        unknown.clear()
        body.drop("chat_template_kwargs", "documents", *LARGE_FIELDS)

    def _generation_params(
        self,
        processor: InputProcessor,
        body: AgentRequest,
        conversation: Conversation,
        answer: AnswerFormat | None,
        max_tokens: int | None,
    ) -> GenerationParams:
        model = processor.model
        param = conversation.param
        token_ids = conversation.encode(processor.vocabulary, model.max_model_len)
        (prompt,) = processor.encode_prompts([token_ids], [body], add_special_tokens=False, param=param)
        grammar = self.turn.begin(processor, prompt, answer)
        max_tokens = processor.resolve_max_tokens(
            prompt_len=len(prompt),
            requested=max_tokens and max(1, min(max_tokens, model.max_model_len - len(prompt))),
            default=model.defaults.get("max_tokens"),
            min_tokens=body.min_tokens,
            prompt_param=param,
            limit_param=param,
        )
        sampling = processor.sampling_params(
            body,
            defaults=model.defaults,
            seed=self.ticket.seed(body.seed, prompt_index=0),
            constrained=grammar is not None,
            min_tokens=body.min_tokens,
            logprobs=None,
            scale_logprobs=False,
        )
        return GenerationParams(
            tokens=prompt,
            param=param,
            fields=body,
            sampling=sampling,
            max_tokens=max_tokens,
            id=self.id,
            salt=body.cache_salt,
            keep_stop=body.include_stop_str_in_output,
            starts_text=not conversation.options.continue_final_message,
            markers=processor.replies.markers,
            grammar=grammar,
        )

    # What a subclass supplies

    @property
    @abstractmethod
    def id(self) -> str: ...

    @abstractmethod
    def opening_events(self) -> list[Event]: ...

    @abstractmethod
    def events_of(self, event: ReplyEvent) -> list[Event]: ...

    @abstractmethod
    def keep_alive_event(self) -> Event: ...

    @abstractmethod
    def closing_events(self) -> list[Event]: ...

    @abstractmethod
    def whole_response(self) -> Json: ...

    # On the event loop

    async def respond(self, service: Service) -> Response:
        await self.open(service, patience=service.keep_alive_seconds if self.is_streamed else None)
        response: Response
        if self.is_streamed:
            response = EventStream(self.stream(), service.writer, self.call.close, self.dialect)
        else:
            with closing(self.call):
                async for _ in self.call.changes():
                    self._read_tokens()
            response = await long_json_response(self.whole_response(), service.writer, self.call.is_small)
        response.headers.update(self.headers)
        return response

    async def open(self, service: Service, patience: float | None) -> None:
        self.service = service
        self.reply = Reply(self.turn, service.replies, streams_calls=self._streams_calls)
        self.call = await service.open([self.params], self.ticket, patience)
        self.request = self.call.choices[0].request

    async def stream(self) -> AsyncGenerator[list[Event], None]:
        """It is silent while the request waits, and also while the parser holds text back."""
        clock = self.service.engine.clock
        patience = self.service.keep_alive_seconds
        yield self.opening_events()
        sent_at = clock()
        async for changed in self.call.changes(patience):
            events = [worded for event in self._read_tokens() for worded in self.events_of(event)]
            if not events and (not changed or clock() - sent_at >= patience):
                events = [self.keep_alive_event()]
            if events:
                sent_at = clock()
                yield events
        yield self.closing_events()

    def _read_tokens(self) -> list[ReplyEvent]:
        choice = self.call.choices[0]
        finish = self.request.finish
        events = []
        for piece in choice.detokenizer.pieces[choice.shown :]:
            choice.shown += 1
            events += self.reply.read(piece)
            if self.reply.blocks and self.reply.blocks[-1].kind == "reasoning":
                self.num_reasoning_tokens = min(choice.shown, len(self.request.output_tokens))
        if finish and not finish.error:
            events += self.reply.read("", finish)
        return events


def _ignored_header(names: list[str]) -> dict[str, str]:
    safe = dict.fromkeys(re.sub(r"[^A-Za-z0-9_.-]", "_", name[:64]) for name in names if name)
    return {IGNORED_HEADER: ", ".join(list(safe)[:MAX_NAMES_IN_HEADER])} if safe else {}


def string_at(fields: Json, key: str, param: str, default: str | None = None) -> str:
    """A string in a part of the body that no schema has checked. `param` is the path to `fields`."""
    value = default if fields.get(key) is None else fields[key]
    if not isinstance(value, str):
        raise RequestError(f"`{param}.{key}` must be a string.", f"{param}.{key}")
    return value


def objects_in(value: JsonValue, param: str) -> list[tuple[Json, str]]:
    """The entries of a list that no schema has checked, each with its path."""
    if value is not None and not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise RequestError(f"`{param}` must be a list of objects.", param)
    return [(entry, f"{param}.{index}") for index, entry in enumerate(value or ())]


def function_tool(name: str, description: str, parameters: JsonValue, param: str) -> Json:
    """In the shape of chat completions. `param` is the path to `parameters`."""
    if not isinstance(parameters, dict | None):
        raise RequestError(f"`{param}` must be a JSON schema.", param)
    function = {"name": name, "description": description or None, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def only_text(kind: str, param: str) -> RequestError:
    return RequestError(f"`{param}` is of the type {kind[:64]!r}, but this server takes only text.", param)
