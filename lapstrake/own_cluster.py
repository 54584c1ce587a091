"""The environment of a Ray cluster that we start ourselves, on one machine."""

import os

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray's own ports on loopback
    "RAY_worker_niceness": "0",  # or any busy program would starve the shards
    # Ray's housekeeping runs on the shards' cores here, and with no dashboard nobody reads its reports.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
}


def prepare() -> None:
    """Ray reads these when it is imported. What the user has set stays."""
    os.environ.update(ENVIRONMENT | dict(os.environ))
