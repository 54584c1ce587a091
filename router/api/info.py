"""The routes that describe the service and change nothing."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.generation import Service
from router.api.http import json_response
from router.api.tokenization import detokenize, tokenize
from router.json_types import Json
from router.link.messages import State
from shards.protocol.messages import BLOCK


class Info:
    def __init__(self, service: Service, pending: Callable[[], Awaitable[list[Json]]] | None = None) -> None:
        """`pending` gives the deployments that have yet to start a replica, which the router cannot know of."""
        self.pending = pending
        self.service = service
        self.model = service.model
        self.engine = service.engine
        self.started = int(time.time())

    async def health(self, raw_request: HttpRequest) -> Response:
        await self.engine.require_route()
        return json_response({"status": "ok"})

    async def models(self, raw_request: HttpRequest) -> Response:
        self.service.processor.check_model(raw_request.path_params.get("name"))
        model = self.model
        entry = {
            "id": model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "lapstrake",
            "root": model.source,
            "parent": None,
            "max_model_len": model.max_model_len,
            # Anthropic's names
            "type": "model",
            "display_name": model.name,
            "created_at": datetime.fromtimestamp(self.started, UTC).isoformat(),
        }
        if raw_request.path_params:
            return json_response(entry)
        page = {"has_more": False, "first_id": model.name, "last_id": model.name}
        return json_response({"object": "list", "data": [entry], "models": [], **page})  # Codex looks for `models`

    async def route(self, raw_request: HttpRequest) -> Response:
        nodes = await self.engine.next_route()
        return json_response({"model": self.model.name, "num_layers": self.model.num_layers, "nodes": nodes})

    async def shards(self, raw_request: HttpRequest) -> Response:
        return json_response({"shards": await self.engine.shards()})

    async def status(self, raw_request: HttpRequest) -> Response:
        model = {"model": self.model.name, "num_layers": self.model.num_layers}
        pending = await self.pending() if self.pending else []
        return json_response(model | await self.engine.overview() | {"pending": pending})

    async def metrics(self, raw_request: HttpRequest) -> Response:
        return Response(await self.engine.metrics_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def tokenize(self, raw_request: HttpRequest) -> Response:
        return await self._run_off_loop(raw_request, tokenize)

    async def detokenize(self, raw_request: HttpRequest) -> Response:
        return await self._run_off_loop(raw_request, detokenize)

    async def _run_off_loop(self, raw_request: HttpRequest, work: Callable[..., bytes]) -> Response:
        async with self.service.uploads.receive(raw_request) as upload:
            return Response(await self.service.preparer.run(upload, work), media_type="application/json")

    async def tokenizer_info(self, raw_request: HttpRequest) -> Response:
        tokenizer = self.service.vocabulary.tokenizer
        names = ("eos_token", "bos_token", "pad_token", "chat_template")
        return json_response({name: getattr(tokenizer, name, None) for name in names})

    async def model_info(self, raw_request: HttpRequest) -> Response:
        return json_response(self._model_info(await self.engine.refresh_state()))

    def _model_info(self, state: State) -> Json:
        model = self.model
        weights = state.weights
        return {
            "model_path": weights.folder or model.source,
            "tokenizer_path": model.source,
            "is_generation": True,
            "served_model_name": model.name,
            "weight_version": weights.version,
            "model_type": model.model_type,
            "num_layers": model.num_layers,
            "num_experts": model.num_experts,
            "num_experts_per_tok": model.top_k,
        }

    async def server_info(self, raw_request: HttpRequest) -> Response:
        """To a trainer the service is one engine, however it is split."""
        model = self.model
        state = await self.engine.refresh_state()
        topology = dict.fromkeys(("tp_size", "pp_size", "dp_size", "ep_size", "nnodes", "gpu_id_step"), 1)
        settings = {
            "host": raw_request.url.hostname,
            "port": raw_request.url.port,
            "node_rank": 0,
            "base_gpu_id": 0,
            "disaggregation_mode": "null",
            "dtype": model.dtype,
            "context_length": model.max_model_len,
            "enable_return_routed_experts": model.num_experts > 0,
            "enable_memory_saver": False,
            "page_size": BLOCK,
            "max_total_num_tokens": state.capacity,
            "vllm_config": self._vllm_config(),
        }
        return json_response(self._model_info(state) | topology | settings)

    def _vllm_config(self) -> Json:
        """What TRL reads."""
        model = self.model
        return {
            "model_config": {
                "dtype": f"torch.{model.dtype}",
                "logprobs_mode": model.logprobs_mode,
                "return_sampling_mask": False,
            },
            "weight_transfer_config": {"backend": "nccl"},
            "parallel_config": {"data_parallel_size": 1},
            "lora_config": None,
        }

    async def loads(self, raw_request: HttpRequest) -> Response:
        running, waiting = await self.engine.load()
        load = {"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": waiting, "num_reqs": running + waiting}
        return json_response([load] if raw_request.url.path.endswith("/get_load") else {"loads": [load]})
