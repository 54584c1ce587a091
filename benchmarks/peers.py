"""Lapstrake beside llama.cpp, ik_llama.cpp, vLLM and transformers: one client, the same cores, interleaved rounds."""

import argparse
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import servers
from benchmarks.report import Report
from benchmarks.servers import MODEL, Server
from lapstrake.commands.load_generator import Prompts, Target, decode_rate

Work = Callable[[Target, Prompts], dict[str, float]]
Member = tuple[Callable[[], Server] | None, list[Work]]
LONG_CONTEXT = 4352
BATCH_CONTEXT = 768  # of a slot


def prefill(target: Target, prompts: Prompts, tokens: int) -> dict[str, float]:
    timings = [target.run(prompts.take(1, tokens), 1) for _ in range(3 if tokens <= 512 else 1)]
    assert not any(timing.cached_tokens > 16 for timing in timings)
    return {f"prefill {tokens}, tokens/s": tokens * len(timings) / sum(timing.seconds for timing in timings)}


def one_stream(target: Target, prompts: Prompts) -> dict[str, float]:
    short, long = (target.run(prompts.take(1, 32), count) for count in (16, 144))
    return {"decode, 1 stream, tokens/s": decode_rate(short, long)}


def many_streams(target: Target, prompts: Prompts) -> dict[str, float]:
    short, long = (target.run(prompts.take(16, 128), count) for count in (8, 128))
    return {
        "16 streams, 128 in and 128 out, output tokens/s": long.completion_tokens / long.seconds,
        "decode, 16 streams, tokens/s": decode_rate(short, long),
    }


def batch_throughput(target: Target, prompts: Prompts) -> dict[str, float]:
    timing = target.run(prompts.take(16, 128), 128)
    return {"16 streams, 128 in and 128 out, output tokens/s": timing.completion_tokens / timing.seconds}


def bare_decode(target: Target, prompts: Prompts, streams: int) -> float:
    """Tokens/s, with next to no context."""
    return decode_rate(*(target.run(prompts.take(streams, 16), count) for count in (4, 68)))


def full_pipeline(target: Target, prompts: Prompts, streams: int) -> dict[str, float]:
    return {"decode, 16 streams for each shard, tokens/s": bare_decode(target, prompts, streams)}


