"""Workers for end-to-end tests. Importing this module loads no torch.

A real worker spends many seconds on importing torch and transformers. Questions about Ray need neither, and use `Toy`.
"""

import json
import os
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import shards.actor.worker
from shards.actor.worker import Worker
from shards.protocol.errors import SetupError
from shards.protocol.messages import BLOCK, NOT_FINITE, Token, Weights
from tests import toy

KILLS, RAISES, SLOW, HUNGRY, OVERFLOWS = range(259, 264)  # as a prompt's first token, each sets off a fault in `Toy`
TOY_CONTEXT = 1 << 17
ENDLESS = 100_000  # tokens: at `STEP_SECONDS` each, more than any test has time for
STEP_SECONDS = 0.02


@contextmanager
def held_at(folder, position):
    """Inside this block, the workers that serve `folder` compute no chunk that starts at `position` or later.

    It yields a function that moves the hold to another position.
    """
    hold = Path(folder) / "hold"

    def move(position):
        draft = hold.with_suffix(".draft")  # so that no worker reads it half written
        draft.write_text(str(position))
        draft.replace(hold)

    move(position)
    try:
        yield move
    finally:
        hold.unlink()


class Holding(Worker):
    """Obeys `held_at`, so that a test can act in the middle of a request without racing it.

    A model on the hub has no folder of its own: name one in the node's `HOLD_FOLDER`.
    """

    def open(self, options):
        shard = self.open_shard(options)
        step = shard.runner.step

        def held_step(message, previous):
            while self._is_held(message):
                time.sleep(0.02)
            return step(message, previous)

        shard.runner.step = held_step
        return shard

    def open_shard(self, options):
        return super().open(options)

    def _is_held(self, message):
        try:
            position = int(Path(os.environ.get("HOLD_FOLDER", self.options.model), "hold").read_text())
        except FileNotFoundError:
            return False
        return any(chunk.position >= position for chunk in message.chunks)


class Fragile(Holding):
    """A real worker. The last shard fails halfway through loading weights whose version says so."""

    def open_shard(self, options):
        shard = super().open_shard(options)
        load = shard.load_weights

        def fragile(weights):
            before = shard.info
            info = load(weights)
            if weights.version == "breaks" and options.layers.first > 0:
                shard.info = before
                raise OSError("the disk failed")
            return info

        shard.load_weights = fragile
        return shard


class ToyRuntime:
    """Stands in for `Shard`, with the model of tests/toy.py.

    Its weights are one number, in the folder's toy.json. That is each layer's digest, and minus each token's logprob.
    """

    def __init__(self, options):
        self.options = options
        self.model = toy.ToyShard(
            options.layers,
            blocks=TOY_CONTEXT // BLOCK,
            seq_slots=options.max_num_seqs,
            step_tokens=options.max_step_tokens,
            name=options.name,
        )
        self.info = replace(
            self.model.info, max_model_len=TOY_CONTEXT, model_identity={"precision": options.dtype}, step_overhead=16
        )
        self.runner = SimpleNamespace(step=self.step, sequences={}, progress_at=None)
        self.top_logprobs = {}  # by sequence slot
        self.load_weights(Weights())

    def check_weights(self, weights):
        try:
            return json.loads((Path(weights.folder or self.options.model) / "toy.json").read_text())
        except OSError as error:
            raise SetupError(str(error)) from None

    def load_weights(self, weights):
        self.number = self.check_weights(weights)
        digests = dict.fromkeys(self.options.layers.layers, str(self.number))
        self.info = replace(self.info, weights=weights, digests=digests)
        return self.info

    def step(self, message, previous):
        time.sleep(STEP_SECONDS)
        marks = [chunk.tokens[0] if chunk.position == 0 else None for chunk in message.chunks]
        if message.span.first == 0:
            self._set_off_faults(marks, sum(len(chunk.tokens) for chunk in message.chunks))
        output = self.model(message, previous)
        output.hops[-1] = output.hops[-1]._replace(sent_bytes=8 * len(output.hidden))
        for chunk, mark, tokens in zip(message.chunks, marks, output.sampled):
            if chunk.init:
                self.top_logprobs[chunk.seq_slot] = chunk.init.sampling.logprobs or 0
            top = tuple((other, -9.0) for other in range(self.top_logprobs[chunk.seq_slot]))
            tokens[:] = [Token(NOT_FINITE if mark == OVERFLOWS else token.id, -self.number, top) for token in tokens]
        return output

    def _set_off_faults(self, marks, num_tokens):
        if KILLS in marks:
            os._exit(1)
        if RAISES in marks:
            raise ValueError("a fault")
        if HUNGRY in marks and num_tokens > 4:
            raise RuntimeError("CUDA out of memory")
        if SLOW in marks:
            time.sleep(1.5 * self.options.hang_timeout_s)


class Toy(Holding):
    """The real actor around the toy model. It counts the steps that came as Ray calls."""

    calls = 0

    def open_shard(self, options):
        return ToyRuntime(options)

    def run_called(self, *messages, leads):
        self.calls += 1
        return super().run_called(*messages, leads)

    def count(self):
        return self.calls


class Wedged(Toy):
    """The shard named "wedged" hangs once in a weight update, and its next worker hangs once as it starts."""

    def open_shard(self, options):
        shards.actor.worker.LOAD_TIMEOUTS = 2
        in_update = Path(options.model).with_name("hung-in-update")
        at_start = Path(options.model).with_name("hung-at-start")
        if options.name == "wedged" and in_update.exists():
            _hang_once(at_start)
        shard = super().open_shard(options)
        if options.name == "wedged":
            load = shard.load_weights
            shard.load_weights = lambda weights: _hang_once(in_update) or load(weights)
        return shard


def _hang_once(mark):
    if not mark.exists():
        mark.touch()
        threading.Event().wait()
