"""How a decoded token's time inside a CPU shard divides between the kernels and Python. It needs no Ray."""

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
from shards.runtime.hardware import claim

STEPS = 64


def measure(report: Report, quantization: str | None) -> None:
    from numba.core.dispatcher import Dispatcher

    from benchmarks.gpu import time_runner
    from shards.backends.cpu import backend, feed_forward, mixers
    from shards.runtime.shard import Shard

    runner = Shard(ShardOptions(MODEL, quantization=quantization, cache_gib=0.1)).runner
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
        for module in (backend, feed_forward, mixers):  # the start-up check has compiled them all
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


def main() -> None:
    claim(ShardOptions(MODEL), os.environ.get("CUDA_VISIBLE_DEVICES", ""))  # before torch is imported
    report = Report()
    for quantization in (None, "int8", "int4"):
        measure(report, quantization)
    report.print()


if __name__ == "__main__":
    main()
