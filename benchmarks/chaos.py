"""Streams under constant deaths of shards, routers and front ends, and a soak. Both use a tiny hybrid in float32."""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import ray
from ray.exceptions import RayError

from benchmarks.report import Report
from lapstrake.running import list_routers
from router.link.directory import ROUTER_NAMESPACE
from shards.actor.worker import Worker
from shards.protocol.messages import Output, Step
from tests import oracle, serving
from tests.checkpoints import build, write_checkpoint

STREAMS = 32
PROMPTS = 32
TOKENS = 150


class PacedWorker(Worker):
    """Leaves cores free for the workers that are restarting."""

    def run(self, step: Step, previous: Output | None) -> Output:
        time.sleep(0.03)
        return super().run(step, previous)


class StreamResult(NamedTuple):
    correct: bool
    times: list[float]  # of its tokens


def victims(server: serving.Server, dead: set[int]) -> dict[str, list[int]]:
    """By kind, the processes that serve requests and have a spare."""
    status = server.status()
    if not status or status["router"]["pid"] in dead:
        return {}
    shards = [each for each in status["shards"] if each["state"] == "ready" and each["pid"] not in dead]
    ranges = [shard["layers"] for shard in shards]
    fronts = [each for each in status["front_ends"] if each["pid"] not in dead]
    found = {
        "shard": [each["pid"] for each in shards if each["running"] and ranges.count(each["layers"]) > 1],
        "front end": [each["pid"] for each in fronts if each["requests"] and len(fronts) > 1],
        "router": [status["router"]["pid"]] if status["running"] and num_started_routers() > 1 else [],
    }
    return {kind: pids for kind, pids in found.items() if pids}


def num_started_routers() -> int:
    try:
        actors = [ray.get_actor(name, ROUTER_NAMESPACE) for _, name in list_routers()]
        return len(ray.get([actor.describe.remote() for actor in actors], timeout=0.3))
    except (ValueError, RayError):
        return 0


