"""The prefix store against none: the pause after a kill, the first token after a restart, and throughput."""

import argparse
import os
import signal
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import islice, pairwise

from benchmarks import servers
from benchmarks.report import Report
from lapstrake.commands.load_generator import Prompts, Target
from tests.serving import Server as Client

RANGES = ("0-14", "10-23", "10-23")  # the last is a spare
WRITE_SECONDS = 3.0  # for the last blocks to reach the store, since the service is then killed


def first_token_and_pause(target: Target, prompt: list[int]) -> tuple[float, float]:
    """The seconds to a stream's first token, and its longest gap after its last shard is killed."""
    client = Client(target.url)
    began = time.perf_counter()
    with closing(client.events("/v1/completions", {"prompt": prompt, "max_tokens": 999, "ignore_eos": True})) as events:
        times = [time.perf_counter() for _ in islice(events, 40)]
        (victim,) = (shard for shard in client.shards().values() if shard["running"] and shard["layers"][0])
        os.kill(victim["pid"], signal.SIGKILL)
        times += [time.perf_counter() for _ in islice(events, 10)]
    client.wait_for(len(RANGES))
    return times[0] - began, max(later - earlier for earlier, later in pairwise(times))


def throughput(report: Report, server: servers.Server, prompts: Prompts) -> None:
    """Every prompt is new, so all its blocks are written and none is read."""
    with server.running() as target:
        report.add("prefill of 512 tokens, tokens/s", server.name, 512 / target.run(prompts.take(1, 512), 1).seconds)
        timing = target.run(prompts.take(16, 32), 32)
        report.add("16 streams, 32 in and 32 out, tokens/s", server.name, timing.completion_tokens / timing.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5, help="of the throughput")
    args = parser.parse_args()
    prompts = servers.token_prompts()
    (prompt,) = prompts.take(1, args.context)
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            pair = [
                stack.enter_context(closing(servers.lapstrake(name, RANGES, prefix_store=store)))
                for name, store in (("no store", None), ("store", folder))
            ]
            for round in range(args.rounds):
                for server in reversed(pair) if round % 2 else pair:
                    throughput(report, server, prompts)
            for server in pair:
                with server.running() as target:
                    first_token, pause = first_token_and_pause(target, prompt)
                    time.sleep(WRITE_SECONDS)
                report.add("s to the first token", f"{server.name}, computed", first_token)
                report.add("s of pause after a kill", server.name, pause)
        with closing(servers.lapstrake("restarted", prefix_store=folder)) as server, server.running() as target:
            timing = target.run([prompt], 1)
            report.add("s to the first token", "store, after a restart", timing.seconds)
            report.add("cached tokens", "store, after a restart", timing.cached_tokens)
    report.print()


if __name__ == "__main__":
    main()
