"""The router's engine: scheduling and the cluster, as front ends use them.

It holds nothing that cannot be rebuilt. Front ends own the requests, and both they and the workers know the weights'
version and whether generation is paused.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from router.cluster.front_ends import FrontEnds
from router.cluster.gauges import Gauges
from router.cluster.key_usage import KeyUsage
from router.cluster.membership import Membership
from router.cluster.status import Status
from router.cluster.step_loop import StepLoop
from router.cluster.weight_transfers import WeightTransfers
from router.cluster.weight_updates import Updater
from router.cluster.workers import Directory, Transport
from router.errors import RequestError
from router.json_types import Json
from router.limits import Limits, Overrides
from router.link.links import Link
from router.link.messages import Hello, PackedRequest, Process, State, Submit
from router.link.packing import TokenLists, pack, unpack
from router.model_info import ModelInfo
from router.scheduling.admission import Admission
from router.scheduling.lookahead import Mode
from router.scheduling.metrics import Metrics
from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.scheduler import Scheduler
from router.sessions.table import RequestTable, Session
from router.tasks import Tasks
from shards.protocol.trainers import Bucket, Group

SHARED_CORES_STREAM_INTERVAL = 0.1


@dataclass(frozen=True)
class EngineOptions:
    """The settings of the same names."""

    settings_digest: str
    enable_prefix_caching: bool
    move_hand_overs: bool
    speculation: bool
    weight_folders: Sequence[str]
    weights_archive: str | None
    limits: Limits
    async_scheduling: Mode = "auto"
    stream_interval_s: float | None = None


class Engine:
    """It belongs to the event loop on which it is built."""

    def __init__(
        self,
        model: ModelInfo,
        options: EngineOptions,
        directory: Directory,
        transport: Transport,
        process: Process,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.metrics = Metrics(model.name, model.num_layers, model.num_experts)
        self._options = options
        self._process = process
        self._transport = transport
        self._token_lists = TokenLists(model.vocab_size)
        self._tasks = Tasks(on_failure=self.close)
        self._admission = Admission(model.num_layers, options.enable_prefix_caching, options.move_hand_overs)
        self._scheduler = Scheduler(
            self._admission, self.metrics, clock=clock, async_scheduling=options.async_scheduling
        )
        self.table = RequestTable(self._scheduler)
        self.incidents = self._scheduler.journal.incidents
        self.key_usage = KeyUsage(model.name, self.table.quotas)
        self._front_ends = FrontEnds(self, self.table, self._tasks, clock)
        self._steps = StepLoop(self._scheduler, transport, self._front_ends, self._tasks)
        self._membership = Membership(self._steps, directory, options.settings_digest, model.max_model_len)
        self._updater = Updater(self._membership, options.weight_folders, options.weights_archive)
        self._transfers = WeightTransfers(self._membership, self._updater)
        self._tasks.spawn(self._transfers.tend())
        self.status = Status(self._membership)
        self._gauges = Gauges(self._membership, options.limits.max_expert_series)
        self.metrics.registry.register(self._gauges)
        self.metrics.registry.register(self.key_usage)
        self.metrics.config_errors.set_function(lambda: len(self._config_errors()))
        self._overrides = {"api": Overrides(), "router": Overrides()}  # by deployment; the later wins
        self._apply_limits()

    # For the router's actor

    @property
    def failure(self) -> BaseException | None:
        """A fault of the router itself, or its loss of the shards to another. It has then closed its links."""
        return self._tasks.failure

    @property
    def epoch(self) -> str:
        """Empty until it has the shards."""
        return self._steps.epoch

    def succeed(self, epoch: str) -> None:
        """The router of that epoch is dead, so its lease on the shards need not run out first."""
        self._membership.dead_epochs.add(epoch)

    def accept(self, link: Link) -> None:
        self._front_ends.accept(link)

    def close(self) -> None:
        self._front_ends.close()
        self._tasks.cancel()
        self._transport.close()

    def configure(self, deployment: str, overrides: Overrides) -> None:
        self._overrides[deployment] = overrides
        self._apply_limits()

    def _apply_limits(self) -> None:
        changed = {name: value for each in self._overrides.values() for name, value in each.values.items()}
        self._limits = limits = replace(self._options.limits, **changed)
        self._scheduler.max_queued = limits.max_queued_requests
        self._scheduler.recovery_timeout = limits.recovery_timeout_s
        self.table.parking.timeout = limits.resume_timeout_s
        self._steps.hang_timeout = limits.hang_timeout_s
        self._gauges.max_expert_series = limits.max_expert_series
        self._membership.workers_hang_timeout = changed.get("hang_timeout_s")
        self._front_ends.refresh_state()

    def _config_errors(self) -> list[str]:
        return [each.error for each in self._overrides.values() if each.error] + self._front_ends.keys_errors()

    # For the links

    def wake(self) -> None:
        self._steps.wake()

    def stream_interval(self) -> float:
        """A write to a stream costs a front end and the proxy milliseconds, which CPU shards beside them lose."""
        if self._options.stream_interval_s is not None:
            return self._options.stream_interval_s
        shares_cores = any(shard.address and shard.info.uses_cores for shard in self._admission.shards)
        return SHARED_CORES_STREAM_INTERVAL if shares_cores else 0.0

    def state(self) -> State:
        return State(
            limits=self._limits,
            weights=self._membership.weights,
            pause=self._membership.pause,
            capacity=self._scheduler.capacity(),
            is_full=not self._scheduler.has_room(1),
            incidents=self.incidents.recent,
        )

    def greet(self, hello: Hello) -> None:
        self._membership.learn_weights(hello.weights)
        self._membership.learn_pause(hello.pause)
        self.incidents.merge(hello.incidents)

    def submit(self, session: Session, submit: Submit) -> None:
        now = self._scheduler.clock()
        requests = unpack(submit.requests, self._token_lists, now)
        for request in requests.values():
            if request.finish:
                continue
            if self._options.speculation:
                request.drafter = NgramDrafter(request.tokens)
            # Its cache will follow the routing of other weights.
            is_outdated = request.loaded_at != self._membership.weights.loaded_at
            request.skip_prefix_cache = is_outdated and request.routed_experts.length > 0
            request.token_at = now - (submit.interrupted_for or 0.0)
            if submit.interrupted_for is not None and request.output_tokens:
                request.restarts += 1
                request.interrupted_at = request.token_at
                self.metrics.recoveries.inc()
        self.table.add(session, requests, submit.resume_key, submit.is_new, submit.quota)

    # What a front end may ask. Each is safe to ask again, as it is when a router dies before it has answered.

    async def require_route(self) -> None:
        if obstacle := self._admission.obstacle():
            raise RequestError(f"{obstacle}.", status=503)

    async def next_route(self) -> list[Json]:
        await self.require_route()
        return self.status.next_route()

    async def shards(self) -> list[Json]:
        return self.status.shards()

    async def load(self) -> tuple[int, int]:
        return self.status.num_running, self.status.num_waiting

    async def overview(self) -> Json:
        return self.status.overview() | {
            "router": self._process._asdict(),
            "front_ends": self._front_ends.describe(),
            "limits": asdict(self._limits),
            "config_errors": self._config_errors(),
        }

    async def metrics_text(self) -> bytes:
        return await asyncio.to_thread(self.metrics.snapshot().text)

    async def claim(self, resume_key: str) -> list[PackedRequest] | None:
        """A resumable call as it stands. None where it may have died with an earlier router."""
        if requests := self.table.claim(resume_key):
            return pack(dict(enumerate(requests)), self._scheduler.clock())
        if self.table.parking.is_young:
            return None
        timeout = self._limits.resume_timeout_s
        raise RequestError(
            f"The stream is no longer kept (`resume_timeout_s` is {timeout:g}): start again without Last-Event-ID.",
            status=410,
        )

    async def abort(self, request_id: str | None) -> None:
        """Those with this id, or all."""
        await self._membership.settled()
        self.table.abort(request_id)

    async def flush_cache(self) -> None:
        self._admission.flush()

    async def pause(self, mode: str) -> None:
        await self._membership.settled()
        await self._transfers.start_over()
        await self._updater.pause(mode)
        if mode == "abort":
            self.table.abort(None)

    async def resume(self, call_id: str = "") -> None:
        """It first commits what a trainer has broadcast. If that is refused, the old weights go on."""
        await self._membership.settled()
        try:
            await self._transfers.end_pause(call_id)
        except RequestError as error:
            if error.status != 503:
                await self._updater.resume()
            raise
        await self._updater.resume()

    async def update_weights(self, path: str, version: str | None, abort: bool, keep_pause: bool) -> int:
        """Returns how many requests waited through it."""
        await self._membership.settled()
        num_waited = await self._updater.update(path, version, abort, keep_pause)
        if abort:
            self.table.parking.abort(None)
        return num_waited

    async def rename_weights(self, version: str) -> None:
        await self._membership.settled()
        if not await self._transfers.rename(version):
            await self._updater.rename(version)

    async def join_group(self, call_id: str, group: Group) -> None:
        await self._membership.settled()
        await self._transfers.join(call_id, group)

    async def leave_group(self, name: str) -> None:
        await self._membership.settled()
        await self._transfers.leave(name)

    async def begin_update(self) -> None:
        await self._membership.settled()
        await self._transfers.begin()

    async def receive_bucket(self, call_id: str, bucket: Bucket, version: str | None, may_commit: bool) -> None:
        await self._membership.settled()
        await self._transfers.receive(call_id, bucket, version, may_commit)

    async def commit_update(self, call_id: str) -> None:
        await self._membership.settled()
        await self._transfers.commit(call_id)
