"""All that the HTTP layer may ask of scheduling and of the cluster."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.cluster.gauges import Gauges
from router.cluster.membership import Membership
from router.cluster.status import Status
from router.cluster.step_loop import StepLoop
from router.cluster.weight_updates import Updater
from router.cluster.workers import Directory, Transport
from router.errors import RequestError
from router.frontend.outputs import RequestStream
from router.model_info import ModelInfo
from router.scheduling.admission import Admission
from router.scheduling.metrics import Metrics
from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.request import Request
from router.scheduling.scheduler import Scheduler
from router.tasks import Tasks
from shards.protocol.messages import Weights


@dataclass(frozen=True)
class EngineOptions:
    """The settings of the same names."""

    settings_digest: str
    enable_prefix_caching: bool
    move_hand_overs: bool
    speculation: bool
    max_queued_requests: int
    recovery_timeout_s: float
    hang_timeout_s: float
    max_expert_series: int
    weight_folders: Sequence[str]
    weights_archive: str | None


class Engine:
    """It belongs to the event loop on which it is built."""

    def __init__(
        self,
        model: ModelInfo,
        options: EngineOptions,
        directory: Directory,
        transport: Transport,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self.metrics = Metrics(model.name, model.num_layers, model.num_experts)
        self._speculation = options.speculation
        self._transport = transport
        self._tasks = Tasks()
        self._admission = Admission(model.num_layers, options.enable_prefix_caching, options.move_hand_overs)
        self._scheduler = Scheduler(
            self._admission,
            self.metrics,
            max_queued=options.max_queued_requests,
            recovery_timeout=options.recovery_timeout_s,
            clock=self.clock,
        )
        self._steps = StepLoop(self._scheduler, transport, self._tasks, options.hang_timeout_s)
        self._membership = Membership(self._steps, directory, options.settings_digest, model.max_model_len)
        self._updater = Updater(self._membership, options.weight_folders, options.weights_archive)
        self.status = Status(self._membership)
        self.metrics.registry.register(Gauges(self._membership, options.max_expert_series))

    @property
    def failure(self) -> BaseException | None:
        """A fault of the router itself, after which it must be replaced."""
        return self._tasks.failure

    def close(self) -> None:
        self._transport.close()
        self._tasks.cancel()

    # Requests

    @property
    def requests(self) -> list[Request]:
        """Those that run or wait."""
        return self._scheduler.requests

    def add(self, streams: Sequence[RequestStream]) -> None:
        """Takes all the requests of one call, or none. Each reports its tokens through its stream's `notify`."""
        if self._speculation:
            for stream in streams:
                stream.request.drafter = NgramDrafter(stream.request.tokens)
        self._steps.outputs.add(streams)
        self._steps.wake()

    def abort(self, requests: list[Request]) -> None:
        self._steps.abort(requests)

    def require_room(self, num_requests: int) -> None:
        """Raises 429 where the queue would not take them."""
        self._scheduler.require_room(num_requests)

    def require_route(self) -> None:
        """Raises 503 where no route runs all layers."""
        if obstacle := self._admission.obstacle():
            raise RequestError(f"{obstacle}.", status=503)

    def capacity(self) -> int:
        """The most tokens of one request that a route can hold, once lost shards are back; 0 while there is none."""
        return self._scheduler.capacity()

    # A trainer's controls. Each runs to its end even if the client leaves.

    @property
    def weights(self) -> Weights:
        return self._membership.weights

    def flush_cache(self) -> None:
        self._admission.flush()

    async def pause(self, mode: str) -> None:
        await self._tasks.shielded(self._updater.pause(mode))

    async def resume(self) -> None:
        await self._tasks.shielded(self._updater.resume())

    async def update_weights(self, path: str, version: str | None, *, abort: bool, keep_pause: bool) -> int:
        """Returns how many requests waited through it."""
        return await self._tasks.shielded(self._updater.update(path, version, abort, keep_pause))

    async def rename_weights(self, version: str) -> None:
        await self._tasks.shielded(self._updater.rename(version))
