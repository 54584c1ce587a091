"""`lapstrake serve`: runs `serve run`, which by itself would wait forever on a deployment that has failed."""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import yaml

from lapstrake import own_cluster
from lapstrake.commands.check import check, describe_spares
from lapstrake.commands.flags import add_flags, refuse_vllm_only
from lapstrake.commands.head_address import HeadAddress
from lapstrake.commands.log_relay import LogRelay, setup_error_in
from lapstrake.commands.remote import Remote
from lapstrake.commands.serve_config import HEAD_LABELS, add_plan, keep_on_head, make_config, make_paths_absolute
from lapstrake.config_file import applications
from lapstrake.settings import Settings
from router.json_types import Json
from router.scheduling.routes import format_spans
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span

POLL_SECONDS = 1.0
SERVING_POLL_SECONDS = 30  # one poll of Serve's status costs the shards' cores as much time as a token


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="a hub id or a folder")
    add("--layers", action="append", default=[], metavar="FIRST-LAST", help="one shard's range; default: a plan")
    add("--device", choices=("auto", "cuda", "cpu"), help="the kind of device to use; default: all that are found")
    add("--config", help="a Serve config file, which MODEL and the flags override")
    add("--host", help="default: the config's, or 127.0.0.1")
    add("--port", type=int, help="default: the config's, or 8000")
    add("--address", default=os.environ.get("RAY_ADDRESS"), help="a Ray cluster; default: start one")
    add("--accept-joins", metavar="IP[:PORT]", help="this machine's address for `lapstrake join`; default: none")
    add("--no-check", action="store_true", help="start some seconds sooner, and hear of faults later")
    add_flags(parser, Settings, "They override a config's.")
    refuse_vllm_only(parser)


def run(args: argparse.Namespace) -> int:
    address = None if args.address == "local" else args.address
    head = _head_address(args.accept_joins, address)
    if address is None:
        own_cluster.prepare(networked=bool(head), port=head.port if head else None)
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or one shard's progress hides the other's
    config = make_config(args)
    # A cluster is planned from here, and with --no-check its model need not be on this machine.
    wants_plan = not (args.layers or args.config or (address and args.no_check))
    is_planned = wants_plan and address is None and add_plan(config, args.device, on_cluster=False)
    if not args.no_check:
        lines = check(config, local=address is None and not is_planned)
        if not (is_planned or (wants_plan and address)):
            print("\n".join(lines), flush=True)
    make_paths_absolute(config)
    if address is None:
        _require_port(config["http_options"]["host"], int(config["http_options"]["port"]), "`host` or `port`")
    if head:
        keep_on_head(config)
    # Ray puts the working directory on every worker's path, where a user's router.py would shadow ours.
    with tempfile.TemporaryDirectory(prefix="lapstrake-") as folder, chdir(folder), _cluster(address, head) as started:
        if wants_plan and address:
            add_plan(config, args.device, on_cluster=True)
        Path("serve_config.yaml").write_text(yaml.safe_dump(config))
        return _serve(config, started, own_ray=address is None, head=head)


def _head_address(typed: str | None, address: str | None) -> HeadAddress | None:
    if typed is None:
        return None
    if address:
        raise SetupError("--accept-joins starts a cluster, and --address names one: machines join that one as it is.")
    head = HeadAddress.read(typed)
    if not head.is_remote_ip:
        raise SetupError(f"--accept-joins is {typed!r}: give the IP address at which other machines reach this one.")
    _require_port(head.host, head.port, "--accept-joins")
    return head


def _require_port(host: str, port: int, setting: str) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise SetupError(f"Cannot listen on {host}:{port} ({cause}): choose another {setting}.") from None


@contextmanager
def _cluster(address: str | None, head: HeadAddress | None) -> Iterator[str]:
    """Connects to the cluster at `address`, or starts one. Yields the address of its control store."""
    import ray

    try:
        with own_cluster.without_api_server(), own_cluster.patient_raylets():
            started = ray.init(
                address or "local",
                include_dashboard=None if address else False,
                logging_level="warning",
                log_to_driver=False,
                **({"_node_ip_address": head.host, "labels": HEAD_LABELS} if head else {}),
            )
    except ConnectionError:
        if address is None:
            raise
        raise SetupError(f"No Ray cluster answers at {address!r}: start one, or leave out --address.") from None
    try:
        yield started.address_info["gcs_address"]
    finally:
        ray.shutdown()


