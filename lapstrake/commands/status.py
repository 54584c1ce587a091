"""`lapstrake status [URL]`. It exits with 1 while layers are missing, so scripts can wait on it."""

import argparse
import json

from lapstrake.commands.remote import Json, Remote, add_url
from lapstrake.commands.terminal import bar, escape_controls, table
from router.scheduling.routes import format_spans
from shards.protocol.messages import Span

SHARD_COLUMNS = ["shard", "layers", "", "state", "device", "weights", "cache", "running", "node"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--json", action="store_true", help="print the server's /v1/status")


def run(args: argparse.Namespace) -> int:
    status = Remote(args.url).status()
    print(json.dumps(status) if args.json else "\n".join(describe(status)))
    return 1 if status["missing_layers"] else 0


def describe(status: Json) -> list[str]:
    shards = status["shards"]
    unspared = _format_layers(status["layers_without_spare"])
    lines = [
        f"{status['model']}: {_health(status)}",
        f"{status['running']} running, {status['waiting']} waiting, weight version {status['weight_version']}",
        *_front_lines(status),
        "",
        *table([SHARD_COLUMNS, *(_shard_row(shard, status["num_layers"]) for shard in shards)]),
        *(f"{shard['shard']}: {shard['reason']}" for shard in shards if shard["reason"]),
        *(f"{each['name']}: {each['reason']}" for each in status.get("pending", ())),
        "",
        *table(_route_rows(status)),
        f"Layers {unspared} have no second copy." if unspared else "Every layer has a second copy.",
    ]
    return [escape_controls(line) for line in lines]


def _front_lines(status: Json) -> list[str]:
    if "router" not in status:  # an older server
        return []
    front_ends = ", ".join(map(_format_process, status["front_ends"]))
    return [f"router {_format_process(status['router'])}; front ends {front_ends}", *status["config_errors"]]


def _format_process(process: Json) -> str:
    return f"{process['pid']} on {process['node_id'][:8]}"


def _health(status: Json) -> str:
    if status["missing_layers"]:
        return f"not serving, layers {_format_layers(status['missing_layers'])} are missing"
    return "paused" if status["paused"] else "serving"


def _shard_row(shard: Json, num_layers: int) -> list[object]:
    span = Span(*shard["layers"])
    weight_bytes = shard["weight_bytes"]
    host_bytes = shard.get("host_weight_bytes")  # an older server has none
    on_host = f", {host_bytes / 2**30:.2f} on the host" if host_bytes else ""
    return [
        shard["shard"],
        span,
        bar(span, num_layers),
        shard["state"],
        shard["device"] or "-",
        f"{weight_bytes / 2**30:.2f} GiB{on_host}" if weight_bytes else "-",
        f"{shard['cache_used']:.0%}",
        shard["running"],
        shard["node_id"][:8],
    ]


def _route_rows(status: Json) -> list[list[str]]:
    rows = [[f"{route['running']} running", _format_route(route["nodes"])] for route in status["routes"]]
    if status["next_route"]:
        rows.append(["next request", _format_route(status["next_route"])])
    return rows


def _format_route(hops: list[Json]) -> str:
    return " -> ".join(f"{hop['shard']} [{hop['start_layer']}-{hop['end_layer']}]" for hop in hops)


def _format_layers(spans: list[list[int]]) -> str:
    return format_spans(Span(*span) for span in spans)
