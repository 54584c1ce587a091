"""The router's Serve deployment: a shell that wires the parts together."""

import asyncio
import ctypes
import gc
import logging
import os
from dataclasses import fields
from typing import Any

from ray import serve

from lapstrake.settings import Settings
from shards.runtime.hardware import M_MMAP_THRESHOLD


class Router:
    async def __init__(self, settings: Settings, shards: list[Any]) -> None:  # type: ignore[misc]
        """`shards` only makes them part of the application: the router finds their workers by name."""
        gc.disable()  # the imports make millions of objects, and all of them stay
        # Imported here, since the builder and Serve's controller load this module too.
        from lapstrake.model.info import read_model
        from router.api.app import Access, make_app
        from router.api.controls import Controls
        from router.api.generation import Service
        from router.api.info import Info
        from router.cluster.ray_workers import RayDirectory
        from router.cluster.transport import RayTransport
        from router.engine import Engine, EngineOptions
        from router.frontend.watchdog import watch

        _return_large_buffers()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("lapstrake").setLevel(logging.INFO)
        model, tokenizer = read_model(settings)
        transport = RayTransport()
        if settings.local_links:
            await transport.listen()
        options = EngineOptions(**{field.name: getattr(settings, field.name) for field in fields(EngineOptions)})
        self.engine = Engine(model, options, RayDirectory(serve.get_replica_context().app_name), transport)
        service = Service(model, tokenizer, self.engine, max_answer_bytes=settings.max_answer_mib << 20)
        api_key, admin_key = (os.environ.get(f"LAPSTRAKE_{role}_KEY", "").strip() for role in ("API", "ADMIN"))
        access = Access(api_key, admin_key, settings.open_controls)
        self.routes = make_app(service, Info(service), Controls(self.engine), access)
        gc.freeze()  # or each full collection would walk all that was imported, and pause every stream
        gc.enable()
        watch(asyncio.get_running_loop())

    def __serve_build_asgi_app__(self) -> Any:
        return self.routes

    async def check_health(self) -> None:
        if self.engine.failure:
            raise RuntimeError("The router's state can no longer be trusted") from self.engine.failure

    def __del__(self) -> None:
        if engine := getattr(self, "engine", None):
            engine.close()


def _return_large_buffers() -> None:
    """Left to itself, glibc raises this threshold after each large body, and then keeps the memory of a burst."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 128 << 10)
