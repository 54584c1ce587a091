"""The actor that holds a shard. Steps run one at a time on one thread; pings are answered on another."""

import gc
import logging
import math
import os
import pickle
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import ray

from shards.actor.compute_thread import ComputeThread
from shards.actor.load_watch import LoadWatch
from shards.protocol.errors import SetupError, StaleStep, StepError
from shards.protocol.fence import Fence
from shards.protocol.messages import Heartbeat, Output, ShardInfo, Step, Weights
from shards.protocol.options import ShardOptions
from shards.runtime.hardware import claim, keep_freed_memory

STALL_TIMEOUTS, STALL_STEPS = 6, 10  # a layer may take this many hang timeouts, or this many of the longest step
LOAD_TIMEOUTS = 30  # hang timeouts for which a load may make no progress: a hub can be slow to answer
LEASE_SECONDS = 3.0  # a router pings every second, so after this it counts as gone
PROBE_BYTES = 256 << 10  # Ray sends an object below 100 KiB through its owner, and not from node to node


def _on_compute_thread(method: Callable) -> Any:
    """Runs on the thread that computes, between two steps."""

    @wraps(method)
    def call(self: "Worker", *args: Any, **options: Any) -> Any:
        return self.compute_thread.call(partial(method, self, *args, **options))

    return call


class Worker:
    def __init__(self, options: ShardOptions, gpus: str, settings_digest: str) -> None:
        assert options.layers
        self.options = options
        self.gpus = gpus
        node_id = ray.get_runtime_context().get_node_id()
        self.heartbeat = Heartbeat(options.name, options.layers, node_id, os.getpid(), settings_digest)
        self.shard: Any = None
        self.fence = Fence()
        self.longest_step = self.free_at = 0.0
        self.router_seen_at = -math.inf
        self.recent_steps: deque[tuple[int, float]] = deque(maxlen=256)  # each one's id, and when it ended
        self.running_step: int | None = None
        self.load_watch = LoadWatch()
        self.loaded_files: list[tuple[str, int, int]] = []
        self.compute_thread = ComputeThread(self._step)

    @_on_compute_thread
    def load(self) -> None:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("lapstrake").setLevel(logging.INFO)
        threads, hardware = claim(self.options, self.gpus)
        gc.disable()  # the imports make millions of objects, and all of them stay
        with self.load_watch.loading():
            self.loaded_files = _files_in(self.options.model)
            shard = self.open(replace(self.options, threads=threads))
        gc.freeze()
        gc.enable()
        keep_freed_memory()
        shard.info = replace(shard.info, hardware=hardware, address=self.compute_thread.address)
        self.shard = shard

    def open(self, options: ShardOptions) -> Any:
        from shards.runtime.shard import Shard  # torch reads the thread and GPU settings when it is imported

        return Shard(options)

    @ray.method(concurrency_group="control")
    def ping(self, router: str | None = None, **news: Any) -> Heartbeat:
        """`news` are fields of the heartbeat that the replica knows better, or the router whose epoch is `router`."""
        now = time.monotonic()
        if router == self.fence.epoch:
            self.router_seen_at = now
        if router in (None, self.fence.epoch):
            self.heartbeat = self.heartbeat._replace(**news)
        running = self.running_step  # read first: a step enters `recent_steps` before it leaves here
        steps = [step for step, ended_at in self.recent_steps.copy() if now - ended_at < self.options.hang_timeout_s]
        if self.load_watch.is_loading:  # steps queue behind a check of new weights
            running = 0
        return self.heartbeat._replace(
            loaded=self.shard is not None,
            stalled=self._stalled(),
            epoch=self.fence.epoch,
            router_alive=bool(self.fence.epoch) and now - self.router_seen_at < LEASE_SECONDS,
            oldest_recent_step=min(steps if running is None else [*steps, running], default=None),
        )

    def _stalled(self) -> bool:
        timeout = self.options.hang_timeout_s
        if since := self.shard and self.shard.runner.progress_at:
            return bool(time.monotonic() - since > max(STALL_TIMEOUTS * timeout, STALL_STEPS * self.longest_step))
        return self.load_watch.idle_seconds() > LOAD_TIMEOUTS * timeout

    @ray.method(concurrency_group="control")
    def send_probe(self) -> bytes:
        return bytes(PROBE_BYTES)

    @ray.method(concurrency_group="control")
    def receive_probe(self, probe: bytes) -> int:
        return len(probe)

    @_on_compute_thread
    def attach(self, epoch: str) -> ShardInfo:
        """From now on only this router's steps run. It owns the whole cache, so nothing stays orphaned."""
        self.fence.attach(epoch)
        self.router_seen_at = time.monotonic()
        self.recent_steps.clear()
        self.shard.runner.sequences.clear()
        return self.shard.info

    def step(self, step: bytes, previous: bytes | None = None, *after: bytes) -> bytes:
        """Messages are pickled here, since Ray passes bytes much faster. `after` only makes it wait for those steps."""
        return self.compute_thread.call(partial(self._step, step, previous))

    def _step(self, step: bytes, previous: bytes | None) -> bytes:
        return pickle.dumps(self.run(pickle.loads(step), pickle.loads(previous) if previous else None), -1)

    def run(self, step: Step, previous: Output | None) -> Output:
        began = time.time()
        self.fence.admit(step)
        if self.shard.info.weights.loaded_at < 0:
            raise StaleStep("The shard's weights are a mix of two versions")
        self.running_step = step.id
        try:
            output = self.shard.runner.step(step, previous)
        except StaleStep:
            raise
        except Exception as error:
            raise self._failure(error, step) from None
        finally:
            self.recent_steps.append((step.id, time.monotonic()))
            self.running_step = None
        ready_at = max(previous.ready_at if previous else step.sent_at, self.free_at)
        output.hops[-1] = output.hops[-1]._replace(transfer_seconds=max(0.0, began - ready_at))
        self.free_at = time.time()
        self.longest_step = max(self.longest_step, self.free_at - began)
        return output._replace(ready_at=self.free_at)

    def _failure(self, error: Exception, step: Step) -> StepError:
        failure = StepError.of(error, step.span)
        if not failure.out_of_memory:
            logging.getLogger("lapstrake").exception("A step failed on %s", self.options.name)
            if "CUDA error" in str(error):  # the context is lost: the replica starts a new worker
                os._exit(1)
        return failure

    @_on_compute_thread
    def check_weights(self, weights: Weights) -> None:
        with self.load_watch.loading():
            self.shard.check_weights(_nearest(weights))

    @_on_compute_thread
    def hold_weights(self, weights: Weights, if_changed: bool = False) -> ShardInfo:
        """Loads them unless only their name or notes are new. With `if_changed`, also where their files are."""
        shard = self.shard
        is_new = weights.loaded_at != shard.info.weights.loaded_at
        with self.load_watch.loading():
            if is_new or if_changed:
                nearest = _nearest(weights)
                files = _files_in(nearest.folder or self.options.model)
                if is_new or files != self.loaded_files:
                    shard.check_weights(nearest)
                    shard.info = replace(shard.info, weights=Weights(serial=-1, loaded_at=-1))
                    shard.load_weights(nearest)
                    self.loaded_files = files
        shard.info = replace(shard.info, weights=weights)
        return shard.info


def _files_in(folder: str) -> list[tuple[str, int, int]]:
    """The name, size and time of each file of weights. Empty for a model on the hub, whose commit cannot change."""
    files = (path for path in Path(folder).glob("*.safetensors") if path.exists())
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)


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
