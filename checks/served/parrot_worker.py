"""The parrot's worker. It has a module of its own, so that its process loads no torch."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from shards.actor.worker import Worker
from shards.protocol.messages import HopReport, Output, Token
from tests.toy import ToyShard

LAYERS, EXPERTS, TOP_K = 61, 384, 2
STEP_SECONDS = 0.15  # so that a long answer outlasts any check


class ParrotWorker(Worker):
    """It does not load while the model's folder holds a file named "gate"."""

    def open(self, options):
        logging.getLogger("lapstrake").info("%s: waiting for <b>the gate</b>", options.name)
        while (Path(options.model) / "gate").exists():
            time.sleep(0.05)
        info = ToyShard(options.layers, blocks=1024, step_tokens=options.max_step_tokens, name=options.name).info
        runner = SimpleNamespace(step=say_token_zero, sequences={}, progress_at=None)
        info = replace(info, model_identity={"precision": "float32"}, lost_kernels=options.layers.first == 0)
        return SimpleNamespace(info=info, runner=runner)


def say_token_zero(step, previous):
    time.sleep(STEP_SECONDS)
    tokens = np.array([token for chunk in step.chunks for token in chunk.tokens])
    layers = np.array(step.span.layers)
    experts = (tokens[:, None, None] + 5 * layers[:, None] + 7 * np.arange(TOP_K)) % EXPERTS
    report = HopReport(step.span, experts.astype(np.uint16), STEP_SECONDS, 0.0, 0)
    sampled = [[Token(0)] * chunk.num_samples for chunk in step.chunks]
    return Output(None, [*(previous.hops if previous else []), report], sampled, [[] for _ in sampled])
