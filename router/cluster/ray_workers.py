"""Workers as Ray actors, found by name."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from router.cluster.workers import CallFailed, WorkerHandle, WorkerLost
from shards.protocol.heartbeat import Heartbeat
from shards.protocol.messages import NAMESPACE, ShardInfo, Weights
from shards.protocol.trainers import Bucket, Group
from shards.protocol.transfers import BlockRun, LoadedRun, SaveJob, Scope, Snapshot


def cause_of(error: BaseException) -> BaseException:
    """Ray wraps a task's error once for each task that it passes through."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


class RayWorker:
    def __init__(self, actor: ray.actor.ActorHandle) -> None:
        self.actor = actor

    async def ping(self, **news: object) -> Heartbeat:
        return await _result(self.actor.ping.remote(**news))

    async def attach(self, epoch: str) -> ShardInfo:
        return await _result(self.actor.attach.remote(epoch))

    async def check_weights(self, weights: Weights) -> None:
        await _result(self.actor.check_weights.remote(weights))

    async def hold_weights(self, weights: Weights, if_changed: bool = False) -> ShardInfo:
        return await _result(self.actor.hold_weights.remote(weights, if_changed=if_changed))

    async def join_group(self, call_id: str, group: Group) -> None:
        await _result(self.actor.join_group.remote(call_id, group))

    async def leave_group(self, name: str) -> None:
        await _result(self.actor.leave_group.remote(name))

    async def receive_bucket(self, call_id: str, update: str, bucket: Bucket) -> None:
        await _result(self.actor.receive_bucket.remote(call_id, update, bucket))

    async def fetch_staged(self, update: str, source: WorkerHandle, is_complete: bool) -> None:
        assert isinstance(source, RayWorker)
        await _result(self.actor.fetch_staged.remote(update, source.actor, is_complete))

    async def seal_staged(self, update: str) -> None:
        await _result(self.actor.seal_staged.remote(update))

    async def archive_staged(self, weights: Weights) -> None:
        await _result(self.actor.archive_staged.remote(weights))

    async def tidy_staged(self, weights: Weights, before: int) -> None:
        await _result(self.actor.tidy_staged.remote(weights, before))

    async def save_blocks(self, jobs: list[SaveJob]) -> None:
        await _result(self.actor.save_blocks.remote(jobs))

    async def load_blocks(self, scope: Scope, run: BlockRun) -> LoadedRun:
        return await _result(self.actor.load_blocks.remote(scope, run))

    async def load_snapshot(self, scope: Scope, snapshot: Snapshot) -> bool:
        return await _result(self.actor.load_snapshot.remote(scope, snapshot))

    async def probe(self, receiver: WorkerHandle) -> None:
        assert isinstance(receiver, RayWorker)
        received = receiver.actor.receive_probe.remote(self.actor.send_probe.remote())
        try:
            await _result(received)
        except asyncio.CancelledError:  # or the receiver's node would go on trying to fetch it
            ray.cancel(received, recursive=False)
            raise


async def _result(ref: ray.ObjectRef) -> Any:
    try:
        return await ref
    except RayTaskError as error:
        raise CallFailed(str(cause_of(error))) from None
    except RayError:
        raise WorkerLost from None


class RayDirectory:
    """Names work across Serve applications, and after a restart of the router."""

    def __init__(self, service: str) -> None:
        self._service = service
        self._workers: dict[str, WorkerHandle] = {}

    async def list_workers(self) -> dict[str, WorkerHandle] | None:
        try:
            self._workers = await asyncio.to_thread(self._look_up)
        except (ValueError, RayError, TimeoutError):  # a worker has just died, or Ray's control store is away
            return None
        return self._workers

    def _look_up(self) -> dict[str, WorkerHandle]:
        actors = ray.util.list_named_actors(all_namespaces=True)
        names = [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]
        return {
            name: self._workers.get(name) or RayWorker(ray.get_actor(name, NAMESPACE))
            for name in names
            if name.rpartition("/")[0] == self._service
        }
