"""`lapstrake status [URL]`. It exits with 1 while layers are missing, so scripts can wait on it."""

import argparse
import json
from typing import Any

from lapstrake.commands.remote import Remote, add_url
from lapstrake.commands.terminal import bar, escape_controls, table
from router.scheduling.routes import format_spans
from shards.protocol.messages import Span


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--json", action="store_true", help="print the server's /v1/status")


def run(args: argparse.Namespace) -> int:
    status = Remote(args.url).status()
    print(json.dumps(status) if args.json else "\n".join(describe(status)))
    return 1 if status["missing_layers"] else 0


def describe(status: dict[str, Any]) -> list[str]:
    missing, alone = (
        format_spans(Span(*span) for span in status[key]) for key in ("missing_layers", "layers_without_spare")
    )
    health = f"not serving, layers {missing} are missing" if missing else "paused" if status["paused"] else "serving"
    lines = [
        f"{status['model']}: {health}",
        f"{status['running']} running, {status['waiting']} waiting, weight version {status['weight_version']}",
        "",
        *table([["shard", "layers", "", "state", "device", "weights", "cache", "running", "node"], *_shards(status)]),
        *(f"{shard['shard']}: {shard['reason']}" for shard in status["shards"] if shard["reason"]),
        "",
    ]
    routes = [[f"{route['running']} running", _route(route["nodes"])] for route in status["routes"]]
    routes += [["next request", _route(status["next_route"])]] if status["next_route"] else []
    spares = f"Layers {alone} have no second copy." if alone else "Every layer has a second copy."
    return [escape_controls(line) for line in (*lines, *table(routes), spares)]


def _shards(status: dict[str, Any]) -> list[list[object]]:
    rows = []
    for shard in status["shards"]:
        span = Span(*shard["layers"])
        size = shard["weight_bytes"]
        rows.append([
            shard["shard"], span, bar(span, status["num_layers"]), shard["state"], shard["device"] or "-",
            f"{size / 2**30:.2f} GiB" if size else "-", f"{shard['cache_used']:.0%}", shard["running"],
            shard["node_id"][:8],
        ])  # fmt: skip
    return rows


def _route(nodes: list[dict[str, Any]]) -> str:
    return " -> ".join(f"{node['shard']} [{node['start_layer']}-{node['end_layer']}]" for node in nodes)
