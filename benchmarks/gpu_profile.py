"""Where the time of a prefill and of a decode step goes, by kernel. It takes the options of `benchmarks.gpu`.

The whole is timed without the profiler. What the kernels leave of it is the host's time, and gaps between them.
From Hopper on, a kernel's time includes its wait for the one before, so that rest is a lower bound.
"""

import argparse
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import gpu
from shards.protocol.messages import Sampling
from shards.runtime.runner import Runner

SHOWN = 12  # kernels
NAME_WIDTH = 60
Result = TypeVar("Result")


def profiled(label: str, work: Callable[[], Result], steps: int, step_seconds: float, on_gpu: bool) -> Result:
    """In a rehearsal on the CPU, torch's operators stand for kernels."""
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        result = work()
        if on_gpu:
            torch.cuda.synchronize()
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    kernels = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6 / steps, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == kind
    ]
    if not kernels:
        raise SystemExit("The profiler saw no kernel: this machine may not allow CUPTI.")
    kernels.sort(reverse=True)
    rest = kernels[SHOWN:]
    rows = [
        *kernels[:SHOWN],
        (sum(seconds for seconds, _, _ in rest), sum(count for _, count, _ in rest), "other kernels"),
        (step_seconds - sum(seconds for seconds, _, _ in kernels), 0, "the host, and gaps"),
    ]
    for seconds, count, name in rows:
        name = name[:NAME_WIDTH].replace("|", " ")
        gpu.print_row(label, name, f"{count / steps:.0f}", f"{1000 * seconds:.3f}", f"{seconds / step_seconds:.0%}")
    return result


def profile_batch(name: str, runner: Runner, prompts: np.ndarray, args: argparse.Namespace) -> None:
    sampling = Sampling(temperature=args.temperature)
    timing = gpu.measure(
        lambda prompts: gpu.time_runner(runner, prompts, args.new, args.step_tokens, sampling),
        prompts,
        gpu.WARM_RUNS,
        args.repeats,
    )
    on_gpu = runner.model.device.type == "cuda"
    label = f"{name}, {len(prompts)} streams"
    steps = gpu.prefill_steps(prompts, args.new, args.step_tokens, sampling)
    step_seconds = timing.prefill / len(steps)
    tokens = profiled(f"{label}, prefill", lambda: gpu.prefill(runner, steps), len(steps), step_seconds, on_gpu)
    positions = range(args.prompt, args.prompt + args.new)
    profiled(f"{label}, decode", lambda: gpu.decode(runner, tokens, positions), args.new, timing.decode, on_gpu)


def main() -> None:
    args = gpu.arguments(__doc__)
    gpu.print_header("work", "kernel", "calls in a step", "ms", "share of the step")
    for name in args.models:
        runner = gpu.load(name, args)
        for prompts in gpu.batches_for(runner, args):
            profile_batch(name, runner, prompts, args)
        del runner
        gpu.free_memory()


if __name__ == "__main__":
    main()
