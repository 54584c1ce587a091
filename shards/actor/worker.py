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
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import ray

from shards.actor.compute_thread import ComputeThread
from shards.actor.latest_line import LatestLine
from shards.actor.load_watch import LoadWatch
from shards.actor.transfer.calls import TransferCalls
from shards.actor.weight_swap import WeightSwap
from shards.protocol.errors import StaleStep, StepError
from shards.protocol.feedback import feedback_of, run_filled
from shards.protocol.fence import Fence
from shards.protocol.heartbeat import Heartbeat
from shards.protocol.messages import Output, ShardInfo, Step, Weights
from shards.protocol.options import ShardOptions
from shards.protocol.transfers import BlockRun, LoadedRun, SaveJob, Scope, Snapshot
from shards.runtime.hardware import claim, collapse_into_huge_pages, keep_freed_memory

if TYPE_CHECKING:
    from shards.runtime.prefixes import PrefixTransfers
    from shards.runtime.shard import Shard

log = logging.getLogger("lapstrake")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A layer has stalled once it has taken longer than both of these:
STALL_TIMEOUTS = 6  # hang timeouts
STALL_STEPS = 10  # times the longest step so far
LOAD_TIMEOUTS = 30  # hang timeouts for which a load may make no progress: a hub can be slow to answer
LEASE_SECONDS = 3.0  # a router pings every second, so after this it counts as gone
PROBE_BYTES = 256 << 10  # Ray sends an object below 100 KiB through its owner, and not from node to node


