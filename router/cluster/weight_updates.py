"""Pausing, and changing the weights on all shards or on none."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from router.cluster.member import Member
from router.cluster.membership import Membership
from router.cluster.workers import WorkerLost
from router.errors import RequestError
from router.scheduling.routes import format_spans, held_by_fewer
from shards.protocol.messages import ShardInfo, Span, Weights
from shards.protocol.paths import lies_inside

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
        """Returns how many requests waited through it."""
        folder = self._permitted(path)
        async with self.membership.lock:
            old = self.membership.weights
            members = self._participants()
            serial = old.serial + 1
            new = Weights(
                serial=serial, version=old.version if version is None else version, folder=str(folder), loaded_at=serial
            )
            members = await self._validate(members, new)
            new = new._replace(archive=await asyncio.to_thread(self._copy, folder))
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
                    await asyncio.to_thread(shutil.rmtree, str(archive), True)
            return len(self.scheduler.requests)

    def _permitted(self, path: str) -> Path:
        folder = Path(path).resolve() if "\0" not in path else None
        if folder is None or not any(folder.is_relative_to(root) for root in self.allowed):
            raise RequestError("`model_path` is not inside a folder that `weight_folders` names.", "model_path")
        return folder

    def _participants(self) -> list[Member]:
        """Includes shards that were refused for lack of the current weights: the new ones bring them back."""
        membership = self.membership
        members = [
            member
            for member in membership.members.values()
            if member.shard or (member.refusal and member.info and not membership.mismatch(member.info))
        ]
        if gaps := self._gaps(members):
            raise RequestError(f"No shard holds layers {format_spans(gaps)}, so nothing can check them.", status=503)
        return members

    def _gaps(self, members: list[Member]) -> list[Span]:
        ranges = [member.info.layers for member in members if member.info]
        return held_by_fewer(1, ranges, self.membership.admission.num_layers)

    async def _validate(self, members: list[Member], weights: Weights) -> list[Member]:
        """Returns the members that are still there."""
        results = await self._each(members, "check_weights", weights)
        survivors = [member for member, result in zip(members, results) if not isinstance(result, WorkerLost)]
        for result in results:
            if isinstance(result, BaseException) and (self._gaps(survivors) or not isinstance(result, WorkerLost)):
                raise RequestError(f"The old weights still serve. {result}", "model_path")
        return survivors

    def _copy(self, folder: Path) -> str | None:
        """Trainers delete their folders, and a shard that restarts must still find the current weights."""
        if self.archive is None or not folder.is_dir():
            return None
        target = None
        try:
            self.archive.mkdir(parents=True, exist_ok=True)
            target = Path(tempfile.mkdtemp(prefix="weights-", dir=self.archive))
            for file in [*folder.glob("*.json"), *folder.rglob("*.safetensors")]:
                if lies_inside(folder, file.relative_to(folder).as_posix()):
                    (target / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, target / file.relative_to(folder))
            return str(target)
        except OSError as error:
            if target:
                shutil.rmtree(target, True)
            raise RequestError(f"The old weights still serve: `weights_archive` took no copy ({error}).") from None

    async def _overwrite(self, members: list[Member], old: Weights, new: Weights) -> None:
        results = await self._each(members, "hold_weights", new)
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
        for member, result in zip(members, await self._each(members, "hold_weights", restored)):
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
        checks = await self._each(updated, "check_weights", old)
        return any(isinstance(result, BaseException) for result in checks)

    def _outdate_caches(self) -> None:
        self.membership.admission.flush()
        for request in self.scheduler.requests:
            request.skip_prefix_cache |= request.cached_tokens is not None

    async def _commit(self, weights: Weights) -> None:
        self.membership.set_weights(weights)
        serving = [member for member in self.membership.members.values() if member.shard]
        for member, result in zip(serving, await self._each(serving, "hold_weights", weights)):
            if isinstance(result, BaseException):
                self.membership.dismiss(member)

    async def _each(
        self, members: list[Member], method: str, weights: Weights
    ) -> list[ShardInfo | BaseException | None]:
        """Each member's result or error. Loading takes as long as it takes, but a lost member is not waited for."""

        async def call(member: Member) -> ShardInfo | BaseException | None:
            answer = asyncio.ensure_future(getattr(member.worker, method)(weights))
            while not answer.done() and not member.silent:
                await asyncio.wait([answer], timeout=0.25)
            if not answer.done():
                answer.cancel()
                return WorkerLost()
            if error := answer.exception():
                return error
            member.info = answer.result() or member.info
            return answer.result()

        return await asyncio.gather(*map(call, members))
