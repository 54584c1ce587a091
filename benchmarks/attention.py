"""The CPU's attention kernel alone, on generated keys and values of published shapes, in bfloat16 and int8.

Decode takes turns with torch's sum over as much memory, and prefill with torch's float32 matrix product.
With `--threads 1` the clock is CPU time, which a busy machine disturbs less.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.report import Report
from shards.protocol.messages import BLOCK, cdiv
from shards.protocol.options import ShardOptions
from shards.runtime.hardware import claim, keep_freed_memory

MEMORY = 512 << 20  # which the layers' caches fill, so that decode finds none of them in the CPU's caches
STEP_TOKENS = 512
MATRIX = 1536  # rows and columns of torch's product


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    width: int


class Work(NamedTuple):
    streams: int
    context: int
    is_prefill: bool = False


SHAPES = {"granite-3.1-1b-a400m": Shape(16, 8, 64), "Qwen3-30B-A3B": Shape(32, 4, 128)}
WORK = {
    "decode at 16,000": Work(1, 16000),
    "decode of 16 streams at 200": Work(16, 200),
    "prefill of 512": Work(1, 512, is_prefill=True),
    "prefill of 4,096": Work(1, 4096, is_prefill=True),
}


class Job(NamedTuple):
    run: Callable[[], object]
    amount: float  # bytes read, or floating-point operations
    layers: int = 1


def attention_job(memory: np.ndarray, shape: Shape, work: Work, dtype: str, threads: int) -> Job:
    """The requests' blocks lie all over each layer's cache, as they do once a service has run for a while."""
    from shards.backends.cpu.paged_attention import attend, kv_pages

    random = np.random.default_rng(0)
    tables = random.permutation(work.streams * cdiv(work.context, BLOCK)).reshape(work.streams, -1)
    elements = memory.view(dtype)
    layer_shape = (2, tables.size, shape.kv_heads, BLOCK, shape.width)
    num_layers = 1 if work.is_prefill else len(elements) // int(np.prod(layer_shape))
    layers = elements[: num_layers * np.prod(layer_shape)].reshape(-1, *layer_shape)
    scales = np.full((num_layers, tables.size, shape.kv_heads, 2, BLOCK * (dtype == "int8")), 0.01, np.float32)
    if work.is_prefill:
        steps = np.arange(work.context).reshape(-1, STEP_TOKENS)
        starts = np.array([0, STEP_TOKENS])
        amount = 4 * shape.heads * shape.width * (steps + 1).sum()
    else:
        steps = np.full((1, work.streams), work.context - 1)
        starts = np.arange(work.streams + 1)
        amount = (layers.nbytes + scales.nbytes) * work.context / (tables.shape[1] * BLOCK)
    q = random.standard_normal((steps.shape[1], shape.heads * shape.width), np.float32)
    no_sinks = np.empty(0, np.float32)
    caches = [kv_pages(keys, values, own_scales) for (keys, values), own_scales in zip(layers, scales)]

    def run(scales: np.ndarray = scales) -> None:  # `caches` has only their addresses
        for positions in steps:
            for cache in caches:
                attend(q, cache, tables, starts, positions, 2 * shape.width**-0.5, no_sinks, threads)

    return Job(run, amount, num_layers)


def measure(report: Report, threads: int, rounds: int) -> None:
    import torch

    from shards.model.layer_range import zeros

    memory = zeros((MEMORY >> 21, 1 << 20), torch.bfloat16, torch.device("cpu"))
    memory[:] = torch.randn(1 << 20)
    memory_bytes = memory.view(torch.uint8).numpy().reshape(-1)
    matrix = torch.randn(MATRIX, MATRIX)
    reading = Job(memory.view(torch.float32).sum, MEMORY)
    multiplying = Job(partial(torch.mm, matrix, matrix.T), 2 * MATRIX**3)
    clock = time.thread_time if threads == 1 else time.perf_counter

    def seconds_of(job: Job) -> float:
        began = clock()
        job.run()
        return clock() - began

    for model, shape in SHAPES.items():
        for name, work in WORK.items():
            limit, unit = (multiplying, "GFLOP/s") if work.is_prefill else (reading, "GB/s")
            jobs = {
                "bfloat16": attention_job(memory_bytes, shape, work, "uint16", threads),
                "int8": attention_job(memory_bytes, shape, work, "int8", threads),
            }
            for job in (*jobs.values(), limit):  # the first call compiles
                job.run()
            for _ in range(rounds):
                for dtype, job in jobs.items():
                    seconds = seconds_of(job)
                    report.add(f"{model}, {name}: ms a layer", dtype, 1000 * seconds / job.layers)
                    report.add(f"{model}, {name}: {unit}", dtype, job.amount / seconds / 1e9)
                report.add(f"{model}, {name}: {unit}", "torch", limit.amount / seconds_of(limit) / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    threads, _ = claim(ShardOptions("", threads=args.threads), gpus="")  # before torch is imported
    keep_freed_memory()  # as a worker does
    report = Report()
    measure(report, threads, args.rounds)
    report.print()


if __name__ == "__main__":
    main()
