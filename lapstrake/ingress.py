"""A front end's Serve replica: a shell that wires the parts together."""

import asyncio
import ctypes
import gc
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from lapstrake.settings import Settings
from lapstrake.user_config import read_overrides
from router.garbage import settle_garbage_collector
from router.json_types import JsonValue
from router.limits import Overrides
from router.link.directory import Keys
from router.link.messages import Process
from shards.runtime.hardware import M_MMAP_THRESHOLD

if TYPE_CHECKING:
    from router.api.traces import Tracer


class FrontEnd:
    async def __init__(self, settings: Settings, router: Any) -> None:  # type: ignore[misc]
        """`router` only makes it part of the application: a front end finds its actor by name."""
        gc.disable()  # the imports make millions of objects, and all of them stay
        if not settings.trust_remote_code:  # a tokenizer's own code may need anything
            _import_transformers_without_torch()
        # Imported here, since the builder and Serve's controller load this module too.
        from lapstrake.model.info import read_model
        from lapstrake.placement.pending import PendingDeployments
        from router.api.access import Access
        from router.api.app import make_app
        from router.api.controls import Controls
        from router.api.generation import Service
        from router.api.info import Info
        from router.api.keys_file import KeysFile
        from router.api.origin import allow_origins
        from router.api.recorder import Recorder
        from router.api.request_log import send_log_to
        from router.frontend.client import EngineClient
        from router.frontend.finder import RouterFinder
        from router.frontend.watchdog import watch

        _return_large_buffers()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("lapstrake").setLevel(logging.INFO)
        if settings.request_log_file:
            send_log_to(settings.request_log_file)
        keys_file = KeysFile(settings.keys_file) if settings.keys_file else None
        model, tokenizer = read_model(settings)
        service_name = serve.get_replica_context().app_name
        process = Process(os.getpid(), ray.get_runtime_context().get_node_id())
        finder = RouterFinder(
            service=service_name,
            model=model,
            model_digest=settings.model_digest,
            node_id=process.node_id,
            local_links=settings.local_links,
        )
        self.overrides = Overrides()
        self.engine = EngineClient(finder.connect, process, settings.limits)
        service = Service(model, tokenizer, self.engine)
        own_keys = Keys.of_environment()
        access = Access(lambda: finder.keys.or_else(own_keys), settings.open_controls, keys_file)
        self.engine.key_names = access.names
        if keys_file:
            self.engine.spawn(keys_file.watch(on_change=self.engine.announce_keys))
        self.tracer = _tracer(settings.otlp_traces_endpoint, model.name)
        recorder = Recorder(self.engine, access, settings.log_requests, self.tracer)
        info = Info(service, PendingDeployments(service_name).get)
        routes = make_app(service, info, Controls(self.engine), access, recorder)
        self.routes = allow_origins(routes, settings.allowed_origins)
        settle_garbage_collector()
        await finder.has_keys.wait()  # it must take no request before it knows which keys guard the service
        watch(asyncio.get_running_loop())

    def __serve_build_asgi_app__(self) -> Any:
        return self.routes

    async def reconfigure(self, user_config: JsonValue) -> None:
        self.overrides = read_overrides(user_config, "api", self.overrides)
        self.engine.configure(self.overrides)

    async def check_health(self) -> None:
        if self.engine.failure:
            raise RuntimeError("The front end's state can no longer be trusted") from self.engine.failure

    def __del__(self) -> None:
        if engine := getattr(self, "engine", None):
            engine.close()
        if tracer := getattr(self, "tracer", None):
            tracer.flush()


def _tracer(endpoint: str | None, model_name: str) -> "Tracer | None":
    if endpoint is None:
        return None
    from router.api.traces import Tracer  # OpenTelemetry's SDK takes memory that few services need

    return Tracer(endpoint, model_name)


def _import_transformers_without_torch() -> None:
    """A front end needs only its tokenizers and configs. torch would double its start and its memory.

    transformers looks for torch once, as it is imported. After that, other code can still import it.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]


def _return_large_buffers() -> None:
    """Left to itself, glibc raises this threshold after each large body, and then keeps the memory of a burst."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 128 << 10)
