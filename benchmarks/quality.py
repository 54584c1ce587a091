"""KL divergence on real text: bf16 from float32 transformers, and int8 and int4 from bf16 beside llama.cpp's formats.

As llama-perplexity does, it scores the second half of each stretch of 512 tokens.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import Report
from benchmarks.servers import MODEL, THREADS
from lapstrake.commands.load_generator import sample_text
from router.json_types import JsonValue
from shards.backends.batch import Batch
from shards.protocol.messages import BLOCK
from shards.protocol.options import INT8_CACHE, ShardOptions
from shards.runtime.shard import Shard

STRETCH = 512
SCORED = slice(STRETCH // 2, STRETCH - 1)


def stretches(count: int) -> tuple[str, np.ndarray]:
    text = sample_text()[: 8 * STRETCH * max(count, 2)]
    return text, np.array(AutoTokenizer.from_pretrained(MODEL).encode(text)[: count * STRETCH]).reshape(count, STRETCH)


@torch.inference_mode()
def by_transformers(tokens: np.ndarray, dtype: torch.dtype) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    return torch.cat([model(torch.from_numpy(row)[None]).logits[0, SCORED].float().log_softmax(-1) for row in tokens])


@torch.inference_mode()
def by_lapstrake(tokens: np.ndarray, **options: JsonValue) -> Tensor:
    shard = Shard(ShardOptions(MODEL, cache_gib=0.1, **options))
    backend = shard.runner.backend
    config = shard.model.config
    parts = []
    batch = Batch(
        positions=np.arange(STRETCH),
        starts=np.array([0, STRETCH]),
        blocks=np.arange(STRETCH // BLOCK)[None],
        states=np.array([-1]),
    )
    for row in tokens:
        experts = np.full((config.num_layers, STRETCH, config.top_k), -1)
        hidden = backend.run(range(config.num_layers), backend.embed(row), batch, experts, lambda: None)
        parts.append(backend.logits(hidden[SCORED]).log_softmax(-1))
    return torch.cat(parts)


def divergence(truth: Tensor, other: Tensor) -> float:
    return float((truth.exp() * (truth - other)).sum(-1).mean())


def by_llama_cpp(program: Path, gguf: Path, text: str, count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)

        def run(name: str, *more: str) -> str:
            command = [program, "-m", gguf / f"{name}.gguf", "-f", f"{folder}/text", "-c", STRETCH, "--chunks", count]
            command += ["-t", THREADS, "--kl-divergence-base", f"{folder}/base", *more]
            return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)

        run("bf16")
        outputs = {name: run(name, "--kl-divergence") for name in ("q8_0", "q4_k_m")}
    return {name: float(re.findall(r"Mean\s+KLD:\s+([-0-9.]+)", output)[0]) for name, output in outputs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stretches", type=int, default=8)
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-perplexity")
    parser.add_argument("--gguf", type=Path, help="the folder with bf16.gguf, q8_0.gguf and q4_k_m.gguf")
    args = parser.parse_args()
    report = Report()
    text, tokens = stretches(args.stretches)
    truth = by_transformers(tokens, torch.float32)
    ours = by_lapstrake(tokens)
    report.add("bf16 from float32", "Lapstrake", divergence(truth, ours))
    report.add("bf16 from float32", "transformers", divergence(truth, by_transformers(tokens, torch.bfloat16)))
    report.add(
        "int8 KV cache from bf16", "Lapstrake", divergence(ours, by_lapstrake(tokens, kv_cache_dtype=INT8_CACHE))
    )
    theirs = {}
    if args.llama_cpp:
        theirs = by_llama_cpp(args.llama_cpp / "llama-perplexity", args.gguf, text, args.stretches)
    for format, peer in (("int8", "q8_0"), ("int4", "q4_k_m")):
        report.add(f"{format} from bf16", "Lapstrake", divergence(ours, by_lapstrake(tokens, quantization=format)))
        if theirs:
            report.add(f"{format} from bf16", f"llama.cpp {peer}", theirs[peer])
    report.print()


if __name__ == "__main__":
    main()
