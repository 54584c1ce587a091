"""Streams under constant shard deaths, and a soak. Both use a tiny generated hybrid model in float32."""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import ray

from benchmarks.report import Report
from router.json_types import Json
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


def chaos(site: serving.Site, folder: Path, kills: int, report: Report) -> None:
    """A shard is killed whenever its stage has a spare. Every stream is compared with transformers."""
    prompts = [oracle.prompt(20 + seed, seed) for seed in range(PROMPTS)]
    truths = [oracle.greedy(folder, prompt, TOKENS) for prompt in prompts]
    shards = [{"layers": layers, "replicas": 2} for layers in ("0-4", "3-7")]
    server = site.start("chaos", folder, shards, PacedWorker, speculation=False)
    rng = random.Random(0)
    done = threading.Event()
    kill_times = []

    def client(index: int) -> list[StreamResult]:
        streams: list[StreamResult] = []
        while not done.is_set():
            body = {"prompt": prompts[index], "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
            body |= {"return_token_ids": True, "return_routed_experts": True, "cache_salt": str(len(streams))}
            *chunks, (_, last) = [(time.monotonic(), event) for event in server.events("/v1/completions", body)]
            tokens = [token for _, chunk in chunks for token in chunk["choices"][0]["token_ids"]]
            correct = tokens == truths[index].tokens and "sglext" in last
            correct = correct and np.array_equal(np.sort(serving.rows_of(last["sglext"])), truths[index].experts)
            streams.append(StreamResult(correct, [at for at, _ in chunks]))
        return streams

    def victims() -> list[Json]:
        """The shards that run requests and have a spare."""
        ready = [shard for shard in server.shards().values() if shard["pid"] not in dead]
        ranges = [shard["layers"] for shard in ready]
        return [shard for shard in ready if shard["running"] and ranges.count(shard["layers"]) > 1]

    dead: set[int] = set()
    with ThreadPoolExecutor(STREAMS) as pool:
        clients = pool.map(client, range(STREAMS))
        try:
            for _ in range(kills):
                time.sleep(1.5)
                while not (found := victims()):
                    time.sleep(0.3)
                pid = rng.choice(found)["pid"]
                dead.add(pid)
                os.kill(pid, signal.SIGKILL)
                kill_times.append(time.monotonic())
        finally:
            done.set()
        streams = [stream for each in clients for stream in each]
    # [gaps, 2]: the times of two successive tokens. A kill's pause is the longest gap that overlaps the next 0.3 s.
    gaps = np.array([gap for stream in streams for gap in zip(stream.times, stream.times[1:])])
    pauses = [np.diff(gaps[(gaps[:, 1] > at) & (gaps[:, 0] < at + 0.3)]).max(initial=0) for at in kill_times]
    counts = {
        "kills": len(kill_times),
        "streams": len(streams),
        "lost or wrong": sum(not each.correct for each in streams),
    }
    for who, value in (counts | {"requests moved": server.metric("recoveries_total")}).items():
        report.add(who, "chaos", value)
    for who, value in (
        ("median", np.median(pauses)),
        ("95th percentile", np.quantile(pauses, 0.95)),
        ("worst", max(pauses)),
    ):
        report.add("the longest pause of any stream after a kill, s", who, float(value))
    report.add("an ordinary gap between tokens, s", "median", float(np.median(np.diff(gaps))))
    site.stop("chaos")


def soak(site: serving.Site, folder: Path, requests: int, report: Report) -> None:
    """Blocking, streamed and abandoned requests, with prompts that keep the prefix cache turning over."""
    server = site.start("soak", folder, [{"layers": each, "cache_gib": 0.005} for each in ("0-4", "3-7")])
    children = psutil.Process().children(recursive=True)
    router = [each for each in children if "ServeReplica:soak:router" in " ".join(each.cmdline())]
    groups = {"router": router, "shards": [psutil.Process(shard["pid"]) for shard in server.shards().values()]}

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
            report.add("object refs in the router", f"after {end}", object_refs(router[0].pid))
    site.stop("soak")


def object_refs(pid: int) -> int:
    """As `ray memory` lists them."""
    from ray._private.internal_api import memory_summary

    table = memory_summary(ray.get_runtime_context().gcs_address, line_wrap=False)
    return sum(str(pid) in line.replace("|", " ").split()[:2] for line in table.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    report = Report()
    with tempfile.TemporaryDirectory() as root, serving.site() as site:
        folder = write_checkpoint(Path(root), *build("qwen3_5_moe"))
        if args.kills:
            chaos(site, folder, args.kills, report)
        if args.requests:
            soak(site, folder, args.requests, report)
    report.print()


if __name__ == "__main__":
    main()
