"""Prefill and decode of one shard, against a peer on the same GPU. It needs no Ray.

python -m benchmarks.gpu [MODEL ...] [--prompt 512] [--new 64] [--streams 1 16]

A model is a hub id, a folder, or one of the names in `tests.shapes`, whose weights are generated.
"""

import argparse
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks import shapes
from benchmarks.vllm_peer import Vllm
from shards.backends.reference import ReferenceBackend
from shards.backends.selfcheck import choose_backend
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.model.cache import PagedCache, PooledCache, RecurrentCache
from shards.model.layer_range import LayerRange
from shards.model.range_cache import Cache, CacheSize, layout_of
from shards.protocol.messages import BLOCK, Chunk, Sampling, SequenceInit, Step, cdiv
from shards.protocol.options import INT8_CACHE, ExpertsSetting, ShardOptions
from shards.runtime.runner import Runner
from shards.runtime.shard import plan_range

WARM_RUNS = 2  # by then each shape of step has its CUDA graph
PEER_STEPS = 16  # at most: transformers' decode steps are slow, and all alike
# At the default sizes: the share of the bandwidth that decode should read, by streams, and prefill's tokens/s.
DECODE_TARGETS = {name: {1: 0.5, 16: 0.7} for name in ("Qwen3-30B-A3B", "Qwen3.5-35B-A3B")}
PREFILL_TARGETS = {"Qwen3.5-35B-A3B": 45_000}
COLUMNS = ("model", "engine", "work", "streams", "tokens/s", "share of bandwidth", "note")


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
            page = tensors * cache.keys[0].nbytes + (0 if cache.scales is None else cache.scales[0].nbytes)
            total += streams * min(positions, cache.window or length) * page / BLOCK
        if isinstance(pooled := parts.get("index"), PooledCache):
            total += streams * (length // pooled.group) * pooled.entries[0, 0].nbytes
    return total


def load(name: str, args: argparse.Namespace) -> Runner:
    """The whole model, with just the cache that the streams need."""
    device = torch.device(args.device)
    length = args.prompt + args.new + 1
    streams = max(args.streams)
    if name in shapes.MODELS:
        model = shapes.generated_range(shapes_of(name, args), args.dtype, device, args.experts)
    else:
        plan = plan_range(ModelConfig.read(Source(name)), ShardOptions(name, dtype=args.dtype, experts=args.experts))
        plan.validate()
        model = plan.model
        model.allocate(device)
        plan.fill()
    runner = runner_of(model, streams, length, args.step_tokens, args.kv_cache_dtype)
    if runner.backend.name == "cuda":
        _record_graphs(runner, args, length)
    return runner


def _record_graphs(runner: Runner, args: argparse.Namespace, context: int) -> None:
    """As a shard does at its start."""
    from shards.backends.cuda.backend import CudaBackend  # loads Triton
    from shards.runtime.warm_up import warm_up

    assert isinstance(runner.backend, CudaBackend)
    graphs = runner.backend.graphs
    graphs.enabled &= not args.no_graphs
    options = ShardOptions("", max_num_seqs=max(args.streams), max_step_tokens=max(args.step_tokens, *args.streams))
    began = time.monotonic()
    warm_up(runner.backend, options, context)
    count = sum(entry.is_permanent for entry in graphs.entries.values())
    print_row(f"{count} graphs were recorded at the start, in {time.monotonic() - began:.1f} s")


def shapes_of(name: str, args: argparse.Namespace) -> shapes.Shapes:
    return shapes.shrunk(shapes.MODELS[name]) if args.small else shapes.MODELS[name]


def runner_of(model: LayerRange, streams: int, length: int, step_tokens: int, kv_cache_dtype: str = "auto") -> Runner:
    layouts = {index: layout_of(model, index, length, step_tokens, kv_cache_dtype) for index in model.layers}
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


def prefill(runner: Runner, steps: list[list[Chunk]]) -> list[int]:
    """Returns each stream's first token."""
    outputs = [runner.step(Step(0, "", runner.model.span, chunks)) for chunks in steps]
    return [sampled[0].id for output in outputs for sampled in output.sampled if sampled]


def decode(runner: Runner, last_tokens: list[int], positions: range) -> list[np.ndarray | None]:
    """Returns each step's experts."""
    experts = []
    for position in positions:
        chunks = [Chunk(seq_slot, position, [token], [], num_samples=1) for seq_slot, token in enumerate(last_tokens)]
        output = runner.step(Step(0, "", runner.model.span, chunks))
        last_tokens = [sampled[0].id for sampled in output.sampled]
        experts.append(output.hops[0].experts)
    return experts


def time_runner(runner: Runner, prompts: np.ndarray, new: int, step_tokens: int, sampling: Sampling) -> Timing:
    """Prefills `prompts` [streams, length], then runs `new` decode steps."""
    streams, length = prompts.shape
    device = runner.model.device
    steps = prefill_steps(prompts, new, step_tokens, sampling)
    began = now(device)
    first_tokens = prefill(runner, steps)
    prefilled = now(device)
    experts = decode(runner, first_tokens, range(length, length + new))
    step_seconds = (now(device) - prefilled) / new
    some_steps = range(0, new, cdiv(new, 4))
    bytes_read = [step_bytes(runner, experts[step], streams, length + step + 1) for step in some_steps]
    return Timing(prefilled - began, step_seconds, statistics.mean(bytes_read))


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


def measure(run: Callable[[np.ndarray], Timing], prompts: np.ndarray, warm: int, repeats: int) -> Timing:
    """The median of the runs after the first `warm`."""
    timings = [run(prompts) for _ in range(warm + repeats)]
    return Timing(*np.median(timings[warm:], axis=0))


def _experts_setting(text: str) -> ExpertsSetting:
    return "cpu" if text == "cpu" else int(text)


def arguments(description: str | None = __doc__) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=["ibm-granite/granite-3.1-1b-a400m-instruct"])
    add("--device", default="cuda")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    add("--prompt", type=int, default=512, help="tokens in each prompt")
    add("--new", type=int, default=64, help="decode steps")
    add("--streams", type=int, nargs="+", default=[1, 16])
    add("--step-tokens", type=int, default=2048, help="the most prompt tokens in one step")
    add("--temperature", type=float, default=0)
    add("--experts", type=_experts_setting, default=0, metavar="{cpu,N}", help="keep them in host memory")
    add("--kv-cache-dtype", default="auto", choices=["auto", INT8_CACHE])
    add("--no-graphs", action="store_true", help="launch every kernel from Python")
    add("--peer", default="eager", choices=["eager", "compiled", "vllm", "none"], help="the first two are transformers")
    add("--repeats", type=int, default=3)
    add("--small", action="store_true", help="shrink the generated shapes, for a rehearsal")
    args = parser.parse_args()
    if min(args.prompt, args.new, args.step_tokens, args.repeats, *args.streams) < 1:
        parser.error("every count must be at least 1")
    if args.experts != "cpu" and args.experts < 0:
        parser.error("--experts is cpu or a number of layers")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return args


