"""How often a service's first start is tried. Serve gives up after three failures, and nothing then starts it again."""

import logging
import os
import time
from collections.abc import Callable
from typing import TypeVar

from shards.checkpoint.hub import DownloadError

log = logging.getLogger("ray.serve")
Result = TypeVar("Result")

TRIES_VARIABLE = "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT"  # Serve's own, which its controller applies to replicas
UNLIMITED = 1_000_000
LONGEST_PAUSE_SECONDS = 60


def until_downloaded(build: Callable[[], Result]) -> Result:
    """Serve has no setting for a builder's tries, so it gets a replica's while the model is not to be had."""
    pause = 1
    for _ in range(int(os.environ.get(TRIES_VARIABLE) or 1) - 1):
        try:
            return build()
        except DownloadError as error:
            log.warning("%s The next try is in %d s.", error, pause)
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
    return build()
