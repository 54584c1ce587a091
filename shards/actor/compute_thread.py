"""The one thread on which a worker computes. Work comes to it from Ray's calls, and straight from the links.

A second thread that computed would bring an OpenMP team of its own, and the two teams would no longer spin.
"""

import asyncio
import logging
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from shards.protocol.errors import StaleStep, StepError
from shards.protocol.sockets import Envelope, LocalSockets

Result = TypeVar("Result")


class ComputeThread:
    def __init__(self, step: Callable[[bytes, bytes | None], bytes]) -> None:
        self.step = step
        self.sockets = LocalSockets(self._receive)
        self.loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task] = set()
        threading.Thread(target=self.loop.run_forever, name="steps", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self.sockets.listen(), self.loop).result()

    def call(self, work: Callable[..., Result], *args: Any) -> Result:
        async def run() -> Result:
            return work(*args)

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    def _receive(self, envelope: Envelope) -> None:
        (_, step), *hops = envelope.hops
        assert not isinstance(envelope.outcome, BaseException)
        try:
            self._pass_on(envelope._replace(hops=hops, outcome=self.step(step, envelope.outcome)))
        except Exception as error:
            if not isinstance(error, StaleStep | StepError):
                logging.getLogger("lapstrake").exception("A step failed")
            self._pass_on(envelope._replace(hops=[], outcome=_portable(error)))

    def _pass_on(self, envelope: Envelope) -> None:
        address = envelope.hops[0][0] if envelope.hops else envelope.reply_to
        if address in self.sockets.open:
            return self.sockets.send(address, envelope)
        task = self.loop.create_task(self._connect(address, envelope))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self, address: str, envelope: Envelope) -> None:
        if await self.sockets.connect(address):
            self.sockets.send(address, envelope)
        elif envelope.hops:
            self._pass_on(envelope._replace(hops=[], outcome=ConnectionError("The next hop cannot be reached")))


def _portable(error: Exception) -> Exception:
    """Not every exception survives pickling."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
