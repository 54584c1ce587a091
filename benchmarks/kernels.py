"""How a decoded token's time inside a CPU shard divides between the kernels and Python. It needs no Ray.

With `formats`: the time of one layer of Qwen3-30B-A3B's experts in each published format, beside `int4` and `int8`.
"""

import argparse
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import numpy as np

from benchmarks.report import Report
from benchmarks.servers import MODEL
from shards.protocol.messages import Sampling
from shards.protocol.options import ShardOptions
from shards.runtime.hardware import claim, collapse_into_huge_pages, keep_freed_memory

STEPS = 64
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
CALLS = {1: 50, 16: 3, 512: 1}  # in a round, by the tokens of a call
ROUNDS = 5


def measure(report: Report, quantization: str | None) -> None:
    from numba.core.dispatcher import Dispatcher

    from benchmarks.gpu import time_runner
    from shards.backends.cpu import feed_forward, head, mixers
    from shards.runtime.shard import Shard

    runner = Shard(ShardOptions(MODEL, quantization=quantization, cache_gib=0.1)).runner
    keep_freed_memory()  # as a worker does
    collapse_into_huge_pages()
    precision = quantization or "bfloat16"
    greedy = Sampling(temperature=0)
    kernel_seconds = 0.0

    def timed(kernel: Callable) -> Callable:
        def call(*args: object) -> object:
            nonlocal kernel_seconds
            began = time.perf_counter()
            result = kernel(*args)
            kernel_seconds += time.perf_counter() - began
            return result

        return call

    with ExitStack() as patches:
        for module in (feed_forward, head, mixers):  # the start-up check has compiled them all
            for name, kernel in list(vars(module).items()):
                if isinstance(kernel, Dispatcher):
                    patches.enter_context(mock.patch.object(module, name, timed(kernel)))
        for token in range(1000, 1003):
            kernel_seconds = 0.0
            timing = time_runner(runner, np.array([[token]]), new=STEPS - 1, step_tokens=1, sampling=greedy)
            seconds = timing.prefill + timing.decode * (STEPS - 1)
            report.add("ms of a decoded token in the kernels", precision, 1000 * kernel_seconds / STEPS)
            report.add("ms of a decoded token in Python", precision, 1000 * (seconds - kernel_seconds) / STEPS)
            report.add("GB/s that the kernels read", precision, timing.step_bytes * STEPS / kernel_seconds / 1e9)


def experts_by_format() -> dict[str, Callable]:
    """With generated codes. Each takes far more memory than the CPU's caches have."""
    import torch

    from shards.backends.cpu.feed_forward import ExpertsKernel
    from shards.checkpoint.encodings import E8M0, Encoding
    from shards.checkpoint.formats import ONLINE_QUANTIZED, GroupedWeight, QuantizedWeight
    from shards.model.layer_range import zeros
    from shards.model.spec import Activation, ExpertsSpec, LinearSpec

    encodings = {
        "nvfp4": Encoding("e2m1", torch.float8_e4m3fn, 16, row_scales=True),
        "mxfp4": Encoding("e2m1", E8M0, 32),
        "w4a16 in groups of 32": Encoding("uint4", torch.bfloat16, 32),
        "gptq-int4 in groups of 128": Encoding("uint4", torch.float16, 128),
        "awq-int4 in groups of 128": Encoding("uint4", torch.float16, 128, zero_points=True),
        "gptq-int4 with desc_act": Encoding("uint4", torch.float16, 128, reordered=True),
        "w8a16 in groups of 128": Encoding("uint8", torch.bfloat16, 128),
        "mxfp8": Encoding("e4m3", E8M0, 32),
    }

    def matrices(name: str, part_rows: list[int], columns: int) -> LinearSpec:
        shape = (EXPERTS, sum(part_rows), columns)
        weight: QuantizedWeight
        if name in encodings:
            weight = GroupedWeight(shape, torch.bfloat16, encodings[name], part_rows)
        else:
            weight = ONLINE_QUANTIZED[name](shape, torch.bfloat16)
        for field, meta in list(weight.named_buffers()):
            buffer = zeros(tuple(meta.shape), meta.dtype, torch.device("cpu"))
            if field == "order":
                buffer[:] = torch.randperm(columns)
            elif field == "scales":  # normal numbers in each dtype, since denormals would be slow
                buffer.view(torch.uint8).fill_(118 if meta.dtype == E8M0 else 0x39)
            else:
                buffer.view(torch.uint8)[:] = torch.randint(256, buffer.shape[1:], dtype=torch.uint8) & 0xBF  # no NaN
            setattr(weight, field, buffer)
        return LinearSpec(weight)

    def experts(name: str) -> Callable:
        spec = ExpertsSpec(name, matrices(name, [INNER] * 2, HIDDEN), matrices(name, [HIDDEN], INNER), Activation())
        return ExpertsKernel(spec, threads=1)

    return {name: experts(name) for name in ("int4", *encodings, "int8")}


def measure_formats(report: Report) -> None:
    """CPU time on one thread. The formats take turns within each round, and the first round compiles."""
    import numba
    import torch

    numba.set_num_threads(1)
    torch.set_num_threads(1)
    kernels = experts_by_format()
    for number in range(ROUNDS + 1):
        for tokens, calls in CALLS.items():
            x = torch.randn(tokens, HIDDEN)
            weights = torch.rand(tokens, TOP_K)
            choices = torch.rand(calls, tokens, EXPERTS).topk(TOP_K).indices
            seconds = {}
            for name, kernel in kernels.items():
                began = time.thread_time()
                for ids in choices:
                    kernel(x, ids, weights)
                seconds[name] = (time.thread_time() - began) / calls
            if number:
                report.add(f"ms for {tokens} tokens", "int4", 1000 * seconds["int4"])
                for name in kernels:
                    report.add(
                        f"time for {tokens} tokens, as a multiple of int4's", name, seconds[name] / seconds["int4"]
                    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("token", "formats"), default="token")
    args = parser.parse_args()
    claim(ShardOptions(MODEL), os.environ.get("CUDA_VISIBLE_DEVICES", ""))  # before torch is imported
    report = Report()
    if args.what == "formats":
        measure_formats(report)
    else:
        for quantization in (None, "int8", "int4"):
            measure(report, quantization)
    report.print()


if __name__ == "__main__":
    main()
