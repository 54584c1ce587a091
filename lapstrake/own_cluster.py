"""How we start a Ray cluster of our own and Serve on it, or add this machine to a cluster."""

import os
import random
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

START_SECONDS = 300
AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
QUIET_PORTS = range(20000, 30000)  # above those of Ray's workers, and below those that the kernel hands out
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray's own ports on loopback
    "TPU_VISIBLE_CHIPS": "",  # Ray would ask Google's metadata server about any TPU that it sees
    "RAY_worker_niceness": "0",  # or any busy program would starve the shards
    # On a busy machine a process may take minutes to start, and Ray would kill it and try again for ever.
    "RAY_worker_register_timeout_seconds": str(START_SECONDS),
    "RAY_agent_register_timeout_ms": str(1000 * START_SECONDS),
    # Ray's housekeeping runs on the shards' cores here, and with no dashboard nobody reads its reports.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",  # a shard is placed once
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # or it looks for new log files ten times a second
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}


def prepare(networked: bool = False, port: int | None = None) -> None:
    """Sets `ENVIRONMENT`, which Ray reads when it is imported. A variable that the user has set is kept.

    A `networked` node takes connections from other machines. `port` is that of a head.
    """
    os.environ.update(ENVIRONMENT | dict(os.environ))
    if networked:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    if port:
        os.environ["RAY_GCS_SERVER_PORT"] = str(port)


@contextmanager
def joined_node(head: str, own_ip: str) -> Iterator[Callable[[], bool]]:
    """Inside this block, this machine is a node of the cluster at `head`. Yields a test of whether the node lives.

    Unlike a node of `ray start`, it ends with this process however that ends, and its faults arrive as exceptions.
    """
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ensure_token_if_auth_enabled(create_token_if_missing=False)
    with patient_raylets():
        parameters = RayParams(gcs_address=head, node_ip_address=own_ip, node_name=own_ip)
        node = Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=True)
    try:
        yield lambda: all(kind != "raylet" for kind, _ in node.dead_processes())
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True)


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


@contextmanager
def patient_raylets() -> Iterator[None]:
    """A node that starts inside this block does not wait for its agents, which a busy machine starts slowly.

    A raylet crashes unless its agents tell it their ports within 15 seconds. Given the ports, it does not wait.
    `ray.init` takes no such arguments, so this wraps a private method.
    """
    from ray._private.node import Node
    from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]

    original = Node.start_raylet

    def start_raylet(node: Node, *arguments: object, **options: object) -> None:
        for name, port in zip(AGENT_PORTS, free_ports(QUIET_PORTS)):
            if not getattr(node._ray_params, name):
                setattr(node._ray_params, name, port)
        # Ray passes the other three on to the raylet. This one it reads only from the file that the agent writes.
        folder = node.get_session_dir_path()
        persist_port(folder, node.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, node.dashboard_agent_listen_port)
        original(node, *arguments, **options)

    Node.start_raylet = start_raylet
    try:
        yield
    finally:
        Node.start_raylet = original


def free_ports(among: range) -> Iterator[int]:
    """In random order, so that processes which start together rarely choose the same."""
    for port in random.SystemRandom().sample(among, 100):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def patient_serve_command() -> None:
    """Ray's `serve` command, which by itself gives its HTTP proxy one minute to start, and has no setting for that."""
    from ray.serve import scripts
    from ray.serve._private import api, client

    for module in (api, client):
        module.HTTP_PROXY_TIMEOUT = max(module.HTTP_PROXY_TIMEOUT, START_SECONDS)
    scripts.cli()
