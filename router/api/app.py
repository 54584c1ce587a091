"""The table of routes, and who may call which."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.routing import Route

from router.api.chat import ChatResponder
from router.api.completions import CompletionResponder
from router.api.controls import Controls
from router.api.generation import Service
from router.api.http import error_response, unexpected
from router.api.info import Info
from router.api.origin import from_another_origin
from router.api.page import page
from router.api.preparer import prepare
from router.api.schemas import ChatCompletionRequest, CompletionRequest, GenerateRequest
from router.api.sglang import GenerateResponder
from router.errors import RequestError

Handler = Callable[[Http], Awaitable[Response]]


class Access(NamedTuple):
    api_key: str | None = None
    admin_key: str | None = None
    open_controls: bool = False

    def anyone(self, http: Http) -> None:
        pass

    def user(self, http: Http) -> None:
        if self.api_key and not _presents(http, self.api_key, self.admin_key):
            raise RequestError("Send the API key as `Authorization: Bearer KEY`.", status=401)

    def admin(self, http: Http) -> None:
        if from_another_origin(http.headers):
            raise RequestError("Controls take no requests from a web page of another origin.", status=403)
        if self.open_controls:
            return self.user(http)
        if not self.admin_key:
            self.user(http)
            raise RequestError("Controls are off: set LAPSTRAKE_ADMIN_KEY or `open_controls`.", status=403)
        if not _presents(http, self.admin_key):
            raise RequestError("Send the admin key as `Authorization: Bearer KEY`.", status=401)


def _presents(http: Http, *keys: str | None) -> bool:
    scheme, _, given = http.headers.get("authorization", "").encode("latin-1").partition(b" ")
    return scheme.lower() == b"bearer" and any(hmac.compare_digest(given.strip(), key.encode()) for key in keys if key)


def make_app(service: Service, info: Info, controls: Controls, access: Access) -> Starlette:
    def generating(answer: Any, body: Any) -> Handler:
        async def handler(http: Http) -> Response:
            async with service.uploads.receive(http) as upload:
                service.engine.require_room(1)  # before any work is spent on it
                prepared = await service.preparer.run(upload, prepare, answer, body)
            return await prepared.respond(service)

        return handler

    table: list[tuple[str, str, Handler, Callable[[Http], None]]] = [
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
        ("POST", "/abort_request", controls.abort_request, access.admin),
        ("POST", "/pause_generation", controls.pause_generation, access.admin),
        ("POST", "/continue_generation", controls.continue_generation, access.admin),
        ("GET POST", "/flush_cache", controls.flush_cache, access.admin),
        ("POST", "/update_weights_from_disk", controls.update_weights_from_disk, access.admin),
        ("POST", "/update_weight_version", controls.update_weight_version, access.admin),
    ]
    routes = [
        Route(path, _guarded(handler, check), methods=methods.split())
        for methods, paths, handler, check in table
        for path in paths.split()
    ]

    async def not_offered(http: Http, error: Any) -> Response:
        async def refuse(http: Http) -> Response:
            if error.status_code == 405:
                raise RequestError(f"This route takes {error.headers['Allow']}.", status=405)
            raise RequestError("This route is not offered: the server only generates text.", status=404)

        return await _guarded(refuse, access.user)(http)

    return Starlette(routes=routes, exception_handlers={HTTPException: not_offered})


def _guarded(handler: Handler, check: Callable[[Http], None]) -> Handler:
    async def guarded(http: Http) -> Response:
        try:
            check(http)
            return await handler(http)
        except RequestError as error:
            return error_response(error)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return error_response(unexpected(error))

    return guarded
