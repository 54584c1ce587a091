"""How far a trainer's logprobs are from the rollout's, with and without routing replay."""

import argparse
from contextlib import nullcontext

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lapstrake
from benchmarks.servers import MODEL
from lapstrake.client import Batch, collate
from shards.model.hf import Module

QUESTIONS = [
    "Why does a clinker-built hull flex?",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show your steps.",
    "Tell a short story about a lighthouse.",
]


def roll_out(dtype: str, group_size: int, num_tokens: int) -> Batch:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    group = []
    with lapstrake.LLM(MODEL, shards=[{"layers": "0-23", "cache_gib": 0.2}], dtype=dtype) as llm:
        for seed, question in enumerate(QUESTIONS):
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            group += llm.conversation().sample(prompt, n=group_size, max_new_tokens=num_tokens, sampling_seed=seed)
    return collate(group)


@torch.inference_mode()
def log_ratios(model: Module, batch: Batch, replays: bool) -> np.ndarray:
    """The trainer's logprob less the rollout's, for each sampled token."""
    assert batch.routed_experts is not None
    parts = []
    for row, length in enumerate(batch.attention_mask.sum(1)):
        tokens = torch.from_numpy(batch.tokens[row, :length])
        experts = batch.routed_experts[row, None, :length]
        with lapstrake.replay(model, experts) if replays else nullcontext():
            logits = model(tokens[None], use_cache=False).logits[0, :-1]
        logprobs = logits.float().log_softmax(-1).gather(-1, tokens[1:, None])[:, 0].numpy()
        parts.append((logprobs - batch.logprobs[row, 1:length])[batch.loss_mask[row, 1:length]])
    return np.concatenate(parts).astype(np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", help="of both sides")
    parser.add_argument("--group-size", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    batch = roll_out(args.dtype, args.group_size, args.tokens)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, args.dtype))
    for name, replays in (("without replay", False), ("with replay", True)):
        ratios = log_ratios(model, batch, replays)
        gaps = abs(ratios)
        divergence = np.mean(np.expm1(ratios) - ratios)  # the k3 estimate of KL(rollout, trainer)
        print(
            f"{name:<15} {len(gaps)} tokens  mean {gaps.mean():.4f}  p99 {np.quantile(gaps, 0.99):.3f}  "
            f"max {gaps.max():.3f}  KL {divergence:.2e}"
        )


if __name__ == "__main__":
    main()
