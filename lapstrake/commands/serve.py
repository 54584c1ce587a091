"""`lapstrake serve`: runs `serve run`, which by itself would wait forever on a deployment that has failed."""

import argparse
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import chdir, suppress
from pathlib import Path

import yaml

from lapstrake import own_cluster
from lapstrake.commands.check import check, describe_spares
from lapstrake.commands.remote import Remote
from lapstrake.config_file import applications, read_config
from lapstrake.settings import Settings
from router.json_types import Json
from router.scheduling.routes import format_spans
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span

POLL_SECONDS = 1.0
SERVING_POLL_SECONDS = 30  # one poll of Serve's status costs the shards' cores as much time as a token
HELD_LINES = 2000
PROGRESS = re.compile(
    rb"\(Worker pid=|-- The (shard \S+ (runs on|takes|has room)|service waits|GPU shares)|to be scheduled"
)


class _LogRelay:
    """Relays the output of `serve run`. During the start only progress passes: retries' tracebacks bury the cause."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        self.starting = True
        self._held: deque[bytes] = deque(maxlen=HELD_LINES)
        self._reader = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if self.starting and not PROGRESS.search(line):
                self._held.append(line)
            else:
                self._write(line)

    def _write(self, line: bytes) -> None:
        with suppress(OSError):  # a closed terminal must not block the child
            os.write(2, line)

    def show_held(self) -> None:
        self._reader.join(2 * POLL_SECONDS)  # for the last lines to arrive
        while self._held:
            self._write(self._held.popleft())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a hub id or a folder")
    parser.add_argument("--layers", action="append", default=[], metavar="FIRST-LAST", help="one shard's range")
    parser.add_argument("--config", help="a Serve config file, in place of MODEL")
    parser.add_argument("--host", help="default: the config's, or 127.0.0.1")
    parser.add_argument("--port", type=int, help="default: the config's, or 8000")
    parser.add_argument("--address", default=os.environ.get("RAY_ADDRESS"), help="a Ray cluster; default: start one")
    parser.add_argument("--no-check", action="store_true", help="start some seconds sooner, and hear of faults later")


def run(args: argparse.Namespace) -> int:
    config = _config(args)
    local = args.address in (None, "local")
    if local:
        own_cluster.prepare()
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or one shard's progress hides the other's
    if not args.no_check:
        print("\n".join(check(config, local)), flush=True)
    _make_paths_absolute(config)
    if local:
        _require_port(config["http_options"]["host"], int(config["http_options"]["port"]))
    # Ray puts the working directory on every worker's path, where a user's router.py would shadow ours.
    with tempfile.TemporaryDirectory(prefix="lapstrake-") as folder, chdir(folder):
        Path("serve_config.yaml").write_text(yaml.safe_dump(config))
        return _serve(config, None if local else args.address)


def _config(args: argparse.Namespace) -> Json:
    if bool(args.model) == bool(args.config) or (args.config and args.layers):
        raise SetupError("Give either a MODEL, with any --layers, or --config.")
    settings = {"model": args.model, "shards": [{"layers": layers} for layers in args.layers]}
    app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": settings}
    config: Json = read_config(args.config) if args.config else {"applications": [app]}
    flags = {"host": args.host, "port": args.port}
    given = {name: value for name, value in flags.items() if value is not None}
    http = config.get("http_options") or {}
    if isinstance(http, dict):
        config["http_options"] = {"host": "127.0.0.1", "port": 8000} | http | given
    return config


def _make_paths_absolute(config: Json) -> None:
    for app, settings in applications(config):
        fields = app["args"]
        if isinstance(settings, Settings):
            fields["served_model_name"] = settings.served_model_name or settings.model
            fields["weight_folders"] = [_absolute(folder) for folder in settings.weight_folders]
            fields["weights_archive"] = settings.weights_archive and _absolute(settings.weights_archive)
            if settings.chat_template and os.path.isfile(settings.chat_template):
                fields["chat_template"] = _absolute(settings.chat_template)
        if os.path.isdir(settings.model):
            fields["model"] = _absolute(settings.model)


def _absolute(path: str) -> str:
    return path if path.startswith("~") else os.path.abspath(path)


def _require_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise SetupError(f"Cannot listen on {host}:{port} ({cause}): choose another `host` or `port`.") from None


def _serve(config: Json, address: str | None) -> int:
    import ray

    try:
        with own_cluster.without_api_server(), own_cluster.patient_raylets():
            started = ray.init(
                address or "local",
                include_dashboard=None if address else False,
                logging_level="warning",
                log_to_driver=False,
            )
    except ConnectionError:
        if address is None:
            raise
        raise SetupError(f"No Ray cluster answers at {address!r}: start one, or leave out --address.") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = "from lapstrake.own_cluster import patient_serve_command; patient_serve_command()"
    command = [sys.executable, "-c", code, "run", "serve_config.yaml"]
    child = subprocess.Popen(
        [*command, "--address", started.address_info["gcs_address"]],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
    )
    log = _LogRelay(child.stdout or ())
    try:
        _watch(config, child, log, own_ray=address is None)
    except KeyboardInterrupt:
        return 0
    finally:
        child.send_signal(signal.SIGINT if address else signal.SIGKILL)  # on a cluster that stays, Serve must wind down
        child.wait()
        ray.shutdown()
    log.show_held()
    raise SetupError(f"`serve run` ended with status {child.returncode}: see its output above.")


def _watch(config: Json, child: subprocess.Popen, log: _LogRelay, own_ray: bool) -> None:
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
            announced = _announce(config)
            log.starting = not announced


def _cause(messages: str, log: _LogRelay) -> str:
    setup_errors = re.findall(r"SetupError: (.+)", messages)
    if setup_errors:
        return setup_errors[-1]
    log.show_held()
    print(messages.strip(), file=sys.stderr)
    return "The deployment failed: see Ray Serve's messages above."


def _announce(config: Json) -> bool:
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
        status = None
        remote = Remote(url, direct=True)
        with suppress(SetupError):
            status = remote.status()
        if status is None:
            return False
        if status["missing_layers"]:
            for shard in status["shards"]:
                if shard["state"] == "refused":
                    raise SetupError(f"The shard {shard['shard']} was refused. {shard['reason']}")
            return False
        body = json.dumps({"model": status["model"], "messages": [{"role": "user", "content": "Hello"}]})
        auth = ' -H "Authorization: Bearer $LAPSTRAKE_API_KEY"' if remote.key else ""
        lines += [
            f"\nLapstrake is ready at {url}",
            f"  curl {shlex.quote(url + '/v1/chat/completions')}{auth} --json {shlex.quote(body)}",
            describe_spares(format_spans(Span(*span) for span in status["layers_without_spare"])),
        ]
    print("\n".join(lines), flush=True)
    return True
