"""The routes with which a trainer steers the server. They answer as SGLang's do, or as vLLM's where TRL calls them."""

from typing import Literal

from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from router.api.endpoint import Endpoint
from router.api.http import Body, json_response, parse, validate
from router.api.schemas import BaseSchema, Name
from router.api.transfers import Transfers
from router.api.uploads import SMALL_BODY_BYTES, Uploads
from router.api.workers import Workers
from router.errors import RequestError
from router.frontend.client import EngineClient


class AbortRequest(BaseSchema):
    rid: Name = ""
    abort_all: bool = False


class PauseRequest(BaseSchema):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class PauseQuery(BaseSchema):
    """vLLM's. Its `wait`, which lets running requests finish first, is not offered."""

    mode: Literal["abort", "keep"] = "abort"
    clear_cache: Name = ""  # an update empties the cache either way


class UpdateWeightsRequest(BaseSchema):
    model_path: Name
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: Name | int | None = None
    flush_cache: bool = True  # cached prefixes go either way
    abort_all_requests: bool = False
    keep_pause: bool = False


class UpdateVersionRequest(BaseSchema):
    new_version: Name | int
    abort_all_requests: bool = True


class Controls:
    def __init__(self, engine: EngineClient) -> None:
        self.engine = engine
        self._uploads = Uploads()

    def routes(self) -> list[Endpoint]:
        return [
            Endpoint("POST", "/abort_request", self.abort_request, "Ends one request, or all", AbortRequest),
            Endpoint("POST", "/pause_generation", self.pause_generation, "Pauses generation", PauseRequest),
            Endpoint("POST", "/pause", self.pause, "Pauses generation, in vLLM's words", query=PauseQuery),
            Endpoint("POST", "/continue_generation /resume", self.resume, "Commits any update, and ends the pause"),
            Endpoint("GET POST", "/flush_cache", self.flush_cache, "Empties the prefix cache", media_type="text/plain"),
            Endpoint("POST", "/reset_prefix_cache", self.reset_prefix_cache, "Empties the prefix cache"),
            Endpoint("POST", "/update_weights_from_disk", self.load_folder, "Loads a checkpoint", UpdateWeightsRequest),
            Endpoint("POST", "/update_weight_version", self.rename, "Names the weights", UpdateVersionRequest),
            *Transfers(self.engine, self._uploads).routes(),
            *Workers(self._uploads).routes(),
        ]

    async def _read(self, raw_request: HttpRequest, schema: type[Body]) -> Body:
        async with self._uploads.receive(raw_request, SMALL_BODY_BYTES) as upload:
            return parse(upload.file.read(), schema)

    async def abort_request(self, raw_request: HttpRequest) -> Response:
        body = await self._read(raw_request, AbortRequest)
        if not (body.rid or body.abort_all):
            raise RequestError("Send a `rid`, or `abort_all`.", "rid")
        await self.engine.abort(None if body.abort_all else body.rid)
        return Response()

    async def pause_generation(self, raw_request: HttpRequest) -> Response:
        body = await self._read(raw_request, PauseRequest)
        await self.engine.pause(body.mode)
        return json_response({"message": "Generation is paused.", "status": "ok"})

    async def pause(self, raw_request: HttpRequest) -> Response:
        query = validate(dict(raw_request.query_params), PauseQuery)
        await self.engine.pause("retract" if query.mode == "keep" else "abort")
        return json_response({"status": "paused"})

    async def resume(self, raw_request: HttpRequest) -> Response:
        await self.engine.resume()
        return json_response({"message": "Generation goes on.", "status": "ok"})

    async def flush_cache(self, raw_request: HttpRequest) -> Response:
        await self.engine.flush_cache()
        return PlainTextResponse("The prefix cache is empty.\n")

    async def reset_prefix_cache(self, raw_request: HttpRequest) -> Response:
        await self.engine.flush_cache()
        return json_response({"success": True})

    async def load_folder(self, raw_request: HttpRequest) -> Response:
        body = await self._read(raw_request, UpdateWeightsRequest)
        version = None if body.weight_version is None else str(body.weight_version)
        try:
            paused = await self.engine.update_weights(
                body.model_path, version, abort=body.abort_all_requests, keep_pause=body.keep_pause
            )
        except RequestError as error:
            return json_response({"success": False, "message": error.message, "num_paused_requests": 0}, error.status)
        return json_response({"success": True, "message": "The weights are updated.", "num_paused_requests": paused})

    async def rename(self, raw_request: HttpRequest) -> Response:
        body = await self._read(raw_request, UpdateVersionRequest)
        if body.abort_all_requests:
            await self.engine.abort(None)
        version = str(body.new_version)
        await self.engine.rename_weights(version)
        return json_response({"success": True, "message": "The version is renamed.", "new_version": version})
