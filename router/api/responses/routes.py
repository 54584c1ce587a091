"""The routes for a response that has been made: retrieve, stream again, cancel and delete."""

from collections.abc import Callable

from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.endpoint import Endpoint
from router.api.generation import Service
from router.api.http import EventStream, json_response, validate
from router.api.responses.responder import RESPONSES_STREAM
from router.api.responses.store import name_of

PATH = "/v1/responses/{response_id}"


class RetrieveQuery(BaseModel):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1, le=1 << 31)  # the sequence number of the last event that the client has


class StoredResponses:
    def __init__(self, service: Service, key_of: Callable[[HttpRequest], str]) -> None:
        self._store = service.responses
        self._writer = service.writer
        self._key_of = key_of

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("GET", PATH, self.retrieve, "A stored response, or its events", query=RetrieveQuery),
            Endpoint("DELETE", PATH, self.delete, "Forgets a stored response"),
            Endpoint("POST", f"{PATH}/cancel", self.cancel, "Stops a background response"),
        ]

    def _name(self, raw_request: HttpRequest) -> str:
        return name_of(raw_request.path_params["response_id"], self._key_of(raw_request))

    async def retrieve(self, raw_request: HttpRequest) -> Response:
        query = validate(dict(raw_request.query_params), RetrieveQuery)
        name = self._name(raw_request)
        if not query.stream:
            return Response(await self._store.read(name), media_type="application/json")
        start = query.starting_after + 1
        await self._store.events(name, start, wait=False)  # so that a refusal has a status code
        return EventStream(self._store.follow(name, start), self._writer, lambda: None, RESPONSES_STREAM)

    async def cancel(self, raw_request: HttpRequest) -> Response:
        return Response(await self._store.cancel(self._name(raw_request)), media_type="application/json")

    async def delete(self, raw_request: HttpRequest) -> Response:
        await self._store.delete(self._name(raw_request))
        return json_response({"id": raw_request.path_params["response_id"], "object": "response", "deleted": True})
