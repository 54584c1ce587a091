"""What the router needs of the workers and of the way to them. ray_workers.py and transport.py provide it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from router.scheduling.steps import PendingStep
from shards.protocol.heartbeat import Heartbeat
from shards.protocol.messages import Output, ShardInfo, Weights
from shards.protocol.trainers import Bucket, Group
from shards.protocol.transfers import BlockRun, LoadedRun, SaveJob, Scope, Snapshot

Outcome = Output | BaseException
Result = TypeVar("Result")
POLL_SECONDS = 0.25


class WorkerError(RuntimeError):
    """A call to a worker gave no result."""


class WorkerLost(WorkerError):
    def __init__(self) -> None:
        super().__init__("A shard was lost meanwhile: try again.")


class CallFailed(WorkerError):
    """The worker lives, and its method raised. The message is that error's."""


async def unless_lost(call: Awaitable[Result], is_lost: Callable[[], bool]) -> Result:
    """Awaits a call that has no deadline. Raises `WorkerLost` once the router has given its worker up."""
    answer = asyncio.ensure_future(call)
    try:
        while not answer.done():
            if is_lost():
                raise WorkerLost
            await asyncio.wait([answer], timeout=POLL_SECONDS)
        return answer.result()
    finally:
        answer.cancel()


class WorkerHandle(Protocol):
    """One incarnation of a worker. shards/actor/ describes the calls, which raise only `WorkerError`."""

    async def ping(self, **news: object) -> Heartbeat: ...

    async def attach(self, epoch: str) -> ShardInfo: ...

    async def check_weights(self, weights: Weights) -> None: ...

    async def hold_weights(self, weights: Weights, if_changed: bool = False) -> ShardInfo: ...

    async def join_group(self, call_id: str, group: Group) -> None: ...

    async def leave_group(self, name: str) -> None: ...

    async def receive_bucket(self, call_id: str, update: str, bucket: Bucket) -> None: ...

    async def fetch_staged(self, update: str, source: "WorkerHandle", is_complete: bool) -> None: ...

    async def seal_staged(self, update: str) -> None: ...

    async def archive_staged(self, weights: Weights) -> None: ...

    async def tidy_staged(self, weights: Weights, before: int) -> None: ...

    async def save_blocks(self, jobs: list[SaveJob]) -> None: ...

    async def load_blocks(self, scope: Scope, run: BlockRun) -> LoadedRun: ...

    async def load_snapshot(self, scope: Scope, snapshot: Snapshot) -> bool: ...

    async def probe(self, receiver: "WorkerHandle") -> None:
        """Returns once an object has passed from this worker to another, by the way that large activations take."""


class Directory(Protocol):
    async def list_workers(self) -> dict[str, WorkerHandle] | None:
        """The service's workers by name. None while that cannot be known, which is no reason to drop one."""


class Transport(Protocol):
    def send(self, step: PendingStep, epoch: str, deliver: Callable[[Outcome], None]) -> None:
        """Submits all hops of a step. `deliver` is called at most once, later, on the event loop.

        A step with a `leader` starts from that step's feedback. The leader has not been delivered yet.
        """

    def cancel(self, step: PendingStep) -> None: ...

    async def connect(self, node_id: str, address: str) -> bool:
        """Whether small steps reach the worker at this address by a local socket."""

    def close(self) -> None: ...
