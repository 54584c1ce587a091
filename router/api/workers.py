"""The routes of SGLang's router that trainers call. They list one worker, the service itself."""

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.endpoint import Endpoint
from router.api.http import json_response, parse
from router.api.schemas import BaseSchema, Name
from router.api.uploads import SMALL_BODY_BYTES, Uploads
from router.errors import RequestError
from router.json_types import Json


class AddWorkerRequest(BaseSchema):
    url: Name
    worker_type: Name = "regular"


class Workers:
    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads

    def routes(self) -> list[Endpoint]:
        return [
            Endpoint("GET", "/workers", self._workers, "The service, as the one worker of a router"),
            Endpoint("POST", "/workers", self._add, "Accepts the service's own URL", AddWorkerRequest),
            Endpoint("GET", "/list_workers", self._urls, "The service's URL"),
        ]

    async def _workers(self, raw_request: HttpRequest) -> Response:
        return json_response({"workers": [_worker(raw_request)], "total": 1})

    async def _urls(self, raw_request: HttpRequest) -> Response:
        return json_response({"urls": [_own_url(raw_request)]})

    async def _add(self, raw_request: HttpRequest) -> Response:
        async with self._uploads.receive(raw_request, SMALL_BODY_BYTES) as upload:
            body = parse(upload.file.read(), AddWorkerRequest)
        if body.url.rstrip("/") != _own_url(raw_request) or body.worker_type != "regular":
            cause = "The service routes to no other server"
            raise RequestError(f"{cause}: give the router and the engine the same address, or use a router.", "url")
        return json_response(_worker(raw_request))


def _own_url(raw_request: HttpRequest) -> str:
    """As the caller wrote it, with any route prefix."""
    return str(raw_request.url.replace(query="")).rpartition("/")[0]


def _worker(raw_request: HttpRequest) -> Json:
    return {"id": "lapstrake", "url": _own_url(raw_request), "worker_type": "regular", "is_healthy": True}
