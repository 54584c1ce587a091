"""The table of routes."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.access import Access, AccessCheck
from router.api.chat import ChatResponder
from router.api.completions import CompletionResponder
from router.api.controls import Controls
from router.api.generation import Service
from router.api.http import error_response, unexpected
from router.api.info import Info
from router.api.openai import OpenAIResponder
from router.api.page import page
from router.api.preparer import make_responder
from router.api.resumption import HEADER, Ticket
from router.api.schemas import ChatCompletionRequest, CompletionRequest, GenerateRequest, GeneratingRequest
from router.api.sglang import GenerateResponder
from router.errors import RequestError

Handler = Callable[[HttpRequest], Awaitable[Response]]


def make_app(service: Service, info: Info, controls: Controls, access: Access) -> Starlette:
    def generating(
        responder_class: type[OpenAIResponder | GenerateResponder], schema: type[GeneratingRequest]
    ) -> Handler:
        """Receives the body, parses and tokenises it off the event loop, then generates and responds."""

        async def handler(raw_request: HttpRequest) -> Response:
            async with service.uploads.receive(raw_request) as upload:
                ticket = Ticket.of(raw_request.headers.get(HEADER), access.key_of(raw_request))
                if not ticket.cursor:
                    service.engine.require_room()  # a full queue answers 429 before the body is parsed
                responder: OpenAIResponder | GenerateResponder = await service.preparer.run(
                    upload, make_responder, responder_class, schema, ticket
                )
            return await responder.respond(service)

        return handler

    # Methods, paths, handler, and who may call it.
    table: list[tuple[str, str, Handler, AccessCheck]] = [
        ("GET", "/", page, access.anyone),
        ("GET", "/health", info.health, access.anyone),
        ("GET", "/health_generate", info.health, access.user),
        ("POST", "/v1/chat/completions", generating(ChatResponder, ChatCompletionRequest), access.user),
        ("POST", "/v1/completions", generating(CompletionResponder, CompletionRequest), access.user),
        ("POST", "/generate", generating(GenerateResponder, GenerateRequest), access.user),
        ("POST", "/tokenize /v1/tokenize", info.tokenize, access.user),
        ("POST", "/detokenize /v1/detokenize", info.detokenize, access.user),
        ("GET", "/v1/models /v1/models/{name:path}", info.models, access.user),
        ("GET", "/v1/route", info.route, access.user),
        ("GET", "/v1/shards", info.shards, access.user),
        ("GET", "/v1/status", info.status, access.user),
        ("GET", "/metrics", info.metrics, access.user),
        ("GET", "/tokenizer_info", info.tokenizer_info, access.user),
        ("GET", "/model_info /get_model_info /get_weight_version", info.model_info, access.user),
        ("GET", "/server_info /get_server_info", info.server_info, access.user),
        ("GET", "/v1/loads /get_load", info.loads, access.user),
        *((row[0], row[1], row[2], access.admin) for row in controls.routes()),
    ]
    routes = [
        Route(path, _guarded(handler, check), methods=methods.split())
        for methods, paths, handler, check in table
        for path in paths.split()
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


def _guarded(handler: Handler, check: AccessCheck) -> Handler:
    """Checks access first, and turns any exception into an error response."""

    async def guarded(raw_request: HttpRequest) -> Response:
        try:
            check(raw_request)
            return await handler(raw_request)
        except RequestError as error:
            return error_response(error)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return error_response(unexpected(error))

    return guarded
