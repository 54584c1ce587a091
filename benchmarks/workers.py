"""Workers for benchmarks that take the network or the arithmetic out, or put delay in."""

import time
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import numpy as np

from shards.actor.worker import Worker
from shards.protocol.messages import HopReport, Output, ShardInfo, Step, Token
from shards.protocol.options import ShardOptions

if TYPE_CHECKING:
    from shards.runtime.shard import Shard


class Distant(Worker):
    """Waits before each step for as long as a file says, as if its input had come over a slow link."""

    delay_file: Path

    def run(self, step: Step, previous: Output | None) -> Output:
        time.sleep(float(self.delay_file.read_text()))
        return super().run(step, previous)


class Slowed(Worker):
    """Sleeps after each step, until the step has taken some factor times as long."""

    factors: tuple[int, int]  # for a route's first hop, and for its others

    def run(self, step: Step, previous: Output | None) -> Output:
        output = super().run(step, previous)
        factor = self.factors[previous is not None]
        layers = output.hops[-1].layer_seconds
        head = output.hops[-1].head_seconds
        time.sleep((factor - 1) * (layers + head))
        output.hops[-1] = output.hops[-1]._replace(layer_seconds=factor * layers, head_seconds=factor * head)
        return output


class Idle(Worker):
    """Computes nothing, but passes on messages of the default model's sizes."""

    def open(self, options: ShardOptions) -> "Shard":
        assert options.layers
        info = ShardInfo(
            name=options.name,
            layers=options.layers,
            device="cpu",
            dtype="bfloat16",
            backend="idle",
            weight_bytes=0,
            cache_bytes=0,
            blocks=1 << 19,
            states=0,
            seq_slots=options.max_num_seqs,
            max_step_tokens=options.max_step_tokens,
            max_model_len=1 << 17,
            model_identity={},
            digests={},
        )
        runner = SimpleNamespace(step=self._pass_on, sequences={}, progress_at=None)
        return cast("Shard", SimpleNamespace(info=info, runner=runner))

    def _pass_on(self, step: Step, previous: Output | None) -> Output:
        tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        rows = np.broadcast_to(np.arange(8, dtype=np.uint8), (tokens, len(step.span.layers), 8)).copy()
        hops = [
            *(previous.hops if previous else []),
            HopReport(span=step.span, experts=rows, layer_seconds=0.0, head_seconds=0.0, sent_bytes=0),
        ]
        if step.span.last < 23:
            return Output(hidden=np.zeros((tokens, 1024), np.float32), hops=hops, sampled=[], prompt_logprobs=[])
        sampled = [[Token(1000 + chunk.position % 1000)] * chunk.num_samples for chunk in step.chunks]
        return Output(hidden=None, hops=hops, sampled=sampled, prompt_logprobs=[[] for _ in sampled])


class Sleeping(Idle):
    """Waits as a host does for its GPU. A file says how long a step through all 24 layers takes."""

    seconds_file: Path

    def _pass_on(self, step: Step, previous: Output | None) -> Output:
        seconds = float(self.seconds_file.read_text()) * len(step.span.layers) / 24
        time.sleep(seconds)
        output = super()._pass_on(step, previous)
        output.hops[-1] = output.hops[-1]._replace(layer_seconds=seconds)
        return output
