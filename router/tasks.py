"""The router's background tasks."""

import asyncio
import contextvars
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

log = logging.getLogger("lapstrake")
Result = TypeVar("Result")


class Tasks:
    def __init__(self) -> None:
        self.failure: BaseException | None = None  # fails the health check, so that Serve restarts the router
        self._running: set[asyncio.Task] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """An error in it is a fault of the router."""
        task = self._start(work)
        task.add_done_callback(self._note_error)
        return task

    async def shielded(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Runs to its end even if the caller is cancelled. Its errors are the caller's."""
        return await asyncio.shield(self._start(work))

    def fail(self, error: BaseException) -> None:
        log.error("The router failed", exc_info=error)
        self.failure = error

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """In a fresh context, or Serve would cancel it along with the HTTP request that happened to start it."""
        task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def _note_error(self, task: asyncio.Task) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