def run_stream(server: serving.Server, prompt: list[int], truth: oracle.Truth, salt: str) -> StreamResult:
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "cache_salt": salt}
    body |= {"return_token_ids": True, "return_routed_experts": True}
    try:
        *chunks, (_, last) = [(time.monotonic(), event) for event in server.resumed_events("/v1/completions", body)]
        tokens = [token for _, chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        experts = np.sort(serving.rows_of(last["sglext"]))
    except (AssertionError, KeyError, OSError, ValueError):
        traceback.print_exc()
        return StreamResult(correct=False, times=[])
    return StreamResult(tokens == truth.tokens and np.array_equal(experts, truth.experts), [at for at, _ in chunks])


def chaos(site: serving.Site, folder: Path, kills: int, interval: float, report: Report) -> None:
    """Kills the kind that has died least, of those with a spare. Every stream is compared with transformers."""
    prompts = [oracle.prompt(20 + seed, seed) for seed in range(PROMPTS)]
    truths = [oracle.greedy(folder, prompt, TOKENS) for prompt in prompts]
    shards = [{"layers": layers, "replicas": 2} for layers in ("0-4", "3-7")]
    spare = {"replicas": 2}
    server = site.start("chaos", folder, shards, PacedWorker, speculation=False, router=spare, api=spare)
    rng = random.Random(0)
    done = threading.Event()
    kill_times: dict[str, list[float]] = defaultdict(list)

    def client(index: int) -> list[StreamResult]:
        streams: list[StreamResult] = []
        while not done.is_set():
            streams.append(run_stream(server, prompts[index], truths[index], salt=str(len(streams))))
        return streams

    dead: set[int] = set()
    with ThreadPoolExecutor(STREAMS) as pool:
        clients = pool.map(client, range(STREAMS))
        try:
            for _ in range(kills):
                time.sleep(interval)
                while not (found := victims(server, dead)):
                    time.sleep(0.3)
                kind = min(found, key=lambda kind: len(kill_times[kind]))
                pid = rng.choice(found[kind])
                dead.add(pid)
                os.kill(pid, signal.SIGKILL)
                kill_times[kind].append(time.monotonic())
        finally:
            done.set()
        streams = [stream for each in clients for stream in each]
    report.add("chaos", "streams", len(streams))
    report.add("chaos", "lost or wrong", sum(not each.correct for each in streams))
    report_pauses(report, streams, kill_times)
    site.stop("chaos")


def report_pauses(report: Report, streams: list[StreamResult], kill_times: dict[str, list[float]]) -> None:
    """A kill's pause is the longest gap between two tokens of any stream that overlaps the next 0.3 s."""
    gaps = np.array([gap for stream in streams for gap in zip(stream.times, stream.times[1:])])  # [gaps, 2]
    every_kill = np.concatenate(list(kill_times.values()))
    pauses: dict[str, list[float]] = defaultdict(list)
    for kind, times in kill_times.items():
        report.add("kills", kind, len(times))
        for at in times:
            near = gaps[(gaps[:, 1] > at) & (gaps[:, 0] < at + 0.3)]
            begin, end = max(near, key=lambda gap: gap[1] - gap[0], default=(at, at + 0.3))
            num_kills = np.sum((every_kill > begin - 0.3) & (every_kill < end))
            pauses[kind if num_kills == 1 else "several in one pause"].append(end - begin)
    for kind, seconds in pauses.items():
        title = f"the longest pause of any stream, s: {kind}, {len(seconds)} kills"
        for label, quantile in (("median", 0.5), ("95th percentile", 0.95), ("worst", 1.0)):
            report.add(title, label, float(np.quantile(seconds, quantile)))
    report.add("an ordinary gap between tokens, s", "median", float(np.median(np.diff(gaps))))


def soak(site: serving.Site, folder: Path, requests: int, report: Report) -> None:
    """Blocking, streamed and abandoned requests, with prompts that keep the prefix cache turning over."""
    server = site.start("soak", folder, [{"layers": each, "cache_gib": 0.005} for each in ("0-4", "3-7")])
    status = server.status()
    pids = {"router": [status["router"]], "front end": status["front_ends"], "shards": status["shards"]}
    groups = {name: [psutil.Process(each["pid"]) for each in entries] for name, entries in pids.items()}

    def send(index: int) -> None:
        body = {"prompt": oracle.prompt(20 + index % 30, index), "max_tokens": 4, "return_routed_experts": True}
        if index % 10 == 0:
            server.open("/v1/completions", body | {"stream": True, "max_tokens": 200}).close()
        elif index % 2:
            assert "sglext" in list(server.events("/v1/completions", body))[-1]
        else:
            server.call("/v1/completions", body)

    with ThreadPoolExecutor(STREAMS) as pool:
        for end in range(requests // 5, requests + 1, requests // 5):
            list(pool.map(send, range(end - requests // 5, end)))
            server.wait_until_idle()  # fails unless all cache is free
            for name, processes in groups.items():
                report.add(f"MiB in the {name}", f"after {end}", sum(p.memory_info().rss for p in processes) / 2**20)
            report.add("object refs in the router", f"after {end}", object_refs(status["router"]["pid"]))
    site.stop("soak")


def object_refs(pid: int) -> int:
    """As `ray memory` lists them."""
    from ray._private.internal_api import memory_summary

    table = memory_summary(ray.get_runtime_context().gcs_address, line_wrap=False)
    return sum(str(pid) in line.replace("|", " ").split()[:2] for line in table.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--interval", type=float, default=1.5, help="the least seconds between two kills")
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    report = Report()
    with tempfile.TemporaryDirectory() as root, serving.site() as site:
        folder = write_checkpoint(Path(root), *build("qwen3_5_moe"))
        if args.kills:
            chaos(site, folder, args.kills, args.interval, report)
        if args.requests:
            soak(site, folder, args.requests, report)
    report.print()


if __name__ == "__main__":
    main()
