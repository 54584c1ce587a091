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
from shards.protocol.sockets import Links, Parcel

Result = TypeVar("Result")


class Relay:
    def __init__(self, step: Callable[[bytes, bytes | None], bytes]) -> None:
        self.step, self.links, self.loop = step, Links(self._receive), asyncio.new_event_loop()
        self._tasks: set[asyncio.Task] = set()
        threading.Thread(target=self.loop.run_forever, name="steps", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self.links.listen(), self.loop).result()

    def call(self, work: Callable[..., Result], *args: Any) -> Result:
        async def run() -> Result:
            return work(*args)

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    def _receive(self, parcel: Parcel) -> None:
        (_, step), *legs = parcel.legs
        assert not isinstance(parcel.outcome, BaseException)
        try:
            self._pass_on(parcel._replace(legs=legs, outcome=self.step(step, parcel.outcome)))
        except Exception as error:
            if not isinstance(error, StaleStep | StepError):
                logging.getLogger("lapstrake").exception("A step failed")
            self._pass_on(parcel._replace(legs=[], outcome=_portable(error)))

    def _pass_on(self, parcel: Parcel) -> None:
        address = parcel.legs[0][0] if parcel.legs else parcel.home
        if address in self.links.open:
            return self.links.send(address, parcel)
        task = self.loop.create_task(self._connect(address, parcel))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self, address: str, parcel: Parcel) -> None:
        if await self.links.connect(address):
            self.links.send(address, parcel)
        elif parcel.legs:
            self._pass_on(parcel._replace(legs=[], outcome=ConnectionError("The next hop cannot be reached")))


def _portable(error: Exception) -> Exception:
    """Not every exception survives pickling."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