def load_peer(name: str, args: argparse.Namespace) -> Callable[[np.ndarray], Timing]:
    generated = shapes_of(name, args) if name in shapes.MODELS else None
    if args.peer == "vllm":
        peer = Vllm(generated or name, args.dtype, args.prompt + args.new + 1, max(args.streams), args.step_tokens)
        return lambda prompts: Timing(*peer.time(prompts, args.new, args.temperature))
    if generated:
        model = shapes.generated_peer(generated, args.dtype, torch.device(args.device))
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, args.dtype)).to(args.device)
    if args.peer == "compiled":  # with this cache, `generate` compiles its decode step into CUDA graphs
        model.generation_config.cache_implementation = "static"
    return partial(time_transformers, model.eval(), new=min(args.new, PEER_STEPS), temperature=args.temperature)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def batches_for(runner: Runner, args: argparse.Namespace) -> Iterator[np.ndarray]:
    """Random prompts [streams, length], for each number of streams."""
    vocabulary = runner.model.config.text.vocab_size
    return (np.random.default_rng(0).integers(vocabulary, size=(count, args.prompt)) for count in args.streams)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def _against(found: float, target: float | None, format: str) -> str:
    return f"target {target:{format}}: {'met' if found >= target else 'missed'}" if target else ""


def time_own(name: str, args: argparse.Namespace, bandwidth: float) -> list[tuple[np.ndarray, Timing]]:
    runner = load(name, args)
    engine = f"Lapstrake, {runner.backend.name}"
    sampling = Sampling(temperature=args.temperature)
    run = partial(time_runner, runner, new=args.new, step_tokens=args.step_tokens, sampling=sampling)
    has_targets = runner.model.device.type == "cuda" and not (args.small or args.experts or args.no_graphs)
    results = []
    for prompts in batches_for(runner, args):
        own = measure(run, prompts, WARM_RUNS, args.repeats)
        results.append((prompts, own))
        streams = len(prompts)
        rate = prompts.size / own.prefill
        fills_steps = prompts.size >= args.step_tokens
        note = _against(rate, PREFILL_TARGETS.get(name) if has_targets and fills_steps else None, ",")
        print_row(name, engine, f"prefill {args.prompt}", streams, f"{rate:.0f}", "", note)
        share = own.step_bytes / own.decode / bandwidth
        note = _against(share, DECODE_TARGETS.get(name, {}).get(streams) if has_targets else None, ".0%")
        shown = "" if args.experts else f"{share:.0%}"  # most bytes would come from the host
        print_row(name, engine, "decode", streams, f"{streams / own.decode:.0f}", shown, note)
    return results


def time_peer(name: str, args: argparse.Namespace, ours: list[tuple[np.ndarray, Timing]]) -> None:
    engine = "vLLM" if args.peer == "vllm" else f"transformers, {args.peer}"
    run = load_peer(name, args)
    for prompts, own in ours:
        streams = len(prompts)
        try:
            peer = measure(run, prompts, warm=1, repeats=args.repeats)
        except torch.OutOfMemoryError:
            print_row(name, engine, f"prefill {args.prompt}", streams, "", "", "out of memory")
            continue
        for work, tokens, seconds, own_seconds in (
            (f"prefill {args.prompt}", prompts.size, peer.prefill, own.prefill),
            ("decode", streams, peer.decode, own.decode),
        ):
            ratio = f"Lapstrake is {seconds / own_seconds:.2f}x"
            print_row(name, engine, work, streams, f"{tokens / seconds:.0f}", "", ratio)


def main() -> None:
    args = arguments()
    device = torch.device(args.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    bandwidth = read_bandwidth(device)
    print(f"{hardware}, {bandwidth / 1e9:.0f} GB/s read, {args.dtype}\n")
    print_header(*COLUMNS)
    for name in args.models:
        free_memory()
        ours = time_own(name, args, bandwidth)
        free_memory()  # before the peer loads, so that only one copy need fit
        if args.peer != "none":
            time_peer(name, args, ours)


if __name__ == "__main__":
    main()
