"""Weights that a trainer broadcasts. They are staged beside the served ones, which change only at the commit.

One worker joins the trainer's groups. How far it has got is kept with the pause, so that the next router can go on.
"""

import asyncio
import logging
import uuid
from typing import Any

from router.cluster.member import Member
from router.cluster.membership import Membership
from router.cluster.weight_updates import Updater, call_each
from router.errors import RequestError
from shards.protocol.trainers import Bucket, Group, Transfer

log = logging.getLogger("lapstrake")
TEND_SECONDS = 0.5
NOTHING_OPEN: dict[str, Any] = {"update": "", "version": None, "is_bracketed": False}


class WeightTransfers:
    def __init__(self, membership: Membership, updater: Updater) -> None:
        self._membership = membership
        self._updater = updater
        self._committing = asyncio.Lock()
        self._fetching: set[Member] = set()

    @property
    def _state(self) -> Transfer:
        return self._membership.pause.transfer

    async def _change(self, **fields: Any) -> None:
        changed = self._state._replace(**fields)
        if changed != self._state:
            await self._membership.announce(transfer=changed)

    # Groups

    async def join(self, call_id: str, group: Group) -> None:
        """What an earlier trainer has left unfinished is dropped."""
        await self._updater.await_layers()
        async with self._committing:
            name, member = self._choose_receiver(group.backend)
            assert member.heartbeat
            await self._change(receiver=name, node_id=member.heartbeat.node_id, **NOTHING_OPEN)
        await _call(member, "join_group", call_id, group)

    def _choose_receiver(self, backend: str) -> tuple[str, Member]:
        """The present one if it will do, or else the one that has the least to pass on."""
        num_layers = {
            name: len(member.info.layers.layers)
            for name, member in self._membership.members.items()
            if member.info and member.state in ("ready", "refused")
            if backend == "gloo" or member.info.device == "cuda"
        }
        if not num_layers and backend == "gloo":
            raise RequestError("No shard is there to join the group: try again shortly.", status=503)
        if not num_layers:
            raise RequestError("No shard runs on a GPU, which NCCL needs: make the group with `gloo`.", "backend")
        name = max(num_layers, key=lambda name: (name == self._state.receiver, num_layers[name]))
        return name, self._membership.members[name]

    async def leave(self, name: str) -> None:
        if receiver := self._membership.members.get(self._state.receiver):
            await _call(receiver, "leave_group", name)

    # One update

    async def begin(self) -> None:
        async with self._committing:
            await self._change(**NOTHING_OPEN | {"is_bracketed": True})

    async def start_over(self) -> None:
        """A pause precedes an update, so tensors that are staged then belong to one that was given up."""
        async with self._committing:
            if self._state.update:
                await self._change(update="", version=None)

    async def rename(self, version: str) -> bool:
        """Names the update that is arriving. Returns False if there is none."""
        if not (self._state.update or self._state.is_bracketed):
            return False
        await self._change(version=version)
        return True

    async def receive(self, call_id: str, bucket: Bucket, version: str | None, may_commit: bool) -> None:
        """With `may_commit`, a bucket outside a pause and brackets is the update's last."""
        if self._state.ended_by != call_id:
            receiver = self._membership.members.get(self._state.receiver)
            if receiver is None:
                raise RequestError(f"The service is in no group named {bucket.group!r}: make the group first.")
            update = await self._open(version)
            await _call(receiver, "receive_bucket", call_id, update, bucket)
            self._pass_on(update, receiver)
        if may_commit and not (self._updater.held or self._state.is_bracketed):
            await self.commit(call_id)

    async def _open(self, version: str | None) -> str:
        """The update that a bucket belongs to. One of another version begins a new one."""
        async with self._committing:
            state = self._state
            is_another = None not in (version, state.version) and version != state.version
            if is_another or not state.update:
                number = state.number + 1
                state = state._replace(update=f"{number}-{uuid.uuid4().hex}", number=number)
            if version is not None:
                state = state._replace(version=version)
            await self._change(**state._asdict())
            return state.update

    def _pass_on(self, update: str, receiver: Member) -> None:
        """Other nodes fetch while the next bucket arrives. Whatever they miss, they fetch at the commit."""

        async def fetch(member: Member) -> None:
            await call_each([member], "fetch_staged", update, receiver.worker, False)
            self._fetching.remove(member)

        for member in set(self._serving()) - set(self._on_receivers_node()) - self._fetching:
            self._fetching.add(member)
            self._membership.steps.tasks.spawn(fetch(member))

    async def end_pause(self, call_id: str) -> None:
        """slime marks the end of an update in no other way."""
        if not self._state.update:
            await self._change(**NOTHING_OPEN)
        await self.commit(call_id)

    async def commit(self, call_id: str) -> None:
        """A refused update is dropped. One that only lacks shards is kept, so that the call can be sent again."""
        async with self._committing:
            if self._state.update or self._state.is_bracketed:
                refusal = ""
                try:
                    await self._load(self._state)
                except RequestError as error:
                    if error.status == 503:
                        raise
                    refusal = error.message
                await self._change(ended_by=call_id, refusal=refusal, **NOTHING_OPEN)
            if self._state.ended_by == call_id and self._state.refusal:
                raise RequestError(f"The update was refused. {self._state.refusal}")

    async def _load(self, state: Transfer) -> None:
        if not state.update:
            raise RequestError("The old weights still serve. No tensor has arrived.")
        await self._updater.await_layers()
        if self._membership.weights.staged == state.update:  # the last router died in this commit
            return
        source = next(iter(self._on_receivers_node()), None)
        if source is None:
            raise RequestError("The old weights still serve. The node that had the tensors was lost: send them again.")
        await self._updater.load_staged(state.update, state.version, source)

    def _serving(self) -> list[Member]:
        return [member for member in self._membership.members.values() if member.shard]

    def _on_receivers_node(self) -> list[Member]:
        members = (member for member in self._membership.members.values() if not member.silent)
        return [member for member in members if member.heartbeat and member.heartbeat.node_id == self._state.node_id]

    # Afterwards

    async def tend(self) -> None:
        """Has the served update archived and the others removed, while generation goes on.

        It starts again when a shard joins, since the one that was writing the archive may have died.
        """
        await self._membership.settled()
        done = None
        while True:
            await asyncio.sleep(TEND_SECONDS)
            state = self._state
            weights = self._membership.weights
            members = self._serving()
            before = state.number if state.update else state.number + 1
            job = (weights.staged, before, members)
            if not state.number or job == done or self._membership.lock.locked():
                continue
            done = job
            if weights.staged:
                for result in await call_each(members, "archive_staged", weights):
                    if isinstance(result, BaseException):
                        log.error("Weight version %r may be missing from the archive. %s", weights.version, result)
            await call_each(members, "tidy_staged", weights, before)


async def _call(member: Member, method: str, *arguments: object) -> None:
    (result,) = await call_each([member], method, *arguments)
    if isinstance(result, BaseException):
        raise RequestError(str(result))
