"""The router's own limits, over two shards that compute nothing."""

import time
import timeit
from statistics import median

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


def prompts(count: int, length: int) -> list[list[int]]:
    return RANDOM.integers(100, 40000, (count, length)).tolist()


def router_process() -> psutil.Process:
    children = psutil.Process().children(recursive=True)
    (found,) = (each for each in children if "ServeReplica:idle:router" in " ".join(each.cmdline()))
    return found


def throughput(report: Report, server: serving.Server, streams: int, context: int, stream: bool) -> None:
    """The long run repeats the short one's prompts, after a first run that has cached them."""
    target = Target(server.url, stream=stream)
    router = router_process()
    batch = prompts(streams, context)
    target.run(batch, 1)

    def run(max_tokens: int) -> tuple[Timing, float]:
        """The run's timing, and the router's CPU seconds."""
        before = sum(router.cpu_times()[:2])
        timing = target.run(batch, max_tokens)
        return timing, sum(router.cpu_times()[:2]) - before

    short, short_cpu = run(20)
    long, long_cpu = run(20 + 32_000 // streams)
    label = f"{streams} {'streams' if stream else 'blocking'} at {context}"
    rate = decode_rate(short, long)
    report.add("tokens/s", label, rate)
    report.add("ms to advance every request by a token", label, 1000 * streams / rate)
    report.add(
        "router CPU per token, us", label, 1e6 * (long_cpu - short_cpu) / (long.completion_tokens - 20 * streams)
    )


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
    """Times the router's work for a turn's routed experts without HTTP, whose noise is larger than that work."""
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
            supports_rollback=True,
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
    report = Report()
    with serving.site() as site:
        server = site.start("idle", MODEL, ["0-14", "10-23"], Idle, max_num_seqs=320, speculation=False)
        for _ in range(3):
            for stream in (True, False):
                for streams, context in ((32, 128), (32, 16000), (320, 128)):
                    throughput(report, server, streams, context, stream)
            for context in (1600, 16000):
                experts_of_a_turn(report, server, context)
    for context in (1600, 16000):
        cost_of_experts(report, context)
    for tokens in (1, 16, 320):
        cost_of_metrics(report, tokens)
    report.print()


if __name__ == "__main__":
    main()
