"""The background tasks of a router or a front end."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from typing import Any

log = logging.getLogger("lapstrake")


class Tasks:
    def __init__(self, on_failure: Callable[[], None] = lambda: None) -> None:
        self.failure: BaseException | None = None  # fails the health check, so that the process is replaced
        self._on_failure = on_failure
        self._running: set[asyncio.Task] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """An error in it is a fault of the whole process.

        It gets a fresh context, or Serve would cancel it along with the HTTP request that happened to start it.
        """
        task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def fail(self, error: BaseException) -> None:
        log.error("This process cannot go on", exc_info=error)
        self.failure = error
        self._on_failure()

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _on_done(self, task: asyncio.Task) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
