"""The environment of a Ray cluster that we start ourselves, on one machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray's own ports on loopback
    "TPU_VISIBLE_CHIPS": "",  # Ray would ask Google's metadata server about any TPU that it sees
    "RAY_worker_niceness": "0",  # or any busy program would starve the shards
    # Ray's housekeeping runs on the shards' cores here, and with no dashboard nobody reads its reports.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",  # there is no other node to tell
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # or it looks for new log files ten times a second
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}


def prepare() -> None:
    """Ray reads these when it is imported. What the user has set stays."""
    os.environ.update(ENVIRONMENT | dict(os.environ))


@contextmanager
def without_api_server() -> Iterator[None]:
    """A head that starts inside this block asks no address beyond this machine.

    With the dashboard off, Ray's API server still starts, only to run the usage statistics. Even when those are
    disabled it asks the clouds' metadata addresses. Ray has no switch for that, so this replaces a private method.
    """
    from ray._private.node import Node

    original = Node.start_api_server
    Node.start_api_server = lambda node, **options: None
    try:
        yield
    finally:
        Node.start_api_server = original
