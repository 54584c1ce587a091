"""Pausing, and changing the weights on all shards or on none."""

import asyncio
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from router.cluster.archive import replace_links, take_copy
from router.cluster.member import Member
from router.cluster.membership import Membership
from router.cluster.workers import POLL_SECONDS, WorkerLost, unless_lost
from router.errors import RequestError
from router.scheduling.routes import format_spans, held_by_fewer
from shards.protocol.messages import ShardInfo, Span, Weights

log = logging.getLogger("lapstrake")


class Updater:
    def __init__(self, membership: Membership, allowed: Sequence[str], archive: str | None) -> None:
        self.membership = membership
        self.steps = membership.steps
        self.scheduler = membership.scheduler
        self.allowed = [Path(folder).expanduser().resolve() for folder in allowed]
        self.archive = Path(archive).expanduser() if archive else None

    @property
    def held(self) -> bool:
        """By /pause_generation, as opposed to by an update."""
        return self.membership.pause.is_held

    async def pause(self, mode: str) -> None:
        async with self.membership.lock:
            await self._stop(mode)
            await self.membership.set_pause(True)

    async def resume(self) -> None:
        async with self.membership.lock:
            self.scheduler.paused = False
            self.steps.wake()
            await self.membership.set_pause(False)

    async def _stop(self, mode: str) -> None:
        self.scheduler.paused = True
        await self.steps.settled()
        if mode == "abort":
            self.steps.abort(self.scheduler.requests)
        elif mode == "retract":
            for request in list(self.membership.admission.running):
                self.membership.admission.requeue(request)

    async def rename(self, version: str) -> None:
        async with self.membership.lock:
            old = self.membership.weights
            await self._commit(old._replace(serial=old.serial + 1, version=version))

    async def update(self, path: str, version: str | None, abort: bool, keep_pause: bool) -> int:
        """From a folder. Returns how many requests waited through it."""
        folder = self._permitted(path)
        async with self.membership.lock:
            new = self._next_weights(version)._replace(folder=str(folder))
            members = await self._prepare(self._participants(), "check_weights", new)
            if self.archive and folder.is_dir():  # in a trainer's pause it is only linked, and copied afterwards
                new = new._replace(archive=await asyncio.to_thread(take_copy, folder, self.archive, link=self.held))
            await self._replace(members, new, abort=abort, keep_pause=keep_pause)
            if new.archive and self.held:
                self.steps.tasks.spawn(asyncio.to_thread(replace_links, new.archive))
            return len(self.scheduler.requests)

    async def load_staged(self, update: str, version: str | None, source: Member) -> None:
        """From the files that `source`'s node has received. Their archive is written later."""
        async with self.membership.lock:
            archive = str(self.archive / f"weights-{update}") if self.archive else None
            new = self._next_weights(version)._replace(staged=update, archive=archive)
            members = await self._prepare(self._participants(), "fetch_staged", update, source.worker, True)
            members = await self._prepare(members, "seal_staged", update)
            members = await self._prepare(members, "check_weights", new)
            await self._replace(members, new, abort=False, keep_pause=False)

    async def await_layers(self) -> None:
        """For as long as a request would wait for a shard that is starting again."""
        deadline = self.scheduler.clock() + self.scheduler.recovery_timeout
        while self._gaps(self._candidates()) and self.scheduler.clock() < deadline:
            await asyncio.sleep(POLL_SECONDS)

    def _next_weights(self, version: str | None) -> Weights:
        old = self.membership.weights
        serial = old.serial + 1
        return Weights(serial=serial, version=old.version if version is None else version, loaded_at=serial)

    async def _replace(self, members: list[Member], new: Weights, abort: bool, keep_pause: bool) -> None:
        old = self.membership.weights
        try:
            keeping_requests = "in_place" if self.held else "retract"  # a pause has chosen its own mode
            await self._stop("abort" if abort else keeping_requests)
            await self._overwrite(members, old, new)
            if keep_pause:
                await self.membership.set_pause(True)
        finally:
            self.scheduler.paused = self.held
            self.steps.wake()
            for archive in {old.archive, new.archive} - {None, self.membership.weights.archive}:
                self.steps.tasks.spawn(asyncio.to_thread(shutil.rmtree, str(archive), True))

    def _permitted(self, path: str) -> Path:
        folder = Path(path).resolve() if "\0" not in path else None
        if folder is None or not any(folder.is_relative_to(root) for root in self.allowed):
            raise RequestError("`model_path` is not inside a folder that `weight_folders` names.", "model_path")
        return folder

    def _candidates(self) -> list[Member]:
        """Includes shards that were refused for lack of the current weights: the new ones bring them back."""
        membership = self.membership
        return [
            member
            for member in membership.members.values()
            if member.shard or (member.refusal and member.info and not membership.mismatch(member.info))
        ]

    def _participants(self) -> list[Member]:
        members = self._candidates()
        if gaps := self._gaps(members):
            raise RequestError(f"No shard holds layers {format_spans(gaps)}, so nothing can check them.", status=503)
        return members

    def _gaps(self, members: list[Member]) -> list[Span]:
        ranges = [member.info.layers for member in members if member.info]
        return held_by_fewer(1, ranges, self.membership.admission.num_layers)

    async def _prepare(self, members: list[Member], method: str, *arguments: object) -> list[Member]:
        """Makes a call that changes no weight. Returns the members that are still there."""
        results = await call_each(members, method, *arguments)
        survivors = [member for member, result in zip(members, results) if not isinstance(result, WorkerLost)]
        for result in results:
            if isinstance(result, BaseException) and (self._gaps(survivors) or not isinstance(result, WorkerLost)):
                raise RequestError(f"The old weights still serve. {result}", "model_path")
        return survivors

    async def _overwrite(self, members: list[Member], old: Weights, new: Weights) -> None:
        results = await call_each(members, "hold_weights", new)
        errors = [result for result in results if isinstance(result, BaseException)]
        infos = [result for result in results if isinstance(result, ShardInfo)]
        digests = {index: digest for info in infos for index, digest in info.digests.items()}
        updated = [member for member, result in zip(members, results) if isinstance(result, ShardInfo)]
        agree = all(info.digests.items() <= digests.items() for info in infos)
        if agree and await self._goes_ahead(updated, errors, old):
            for member in members:
                if member not in updated:  # it loads the new weights when it joins again
                    self.membership.dismiss(member)
            self._outdate_caches()
            self.membership.digests = {}
            await self._commit(new._replace(digests=tuple(digests.items())))
            return
        # A serial above the failed one, so that a restarted router also goes back.
        restored = old._replace(serial=new.serial + 1)
        self.membership.set_weights(restored)
        stopped = []
        for member, result in zip(members, await call_each(members, "hold_weights", restored)):
            if not (isinstance(result, ShardInfo) and result.digests.items() <= self.membership.digests.items()):
                stopped += [member.shard.name] if member.shard else []
                self.membership.dismiss(member)
        cause = errors[0] if errors else "The shards read different weights from the folder."
        then = f"The shards {', '.join(stopped)} have stopped serving" if stopped else "The old weights were restored"
        log.error("A weight update failed. %s %s.", cause, then)
        raise RequestError(f"{then}. {cause}", "model_path")

    async def _goes_ahead(self, updated: list[Member], errors: list[BaseException], old: Weights) -> bool:
        """A lost copy does not undo an update. Other failures do, unless there is no way back but one forward."""
        covered = not self._gaps(updated)
        only_lost = all(isinstance(error, WorkerLost) for error in errors)
        if covered and only_lost:
            return True
        if not (covered or only_lost):
            return False
        checks = await call_each(updated, "check_weights", old)
        return any(isinstance(result, BaseException) for result in checks)

    def _outdate_caches(self) -> None:
        self.membership.admission.flush()
        for request in self.scheduler.requests:
            request.skip_prefix_cache |= request.cached_tokens is not None

    async def _commit(self, weights: Weights) -> None:
        self.membership.set_weights(weights)
        serving = [member for member in self.membership.members.values() if member.shard]
        for member, result in zip(serving, await call_each(serving, "hold_weights", weights)):
            if isinstance(result, BaseException):
                self.membership.dismiss(member)


async def call_each(members: list[Member], method: str, *arguments: object) -> list[ShardInfo | BaseException | None]:
    """Each member's result or error. Loading takes as long as it takes, but a lost member is not waited for."""

    async def call(member: Member) -> ShardInfo | BaseException | None:
        answer = getattr(member.worker, method)(*arguments)
        try:
            info = await unless_lost(answer, lambda: member.silent)
        except Exception as error:
            return error
        member.info = info or member.info
        return info

    return await asyncio.gather(*map(call, members))
