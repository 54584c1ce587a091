"""The default model on two shards under `lapstrake serve`. Where the hub's cache lacks it, its weights are generated.

`kill` streams an answer in float32, kills the last shard's worker meanwhile, and compares the answer with transformers.
`ahead` times decode in bfloat16, in one service without `async_scheduling` and then in one with it.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import yaml
from huggingface_hub import try_to_load_from_cache

from benchmarks.gpu import print_header, print_row
from benchmarks.servers import MODEL
from lapstrake.commands.load_generator import Target, decode_rate
from lapstrake.commands.remote import Remote
from router.json_types import Json, JsonValue
from tests import oracle
from tests.checkpoints import build, write_checkpoint
from tests.ports import free_port
from tests.shapes import MODELS

TOKENS = 400  # enough that the answer outlasts the kill
TOLERANCE = 0.005  # of a logprob
LEAST_EQUAL = 0.98  # of the tokens: even in float32, rounding may flip a near-tie between experts
ROUNDS = 3
STOP_SECONDS = 60


class Model(NamedTuple):
    folder: str
    weights: str  # where they come from
    ranges: tuple[str, str] = ("0-14", "10-23")


def find_model(scratch: Path, small: bool) -> Model:
    if small:
        return Model(str(write_checkpoint(scratch, *build("granitemoe"))), "tiny", ("0-4", "3-7"))
    cached = [try_to_load_from_cache(MODEL, name) for name in ("model.safetensors", "config.json", "tokenizer.json")]
    if all(isinstance(path, str) for path in cached):
        return Model(str(Path(str(cached[0])).parent), "published")
    generated = build("granitemoe", **MODELS["granite-3.1-1b-a400m"].fields)
    return Model(str(write_checkpoint(scratch, *generated)), "generated")


@contextmanager
def serving(model: Model, device: str, **settings: JsonValue) -> Iterator[Remote]:
    """The service's log goes to standard error."""
    shards = [{"layers": layers, "device": device, "cache_gib": 1} for layers in model.ranges]
    limits = {"max_model_len": 1024, "max_num_seqs": 16, "recovery_timeout_s": 600}
    args = {"model": model.folder, "shards": shards, "speculation": False, **limits, **settings}
    port = free_port()
    remote = Remote(f"http://127.0.0.1:{port}", direct=True)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        yaml.safe_dump(
            {"applications": [{"name": "lapstrake", "import_path": "lapstrake:build", "args": args}]}, config
        )
        config.flush()
        options = ["--no-check", "--address=local", f"--config={config.name}", f"--port={port}"]
        server = subprocess.Popen([sys.executable, "-m", "lapstrake.cli", "serve", *options], stdout=sys.stderr)
        try:
            while not remote.is_healthy():
                if server.poll() is not None:
                    raise SystemExit("The service did not start.")
                time.sleep(0.5)
            backends = [shard["backend"] for shard in remote.status()["shards"]]
            if backends != [device] * len(shards):
                raise SystemExit(f"The shards run the backends {backends}, so their kernels failed the start-up check.")
            yield remote
        finally:
            server.terminate()
            server.wait(STOP_SECONDS)


async def stream(remote: Remote, prompt: list[int], count: int, on_event: Callable[[], None]) -> list[Json]:
    """Returns the first choice of each event."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    choices = []
    async for event in remote.events("/v1/completions", body | {"logprobs": 0, "return_token_ids": True}):
        on_event()
        choices += event["choices"][:1]
    return choices


def kill(model: Model, args: argparse.Namespace) -> None:
    prompt = oracle.prompt(100)
    with serving(model, args.device, dtype="float32", experts=args.experts) as remote:
        victims = [remote.status()["shards"][-1]["pid"]]

        def kill_once() -> None:
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)
                print("The last shard's worker was killed.", file=sys.stderr)

        choices = asyncio.run(stream(remote, prompt, TOKENS, kill_once))
        status = remote.status()
    pauses = [incident["pause_s"] for incident in status["incidents"] if incident["pause_s"]]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    found = [logprob for choice in choices if choice["logprobs"] for logprob in choice["logprobs"]["token_logprobs"]]
    true = oracle.forward(oracle.load(model.folder), prompt + tokens[:-1])[0][len(prompt) - 1 :]
    chosen = true[np.arange(len(tokens)), tokens]
    is_equal = (np.abs(found - chosen) < TOLERANCE) & (true.max(1) - chosen < TOLERANCE)

    print_header("weights", "tokens", "equal to transformers", "pause, s", "layers with experts on the host")
    on_host = sum(len(shard["host_expert_layers"]) for shard in status["shards"])
    print_row(model.weights, len(tokens), is_equal.sum(), f"{max(pauses):.1f}" if pauses else "", on_host)
    if not pauses:
        raise SystemExit("The answer had ended before the kill, so no recovery was tested.")
    if is_equal.sum() < LEAST_EQUAL * TOKENS:
        raise SystemExit("The answer differs from transformers'.")


def measure(remote: Remote, streams: int, count: int) -> float:
    """Decoded tokens/s."""
    prompts = [oracle.prompt(8, seed) for seed in range(streams)]
    target = Target(remote.url)
    return decode_rate(target.run(prompts, 8), target.run(prompts, 8 + count))


def ahead(model: Model, args: argparse.Namespace) -> None:
    print_header("weights", "async_scheduling", "streams", "tokens/s", "ratio")
    without: dict[int, float] = {}
    for is_on in (False, True):
        with serving(model, args.device, dtype="bfloat16", async_scheduling=is_on) as remote:
            for streams in (1, 16):
                _, *rates = (measure(remote, streams, 16 if args.small else 256) for _ in range(1 + ROUNDS))
                rate = median(rates)
                print_row(
                    model.weights, is_on, streams, f"{rate:.0f}", f"{rate / without.setdefault(streams, rate):.2f}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["kill", "ahead"])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--experts", default="0", help="the setting, for `kill`")
    parser.add_argument("--small", action="store_true", help="serve a tiny model, for a rehearsal")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"kill": kill, "ahead": ahead}[args.what](find_model(Path(scratch), args.small), args)


if __name__ == "__main__":
    main()
