"""The limits of the router and of one front end, over two shards that compute nothing."""

import argparse
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.report import Report
from benchmarks.servers import MODEL
from benchmarks.workers import Idle
from lapstrake.commands.load_generator import Target, Timing, decode_rate
from router.api.experts import ExpertWriter
from router.api.http import dumps
from router.model_info import ModelInfo
from router.scheduling.metrics import Metrics
from router.scheduling.request import Request
from router.scheduling.routes import Hop
from router.scheduling.shard_state import ShardState
from shards.protocol.messages import HopReport, Sampling, ShardInfo, Span
from tests import serving

RANDOM = np.random.default_rng(0)
SERVE_UNTIL_EOF = """
import sys
from benchmarks.ceiling import MODEL, Idle, serving
with serving.site() as site:
    print(site.start("idle", MODEL, ["0-14", "10-23"], Idle, max_num_seqs=320, speculation=False).url, flush=True)
    sys.stdin.read()
"""


def prompts(count: int, length: int) -> list[list[int]]:
    return RANDOM.integers(100, 40000, (count, length)).tolist()


class Service(NamedTuple):
    name: str
    url: str
    processes: dict[str, psutil.Process]  # by role


def service_of(server: serving.Server) -> Service:
    status = server.status()
    pids = {"router": status["router"]["pid"], "front end": status["front_ends"][0]["pid"]}
    return Service("now", server.url, {role: psutil.Process(pid) for role, pid in pids.items()})


@contextmanager
def released_service(checkout: Path) -> Iterator[Service]:
    """The same service from a checkout of be536a7, whose router is also its front end."""
    command = [sys.executable, "-c", SERVE_UNTIL_EOF]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=checkout, env=environment, stdin=PIPE, stdout=PIPE, text=True) as child:
        assert child.stdin and child.stdout
        url = next(line for line in child.stdout if line.startswith("http://")).strip()
        descendants = psutil.Process(child.pid).children(recursive=True)
        (router,) = (each for each in descendants if "ServeReplica:idle:router" in " ".join(each.cmdline()))
        try:
            yield Service("be536a7", url, {"router": router})
        finally:
            child.communicate()


def throughput(report: Report, service: Service, streams: int, context: int, stream: bool) -> None:
    """The long run repeats the short one's prompts, after a first run that has cached them."""
    target = Target(service.url, stream=stream)
    batch = prompts(streams, context)
    target.run(batch, 1)

    def cpu_seconds() -> np.ndarray:
        return np.array([sum(process.cpu_times()[:2]) for process in service.processes.values()])

    def run(max_tokens: int) -> tuple[Timing, np.ndarray]:
        """The run's timing, and the CPU seconds of each process."""
        before = cpu_seconds()
        timing = target.run(batch, max_tokens)
        return timing, cpu_seconds() - before

    short, short_cpu = run(20)
    long, long_cpu = run(20 + 32_000 // streams)
    work = f"{streams} {'streams' if stream else 'blocking'} at {context}"
    report.add(f"{work}: tokens/s", service.name, decode_rate(short, long))
    for role, seconds in zip(service.processes, long_cpu - short_cpu):
        microseconds = 1e6 * seconds / (long.completion_tokens - 20 * streams)
        report.add(f"{work}: us of CPU for a token", f"{role}, {service.name}", microseconds)


def experts_of_a_turn(report: Report, server: serving.Server, context: int) -> None:
    """A turn of 110 tokens after a cached context, with and without its routed experts."""
    (history,) = prompts(1, context)
    seconds: dict[bool, list[float]] = {False: [], True: []}  # by whether the experts were asked for
    server.call("/generate", {"input_ids": history, "sampling_params": {"max_new_tokens": 1}})
    for wanted in (False, True) * 40:
        body = {"input_ids": history + prompts(1, 109)[0], "sampling_params": {"max_new_tokens": 1}}
        began = time.perf_counter()
        answer = server.call(
            "/generate", body | {"return_routed_experts": wanted, "routed_experts_start_len": context - 1}
        )
        seconds[wanted].append(time.perf_counter() - began)
    report.add("bytes of a turn's routed experts", f"at {context}", len(answer["meta_info"]["routed_experts"]))
    report.add("ms for the turn", f"at {context}", 1000 * median(seconds[True]))
    report.add("ms of that for its experts", f"at {context}", 1000 * (median(seconds[True]) - median(seconds[False])))


def cost_of_experts(report: Report, context: int) -> None:
    """Times a front end's work for a turn's routed experts without HTTP, whose noise is larger than that work."""
    model = ModelInfo(
        name="m",
        source="m",
        model_type="",
        dtype="",
        num_layers=24,
        num_experts=32,
        top_k=8,
        vocab_size=1,
        max_model_len=1 << 17,
        eos_ids=frozenset(),
        defaults={},
    )
    writer = ExpertWriter(model, lambda sent, saved: None)
    request = Request([1] * (context + 110), Sampling(), 1)
    request.routed_experts.write(0, RANDOM.integers(0, 32, (context + 109, 24, 8), np.uint8))
    seconds = min(timeit.repeat(lambda: dumps(writer.sglang(request, context - 1)), number=100))
    report.add("us to read and encode a turn's experts", f"at {context}", 1e4 * seconds)


def cost_of_metrics(report: Report, tokens: int) -> None:
    metrics = Metrics("m", 24, 32)
    request = Request([1], Sampling(), 1)
    spans = (Span(0, 14), Span(15, 23))
    rows = RANDOM.integers(0, 32, (tokens, 24, 8), np.uint8)
    infos = [
        ShardInfo(
            name=str(span),
            layers=span,
            device="",
            dtype="",
            backend="",
            weight_bytes=0,
            cache_bytes=0,
            blocks=1,
            states=0,
            seq_slots=1,
            max_step_tokens=1,
            max_model_len=1,
            model_identity={},
            digests={},
        )
        for span in spans
    ]
    route = tuple(Hop(ShardState(info), info.layers) for info in infos)
    hops = [HopReport(span=s, experts=None, layer_seconds=0, head_seconds=0, sent_bytes=0) for s in spans]
    began = time.perf_counter()
    for _ in range(1000):
        metrics.stepped(route, hops, rows, tokens, 0.01)
        for _ in range(tokens):
            metrics.stepped_request(request, 1, 0.0)
    report.add("us of metrics in a step", f"{tokens} streams", 1000 * (time.perf_counter() - began))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--released", type=Path, help="a checkout of be536a7, to measure in turn")
    parser.add_argument("--blocking", action="store_true", help="requests that are not streamed")
    args = parser.parse_args()
    report = Report()
    with ExitStack() as stack:
        others = [stack.enter_context(released_service(args.released.resolve()))] if args.released else []
        site = stack.enter_context(serving.site())
        settings = {"max_num_seqs": 320, "speculation": False, "stream_interval_s": 0}  # a write for each token
        server = site.start("idle", MODEL, ["0-14", "10-23"], Idle, **settings)
        for _ in range(args.rounds):
            for streams, context in ((32, 128), (32, 16000), (320, 128)):
                for service in (service_of(server), *others):
                    throughput(report, service, streams, context, stream=not args.blocking)
            for context in (1600, 16000):
                experts_of_a_turn(report, server, context)
    for context in (1600, 16000):
        cost_of_experts(report, context)
    for tokens in (1, 16, 320):
        cost_of_metrics(report, tokens)
    report.print()


if __name__ == "__main__":
    main()