def _serve(config: Json, address: str, own_ray: bool, head: HeadAddress | None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = "from lapstrake.own_cluster import patient_serve_command; patient_serve_command()"
    command = [sys.executable, "-c", code, "run", "serve_config.yaml"]
    child = subprocess.Popen(
        [*command, "--address", address],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
    )
    log = LogRelay(child.stdout or ())
    try:
        _watch(config, child, log, own_ray, head)
    except KeyboardInterrupt:
        return 0
    finally:
        child.send_signal(signal.SIGKILL if own_ray else signal.SIGINT)  # on a cluster that stays, Serve must wind down
        child.wait()
    log.show_held()
    raise SetupError(f"`serve run` ended with status {child.returncode}: see its output above.")


def _watch(config: Json, child: subprocess.Popen, log: LogRelay, own_ray: bool, head: HeadAddress | None) -> None:
    """Announces readiness, raises if a deployment fails, and returns when `serve run` ends."""
    from ray import serve

    from lapstrake.placement.cluster import read_demands, read_nodes
    from lapstrake.placement.packing import why_unplaceable

    names = [app.get("name", "default") for app in config["applications"]]
    announced = False
    last_poll = 0.0
    while child.poll() is None:
        time.sleep(POLL_SECONDS)
        if announced and time.monotonic() < last_poll + SERVING_POLL_SECONDS:
            continue
        last_poll = time.monotonic()
        known = serve.status().applications
        for app in (known[name] for name in names if name in known):
            messages = [app.message, *(deployment.message for deployment in app.deployments.values())]
            if app.status == "DEPLOY_FAILED":
                raise SetupError(_cause("\n".join(messages), log))
            # Serve says this of any slow start. Only what this machine can never hold is a reason to stop.
            slow = own_ray and not announced and any("to be scheduled" in message for message in messages)
            cause = why_unplaceable(read_demands(), (), read_nodes()) if slow else None
            if cause:
                raise SetupError(cause)
        if not announced and all(name in known and known[name].status == "RUNNING" for name in names):
            announced = _announce(config, head)
            log.starting = not announced


def _cause(messages: str, log: LogRelay) -> str:
    if cause := setup_error_in(messages):
        return cause
    log.show_held()
    print(messages.strip(), file=sys.stderr)
    return "The deployment failed: see Ray Serve's messages above."


def _announce(config: Json, head: HeadAddress | None) -> bool:
    """Prints how to call each service, once all have a complete route. Returns whether they do."""
    http = config["http_options"]
    lines = []
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http["host"], http["host"])
    if ":" in host:
        host = f"[{host}]"  # IPv6
    for app, settings in applications(config):
        if not isinstance(settings, Settings):
            continue
        route_prefix = (app.get("route_prefix") or "").rstrip("/")
        url = f"http://{host}:{http['port']}{route_prefix}"
        remote = Remote(url, direct=True)
        if settings.keys_file and not remote.key:  # the status needs a key, and the file may be on another node
            notes = [f"Set LAPSTRAKE_API_KEY to a key from {settings.keys_file}."] if remote.is_healthy() else None
        else:
            notes = _spares_once_ready(remote)
        if notes is None:
            return False
        body = json.dumps({"model": settings.served_model_name, "messages": [{"role": "user", "content": "Hello"}]})
        auth = ' -H "Authorization: Bearer $LAPSTRAKE_API_KEY"' if remote.key or settings.keys_file else ""
        lines += [
            f"\nLapstrake is ready at {url}",
            f"  curl {shlex.quote(url + '/v1/chat/completions')}{auth} --json {shlex.quote(body)}",
            *notes,
        ]
    if head:
        lines += ["To add a machine, give it this one's ~/.ray/auth_token, and run there:", f"  lapstrake join {head}"]
    print("\n".join(lines), flush=True)
    return True


def _spares_once_ready(remote: Remote) -> list[str] | None:
    """None until the service has a complete route."""
    try:
        status = remote.status()
    except SetupError:
        return None
    if not status["missing_layers"]:
        return [describe_spares(format_spans(Span(*span) for span in status["layers_without_spare"]))]
    for shard in status["shards"]:
        if shard["state"] == "refused":
            raise SetupError(f"The shard {shard['shard']} was refused. {shard['reason']}")
    return None
