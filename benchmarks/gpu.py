"""Prefill and decode of one shard, against transformers on the same GPU. It needs no Ray.

python -m benchmarks.gpu [MODEL ...] [--prompt 512] [--new 64] [--streams 1 16]

A model is a hub id, a folder, or one of the names in `benchmarks.shapes`, whose weights are generated.
"""

import argparse
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks import shapes
from shards.backends.reference import ReferenceBackend
from shards.backends.selfcheck import choose_backend
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.model.cache import PagedCache, PooledCache, RecurrentCache
from shards.model.layer_range import LayerRange
from shards.model.range_cache import Cache, CacheSize, layout_of
from shards.protocol.messages import BLOCK, Chunk, Sampling, SequenceInit, Step, cdiv
from shards.protocol.options import ShardOptions
from shards.runtime.runner import Runner
from shards.runtime.shard import plan_range

WARM_RUNS = 2  # by then each shape of step has its CUDA graph
PEER_STEPS = 16  # at most: transformers' decode steps are slow, and all alike


class Timing(NamedTuple):
    prefill: float  # seconds until every stream has its first token
    decode: float  # seconds per step after that
    step_bytes: float = 0.0  # that a decode step must read


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def read_bandwidth(device: torch.device) -> float:
    """Bytes per second: the best of several sums over far more memory than any cache holds."""
    data = torch.ones(1 << (31 if device.type == "cuda" else 26), device=device)
    seconds = []
    for _ in range(10):
        began = now(device)
        data.sum()
        seconds.append(now(device) - began)
    return data.nbytes / min(seconds)


def step_bytes(runner: Runner, experts: np.ndarray | None, streams: int, length: int) -> float:
    """What one decode step must read: the dense weights, the experts that it chose, and its streams' cache."""
    model = runner.model
    total = float(runner.model.weight_bytes)
    if not model.tied:
        total -= model.embedding.weight.nbytes
    for name, module in model.experts():
        assert experts is not None
        layer = int(name.split(".")[2])  # model.layers.N...
        idle = 1 - len(np.unique(experts[:, layer])) / model.config.num_experts
        total -= idle * sum(tensor.nbytes for tensor in module.state_dict().values())
    for index, parts in runner.cache.parts.items():
        cache = parts.get("mixer")
        positions = length
        if "index" in parts or model.config.reuses_indices(index):
            positions = min(
                length, model.config.option("index_topk") or model.config.option("indexer_budget") or length
            )
        if isinstance(cache, RecurrentCache):
            total += streams * (cache.state[0].nbytes + cache.conv[0].nbytes)
        elif isinstance(cache, PagedCache):
            tensors = 1 if cache.keys.data_ptr() == cache.values.data_ptr() else 2  # MLA has only the latents
            total += streams * min(positions, cache.window or length) * tensors * cache.keys[0].nbytes / BLOCK
        if isinstance(pooled := parts.get("index"), PooledCache):
            total += streams * (length // pooled.group) * pooled.entries[0, 0].nbytes
    return total


def load(name: str, args: argparse.Namespace) -> Runner:
    """The whole model, with just the cache that the streams need."""
    device = torch.device(args.device)
    length = args.prompt + args.new + 1
    streams = max(args.streams)
    if name in shapes.MODELS:
        model = shapes.generated_range(shapes.MODELS[name], args.dtype, device)
    else:
        plan = plan_range(ModelConfig.read(Source(name)), ShardOptions(name, dtype=args.dtype))
        plan.validate()
        model = plan.model
        model.allocate(device)
        plan.fill()
    return runner_of(model, streams, length, args.step_tokens)


def runner_of(model: LayerRange, streams: int, length: int, step_tokens: int) -> Runner:
    layouts = {index: layout_of(model, index, length, step_tokens) for index in model.layers}
    cache = Cache(model, layouts, CacheSize(streams * cdiv(length, BLOCK), streams, 0))
    return Runner(model, cache, choose_backend(ReferenceBackend(model, cache), "auto", torch.get_num_threads()))


def prefill_steps(prompts: np.ndarray, new: int, step_tokens: int, sampling: Sampling) -> list[list[Chunk]]:
    """Chunked prefill: each step takes `step_tokens` tokens, of as many prompts as that needs."""
    length = prompts.shape[1]
    pages = cdiv(length + new, BLOCK)
    steps = defaultdict(list)
    for seq_slot, prompt in enumerate(prompts.tolist()):
        position = 0
        while position < length:
            step, used = divmod(seq_slot * length + position, step_tokens)
            tokens = prompt[position : position + step_tokens - used]
            is_first = position == 0
            is_last = position + len(tokens) == length
            init = SequenceInit(sampling, length, history=[], state=seq_slot, restore=-1) if is_first else None
            blocks = list(range(seq_slot * pages, (seq_slot + 1) * pages)) if is_first else []
            steps[step].append(Chunk(seq_slot, position, tokens, blocks, init, num_samples=int(is_last)))
            position += len(tokens)
    return list(steps.values())


def time_runner(runner: Runner, prompts: np.ndarray, new: int, step_tokens: int, sampling: Sampling) -> Timing:
    """Prefills `prompts` [streams, length], then runs `new` decode steps."""
    streams, length = prompts.shape
    device = runner.model.device
    span = runner.model.span
    steps = prefill_steps(prompts, new, step_tokens, sampling)
    began = now(device)
    outputs = [runner.step(Step(0, "", span, chunks)) for chunks in steps]
    last_tokens = [sampled[0].id for output in outputs for sampled in output.sampled if sampled]
    prefilled = now(device)
    experts = []
    for position in range(length, length + new):
        chunks = [Chunk(seq_slot, position, [token], [], num_samples=1) for seq_slot, token in enumerate(last_tokens)]
        output = runner.step(Step(0, "", span, chunks))
        last_tokens = [sampled[0].id for sampled in output.sampled]
        experts.append(output.hops[0].experts)
    decode = (now(device) - prefilled) / new
    some_steps = range(0, new, cdiv(new, 4))
    bytes_read = [step_bytes(runner, experts[step], streams, length + step + 1) for step in some_steps]
    return Timing(prefilled - began, decode, statistics.mean(bytes_read))


@torch.inference_mode()
def time_transformers(model: PreTrainedModel, prompts: np.ndarray, new: int, temperature: float) -> Timing:
    """transformers' `generate` on the whole batch. A stopping criterion that never stops records each token's time."""
    ids = torch.from_numpy(prompts).to(model.device)
    token_times = []

    def record_time(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        token_times.append(now(model.device))
        return tokens.new_zeros(len(tokens), dtype=torch.bool)

    options = {"max_new_tokens": new + 1, "eos_token_id": None, "stopping_criteria": [record_time]}
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    began = now(model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), **options, **sampling)
    return Timing(token_times[0] - began, (token_times[new] - token_times[0]) / new)


def measure(run: Callable[[np.ndarray], Timing], batches: list[np.ndarray], warm: int, repeats: int) -> list[Timing]:
    """For each batch, the median of the runs after the first `warm`."""
    medians = []
    for prompts in batches:
        timings = [run(prompts) for _ in range(warm + repeats)]
        medians.append(Timing(*np.median(timings[warm:], axis=0)))
    return medians


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["ibm-granite/granite-3.1-1b-a400m-instruct"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--prompt", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--new", type=int, default=64, help="decode steps")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--step-tokens", type=int, default=2048, help="the most prompt tokens in one step")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--peer", default="eager", choices=["eager", "compiled", "none"], help="how transformers runs")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if min(args.prompt, args.new, args.step_tokens, args.repeats, *args.streams) < 1:
        parser.error("every count must be at least 1")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return args


