"""The actor that holds a shard. Steps run one at a time on one thread; pings are answered on another."""

import gc
import logging
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import ray

from shards.errors import SetupError, StaleStep
from shards.fence import Fence
from shards.hardware import claim, keep_freed_memory
from shards.messages import Output, Pulse, ShardInfo, Step, Weights
from shards.options import ShardOptions
from shards.relay import Relay

STALL_TIMEOUTS, STALL_STEPS = 6, 10  # a layer may take this many hang timeouts, or this many of the longest step


def _relayed(method: Callable) -> Any:
    """Runs on the thread that computes, between two steps."""

    @wraps(method)
    def call(self: "Worker", *args: Any) -> Any:
        return self.relay.call(method, self, *args)

    return call


class Worker:
    def __init__(self, options: ShardOptions, gpus: str, recipe: str) -> None:
        assert options.layers
        self.options, self.gpus = options, gpus
        node_id = ray.get_runtime_context().get_node_id()
        self.pulse = Pulse(options.name, options.layers, node_id, os.getpid(), False, False, False, "", recipe, 0, 0.0)
        self.shard: Any = None
        self.fence = Fence()
        self.longest_step = self.free_at = 0.0
        self.relay = Relay(self._step)

    @_relayed
    def load(self) -> None:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("lapstrake").setLevel(logging.INFO)
        threads, hardware = claim(self.options, self.gpus)
        gc.disable()  # the imports make millions of objects, and all of them stay
        shard = self.open(replace(self.options, threads=threads))
        gc.freeze()
        gc.enable()
        keep_freed_memory()
        shard.info = replace(shard.info, hardware=hardware, address=self.relay.links.address)
        self.shard = shard

    def open(self, options: ShardOptions) -> Any:
        from shards.shard import Shard  # torch reads the thread and GPU settings when it is imported

        return Shard(options)

    @ray.method(concurrency_group="control")
    def ping(self, **news: Any) -> Pulse:
        """`news` are fields of the pulse that the router or the replica knows better."""
        self.pulse = self.pulse._replace(**news)
        since = self.shard and self.shard.runner.progress_at
        limit = max(STALL_TIMEOUTS * self.options.hang_timeout_s, STALL_STEPS * self.longest_step)
        stalled = bool(since and time.monotonic() - since > limit)
        return self.pulse._replace(loaded=self.shard is not None, stalled=stalled, epoch=self.fence.epoch)

    @_relayed
    def attach(self, epoch: str) -> ShardInfo:
        """From now on only this router's steps run. It owns the whole cache, so nothing stays orphaned."""
        if epoch != self.fence.epoch:
            self.fence = Fence(epoch)
        self.shard.runner.seats.clear()
        return self.shard.info

    def step(self, step: bytes, previous: bytes | None = None, *after: bytes) -> bytes:
        """Messages are pickled here, since Ray passes bytes much faster. `after` only makes it wait for those steps."""
        return self.relay.call(self._step, step, previous)

    def _step(self, step: bytes, previous: bytes | None) -> bytes:
        return pickle.dumps(self.run(pickle.loads(step), pickle.loads(previous) if previous else None), -1)

    def run(self, step: Step, previous: Output | None) -> Output:
        began = time.time()
        self.fence.admit(step)
        if self.shard.info.weights.loaded_at < 0:
            raise StaleStep("The shard's weights are a mix of two versions")
        try:
            output = self.shard.runner.step(step, previous)
        except RuntimeError as error:
            if "out of memory" in str(error) or "can't allocate memory" in str(error):
                raise MemoryError(f"The shard {self.options.name} is out of memory") from None
            if "CUDA error" in str(error):  # the context is lost: the replica starts a new worker
                logging.getLogger("lapstrake").exception("The GPU of %s failed", self.options.name)
                os._exit(1)
            raise
        ready_at = max(previous.ready_at if previous else step.sent_at, self.free_at)
        output.hops[-1] = output.hops[-1]._replace(transfer_seconds=max(0.0, began - ready_at))
        self.free_at = time.time()
        self.longest_step = max(self.longest_step, self.free_at - began)
        return output._replace(ready_at=self.free_at)

    @_relayed
    def check_weights(self, weights: Weights) -> None:
        self.shard.check_weights(_nearest(weights))

    @_relayed
    def hold_weights(self, weights: Weights) -> ShardInfo:
        """Loads them unless only their name or notes have changed."""
        shard = self.shard
        if weights.loaded_at != shard.info.weights.loaded_at:
            shard.check_weights(_nearest(weights))
            shard.info = replace(shard.info, weights=Weights(serial=-1, loaded_at=-1))
            shard.load_weights(_nearest(weights))
        shard.info = replace(shard.info, weights=weights)
        return shard.info


def _nearest(weights: Weights) -> Weights:
    """The archive cannot have been overwritten, but this machine may not see it."""
    if weights.archive and os.path.isdir(weights.archive):
        return weights._replace(folder=weights.archive)
    if weights.folder and not os.path.isdir(weights.folder):
        raise SetupError(
            f"The folder {weights.folder!r} of weight version {weights.version!r} is not on this shard's machine: "
            "share it, or set `weights_archive` to a folder that all machines see."
        )
    return weights
