"""The table of routes."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api import openapi
from router.api.access import Access, AccessCheck
from router.api.agent import AgentResponder
from router.api.anthropic.request import MessagesRequest
from router.api.anthropic.responder import ANTHROPIC, MessagesResponder, count_tokens
from router.api.chat import ChatResponder
from router.api.completions import CompletionResponder
from router.api.controls import Controls
from router.api.endpoint import Endpoint, Handler
from router.api.generation import Service
from router.api.http import OPENAI, Dialect, error_response, unexpected
from router.api.info import Info
from router.api.openai import OpenAIResponder
from router.api.page import page
from router.api.preparer import make_responder
from router.api.recorder import Recorder, record_of
from router.api.responses.request import ResponsesRequest
from router.api.responses.responder import ResponsesResponder, count_input_tokens
from router.api.responses.routes import StoredResponses
from router.api.resumption import HEADER, Ticket
from router.api.schemas import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerateRequest,
    GeneratingRequest,
    TokenizeRequest,
)
from router.api.sglang import GenerateResponder
from router.errors import RequestError

Responder = OpenAIResponder | AgentResponder | GenerateResponder


def make_app(service: Service, info: Info, controls: Controls, access: Access, recorder: Recorder) -> Starlette:
    def generating(
        path: str,
        responder_class: type[Responder],
        schema: type[GeneratingRequest],
        summary: str,
        dialect: Dialect = OPENAI,
    ) -> Endpoint:
        """Receives the body, parses and tokenises it off the event loop, then generates and responds."""

        async def handler(raw_request: HttpRequest) -> Response:
            async with service.uploads.receive(raw_request) as upload:
                key = access.key_of(raw_request)
                ticket = Ticket.of(raw_request.headers.get(HEADER), key)
                if not ticket.cursor:
                    service.engine.require_room()  # a full queue answers 429 before the body is parsed
                responder: Responder = await service.prepare(
                    upload, key, make_responder, responder_class, schema, ticket
                )
            responder.ticket = replace(responder.ticket, record=record_of(raw_request))
            return await responder.respond(service)

        return Endpoint("POST", path, handler, summary, schema, dialect=dialect, generates=True)

    def counting(
        path: str, count: Callable[..., bytes], schema: type[GeneratingRequest], dialect: Dialect = OPENAI
    ) -> Endpoint:
        async def handler(raw_request: HttpRequest) -> Response:
            async with service.uploads.receive(raw_request) as upload:
                answer = await service.prepare(upload, access.key_of(raw_request), count)
            return Response(answer, media_type="application/json")

        return Endpoint("POST", path, handler, "Counts the tokens of a request's prompt", schema, dialect=dialect)

    async def describe(raw_request: HttpRequest) -> Response:
        return Response(await asyncio.to_thread(description), media_type="application/json")

    public = [
        Endpoint("GET", "/", page, "The status page", media_type="text/html"),
        Endpoint("GET", "/health", info.health, "200 when a whole route is ready"),
    ]
    for_users = [
        Endpoint("GET", "/health_generate", info.health, "200 when a whole route is ready"),
        generating("/v1/chat/completions", ChatResponder, ChatCompletionRequest, "OpenAI's chat completions"),
        generating("/v1/completions", CompletionResponder, CompletionRequest, "OpenAI's completions"),
        generating("/v1/responses", ResponsesResponder, ResponsesRequest, "OpenAI's Responses API"),
        counting("/v1/responses/input_tokens", count_input_tokens, ResponsesRequest),
        *StoredResponses(service, access.key_of).endpoints(),
        generating("/v1/messages", MessagesResponder, MessagesRequest, "Anthropic's Messages API", ANTHROPIC),
        counting("/v1/messages/count_tokens", count_tokens, MessagesRequest, ANTHROPIC),
        generating("/generate", GenerateResponder, GenerateRequest, "SGLang's tokens in, tokens out"),
        Endpoint("POST", "/tokenize /v1/tokenize", info.tokenize, "Text or messages to token ids", TokenizeRequest),
        Endpoint("POST", "/detokenize /v1/detokenize", info.detokenize, "Token ids to text", DetokenizeRequest),
        Endpoint("GET", "/v1/models /v1/models/{name:path}", info.models, "The model's name and context length"),
        Endpoint("GET", "/v1/route", info.route, "The route that a new request would take"),
        Endpoint("GET", "/v1/shards", info.shards, "Each worker's range, state and memory"),
        Endpoint("GET", "/v1/status", info.status, "Shards, routes, the queue and the limits in force"),
        Endpoint("GET", "/metrics", info.metrics, "Metrics for Prometheus", media_type="text/plain"),
        Endpoint("GET", "/tokenizer_info", info.tokenizer_info, "The special tokens and the chat template"),
        Endpoint("GET", "/model_info /get_model_info /get_weight_version", info.model_info, "The weights in use"),
        Endpoint("GET", "/server_info /get_server_info", info.server_info, "The service, as one SGLang engine"),
        Endpoint("GET", "/v1/loads /get_load", info.loads, "The numbers of running and waiting requests"),
        Endpoint("GET", "/openapi.json", describe, "This description"),
    ]
    for_admins = controls.routes()

    description = cache(lambda: openapi.describe(public=public, for_users=for_users, for_admins=for_admins))

    def handler_of(endpoint: Endpoint, check: AccessCheck) -> Handler:
        guarded = _guarded(endpoint.handler, check, endpoint.dialect)
        return recorder.recorded(guarded) if endpoint.generates else guarded

    routes = [
        Route(path, handler_of(endpoint, check), methods=endpoint.methods.split())
        for endpoints, check in ((public, access.anyone), (for_users, access.user), (for_admins, access.admin))
        for endpoint in endpoints
        for path in endpoint.paths.split()
    ]

    async def not_offered(raw_request: HttpRequest, error: Exception) -> Response:
        """Starlette's own 404 and 405, in our error format and behind the API key."""
        assert isinstance(error, HTTPException)

        async def refuse(raw_request: HttpRequest) -> Response:
            if error.status_code == 405:
                assert error.headers
                raise RequestError(f"This route takes {error.headers['Allow']}.", status=405)
            raise RequestError("This route is not offered: the server only generates text.", status=404)

        return await _guarded(refuse, access.user)(raw_request)

    return Starlette(routes=routes, exception_handlers={HTTPException: not_offered})


def _guarded(handler: Handler, check: AccessCheck, dialect: Dialect = OPENAI) -> Handler:
    """Checks access first, and turns any exception into an error response."""

    async def guarded(raw_request: HttpRequest) -> Response:
        try:
            check(raw_request)
            return await handler(raw_request)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            refusal = error if isinstance(error, RequestError) else unexpected(error)
            if record := record_of(raw_request):
                record.error = refusal
            return error_response(refusal, dialect)

    return guarded