def time_peer(name: str, batches: list[np.ndarray], args: argparse.Namespace) -> list[Timing]:
    if args.peer == "none":
        return [Timing(np.nan, np.nan)] * len(batches)
    if name in shapes.MODELS:
        model = shapes.generated_peer(shapes.MODELS[name], args.dtype, torch.device(args.device))
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, args.dtype)).to(args.device)
    if args.peer == "compiled":  # with this cache, `generate` compiles its decode step into CUDA graphs
        model.generation_config.cache_implementation = "static"
    run = partial(time_transformers, model.eval(), new=min(args.new, PEER_STEPS), temperature=args.temperature)
    return measure(run, batches, warm=1, repeats=args.repeats)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def compare(name: str, args: argparse.Namespace, bandwidth: float) -> None:
    """Our model is freed before the peer loads, so that only one copy need fit in memory."""
    runner = load(name, args)
    sampling = Sampling(temperature=args.temperature)
    backend = runner.backend.name
    vocabulary = runner.model.config.text.vocab_size
    batches = [np.random.default_rng(0).integers(vocabulary, size=(count, args.prompt)) for count in args.streams]
    run = partial(time_runner, runner, new=args.new, step_tokens=args.step_tokens, sampling=sampling)
    ours = measure(run, batches, WARM_RUNS, args.repeats)
    del runner, run
    free_memory()
    for streams, own, peer in zip(args.streams, ours, time_peer(name, batches, args)):
        for work, tokens, seconds, peer_seconds, share in (
            (f"prefill {args.prompt}", streams * args.prompt, own.prefill, peer.prefill, ""),
            ("decode", streams, own.decode, peer.decode, f"{own.step_bytes / own.decode / bandwidth:.0%}"),
        ):
            rates = f"{tokens / seconds:.0f} | {tokens / peer_seconds:.0f} | {peer_seconds / seconds:.2f}"
            print(f"| {name} | {backend} | {work} | {streams} | {rates} | {share} |", flush=True)


def main() -> None:
    args = arguments()
    device = torch.device(args.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    bandwidth = read_bandwidth(device)
    print(f"{hardware}, {bandwidth / 1e9:.0f} GB/s read, {args.dtype}\n")
    print("| model | backend | work | streams | tokens/s | transformers | ratio | share of bandwidth |")
    print("|---" * 8 + "|")
    for name in args.models:
        free_memory()
        compare(name, args, bandwidth)


if __name__ == "__main__":
    main()
