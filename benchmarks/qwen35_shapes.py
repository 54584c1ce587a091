"""Decode rate, load time and peak memory on generated weights with Qwen3.5-35B-A3B's layer shapes.

    python -m benchmarks.qwen35_shapes FOLDER

Writes the checkpoint (about 9 GB) to FOLDER unless it is there. A shard and transformers' `generate` then take
turns, each run in a process of its own. transformers runs with each of its CPU expert loops, and its best counts.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import MODELS
from shards.protocol.messages import BLOCK, Chunk, Sampling, SequenceInit, Step, cdiv
from shards.protocol.options import ShardOptions
from shards.runtime.shard import Shard

SHAPES = MODELS["Qwen3.5-35B-A3B"]
TEXT = {**SHAPES.fields, "model_type": SHAPES.model_type, "num_hidden_layers": 4, "dtype": "bfloat16"}
ENGINES = ("lapstrake", "transformers/grouped_mm", "transformers/eager")
PROMPT = list(range(1, 33))
SHORT = 4  # tokens in the shorter of the two timed outputs
Generate = Callable[[int], None]


def write_checkpoint(folder: Path, text: dict[str, object]) -> None:
    """One tensor a file, so that writing needs little memory. config.json comes last, as the mark of completion."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    files = {}
    for number, (name, meta) in enumerate(model.state_dict().items()):
        key = name.replace("model.", "model.language_model.", 1)
        spread = 1.0 if "embed_tokens" in name else meta.shape[-1] ** -0.5
        mean = 1.0 if "linear_attn.norm" in name else 0.0  # the other norms are centred on zero
        files[key] = f"model-{number:05d}.safetensors"
        tensor = torch.empty(meta.shape, dtype=torch.bfloat16).normal_(mean, spread)
        save_file({key: tensor}, folder / files[key], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))


def load_shard(folder: Path, length: int) -> Generate:
    shard = Shard(ShardOptions(str(folder), max_model_len=length, max_num_seqs=1))
    if shard.info.backend == "transformers":
        raise SystemExit("The tuned kernels failed their check, so there is nothing to compare.")
    init = SequenceInit(Sampling(temperature=0), len(PROMPT), history=[], state=0, restore=-1)
    blocks = list(range(cdiv(length, BLOCK)))

    def generate(count: int) -> None:
        chunk = Chunk(0, 0, PROMPT, blocks, init, num_samples=1)
        for position in range(len(PROMPT), len(PROMPT) + count):
            (token,) = shard.runner.step(Step(0, "", shard.info.layers, [chunk])).sampled[0]
            chunk = Chunk(0, position, [token.id], [], num_samples=1)

    return generate


def load_transformers(folder: Path, experts: str) -> Generate:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.bfloat16,
        attn_implementation="sdpa",
        experts_implementation=experts,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise SystemExit(f"transformers left {len(report['missing_keys'])} tensors unloaded.")
    ids = torch.tensor([PROMPT])

    @torch.inference_mode()
    def generate(count: int) -> None:
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None)

    return generate


def measure(engine: str, folder: Path, tokens: int) -> dict[str, float]:
    """The decode rate is the slope between two output lengths, which leaves the prompt out."""
    import transformers.models.qwen3_5_moe.modeling_qwen3_5_moe  # noqa: F401 (importing is not loading)

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    base = peak()
    began = time.perf_counter()
    if engine == "lapstrake":
        generate = load_shard(folder, len(PROMPT) + SHORT + tokens)
    else:
        generate = load_transformers(folder, engine.split("/")[1])
    load = time.perf_counter() - began
    seconds = []
    for count in (SHORT + tokens, SHORT, SHORT + tokens):  # the first run faults in transformers' mapped weights
        began = time.perf_counter()
        generate(count)
        seconds.append(time.perf_counter() - began)
    return {"rate": tokens / (seconds[2] - seconds[1]), "load": load, "peak": peak(), "base": base}


def report(runs: dict[str, list[dict[str, float]]], weight_bytes: int) -> None:
    print(f"Weights: {weight_bytes / 2**30:.2f} GiB. Medians; transformers maps its files and reads them on first use.")
    print("| engine | decode tokens/s (range) | load s | peak GiB | peak above imports / weights |")
    print("|---" * 5 + "|")
    rates = {}
    for engine, results in runs.items():
        median = {key: statistics.median(run[key] for run in results) for key in results[0]}
        rates[engine] = median["rate"]
        low = min(run["rate"] for run in results)
        high = max(run["rate"] for run in results)
        overhead = (median["peak"] - median["base"]) / weight_bytes
        print(
            f"| {engine} | {rates[engine]:.1f} ({low:.1f}-{high:.1f}) | {median['load']:.1f} "
            f"| {median['peak'] / 2**30:.2f} | {overhead:.2f} |"
        )
    print(f"Decode against the best of transformers: {rates.pop('lapstrake') / max(rates.values()):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each measurement")
    parser.add_argument("--experts", type=int, default=TEXT["num_experts"], help="fewer make a smaller checkpoint")
    parser.add_argument("--vocabulary", type=int, default=TEXT["vocab_size"], help="the head is most of a step")
    parser.add_argument("--child", choices=("write", *ENGINES), help=argparse.SUPPRESS)
    args = parser.parse_args()
    text = TEXT | {"num_experts": args.experts, "vocab_size": args.vocabulary}
    config = args.folder / "config.json"

    def child(job: str) -> str:
        command = [sys.executable, *sys.orig_argv[1:], "--child", job]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    if args.child == "write":
        return write_checkpoint(args.folder, text)
    if args.child:
        return print(json.dumps(measure(args.child, args.folder, args.tokens)))
    if not config.exists():
        child("write")
    elif json.loads(config.read_text()).get("text_config") != text:
        parser.error(f"{args.folder} holds another checkpoint: name a new folder")
    runs: dict[str, list[dict[str, float]]] = {engine: [] for engine in ENGINES}
    for engine in ENGINES * args.rounds:
        runs[engine].append(json.loads(child(engine).splitlines()[-1]))
    report(runs, sum(path.stat().st_size for path in args.folder.glob("*.safetensors")))


if __name__ == "__main__":
    main()
