"""Real workers with a fault added, which a token in a request sets off."""

import os
import threading
import time
from pathlib import Path

import shards.actor.worker
from shards.actor.worker import Worker

KILLS, RAISES, SLOW, HUNGRY, OVERFLOWS = range(259, 264)  # ids that no test prompt holds otherwise


class Faulty(Worker):
    """Its steps also take a while, so that a test can act in the middle of a request."""

    def open(self, options):
        shard = super().open(options)
        run = shard.runner.backend.run

        def faulty(layers, hidden, batch, experts, progress):
            time.sleep(0.005)
            if KILLS in self.marks:
                os._exit(1)
            if RAISES in self.marks:
                raise ValueError("a fault")
            if HUNGRY in self.marks and len(hidden) > 4:
                raise RuntimeError("CUDA out of memory")
            for mark, row in zip(self.marks, batch.starts):
                if mark == OVERFLOWS:
                    hidden[row] = float("nan")
            for _ in range(30 * (SLOW in self.marks)):
                time.sleep(0.1)
                progress()
            return run(layers, hidden, batch, experts, progress)

        shard.runner.backend.run = faulty
        return shard

    def run(self, step, previous):
        self.marks = [chunk.tokens[0] if chunk.position == step.span.first == 0 else None for chunk in step.chunks]
        return super().run(step, previous)


class Counting(Faulty):
    """Counts the steps that came as Ray calls."""

    calls = 0

    def step(self, *messages):
        self.calls += 1
        return super().step(*messages)

    def count(self):
        return self.calls


class Fragile(Worker):
    """The last shard fails halfway through loading weights whose version says so."""

    def open(self, options):
        shard = super().open(options)
        load = shard.load_weights

        def fragile(weights):
            before, info = shard.info, load(weights)
            if weights.version == "breaks" and options.layers.first > 0:
                shard.info = before
                raise OSError("the disk failed")
            return info

        shard.load_weights = fragile
        return shard


class Wedged(Worker):
    """The shard named "wedged" hangs once in a weight update, and its next worker hangs once as it starts."""

    def open(self, options):
        shards.actor.worker.LOAD_TIMEOUTS = 2
        in_update, at_start = (Path(options.model).with_name(f"hung-{when}") for when in ("in-update", "at-start"))
        if options.name == "wedged" and in_update.exists():
            _hang_once(at_start)
        shard = super().open(options)
        if options.name == "wedged":
            load = shard.load_weights
            shard.load_weights = lambda weights: _hang_once(in_update) or load(weights)
        return shard


def _hang_once(mark):
    if not mark.exists():
        mark.touch()
        threading.Event().wait()