def copying(target: Target, prompts: Prompts) -> dict[str, float]:
    """Each server copies the same passages, so that their difficulty does not count."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    seconds = 0.0
    num_decoded = 0
    for passage in Prompts(prompts.source, seed=1).take(3, 200):
        ask = f"Repeat this text word for word:\n\n{tokenizer.decode(passage)}"
        chat = tokenizer.apply_chat_template([{"role": "user", "content": ask}], add_generation_prompt=True)
        timing = target.run([chat["input_ids"]], 160)
        seconds += timing.seconds - timing.first_token_seconds[0]
        num_decoded += timing.completion_tokens - 1
    return {"decode while copying the prompt, tokens/s": num_decoded / seconds}


def where_time_goes(target: Target, prompts: Prompts) -> dict[str, float]:
    def sums() -> list[float]:
        families = text_string_to_metric_families(urllib.request.urlopen(f"{target.url}/metrics").read().decode())
        samples = [sample for family in families for sample in family.samples]
        names = ("shard_step_seconds_sum", "step_seconds_sum")
        return [sum(sample.value for sample in samples if sample.name == f"lapstrake_{name}") for name in names]

    before = sums()
    timing = target.run(prompts.take(1, 1), 128)
    shards, trip = (after - earlier for after, earlier in zip(sums(), before))
    parts = {
        "in the shards": shards,
        "between processes": trip - shards,
        "in the router and HTTP": timing.seconds - trip,
    }
    return {f"ms of a decoded token {where}": seconds / 128 * 1000 for where, seconds in parts.items()}


def limits(report: Report) -> None:
    import torch

    def best(work: Callable[[], object]) -> float:
        times = []
        for _ in range(4):
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
        return min(times)

    memory = torch.ones(1 << 28)
    matrix = torch.randn(2048, 2048).bfloat16()
    report.add("read bandwidth, GB/s", "torch", memory.nbytes / best(memory.sum) / 1e9)
    for each in (matrix, matrix.float()):  # a CPU without bfloat16 instructions is faster in float32
        report.add("matrix rate, GFLOP/s", str(each.dtype), 2 * 2048**3 / best(partial(torch.mm, each, each.T)) / 1e9)


def groups(args: argparse.Namespace) -> dict[str, list[Member]]:
    """The servers that are compared, and so held in memory together. A peer that was not given is None."""

    def gguf_server(
        folder: Path | None, options: str, name: str, file: str, slots: int = 1, rpc: bool = False, context: int = 0
    ) -> Callable[[], Server] | None:
        if not folder:
            return None
        context = context or (LONG_CONTEXT if slots == 1 else BATCH_CONTEXT * slots)
        return partial(servers.llama_cpp, name, folder, args.gguf / f"{file}.gguf", slots, context, options, rpc)

    llama = partial(gguf_server, args.llama_cpp, args.llama_options)
    ik = partial(gguf_server, args.ik_llama_cpp, args.ik_options)

    def against_gguf(quantization: str | None, file: str) -> list[Member]:
        """A peer runs one request fastest with one slot, so it gets a second server for the batch."""
        alone: list[Work] = [partial(prefill, tokens=512), long_prefill, one_stream]
        return [
            (partial(ours, "Lapstrake", quantization=quantization), [*alone, batch_throughput, where_time_goes]),
            (ik(f"ik_llama.cpp {file}", file), alone),
            (ik(f"ik_llama.cpp {file}, 16 slots", file, 16), [batch_throughput]),
            (llama(f"llama.cpp {file}", file), alone),
            (llama(f"llama.cpp {file}, 16 slots", file, 16), [batch_throughput]),
        ]

    ours = servers.lapstrake
    long_prefill = partial(prefill, tokens=4096)
    everything: list[Work] = [partial(prefill, tokens=512), long_prefill, many_streams, one_stream]
    headline: list[Work] = [partial(prefill, tokens=512), batch_throughput, one_stream]
    return {
        "headline": [
            (partial(ours, "Lapstrake"), headline),
            (args.before and partial(ours, "Lapstrake before", checkout=args.before.resolve()), headline),
            (llama("llama.cpp", "bf16", 16), headline),
            (args.vllm and partial(servers.vllm, args.vllm), headline),
        ],
        "before": [
            (args.before and partial(ours, "Lapstrake"), [one_stream]),
            (args.before and partial(ours, "Lapstrake before", checkout=args.before.resolve()), [one_stream]),
        ],
        "bf16": [
            (partial(ours, "Lapstrake"), everything),
            (llama("llama.cpp", "bf16", 16, context=16 * LONG_CONTEXT), everything),
            (args.vllm and partial(servers.vllm, args.vllm), everything),
            (servers.transformers if args.transformers else None, [many_streams, one_stream]),
        ],
        "one-stream": [
            (partial(ours, "Lapstrake"), [one_stream, where_time_goes]),
            (llama("llama.cpp RPC", "bf16", rpc=True), [one_stream]),
            (partial(ours, "Lapstrake, one shard", ["0-23"]), [one_stream, where_time_goes]),
            (llama("llama.cpp", "bf16"), [one_stream]),
        ],
        "bf16-gguf": against_gguf(None, "bf16"),
        "int8": against_gguf("int8", "q8_0"),
        "int4": against_gguf("int4", "q4_k_m"),
        "overhead": [
            (partial(ours, "lapstrake serve", quantization="int4"), [one_stream, where_time_goes]),
            (partial(ours, "serve run", bare_serve_run=True, quantization="int4"), [one_stream, where_time_goes]),
            (partial(ours, "no local links", quantization="int4", local_links=False), [one_stream, where_time_goes]),
        ],
        "speculation": [
            (partial(ours, "with speculation", speculation=True), [copying, one_stream]),
            (partial(ours, "without"), [copying, one_stream]),
        ],
        "pipelining": [
            (partial(ours, "two shards, a core each", pinned=True), [long_prefill, partial(full_pipeline, streams=32)]),
            (
                partial(ours, "one shard on one core", ["0-23"], pinned=True),
                [long_prefill, partial(full_pipeline, streams=16)],
            ),
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "headline, before, bf16, one-stream, bf16-gguf, int8, int4, overhead, speculation, pipelining"
    parser.add_argument("groups", nargs="*", help=f"of {names}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one-stream-rounds", type=int, default=0, help="further rounds of that work, which is quick")
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-server and its RPC server")
    parser.add_argument("--gguf", type=Path, help="the folder with bf16.gguf, q8_0.gguf and q4_k_m.gguf")
    parser.add_argument("--llama-options", default="", help="further options for llama-server")
    parser.add_argument("--ik-llama-cpp", type=Path, help="the folder with ik_llama.cpp's llama-server")
    parser.add_argument("--ik-options", default="-rtr -mqkv", help="further options for that server")
    parser.add_argument("--vllm", type=Path, help="the python of vLLM's environment")
    parser.add_argument("--before", type=Path, help="another checkout of Lapstrake, for the groups headline and before")
    parser.add_argument("--transformers", action="store_true", help="adds its `generate` to the bf16 group")
    args = parser.parse_args()
    prompts = servers.token_prompts()
    for name, members in groups(args).items():
        if args.groups and name not in args.groups:
            continue
        print(f"\n== {name}")
        report = Report()
        with ExitStack() as stack:
            started = [(stack.enter_context(closing(start())), works) for start, works in members if start]
            stack.callback(report.print)  # also when the run is cut short
            for server, _ in started:
                report.add("start to first answer, s", server.name, server.start_seconds)
            for round in range(args.rounds + args.one_stream_rounds):
                limits(report)
                for server, all_works in started:
                    works = [work for work in all_works if round < args.rounds or work is one_stream]
                    if not works:
                        continue
                    with server.running() as target:
                        target.run(prompts.take(1 if round else 4, 64), 4)  # warms it up
                        for work in works:
                            for label, value in work(target, prompts).items():
                                report.add(label, server.name, value)
                    report.add("peak memory so far, GiB", server.name, server.peak_bytes / 2**30)


if __name__ == "__main__":
    main()
