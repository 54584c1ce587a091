"""Prefill and decode of one shard, against transformers on the same GPU. It needs no Ray.

python benchmarks/gpu.py [MODEL] [--prompt 512] [--new 64] [--streams 1 16]
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from shards.cache import RecurrentCache
from shards.messages import BLOCK, Chunk, Opening, Sampling, Step
from shards.options import ShardOptions
from shards.shard import Shard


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
    data = torch.ones(1 << (28 if device.type == "cuda" else 26), device=device)
    seconds = []
    for _ in range(10):
        began = now(device)
        data.sum()
        seconds.append(now(device) - began)
    return data.nbytes / min(seconds)


def step_bytes(shard: Shard, experts: np.ndarray | None, streams: int, length: int) -> float:
    """What one decode step must read: the dense weights, the experts that it chose, and its streams' cache."""
    model, total = shard.model, float(shard.model.weight_bytes)
    if not model.tied:
        total -= model.module.model.embed_tokens.weight.nbytes
    for name, module in model.experts():
        assert experts is not None
        idle = 1 - len(np.unique(experts[:, int(name.split(".")[2])])) / model.config.num_experts
        total -= idle * sum(tensor.nbytes for tensor in module.state_dict().values())
    for cache in shard.runner.cache.layers.values():
        if isinstance(cache, RecurrentCache):
            total += streams * (cache.state[0].nbytes + cache.conv[0].nbytes)
        else:
            tensors = 1 if cache.keys.data_ptr() == cache.values.data_ptr() else 2
            total += streams * min(length, cache.window or length) * tensors * cache.keys[0].nbytes / BLOCK
    return total


def time_shard(shard: Shard, prompts: np.ndarray, new: int) -> Timing:
    (streams, length), device, limit = prompts.shape, shard.model.device, shard.info.max_step_tokens
    pages, span = -(-(length + new) // BLOCK), shard.model.span
    if streams * pages > shard.info.blocks or 0 < shard.info.states < streams:
        raise SystemExit(f"The cache cannot hold {streams} streams: lower --streams or --prompt.")
    began, last = now(device), []
    for seat, prompt in enumerate(prompts.tolist()):
        opening = Opening(Sampling(temperature=0), length, [], seat if shard.info.states else -1, -1)
        for at in range(0, length, limit):
            blocks = [] if at else list(range(seat * pages, (seat + 1) * pages))
            chunk = Chunk(seat, at, prompt[at : at + limit], blocks, None if at else opening, int(at + limit >= length))
            output = shard.runner.step(Step(0, "", span, [chunk]))
        last.append(output.drawn[0][0].id)
    prefilled, chosen = now(device), []
    for position in range(length, length + new):
        chunks = [Chunk(seat, position, [token], [], None, 1) for seat, token in enumerate(last)]
        output = shard.runner.step(Step(0, "", span, chunks))
        last = [drawn[0].id for drawn in output.drawn]
        chosen.append(output.hops[0].experts)
    decode = (now(device) - prefilled) / new
    read = statistics.mean(step_bytes(shard, experts, streams, length + at + 1) for at, experts in enumerate(chosen))
    return Timing(prefilled - began, decode, read)


@torch.inference_mode()
def time_transformers(model: Any, prompts: np.ndarray, new: int) -> Timing:
    """Its own `generate` on the whole batch. A stopping criterion that never stops notes when each token is made."""
    ids, made = torch.from_numpy(prompts).to(model.device), []

    def note(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        made.append(now(model.device))
        return tokens.new_zeros(len(tokens), dtype=torch.bool)

    options = {"max_new_tokens": new + 1, "do_sample": False, "eos_token_id": None, "stopping_criteria": [note]}
    began = now(model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return Timing(made[0] - began, (made[new] - made[0]) / new)


def measure(run: Callable[[np.ndarray], Timing], batches: list[np.ndarray], repeats: int) -> list[Timing]:
    """For each batch, the median of the runs after the first."""
    return [Timing(*np.median([run(prompts) for _ in range(repeats + 1)][1:], 0)) for prompts in batches]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--prompt", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--new", type=int, default=64, help="decode steps")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--step-tokens", type=int, default=512, help="the most prompt tokens in one step")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if min(args.prompt, args.new, args.step_tokens, args.repeats, *args.streams) < 1:
        parser.error("every count must be at least 1")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return args


def main() -> None:
    args = arguments()
    device = torch.device(args.device)
    bandwidth = read_bandwidth(device)
    torch.cuda.empty_cache()
    shard = Shard(
        ShardOptions(
            args.model, dtype=args.dtype, device=args.device, max_model_len=args.prompt + args.new + 1,
            max_num_seqs=max(args.streams), max_step_tokens=max(args.step_tokens, *args.streams),
        )
    )  # fmt: skip
    backend, vocabulary = shard.info.backend, shard.model.config.text.vocab_size
    batches = [np.random.default_rng(0).integers(vocabulary, size=(count, args.prompt)) for count in args.streams]
    ours = measure(partial(time_shard, shard, new=args.new), batches, args.repeats)
    del shard  # the two take turns, so that the model need fit only once
    gc.collect()
    torch.cuda.empty_cache()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(device).eval()
    theirs = measure(lambda prompts: time_transformers(model, prompts, args.new), batches, args.repeats)

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{args.model}, {args.dtype}, {backend} backend, {hardware}, {bandwidth / 1e9:.0f} GB/s read\n")
    print("| work | streams | Lapstrake, tokens/s | transformers, tokens/s | ratio | share of bandwidth |")
    print("|---|---|---|---|---|---|")
    for streams, own, peer in zip(args.streams, ours, theirs):
        for work, tokens, seconds, peer_seconds, share in (
            (f"prefill {args.prompt}", streams * args.prompt, own.prefill, peer.prefill, ""),
            ("decode", streams, own.decode, peer.decode, f"{own.step_bytes / own.decode / bandwidth:.1%}"),
        ):
            rates = f"{tokens / seconds:.1f} | {tokens / peer_seconds:.1f} | {peer_seconds / seconds:.2f}"
            print(f"| {work} | {streams} | {rates} | {share} |")


if __name__ == "__main__":
    main()
