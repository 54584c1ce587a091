"""`speculation: mtp` against none, on a small model and head that are trained for the purpose.

    python -m benchmarks.speculation FOLDER

The real scheduler and one shard run in this process, without prompt lookup, so the gain holds nothing of the trips that
drafts save. On the CPU they have one thread, and its CPU time counts.
"""

import argparse
import gc
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import draft_model
from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.request import Request
from shards.protocol.messages import Sampling
from shards.protocol.options import ShardOptions
from shards.runtime.shard import Shard
from tests.driver import Driver

PROMPT_TOKENS = 32


class Work(NamedTuple):
    streams: int
    temperature: float
    new_tokens: int = draft_model.WINDOW - PROMPT_TOKENS


WORKS = [Work(1, 0), Work(1, 0.7), Work(16, 0.7, new_tokens=48)]


class NoLookup(NgramDrafter):
    def propose(self, most: int) -> list[int]:
        return []

    def is_promising(self) -> bool:
        return False


def prompt(number: int) -> list[int]:
    first = number * 97 % (draft_model.HELD_OUT - PROMPT_TOKENS)
    return list(draft_model.TEXT[-draft_model.HELD_OUT :][first : first + PROMPT_TOKENS])


class Engine:
    def __init__(self, folder: Path, device: str, drafts: bool) -> None:
        shard = Shard(ShardOptions(str(folder), device=device, draft_head=drafts, threads=1, cache_gib=0.1))
        self.clock = time.thread_time if device == "cpu" else time.perf_counter
        self.drafts = drafts
        self.requests: list[Request] = []
        self.driver = Driver(draft_model.LAYERS, shard.model.config.num_experts, caching=False)
        self.driver.scheduler.clock = self.clock
        self.driver.join_shard(shard)

    def start(self, numbers: range, work: Work) -> None:
        samplings = {number: Sampling(work.temperature, seed=number) for number in numbers}
        self.requests = [Request(prompt(number), each, work.new_tokens) for number, each in samplings.items()]
        for request in self.requests if self.drafts else ():
            request.drafter = NoLookup(request.tokens)
        self.driver.add(self.requests)

    def made(self) -> int:
        return sum(len(request.output_tokens) for request in self.requests)

    def advance(self) -> float:
        """Runs until there are new tokens, and returns the seconds."""
        made = self.made()
        began = self.clock()
        self.driver.run(until=lambda: self.made() > made)
        return self.clock() - began

    def counts(self) -> np.ndarray:
        """Tokens drafted and accepted so far."""
        return np.array([self.driver.count(f"spec_decode_num_{each}_tokens") for each in ("draft", "accepted")])


def compare(engines: dict[str, Engine], work: Work, rounds: int) -> None:
    """Totals, prompts included, since a median would hide the rare probes of a useless head.

    The engines take turns step by step, so that other work on the machine slows them alike.
    """
    before = {who: engine.counts() for who, engine in engines.items()}
    seconds = dict.fromkeys(engines, 0.0)
    equal = dict.fromkeys(engines, 0)
    for round in range(rounds):
        for engine in engines.values():
            engine.start(range(round * work.streams, (round + 1) * work.streams), work)
        while engines[who := min(engines, key=lambda who: engines[who].made())].made() < work.streams * work.new_tokens:
            seconds[who] += engines[who].advance()
        for who, engine in engines.items():
            pairs = zip(engine.requests, engines["none"].requests)
            equal[who] += sum(one.tokens == other.tokens for one, other in pairs)
    made = rounds * work.streams * work.new_tokens
    print(f"streams: {work.streams}, temperature: {work.temperature:g}")
    for who, engine in engines.items():
        drafted, accepted = engine.counts() - before[who]
        print(
            f"  {who:<14}{made / seconds[who]:7.1f} tokens/s  {seconds['none'] / seconds[who]:.3f}x"
            f"  {accepted:.0f} of {drafted:.0f} drafts accepted  {made / (made - accepted):.2f} tokens a round"
            f"  {equal[who]} of {rounds * work.streams} answers equal",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="keeps the trained weights")
    parser.add_argument("--train-seconds", type=float, default=70, help="of CPU time")
    parser.add_argument("--widen", type=int, default=8, help="pads the model to so many times its width")
    parser.add_argument("--rounds", type=int, default=5, help="answers of one stream")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    trained, useless = (draft_model.write(args.folder, args.train_seconds, args.widen, each) for each in (False, True))
    engines = {
        "none": Engine(trained, args.device, drafts=False),
        "trained head": Engine(trained, args.device, drafts=True),
        "useless head": Engine(useless, args.device, drafts=True),
    }
    gc.freeze()  # or a full collection, which takes many steps' time, would count against one engine
    for work in WORKS:
        compare(engines, work, rounds=max(1, args.rounds // work.streams))


if __name__ == "__main__":
    main()
