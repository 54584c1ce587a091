"""What scheduling a step ahead gains, over shards that sleep as a host does for its GPU, or over the default model.

Two services, one with `async_scheduling` and one without, take turns under one HTTP client.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.report import Report
from benchmarks.servers import MODEL, shards_of, token_prompts
from benchmarks.workers import Sleeping
from lapstrake.commands.load_generator import Target, decode_rate
from router.json_types import Json
from tests import serving

SHORT = 8  # tokens; the slope from there to a longer answer leaves out the prefill


def start_pair(site: serving.Site, ranges: list[str], settings: Json) -> dict[str, Target]:
    """They load together."""
    servers = {
        name: site.start(name, MODEL, shards_of(ranges, False), wait=False, async_scheduling=is_on, **settings)
        for name, is_on in (("waiting", False), ("ahead", True))
    }
    for server in servers.values():
        server.wait_for(len(ranges))
    return {name: Target(server.url) for name, server in servers.items()}


def take_turns(report: Report, work: str, targets: dict[str, Target], streams: int, tokens: int, rounds: int) -> None:
    prompts = token_prompts().take(streams, 8)
    for target in targets.values():
        target.run(prompts, SHORT)
    for _ in range(rounds):
        for name, target in targets.items():
            rate = decode_rate(target.run(prompts, SHORT), target.run(prompts, SHORT + tokens))
            report.add(f"{work}, {streams} streams: ms for a step", name, 1000 * streams / rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranges", nargs="+", default=["0-14", "10-23"])
    parser.add_argument("--step-ms", type=float, nargs="+", default=[0, 3, 10, 30], help="that the shards sleep")
    parser.add_argument("--real", metavar="FORMAT", help="run the model instead: bfloat16, int8 or int4")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--ray", action="store_true", help="every step takes actor calls, as between machines")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    report = Report()
    settings: Json = {"dtype": "auto", "speculation": False, "local_links": not args.ray}
    with tempfile.TemporaryDirectory() as folder, serving.site() as site:
        if args.real:
            quantization = None if args.real == "bfloat16" else args.real
            targets = start_pair(site, args.ranges, settings | {"quantization": quantization})
            for streams in args.streams:
                take_turns(report, args.real, targets, streams, 64, args.rounds)
        else:
            seconds_file = Path(folder) / "seconds"
            worker = type("Sleeping", (Sleeping,), {"seconds_file": seconds_file})
            targets = start_pair(site, args.ranges, settings | {"worker_class": worker})
            for step_ms in args.step_ms:
                seconds_file.write_text(str(step_ms / 1000))
                for streams in args.streams:
                    tokens = round(600 / (step_ms + 3))
                    take_turns(report, f"{step_ms:g} ms of sleep", targets, streams, tokens, args.rounds)
    report.print()


if __name__ == "__main__":
    main()
