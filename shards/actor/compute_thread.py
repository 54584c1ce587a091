"""The one thread on which a worker computes. Work comes to it from Ray's calls, and straight from the local sockets.

A second computing thread would bring a second OpenMP team, and OpenMP stops spin-waiting once threads outnumber cores.
"""

import asyncio
import logging
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from shards.protocol.envelope import Envelope, decode, encode
from shards.protocol.errors import StaleStep, StepError
from shards.protocol.sockets import LocalSockets

log = logging.getLogger("lapstrake")
Result = TypeVar("Result")
StepKey = tuple[str, int]  # a router's address, and its step's id
MAX_KEPT_STEPS = 4096  # far more than are ever in flight, so only what belongs to dropped or finished steps is evicted


class ComputeThread:
    def __init__(self, run_step: Callable[[bytes, bytes | None, bool], tuple[bytes, bytes]]) -> None:
        """`run_step` takes a `Step`, the previous hop's `Output`, and whether a follower may need feedback.

        It returns this hop's `Output` and that feedback. All messages are pickled.
        """
        self._run_step = run_step
        # A follower and its leader's feedback meet at the last hop. Whichever comes first waits here.
        self._followers: OrderedDict[StepKey, Envelope] = OrderedDict()
        self._feedback: OrderedDict[StepKey, bytes] = OrderedDict()
        self._sockets = LocalSockets(lambda message: self._on_envelope(decode(message)))
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds only weak references
        threading.Thread(target=self._loop.run_forever, name="steps", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._sockets.listen(), self._loop).result()

    @property
    def address(self) -> str:
        return self._sockets.address

    def call(self, work: Callable[[], Result]) -> Result:
        """For other threads: runs `work` between two steps, and waits for it."""

        async def run() -> Result:
            return work()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def _on_envelope(self, envelope: Envelope) -> None:
        if envelope.follows:
            leader = envelope.reply_to, envelope.follows
            self._followers[leader] = envelope
            self._release_follower(leader)
        else:
            self._run_hop(envelope)

    def _run_hop(self, envelope: Envelope) -> None:
        (_, step), *later_hops = envelope.hops
        leads = envelope.leads and not later_hops
        try:
            output, feedback = self._run_step(step, envelope.output, leads)
        except Exception as error:
            if not isinstance(error, StaleStep | StepError):
                log.exception("A step failed")
            self._forward(_failed(envelope, error))
            return
        if leads:
            leader = envelope.reply_to, envelope.step_id
            self._feedback[leader] = feedback
            self._release_follower(leader)
        self._forward(replace(envelope, hops=later_hops, output=output))

    def _release_follower(self, leader: StepKey) -> None:
        if leader in self._followers and leader in self._feedback:
            self._forward(replace(self._followers.pop(leader), follows=0, output=self._feedback.pop(leader)))
        for waiting in (self._followers, self._feedback):
            if len(waiting) > MAX_KEPT_STEPS:
                waiting.popitem(last=False)

    def _forward(self, envelope: Envelope) -> None:
        """To the next hop, or to the router after the last."""
        address = envelope.hops[0][0] if envelope.hops else envelope.reply_to
        if address == self.address:  # a follower on a route of one hop
            self._loop.call_soon(self._run_hop, envelope)
        elif self._sockets.is_connected(address):
            self._sockets.send(address, encode(envelope))
        else:
            task = self._loop.create_task(self._connect_and_send(address, envelope))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _connect_and_send(self, address: str, envelope: Envelope) -> None:
        if await self._sockets.connect(address):
            self._sockets.send(address, encode(envelope))
        elif envelope.hops:
            self._forward(_failed(envelope, ConnectionError("The next hop cannot be reached")))


def _failed(envelope: Envelope, error: Exception) -> Envelope:
    """An envelope that skips the remaining hops, and takes the error to the router."""
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)  # not every exception can be rebuilt from its arguments
    except Exception:
        pickled = pickle.dumps(RuntimeError(repr(error)))
    return replace(envelope, hops=[], output=None, error=pickled)
