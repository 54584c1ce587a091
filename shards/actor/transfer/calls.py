"""The calls of a worker that concern a trainer's broadcasts. None runs on the compute thread, so steps go on."""

import hashlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray.actor import ActorHandle

from shards.actor.transfer.receiver import Receiver
from shards.actor.transfer.share import add_unsent_buffers, fetch_share
from shards.actor.transfer.staging import Staging
from shards.protocol.messages import Weights
from shards.protocol.trainers import Bucket, Group

if TYPE_CHECKING:
    from shards.runtime.shard import Shard

# Threads by concurrency group. Calls of the first may wait for those of the second.
CONCURRENCY_GROUPS = {"transfer": 8, "staged": 2}


class _WorkerPeer:
    """Another worker's staging folders. Bytes travel through Ray's object store."""

    def __init__(self, worker: ActorHandle) -> None:
        self._worker = worker

    def files(self, update: str) -> list[str]:
        return ray.get(self._worker.list_staged.remote(update))

    def read(self, update: str, name: str, offset: int) -> bytes:
        return ray.get(self._worker.read_staged.remote(update, name, offset))

    def write(self, update: str, name: str, chunks: list[bytes]) -> None:
        ray.get(self._worker.write_staged.remote(update, name, chunks))


class TransferCalls:
    shard: "Shard"

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        service = str(context.get_actor_name()).rpartition("/")[0]
        owner = hashlib.sha256(f"{context.get_node_id()}/{service}".encode()).hexdigest()[:16]
        self.staging = Staging(Path(tempfile.gettempdir(), f"lapstrake-staging-{owner}"))
        self.receiver = Receiver()

    # For the one worker that receives

    @ray.method(concurrency_group="transfer")
    def join_group(self, call_id: str, group: Group) -> None:
        self.receiver.join(call_id, group)

    @ray.method(concurrency_group="transfer")
    def leave_group(self, name: str) -> None:
        self.receiver.leave(name)

    @ray.method(concurrency_group="transfer")
    def receive_bucket(self, call_id: str, update: str, bucket: Bucket) -> None:
        self.receiver.receive(call_id, bucket, self.staging.open(update, is_whole=True))

    # For any worker on its node, from the others

    @ray.method(concurrency_group="staged")
    def list_staged(self, update: str) -> list[str]:
        return self.staging.files(update)

    @ray.method(concurrency_group="staged")
    def read_staged(self, update: str, name: str, offset: int) -> bytes:
        return self.staging.read(update, name, offset)

    @ray.method(concurrency_group="staged")
    def write_staged(self, update: str, name: str, chunks: list[bytes]) -> None:
        self.staging.write(update, name, chunks)

    # For every worker

    @ray.method(concurrency_group="transfer")
    def fetch_staged(self, update: str, source: ActorHandle, is_complete: bool) -> None:
        fetch_share(self.shard.model, self.staging, update, _WorkerPeer(source))
        if is_complete:
            add_unsent_buffers(self.shard.model, self.staging, update, _WorkerPeer(source))

    @ray.method(concurrency_group="transfer")
    def seal_staged(self, update: str) -> None:
        self.staging.seal(update, self.shard.model.config.source.folder)

    @ray.method(concurrency_group="transfer")
    def archive_staged(self, weights: Weights) -> None:
        self.staging.archive(weights)

    @ray.method(concurrency_group="transfer")
    def tidy_staged(self, weights: Weights, before: int) -> None:
        self.staging.tidy(weights, before)
