"""Ends a front end whose event loop is stuck, so that Serve starts another.

Serve's health check cannot tell stuck from busy: it is an actor call, and waits behind every request that came before
it. So that check gets a long timeout, and this thread, which waits behind nothing, asks only that the loop still turns.
"""

import asyncio
import faulthandler
import logging
import os
import threading
import time
from contextlib import suppress

log = logging.getLogger("lapstrake")
STUCK_SECONDS = 90.0
LOOKS = 90  # in that time. They are counted, so time in which the whole process is suspended does not count.


def watch(loop: asyncio.AbstractEventLoop, stuck_seconds: float = STUCK_SECONDS) -> None:
    threading.Thread(target=_watch, args=(loop, stuck_seconds), name="watchdog", daemon=True).start()


def _watch(loop: asyncio.AbstractEventLoop, stuck_seconds: float) -> None:
    pause = stuck_seconds / LOOKS
    with suppress(RuntimeError):  # the loop has closed
        while _turns(loop, pause):
            time.sleep(pause)
        if loop.is_running():
            log.error("The event loop has been stuck for %g s, so the front end ends", stuck_seconds)
            faulthandler.dump_traceback(2)
            os._exit(1)


def _turns(loop: asyncio.AbstractEventLoop, pause: float) -> bool:
    turned = threading.Event()
    loop.call_soon_threadsafe(turned.set)
    return any(turned.wait(pause) for _ in range(LOOKS))
