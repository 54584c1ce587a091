"""The real engine without Ray: toy workers in this process, on an event loop whose clock never waits."""

import asyncio
import json
import selectors
from dataclasses import replace
from pathlib import Path

from router.cluster.workers import CallFailed, WorkerLost
from router.engine import Engine, EngineOptions
from router.frontend.client import EngineClient
from router.limits import Limits
from router.link.links import Link
from router.link.messages import Process
from router.model_info import ModelInfo
from router.sessions.table import Session
from shards.protocol.errors import StaleStep, StepError
from shards.protocol.feedback import feedback_of, run_filled
from shards.protocol.fence import Fence
from shards.protocol.heartbeat import Heartbeat
from shards.protocol.messages import Output

HANG_TIMEOUT, LEASE_SECONDS = 10, 3
MODEL = ModelInfo("test", "test", "toy", "float32", 8, 8, 1, 300, 4096, frozenset(), {})
LIMITS = Limits(
    max_queued_requests=1024,
    max_answer_mib=384,
    max_expert_series=8192,
    recovery_timeout_s=120,
    resume_timeout_s=60,
    hang_timeout_s=HANG_TIMEOUT,
)
OPTIONS = EngineOptions(
    settings_digest="ours",
    enable_prefix_caching=True,
    move_hand_overs=False,
    speculation=False,
    weight_folders=(),
    weights_archive=None,
    limits=LIMITS,
)


class SkippingLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer whenever nothing else is ready."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, timeout):
        self.now += timeout
        assert self.now < 10_000, "waited in vain"
        return []

    def time(self):
        return self.now

    def run_in_executor(self, executor, work, *args):
        async def inline():
            return work(*args)

        return self.create_task(inline())


def write_weights(folder, digest):
    """A toy checkpoint: a file that says what every layer's digest is."""
    folder.mkdir(exist_ok=True)
    (folder / "digest.json").write_text(json.dumps(digest))
    return folder


class LocalWorker:
    """Answers as shards/actor/worker.py does. Set its attributes to make it fail."""

    def __init__(self, shard, name, folder=None, settings_digest="ours", step_seconds=0.01):
        self.shard, self.folder, self.step_seconds = shard, folder, step_seconds
        self.info = replace(shard.info, name=name, hardware=name, model_identity={"precision": "float32"})
        self.info = replace(self.info, digests=self._read(folder))
        self.heartbeat = Heartbeat(name, shard.info.layers, name, 0, settings_digest, loaded=True)
        self.fence, self.busy = Fence(), asyncio.Lock()
        self.router_seen_at = self.running_step = None
        self.steps_run = 0
        self.dead = self.frozen = False
        self.cut_off = set()  # the workers that its output does not reach
        self.on_load = lambda weights: None

    def _read(self, folder):
        try:
            digest = json.loads((Path(folder) / "digest.json").read_text()) if folder else "first"
        except OSError:
            raise CallFailed(f"The folder {folder} is gone.") from None
        return dict.fromkeys(self.info.layers.layers, digest)

    async def _reach(self):
        await asyncio.sleep(0)
        while self.frozen and not self.dead:
            await asyncio.sleep(0.1)
        if self.dead:
            raise WorkerLost

    async def ping(self, router=None, **news):
        await self._reach()
        now = asyncio.get_running_loop().time()
        if router == self.fence.epoch:
            self.router_seen_at = now
            self.heartbeat = self.heartbeat._replace(**news)
        router_alive = bool(self.fence.epoch) and now - self.router_seen_at < LEASE_SECONDS
        return self.heartbeat._replace(
            epoch=self.fence.epoch, router_alive=router_alive, oldest_recent_step=self.running_step
        )

    async def attach(self, epoch):
        await self._reach()
        try:
            self.fence.attach(epoch)
        except StaleStep as error:
            raise CallFailed(str(error)) from None
        self.router_seen_at = asyncio.get_running_loop().time()
        return self.info

    async def check_weights(self, weights):
        await self._reach()
        self._read(weights.archive or weights.folder or self.folder)

    async def hold_weights(self, weights, if_changed=False):
        await self._reach()
        if if_changed or weights.loaded_at != self.info.weights.loaded_at:
            digests = self._read(weights.archive or weights.folder or self.folder)
            self.on_load(weights)
            await self._reach()
            self.info = replace(self.info, digests=digests)
        self.info = replace(self.info, weights=weights)
        return self.info

    async def probe(self, receiver):
        await self._reach()
        while receiver in self.cut_off:
            await asyncio.sleep(0.1)
        await receiver._reach()

    async def step(self, message, previous):
        async with self.busy:
            await self._reach()
            self.fence.admit(message)
            self.running_step = message.id
            try:
                await asyncio.sleep(self.step_seconds)
                await self._reach()
                self.steps_run += 1
                return run_filled(self.shard, message, previous)
            except MemoryError as error:
                raise StepError.of(error, message.span) from None
            finally:
                self.running_step = None


