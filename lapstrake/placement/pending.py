"""What the deployments of a service wait for, where they have no process yet that could say so itself."""

import asyncio
import math
import re
import time
from contextlib import suppress

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from lapstrake.placement.cluster import Demand, read_unstarted
from router.json_types import Json

FRESH_SECONDS = 5.0  # each question costs Serve's controller some milliseconds
WAIT_SECONDS = 1.0


class PendingDeployments:
    """Asks Serve only while somebody looks. Where Serve is slow or away, its last answer stands."""

    def __init__(self, service: str) -> None:
        self._service = service
        self._entries: list[Json] = []
        self._read_at = -math.inf
        self._reading: asyncio.Future[None] | None = None

    async def get(self) -> list[Json]:
        is_idle = self._reading is None or self._reading.done()
        if is_idle and time.monotonic() > self._read_at + FRESH_SECONDS:
            self._read_at = time.monotonic()
            self._reading = asyncio.get_running_loop().run_in_executor(None, self._read)
            await asyncio.wait([self._reading], timeout=WAIT_SECONDS)
        return self._entries

    def _read(self) -> None:
        with suppress(RayError, RayServeException, TimeoutError):
            reasons = {demand.name: why_pending(demand, message) for demand, message in read_unstarted(self._service)}
            self._entries = [{"name": name, "reason": reason} for name, reason in reasons.items() if reason]


def why_pending(unplaced: Demand, message: str) -> str | None:
    """`message` is Serve's. None where its replicas are on their way."""
    if causes := re.findall(r"SetupError: (.+)", message):
        return f"It could not start. {causes[-1]}"
    if not unplaced.copies:
        return None
    needs = [f"{unplaced.gpus:g} GPU"] if unplaced.gpus else []
    for name, amount in unplaced.resources.items():
        needs.append(f"{amount / 2**30:.3g} GiB of memory" if name == "memory" else f"{amount:g} {name}")
    needs += [f"the label {name}={value}" for name, value in unplaced.selector.items()]
    if unplaced.max_per_node:
        needs.append(f"fewer than {unplaced.max_per_node} of its replicas")
    who = "A replica waits" if unplaced.copies == 1 else f"{unplaced.copies} replicas wait"
    return f"{who} for a node with {', '.join(needs)}." if needs else f"{who} for Ray to start a process."
