"""Workers for benchmarks that take the network or the arithmetic out, or put delay in."""

import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from shards.actor.worker import Worker
from shards.protocol.messages import HopReport, Output, ShardInfo, Step, Token
from shards.protocol.options import ShardOptions


class Distant(Worker):
    """Waits before each step for as long as a file says, as if its input had come over a slow link."""

    delay_file: Path

    def run(self, step: Step, previous: Output | None) -> Output:
        time.sleep(float(self.delay_file.read_text()))
        return super().run(step, previous)


class Slowed(Worker):
    """After each step it sleeps, until the step has taken `factors` times as long: the first hop's, and the others'."""

    factors: tuple[int, int]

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

    def open(self, options: ShardOptions) -> Any:
        assert options.layers
        info = ShardInfo(
            options.name, options.layers, "cpu", "bfloat16", "idle", 0, 0, 1 << 19, 0, options.max_num_seqs,
            options.max_step_tokens, 1 << 17, True, {}, {},
        )  # fmt: skip
        return SimpleNamespace(info=info, runner=SimpleNamespace(step=self._pass_on, sequences={}, progress_at=None))

    def _pass_on(self, step: Step, previous: Output | None) -> Output:
        tokens = sum(len(chunk.tokens) for chunk in step.chunks)
        rows = np.broadcast_to(np.arange(8, dtype=np.uint8), (tokens, len(step.span.layers), 8)).copy()
        hops = [*(previous.hops if previous else []), HopReport(step.span, rows, 0.0, 0.0, 0)]
        if step.span.last < 23:
            return Output(np.zeros((tokens, 1024), np.float32), hops, [], [])
        sampled = [[Token(1000 + chunk.position % 1000)] * chunk.num_samples for chunk in step.chunks]
        return Output(None, hops, sampled, [[] for _ in sampled])
