"""How long a process may take to stop, and a timeout that does not blame the other side for our own pauses."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

TICK_SECONDS = 0.25
DRAIN_SECONDS = 25.0  # for a shard or a router that is stopping, to hand its requests over
FINISH_SECONDS = 600  # for the streams of a front end that is stopping


async def wait_for_ticks(answer: Awaitable[Any], seconds: float, waiting: Callable[[float], None] | None = None) -> Any:
    """Counts ticks of this event loop rather than the clock. `waiting` hears how long it has been."""
    future = asyncio.ensure_future(answer)
    try:
        for tick in range(1, max(2, round(seconds / TICK_SECONDS)) + 1):
            await asyncio.wait([future], timeout=TICK_SECONDS)
            if future.done():
                return future.result()
            if waiting:
                waiting(tick * TICK_SECONDS)
        raise TimeoutError
    finally:
        future.cancel()
