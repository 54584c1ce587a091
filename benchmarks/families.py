"""Prefill and decode of a few layers of published shapes on the CPU, against transformers. It needs no Ray.

    python -m benchmarks.families [MODEL ...]

Both run in bfloat16 on the same generated tensors, and take turns. transformers runs with each of its CPU expert
loops, and its best counts. The vocabulary shrinks with the layers, so that the head keeps its share of a step.
Where attention is sparse, a decoded token is also timed at two contexts. That cache holds random values, so the
chosen keys lie all over it.
"""

import argparse
import gc
import os
import time
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from shards.protocol.messages import BLOCK, Chunk, Sampling, SequenceInit, Step, cdiv
from shards.protocol.options import ShardOptions
from shards.runtime.hardware import claim, keep_freed_memory

if TYPE_CHECKING:
    from benchmarks.shapes import Shapes
    from shards.model.layer_range import LayerRange
    from shards.runtime.runner import Runner

# A whole period of each model's pattern of layers. Each takes about 9 GiB, so two have fewer experts.
PARTS: dict[str, dict[str, object]] = {
    "Qwen3.8-Flash-Next": dict(num_hidden_layers=4, num_experts=224),
    "gemma-4-26B-A4B": dict(num_hidden_layers=6),
    "GLM-5": dict(num_hidden_layers=2, first_k_dense_replace=0, n_routed_experts=56),
    "Nemotron-3-Nano-30B-A3B": dict(num_hidden_layers=7, hybrid_override_pattern="MEMEM*E"),
}
EXPERT_LOOPS = ("grouped_mm", "eager")
CONTEXTS = (4_000, 32_000)
GREEDY = Sampling(temperature=0)


def part_of(name: str, max_experts: int | None) -> "Shapes":
    from benchmarks.shapes import MODELS

    whole = MODELS[name]
    fields: dict = {**whole.fields, **PARTS[name]}
    share = fields["num_hidden_layers"] / whole.fields["num_hidden_layers"]
    fields["vocab_size"] = round(fields["vocab_size"] * share / 128) * 128
    experts = "num_experts" if "num_experts" in fields else "n_routed_experts"
    fields[experts] = min(fields[experts], max_experts or fields[experts])
    return whole._replace(fields=fields)


def compare(name: str, args: argparse.Namespace) -> None:
    import torch

    from benchmarks import gpu, shapes

    part = part_of(name, args.experts)
    model = shapes.generated_range(part, "bfloat16", torch.device("cpu"))
    config = model.config
    runner = gpu.runner_of(model, 1, max(args.prompt, *CONTEXTS) + args.new + 1, args.prompt)
    if runner.backend.name != "cpu" or runner.backend.fallbacks:
        raise SystemExit(f"{name} does not run on the tuned kernels alone, so there is nothing to compare.")
    peer = shapes.peer_over(model, part)

    timings: dict[str, list[gpu.Timing]] = {engine: [] for engine in ("lapstrake", *EXPERT_LOOPS)}
    random = np.random.default_rng(0)
    for _ in range(1 + args.rounds):  # the first warms up
        prompts = random.integers(config.text.vocab_size, size=(1, args.prompt))
        timings["lapstrake"].append(gpu.time_runner(runner, prompts, args.new, args.prompt, GREEDY))
        for loop in EXPERT_LOOPS:
            peer.set_experts_implementation(loop)
            timings[loop].append(gpu.time_transformers(peer, prompts, args.new, temperature=0))

    label = f"{name}, {config.num_layers} layers of {config.num_experts} experts"
    warm = [each[1:] for each in timings.values()]
    own, *loops = ([args.prompt / timing.prefill for timing in each] for each in warm)
    gflops = median(own) * _multiplied_weights(model) * 2 / 1e9
    _print_row(label, f"prefill {args.prompt}, tokens/s ({gflops:.0f} GFLOP/s)", own, max(loops, key=median))
    own, *loops = ([1 / timing.decode for timing in each] for each in warm)
    bandwidth = median(timing.step_bytes / timing.decode / 1e9 for timing in warm[0])
    _print_row(label, f"decode, tokens/s ({bandwidth:.0f} GB/s)", own, max(loops, key=median))
    if any("index" in parts for parts in runner.cache.parts.values()):
        _compare_contexts(label, runner, args)


def _multiplied_weights(model: "LayerRange") -> float:
    """For each token of a prompt: those of the layers, less the experts that it does not choose."""
    layers = sum(weight.numel() for layer in model.layers.values() for weight in layer.parameters())
    experts = sum(weight.numel() for _, module in model.experts() for weight in module.parameters())
    return layers - experts * (1 - model.config.top_k / model.config.num_experts)


def _compare_contexts(label: str, runner: "Runner", args: argparse.Namespace) -> None:
    cache = runner.cache
    for layer in cache.layouts:
        for pages in cache.block_pages(layer, []):
            pages.tensor.normal_()
    rounds = [[_decode_at(runner, context, args.new) for context in CONTEXTS] for _ in range(1 + args.rounds)]
    short, long = (list(each) for each in zip(*rounds[1:]))
    _print_row(label, f"ms of a token at {CONTEXTS[1]:,} of context, against itself at {CONTEXTS[0]:,}", long, short)


def _decode_at(runner: "Runner", context: int, new: int) -> float:
    """Milliseconds for each token of a request that starts here, as after a hit in the prefix cache."""
    init = SequenceInit(GREEDY, context + 1, history=[], state=0, restore=-1)
    blocks = np.random.default_rng(0).permutation(cdiv(context + new, BLOCK)).tolist()
    began = time.perf_counter()
    for step in range(new):
        chunk = Chunk(0, context + step, [step + 1], [] if step else blocks, None if step else init, num_samples=1)
        runner.step(Step(0, "", runner.model.span, [chunk]))
    return 1000 * (time.perf_counter() - began) / new


def _print_row(label: str, work: str, own: list[float], other: list[float]) -> None:
    ratios = np.divide(own, other)
    ratio = f"{median(own) / median(other):.2f}x | {ratios.min():.2f}-{ratios.max():.2f}"
    print(f"| {label} | {work} | {median(own):.1f} | {median(other):.1f} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--prompt", type=int, default=512, help="tokens, in one step")
    parser.add_argument("--new", type=int, default=8, help="decode steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--experts", type=int, help="at most so many in a layer, for less memory")
    args = parser.parse_args()
    if unknown := set(args.models) - set(PARTS):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(PARTS)}")
    if min(args.prompt, args.new, args.rounds) < 1 or (args.experts or 10) < 10:
        parser.error("every count must be at least 1, and the experts at least the 10 that a token may choose")
    claim(ShardOptions(""), os.environ.get("CUDA_VISIBLE_DEVICES", ""))  # before torch is imported
    keep_freed_memory()
    print("| model | work | Lapstrake | transformers | ratio of medians | in single rounds |")
    print("|---" * 6 + "|")
    for name in args.models:
        gc.collect()
        compare(name, args)


if __name__ == "__main__":
    main()