def _on_compute_thread(
    method: Callable[Concatenate["Worker", Arguments], Result],
) -> Callable[Concatenate["Worker", Arguments], Result]:
    """Makes a method run on the compute thread, between two steps."""

    @wraps(method)
    def call(self: "Worker", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.compute_thread.call(partial(method, self, *args, **kwargs))

    return call


class Worker(TransferCalls):
    shard: "Shard"  # both are set by `load`
    weight_swap: WeightSwap

    def __init__(self, options: ShardOptions, gpus: str, settings_digest: str) -> None:
        super().__init__()
        assert options.layers
        self.options = options
        self.gpus = gpus
        node_id = ray.get_runtime_context().get_node_id()
        self.heartbeat = Heartbeat(options.name, options.layers, node_id, os.getpid(), settings_digest)
        self.is_loaded = False
        self.fence = Fence()
        self.longest_step_seconds = 0.0
        self.idle_since = 0.0  # wall clock, at the end of the last step
        self.router_seen_at = -math.inf
        self.recent_steps: deque[tuple[int, float]] = deque(maxlen=256)  # (id, when it ended)
        self.running_step: int | None = None
        self.load_watch = LoadWatch()
        self.latest_line = LatestLine()
        self.compute_thread = ComputeThread(self._run_pickled)

    @_on_compute_thread
    def load(self) -> None:
        logging.basicConfig(format="%(message)s")
        log.setLevel(logging.INFO)
        threads, hardware = claim(self.options, self.gpus)
        gc.disable()  # the imports make millions of objects, and all of them stay
        with self.load_watch.loading(), self.latest_line.following(log):
            self.weight_swap = WeightSwap(self.options.model, self.staging)
            shard = self.open(replace(self.options, threads=threads))
        gc.freeze()
        gc.enable()
        keep_freed_memory()
        if self.options.uses_cores:
            collapse_into_huge_pages()
        shard.info = replace(shard.info, hardware=hardware, address=self.compute_thread.address)
        self.shard = shard
        self.is_loaded = True

    def open(self, options: ShardOptions) -> "Shard":
        from shards.runtime.shard import Shard  # torch reads the thread and GPU settings when it is imported

        return Shard(options)

    @ray.method(concurrency_group="control")
    def ping(self, router: str | None = None, **news: Any) -> Heartbeat:
        """`router` is the calling router's epoch, or None for the replica. `news` are heartbeat fields to set."""
        now = time.monotonic()
        if router == self.fence.epoch:
            self.router_seen_at = now
        if router in (None, self.fence.epoch):
            self.heartbeat = self.heartbeat._replace(**news)
        running = self.running_step  # read first: a step enters `recent_steps` before it leaves here
        steps = [step for step, ended_at in self.recent_steps.copy() if now - ended_at < self._hang_timeout]
        if self.load_watch.is_loading:  # all steps queue behind a check of new weights, so none counts as lost
            running = 0
        if running is not None:
            steps.append(running)
        return self.heartbeat._replace(
            loaded=self.is_loaded,
            activity=self.latest_line.text,
            stalled=self._stalled(),
            epoch=self.fence.epoch,
            router_alive=bool(self.fence.epoch) and now - self.router_seen_at < LEASE_SECONDS,
            oldest_recent_step=min(steps, default=None),
        )

    @property
    def _hang_timeout(self) -> float:
        return self.heartbeat.hang_timeout_s or self.options.hang_timeout_s

    def _stalled(self) -> bool:
        timeout = self._hang_timeout
        progress_at = self.shard.runner.progress_at if self.is_loaded else None  # set while a step runs
        if progress_at:
            allowed_seconds = max(STALL_TIMEOUTS * timeout, STALL_STEPS * self.longest_step_seconds)
            return time.monotonic() - progress_at > allowed_seconds
        return self.load_watch.idle_seconds() > LOAD_TIMEOUTS * timeout

    @ray.method(concurrency_group="control")
    def send_probe(self) -> bytes:
        return bytes(PROBE_BYTES)

    @ray.method(concurrency_group="control")
    def receive_probe(self, probe: bytes) -> int:
        return len(probe)

    @_on_compute_thread
    def attach(self, epoch: str) -> ShardInfo:
        """From now on only this router's steps run. It owns the whole cache, so earlier sequences are dropped."""
        self.fence.attach(epoch)
        self.router_seen_at = time.monotonic()
        self.recent_steps.clear()
        self.shard.runner.sequences.clear()
        self.shard.info = replace(self.shard.info, attachment=self.shard.info.attachment + 1)
        return self.shard.info

    def step(self, step: bytes, previous: bytes | None = None, *after: bytes) -> bytes:
        """Takes and returns pickles, since Ray passes bytes much faster. Ray starts it once `after` are computed."""
        output, _ = self.run_called(step, previous, leads=False)
        return output

    @ray.method(num_returns=2)
    def leading_step(self, step: bytes, previous: bytes | None = None, *after: bytes) -> tuple[bytes, bytes]:
        """`step`, for a last hop. The feedback is an object of its own, and so small that Ray sends it inline."""
        return self.run_called(step, previous, leads=True)

    def run_called(self, step: bytes, previous: bytes | None, leads: bool) -> tuple[bytes, bytes]:
        return self.compute_thread.call(partial(self._run_pickled, step, previous, leads))

    def _run_pickled(self, step: bytes, previous: bytes | None, leads: bool) -> tuple[bytes, bytes]:
        output = self.run(pickle.loads(step), pickle.loads(previous) if previous else None)
        feedback = pickle.dumps(feedback_of(output), pickle.HIGHEST_PROTOCOL) if leads else b""
        return pickle.dumps(output, pickle.HIGHEST_PROTOCOL), feedback

    def run(self, step: Step, previous: Output | None) -> Output:
        began = time.time()
        self.fence.admit(step)
        if self.shard.info.weights.loaded_at < 0:
            raise StaleStep("The shard's weights are a mix of two versions")
        self.running_step = step.id
        try:
            output = run_filled(self.shard.runner.step, step, previous)
        except StaleStep:
            raise
        except Exception as error:
            raise self._failure(error, step) from None
        finally:
            self.recent_steps.append((step.id, time.monotonic()))
            self.running_step = None
        input_ready_at = max(step.sent_at, previous.ready_at if previous else 0.0)
        transfer_seconds = max(0.0, began - max(input_ready_at, self.idle_since))
        output.hops[-1] = output.hops[-1]._replace(transfer_seconds=transfer_seconds)
        self.idle_since = time.time()
        self.longest_step_seconds = max(self.longest_step_seconds, self.idle_since - began)
        return output._replace(ready_at=self.idle_since)

    def _failure(self, error: Exception, step: Step) -> StepError:
        failure = StepError.of(error, step.span)
        if not failure.out_of_memory:
            log.exception("A step failed on %s", self.options.name)
            if "CUDA error" in str(error):  # the context is lost: the replica starts a new worker
                os._exit(1)
        return failure

    @_on_compute_thread
    def check_weights(self, weights: Weights) -> None:
        with self.load_watch.loading():
            self.weight_swap.check(self.shard, weights)

    @_on_compute_thread
    def hold_weights(self, weights: Weights, if_changed: bool = False) -> ShardInfo:
        with self.load_watch.loading():
            self.weight_swap.hold(self.shard, weights, if_changed)
        return self.shard.info

    @property
    def _prefixes(self) -> "PrefixTransfers":
        assert self.shard.prefixes
        return self.shard.prefixes

    def save_blocks(self, jobs: list[SaveJob]) -> None:
        def save() -> None:
            for job in jobs:
                self._prefixes.save(job)

        self._on_cache(jobs[0].scope, save)

    @ray.method(concurrency_group="store")
    def load_blocks(self, scope: Scope, run: BlockRun) -> LoadedRun:
        """Steps go on while it waits for the store."""
        return self._prefixes.load_blocks(scope, run, partial(self._on_cache, scope))

    @ray.method(concurrency_group="store")
    def load_snapshot(self, scope: Scope, snapshot: Snapshot) -> bool:
        return self._prefixes.load_snapshot(scope, snapshot, partial(self._on_cache, scope))

    @ray.method(concurrency_group="store")
    def flush_store(self) -> None:
        self._prefixes.client.flush()

    @_on_compute_thread
    def _on_cache(self, scope: Scope, work: Callable[[], None]) -> None:
        if scope.attachment != self.shard.info.attachment:
            raise StaleStep("The cache has been handed out again since this transfer was sent")
        work()