class LocalCluster:
    """The directory and the transport of one router."""

    def __init__(self, workers):
        self.workers = workers
        self.tasks = {}  # by step
        self.lose_next_step = False

    def engine(self, model=MODEL, **options):
        clock = asyncio.get_running_loop().time
        return Engine(model, replace(OPTIONS, **options), self, self, Process(id(self), "router"), clock)

    async def list_workers(self):
        return {str(id(worker)): worker for worker in self.workers if not worker.dead}

    async def connect(self, node_id, address):
        return False

    def close(self):
        pass

    def send(self, step, epoch, deliver):
        if self.lose_next_step or (step.leader and step.leader not in self.tasks):
            self.lose_next_step = False
            return
        leader = self.tasks.get(step.leader)
        earlier = [self.tasks[other] for other in step.after if other in self.tasks]
        self.tasks[step] = asyncio.create_task(self._carry(step.route, step.messages(epoch), earlier, leader, deliver))
        self.tasks[step].add_done_callback(lambda _: self.tasks.pop(step))

    def cancel(self, step):
        if step in self.tasks:
            self.tasks[step].cancel()

    async def _carry(self, route, messages, earlier, leader, deliver):
        if earlier:
            await asyncio.wait(earlier)
        output = sender = None
        if leader:
            if not isinstance(output := await asyncio.shield(leader), Output):
                return
            output = feedback_of(output)
        try:
            for hop, message in zip(route, messages):
                if sender and hop.shard.worker in sender.cut_off:
                    return
                sender = hop.shard.worker
                output = await sender.step(message, output)
        except (WorkerLost, StaleStep, StepError) as error:
            output = error
        deliver(output)
        return output


class MemoryLink(Link):
    """Set `is_frozen`, and nothing more leaves this end."""

    other = None
    is_frozen = False

    def send(self, message):
        if not (self.is_frozen or self.inbox.is_closed):
            self.other.inbox.put(message)

    def close(self):
        super().close()
        if not self.is_frozen:
            self.other.inbox.close()


class LocalService:
    """Front ends, and one router after another over the same workers."""

    def __init__(self, workers, model=MODEL, **options):
        self.workers, self.model, self.options = workers, model, options
        self.links = []  # the routers' ends
        self.router = None
        self.start_router()

    def start_router(self):
        self.router = LocalCluster(self.workers).engine(self.model, **self.options)

    def kill_router(self):
        """Returns its epoch."""
        router, self.router = self.router, None
        router.close()
        return router.epoch

    def replace_router(self):
        epoch = self.kill_router()
        self.start_router()
        self.router.succeed(epoch)

    def front_end(self):
        process = Process(len(self.links), "api")
        return EngineClient(self._connect, process, LIMITS, clock=asyncio.get_running_loop().time)

    async def _connect(self):
        await until(lambda: self.router and self.router.epoch and not self.router.failure)
        ours, theirs = MemoryLink(), MemoryLink()
        ours.other, theirs.other = theirs, ours
        self.links.append(theirs)
        self.router.accept(theirs)
        return ours


def submit(engine, requests):
    """With no front end: the scheduler gets these very objects."""
    engine.table.add(Session(), dict(enumerate(requests)))
    engine.wake()


async def until(condition, every=0.01):
    while not (value := condition()):
        await asyncio.sleep(every)
    return value
