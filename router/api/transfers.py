"""The routes beside a trainer's broadcasts: SGLang's, for slime and miles, and vLLM's, for TRL."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api import transfer_schemas as bodies
from router.api.control_endpoint import control
from router.api.endpoint import Endpoint
from router.api.http import json_response
from router.api.schemas import BaseSchema
from router.api.uploads import Uploads
from router.frontend.client import EngineClient

JOINED = "The service is in the group."
RECEIVED = "The tensors have arrived."


class PostProcessRequest(BaseSchema):
    restore_weights_before_load: bool = False
    post_process_quantization: bool = False


class Transfers:
    def __init__(self, engine: EngineClient, uploads: Uploads) -> None:
        self._engine = engine
        self._uploads = uploads

    def routes(self) -> list[Endpoint]:
        post = partial(control, self._uploads)
        return [
            post("/init_weights_update_group", bodies.InitGroupRequest, self._join, "Joins a trainer's group"),
            post("/destroy_weights_update_group", bodies.DestroyGroupRequest, self._leave, "Leaves it"),
            post("/begin_weight_update", bodies.BeginUpdateRequest, self._begin, "Opens an update"),
            post("/update_weights_from_distributed", bodies.BucketRequest, self._receive, "Receives a bucket"),
            post("/end_weight_update", bodies.FinishUpdateRequest, self._commit, "Commits the update"),
            post("/post_process_weights", PostProcessRequest, self._post_process, "Does nothing"),
            Endpoint("GET", "/get_world_size", self._world_size, "The ranks that the service takes: one"),
            post("/init_weight_transfer_engine", bodies.InitEngineRequest, self._join_vllm, "Joins TRL's group"),
            post("/start_weight_update", bodies.StartUpdateRequest, self._begin, "Opens an update"),
            post("/update_weights", bodies.UpdateInfoRequest, self._receive_vllm, "Receives a bucket from TRL"),
            post("/finish_weight_update", bodies.FinishUpdateRequest, self._commit, "Commits the update"),
        ]

    async def _world_size(self, raw_request: HttpRequest) -> Response:
        return json_response({"world_size": 1})

    async def _join(self, body: bodies.InitGroupRequest) -> str:
        await self._engine.join_group(body.group())
        return JOINED

    async def _join_vllm(self, body: bodies.InitEngineRequest) -> str:
        await self._engine.join_group(body.init_info.group())
        return JOINED

    async def _leave(self, body: bodies.DestroyGroupRequest) -> str:
        await self._engine.leave_group(body.group_name)
        return "The service has left the group."

    async def _begin(self, body: BaseSchema) -> str:
        await self._engine.begin_update()
        return "The update is open."

    async def _receive(self, body: bodies.BucketRequest) -> str:
        bucket = body.bucket()
        if body.abort_all_requests:
            await self._engine.abort(None)
        version = None if body.weight_version is None else str(body.weight_version)
        await self._engine.receive_bucket(bucket, version, may_commit=body.flush_cache)
        return RECEIVED

    async def _receive_vllm(self, body: bodies.UpdateInfoRequest) -> str:
        await self._engine.receive_bucket(body.update_info.bucket(), None, may_commit=True)
        return RECEIVED

    async def _commit(self, body: bodies.FinishUpdateRequest) -> str:
        if body.weight_version is not None:
            await self._engine.rename_weights(str(body.weight_version))
        await self._engine.commit_update()
        return "The weights are updated."

    async def _post_process(self, body: PostProcessRequest) -> str:
        return "Quantised tensors load as they are sent."
