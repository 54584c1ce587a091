"""Finds the service's workers, lets in those that hold the right weights, and notices when one is lost."""

import asyncio
import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from router.cluster.member import Member
from router.cluster.step_loop import StepLoop
from router.cluster.workers import CallFailed, Directory, WorkerError, WorkerHandle
from router.scheduling.routes import format_spans, held_by_fewer
from router.scheduling.shard_state import ShardState
from shards.protocol.fence import epoch_after
from shards.protocol.heartbeat import Heartbeat, Pause
from shards.protocol.messages import ShardInfo, Span, Weights
from shards.protocol.timeouts import wait_for_ticks

log = logging.getLogger("lapstrake")
POLL_SECONDS = 1.0  # each call takes milliseconds from a shard that shares its cores with Ray
LIST_SECONDS = 2.0  # a new worker takes longer than this to load
FIRST_LOOK_SECONDS = 3.0
SETTLE_SECONDS = 1.0  # for the other front ends to find a new router, and the shards to join it
TELL_SECONDS = 1.0


class Membership:
    def __init__(self, steps: StepLoop, directory: Directory, settings_digest: str, max_model_len: int) -> None:
        self.steps = steps
        self.scheduler = steps.scheduler
        self.admission = steps.scheduler.admission
        self.directory = directory
        self.settings_digest = settings_digest
        self.max_model_len = max_model_len
        self.members: dict[str, Member] = {}
        self.weights = Weights()
        self.pause = Pause()
        self.dead_epochs: set[str] = set()  # of routers whose lease on the workers no longer counts
        self.workers_hang_timeout: float | None = None  # in place of each worker's own
        self.model_identity: dict[str, str] = {}
        self.digests: dict[int, str] = {}
        self.ranges: dict[str, Span] = {}  # by shard name, for all that ever served and did not leave in order
        self.has_experts: dict[int, bool] = {}
        self.lock = asyncio.Lock()  # held while the weights change
        self._looked = asyncio.Event()  # the first workers have said which weights they hold
        self._has_settled = asyncio.Event()
        self.scheduler.store.namespace = self._store_namespace
        steps.tasks.spawn(self._discover())

    async def settled(self) -> None:
        """A trainer's controls wait for this, so that they meet all that an earlier router has left."""
        await self._has_settled.wait()

    async def _settle(self, had_router: bool) -> None:
        await self._looked.wait()
        await asyncio.sleep(SETTLE_SECONDS if had_router else 0)
        self._has_settled.set()

    def _store_namespace(self) -> bytes:
        """Part of every key in the prefix store, and so of its format. With a whole route, `digests` is complete."""
        facts = [sorted(self.model_identity.items()), sorted(self.digests.items()), self.weights.version]
        return hashlib.blake2b(json.dumps(facts).encode(), digest_size=16).digest()

    def expert_layers(self) -> list[int]:
        """Those that a shard has reported to have experts."""
        num_layers, num_experts = self.scheduler.metrics.expert_tokens.shape
        return [layer for layer in range(num_layers) if num_experts and self.has_experts.get(layer)]

    async def _discover(self) -> None:
        watchers: dict[str, asyncio.Task] = {}
        began = self.scheduler.clock()
        while True:
            workers = await self.directory.list_workers()
            if workers is not None:
                self._update_watchers(watchers, workers)
                members = self.members.values()
                waited_enough = self.scheduler.clock() - began > FIRST_LOOK_SECONDS
                if not self.steps.epoch:
                    all_answered = all(each.heartbeat for each in members)
                    if (all_answered or waited_enough) and self._take_over():
                        began = self.scheduler.clock()
                elif waited_enough or all(each.info or each.is_loading for each in members):
                    self._looked.set()
            await asyncio.sleep(LIST_SECONDS if self._looked.is_set() else 0.1)

    def _update_watchers(self, watchers: dict[str, asyncio.Task[None]], workers: dict[str, WorkerHandle]) -> None:
        for name in workers.keys() - watchers.keys():
            self.members[name] = Member(workers[name])
            watchers[name] = self.steps.tasks.spawn(self._watch(self.members[name]))
        for name in watchers.keys() - workers.keys():
            watchers.pop(name).cancel()
            self.dismiss(self.members.pop(name))

    def _take_over(self) -> bool:
        """Not while another router is at work, as in a rolling restart: its streams may finish first."""
        members = self.members.values()
        if any(each.router_epoch not in (None, *self.dead_epochs) for each in members):
            for member in members:
                member.waits_for = "Another router is using the service's shards: this one takes over when it stops."
            return False
        latest = max((each.heartbeat.epoch for each in members if each.heartbeat), default="")
        latest = max([latest, *self.dead_epochs])
        self.steps.epoch = epoch_after(latest)
        if latest:
            self.scheduler.journal.recovery("A new router has taken over.")
        self.steps.tasks.spawn(self._settle(had_router=bool(latest)))
        return True

    async def _watch(self, member: Member) -> None:
        while True:
            try:
                heartbeat = await self._ping(member)
                if self.steps.epoch:
                    await self._follow(member, heartbeat)
            except (WorkerError, TimeoutError):
                if member.shard:
                    log.warning("Lost the shard %s", member.shard)
                self.dismiss(member)
                member.silent = True
                member.info = None
            await asyncio.sleep(POLL_SECONDS if self.steps.epoch else 0.2)

    async def _follow(self, member: Member, heartbeat: Heartbeat) -> None:
        if heartbeat.epoch > self.steps.epoch:
            if heartbeat.router_alive:
                return self.steps.resign()
            self.steps.epoch = epoch_after(heartbeat.epoch)  # that router is gone: all workers are attached anew
            for other in self.members.values():
                self.dismiss(other, blame=False)
        if member.shard not in self.admission.shards or heartbeat.epoch != self.steps.epoch:
            self.dismiss(member, blame=False)  # the step loop found it gone first
        if member.shard:
            member.shard.draining = heartbeat.draining
        elif heartbeat.draining:
            member.waits_for = "It is stopping."
        elif heartbeat.loaded:
            await self._consider(member, heartbeat)

    async def _ping(self, member: Member) -> Heartbeat:
        shard = member.shard
        began = self.scheduler.clock()
        news: dict[str, object] = {"running": 0, "demand": 0.0}
        if shard:
            copies = sum(other.layers == shard.layers for other in self.admission.shards)
            demand = shard.running + len(self.admission.waiting) / max(1, copies)
            news = {"running": shard.running, "demand": demand, "settings_digest": self.settings_digest}
            news |= {"pause": self.pause, "hang_timeout_s": self.workers_hang_timeout}

        def waiting(seconds: float) -> None:
            if shard:  # new requests avoid it long before it counts as lost
                shard.link_seconds = max(shard.link_seconds, seconds)

        answer = member.worker.ping(router=self.steps.epoch, **news)
        heartbeat = await wait_for_ticks(answer, self.steps.hang_timeout, waiting)
        if heartbeat.stalled:
            raise TimeoutError
        if shard:  # queueing only ever adds, so the estimate falls at once and rises slowly
            one_way = (self.scheduler.clock() - began) / 2
            shard.link_seconds = min(one_way, 1.1 * shard.link_seconds + 1e-4)
        if heartbeat.settings_digest == self.settings_digest:
            self.learn_pause(heartbeat.pause)
        member.heartbeat = heartbeat
        member.silent = False
        return heartbeat

    def dismiss(self, member: Member, blame: bool = True) -> None:
        if member.shard:
            self.steps.lose(member.shard, blame)
            if member.shard.draining and all(shard.name != member.shard.name for shard in self.admission.shards):
                self.ranges.pop(member.shard.name, None)
            member.shard = None

    def set_weights(self, weights: Weights) -> None:
        self.weights = weights
        self.scheduler.weights = weights
        self.digests |= dict(weights.digests)
        self.steps.front_ends.refresh_state()

    async def _consider(self, member: Member, heartbeat: Heartbeat) -> None:
        """Attaches a loaded worker, brings its weights up to date, and lets it serve if they are the service's."""
        member.waits_for = None
        if self.lock.locked():
            member.waits_for = "It joins once the weights have changed."
            return
        if member.is_backing_off(self.weights.serial, self.scheduler.clock()):
            return
        # It was built with this router's model settings, or let in by a router that had them.
        trusted = heartbeat.settings_digest == self.settings_digest
        epoch = self.steps.epoch
        info = member.info = await wait_for_ticks(member.worker.attach(epoch), self.steps.hang_timeout)
        linked = await self.steps.transport.connect(heartbeat.node_id, info.address)
        if trusted and not self.lock.locked():
            self.model_identity = self.model_identity or info.model_identity
            self.learn_weights(info.weights)
        await self._looked.wait()
        weights = self.weights
        refusal = self.mismatch(info)
        if not (trusted or refusal):
            member.waits_for = self._unverifiable(info)
        if self.lock.locked() or member.waits_for:
            return
        if not refusal and (info.weights != weights or member.refusal):
            try:
                info = member.info = await member.worker.hold_weights(weights, if_changed=bool(member.refusal))
            except CallFailed as error:
                refusal = str(error)
        if self.lock.locked() or weights != self.weights or epoch != self.steps.epoch:
            return  # they changed meanwhile: next time
        refusal = refusal or self._different_weights(info)
        if refusal:
            if refusal != member.refusal:
                log.error("Refused the shard %s. %s", info.name, refusal)
                self.scheduler.journal.failure(f"The shard {info.name} was refused. {refusal}")
            member.refuse(refusal, self.weights.serial, self.scheduler.clock())
        else:
            self._join(member, info, linked)

    def _join(self, member: Member, info: ShardInfo, linked: bool) -> None:
        member.refusal = None
        self.digests |= info.digests
        info = replace(info, name=self._free_name(info.name))
        if info.name in self.ranges:
            self.scheduler.journal.recovery(f"The shard {info.name} is back.")
        self.ranges[info.name] = info.layers
        self.has_experts |= {layer: layer not in info.dense for layer in info.layers.layers}
        member.shard = ShardState(info, member.worker)
        member.shard.address = info.address if linked else ""
        self.admission.join(member.shard)
        self.steps.front_ends.refresh_state()
        self.steps.wake()
        log.info("The shard %s has joined", member.shard)

    def _different_weights(self, info: ShardInfo) -> str | None:
        layers = [layer for layer, digest in info.digests.items() if self.digests.get(layer, digest) != digest]
        if not layers:
            return None
        where = f"layer {max(layers)}" if max(layers) >= 0 else "the embeddings or the head"
        return f"Its weights differ from the service's in {where}: give it the same checkpoint."

    def _unverifiable(self, info: ShardInfo) -> str | None:
        """A shard with other model settings may hold another fine-tune, which only a comparison can rule out."""
        known = (Span(layer, layer) for layer in self.digests if layer >= 0)
        gaps = held_by_fewer(1, known, self.admission.num_layers)
        unknown = [gap for gap in gaps if gap.first <= info.layers.last and info.layers.first <= gap.last]
        if self.model_identity and self.digests.keys() >= info.digests.keys():
            return None
        layers = format_spans(unknown or [info.layers])
        return (
            f"No shard of the service has loaded layers {layers}, so its weights cannot be compared: "
            "start one, or give it the service's own `model`, `revision`, `dtype`, `quantization` and `kv_cache_dtype`."
        )

    def _free_name(self, name: str) -> str:
        """Replicas share their deployment's name, and Serve's ranks change as they come and go."""
        taken = {shard.name for shard in self.admission.shards}
        candidates = (f"{name}.{number}" if number else name for number in count())
        return next(each for each in candidates if each not in taken)

    def mismatch(self, info: ShardInfo) -> str | None:
        for key, value in self.model_identity.items():
            if info.model_identity.get(key) != value:
                return f"Its {key} is {info.model_identity.get(key)}, but the service's is {value}: make them equal."
        if info.max_model_len < self.max_model_len:
            return f"Its `max_model_len` is {info.max_model_len}, but the service's is {self.max_model_len}: raise it."
        return None

    def learn_weights(self, weights: Weights) -> None:
        """An earlier router may have updated the weights. Workers that missed it load them before they serve again."""
        if weights.serial <= self.weights.serial or self.lock.locked():
            return
        for member in self.members.values():
            self.dismiss(member, blame=False)
        self.digests = {}
        self.set_weights(weights)

    def learn_pause(self, pause: Pause) -> None:
        if pause.serial > self.pause.serial:
            self.pause = pause
            self.scheduler.paused = pause.is_held or (self.scheduler.paused and self.lock.locked())
            self.steps.wake()

    async def set_pause(self, is_held: bool) -> None:
        await self.announce(is_held=is_held)

    async def announce(self, **fields: Any) -> None:
        """Changes the `Pause`, and returns once the workers know. A slow one hears with its next ping."""
        self.pause = self.pause._replace(serial=self.pause.serial + 1, **fields)
        self.steps.front_ends.refresh_state()
        serving = [member.worker for member in self.members.values() if member.shard]
        calls = (worker.ping(router=self.steps.epoch, pause=self.pause) for worker in serving)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), TELL_SECONDS)
