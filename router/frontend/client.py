"""All that the HTTP layer may ask of the router. While the router is away, requests wait here."""

import asyncio
import logging
import math
import pickle
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from router.errors import RequestError, queue_full
from router.frontend.outputs import OutputProcessor, RequestStream, Submission
from router.frontend.reports import PendingReport
from router.json_types import Json
from router.limits import NO_QUOTA, Limits, Overrides, Quota
from router.link.links import Link
from router.link.messages import (
    ASK_FRONT_ENDS,
    HEARTBEAT_SECONDS,
    LEAST_SILENCE_SECONDS,
    Answer,
    Ask,
    Command,
    Hello,
    KeyNames,
    PackedRequest,
    Process,
    Question,
    State,
    ToFrontEnd,
    ToRouter,
)
from router.tasks import Tasks
from shards.protocol.trainers import Bucket, Group

log = logging.getLogger("lapstrake")
TICK_SECONDS = 0.25
REST_SECONDS = 0.02  # between looks at grammars that rest
QUERY_SECONDS = 4.0  # for which a query of the state waits for a router
# A request that kills the router would do so for ever. So all fail once this many links in a row have broken soon,
# and before any token came.
MAX_FUTILE_LINKS = 8
FUTILE_SECONDS = 10.0


class EngineClient:
    """It belongs to the event loop on which it is built."""

    def __init__(
        self,
        connect: Callable[[], Awaitable[Link]],
        process: Process,
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`connect` returns once it has a link to the router that leads. `limits` hold until that says otherwise."""
        self.clock = clock
        self.state = State(limits)
        self.outputs = OutputProcessor(clock)
        self.pending_report = PendingReport()  # it leaves with the next message, or at the next tick
        self.key_names: Callable[[], KeyNames] = KeyNames
        # Answers another front end's `ask_front_ends`, or returns None.
        self.on_question: Callable[[Any], Awaitable[object]] | None = None
        self._connect = connect
        self._process = process
        self._overrides: Overrides | None = None  # until Serve has given it its `user_config`
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._is_linked = asyncio.Event()
        self._commands: list[Command] = []  # other than the output processor's
        self._counts = Counter[str]()
        self._ask_ids = count()
        self._answers: dict[int, asyncio.Future[Answer | None]] = {}  # None: the link broke first
        self._silent_seconds = 0.0  # counted in ticks, so that a pause of this process is not held against the router
        self._quiet_seconds = 0.0  # since anything was sent
        self._num_futile_links = 0
        self._rest: asyncio.TimerHandle | None = None
        self._tasks = Tasks(on_failure=self.close)
        self._tasks.spawn(self._stay_linked())
        self._tasks.spawn(self._tick())

    @property
    def failure(self) -> BaseException | None:
        """A fault of the front end itself, after which it must be replaced."""
        return self._tasks.failure

    def close(self) -> None:
        self._tasks.cancel()
        if self._link:
            self._link.close()

    def configure(self, overrides: Overrides) -> None:
        self._overrides = overrides
        self._send(overrides)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs it for as long as the front end lives."""
        self._tasks.spawn(work)

    def announce_keys(self) -> None:
        self._send(self.key_names())

    # Requests

    def add(
        self, streams: Sequence[RequestStream], resume_key: str = "", is_new: bool = True, quota: Quota = NO_QUOTA
    ) -> Submission:
        """The requests of one call. Each reports its tokens, or that the queue is full, through its `notify`."""
        submission = self.outputs.add(streams, resume_key, is_new, quota)
        self._flush()
        return submission

    def drop(self, submission: Submission, may_resume: bool = False) -> None:
        self.outputs.drop(submission, may_resume)
        self._flush()

    def require_room(self) -> None:
        """Raises 429 where the queue was full when the router last said."""
        is_full = self.state.is_full
        if self._link is None:
            is_full = self.outputs.num_new_requests >= max(1, self.state.limits.max_queued_requests)
        if is_full:
            self._counts["rejections"] += 1
            raise queue_full()

    def count_expert_bytes(self, sent: int, saved: int) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._counts.update, {"expert_bytes_sent": sent, "expert_bytes_saved": saved})

    async def claim(self, resume_key: str) -> list[PackedRequest] | None:
        return await self._control("claim", resume_key)

    async def ask_front_ends(self, question: object) -> Any:
        """The first answer of another front end that is not None, or else None."""
        return await self._control(ASK_FRONT_ENDS, question)

    # Queries, which router/engine.py describes

    async def require_route(self) -> None:
        await self._ask("require_route", (), patience=0)

    async def next_route(self) -> list[Json]:
        return await self._ask("next_route", (), QUERY_SECONDS)

    async def shards(self) -> list[Json]:
        return await self._ask("shards", (), QUERY_SECONDS)

    async def overview(self) -> Json:
        return await self._ask("overview", (), QUERY_SECONDS)

    async def metrics_text(self) -> bytes:
        return await self._ask("metrics_text", (), QUERY_SECONDS)

    async def load(self) -> tuple[int, int]:
        """The numbers of running and of waiting requests."""
        return await self._control("load")

    async def refresh_state(self) -> State:
        """Another front end may have just changed it. Without a router, it is the last that was known."""
        with suppress(RequestError):
            await self._ask("load", (), patience=0)
        return self.state

    # A trainer's controls. Each runs to its end even if the client leaves.

    async def abort(self, request_id: str | None) -> None:
        await self._control("abort", request_id)

    async def flush_cache(self) -> None:
        await self._control("flush_cache")

    async def pause(self, mode: str) -> None:
        await self._control("pause", mode)

    async def resume(self) -> None:
        await self._control_once("resume")

    async def update_weights(self, path: str, version: str | None, *, abort: bool, keep_pause: bool) -> int:
        return await self._control("update_weights", path, version, abort, keep_pause)

    async def rename_weights(self, version: str) -> None:
        await self._control("rename_weights", version)

    async def join_group(self, group: Group) -> None:
        await self._control_once("join_group", group)

    async def leave_group(self, name: str) -> None:
        await self._control("leave_group", name)

    async def begin_update(self) -> None:
        await self._control("begin_update")

    async def receive_bucket(self, bucket: Bucket, version: str | None, *, may_commit: bool) -> None:
        await self._control_once("receive_bucket", bucket, version, may_commit)

    async def commit_update(self) -> None:
        await self._control_once("commit_update")

    async def _control_once(self, method: str, *args: object) -> None:
        """With an id, by which the next router knows a call that is sent again."""
        await self._control(method, uuid.uuid4().hex, *args)

    async def _control(self, method: str, *args: object) -> Any:
        return await self._ask(method, args, self.state.limits.recovery_timeout_s)

    async def _ask(self, method: str, args: tuple[object, ...], patience: float) -> Any:
        """Waits up to `patience` seconds for a router, and asks the next if that dies before it has answered."""
        for _ in range(MAX_FUTILE_LINKS):
            if not await self._await_link(patience):
                break
            ask = Ask(next(self._ask_ids), method, args)
            self._answers[ask.id] = self._loop.create_future()
            self._send(ask)
            try:
                answer = await self._answers[ask.id]
            finally:
                del self._answers[ask.id]
            if answer and answer.error:
                raise answer.error
            if answer:
                return answer.value
        raise RequestError("The router is not running: try again shortly.", status=503)

    async def _await_link(self, patience: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self._link is None:
                    await self._is_linked.wait()
        return self._link is not None

    # The link

    async def _stay_linked(self) -> None:
        while True:
            link = self._link = await self._connect()
            linked_at = self.clock()
            self._silent_seconds = 0.0
            self._is_linked.set()
            self._commands = [Hello(self._process, self.state.weights, self.state.pause, self.state.incidents)]
            self._commands.append(self.key_names())
            if self._overrides:
                self._commands.append(self._overrides)
            self._flush()
            while messages := await link.inbox.take():
                self._receive(messages)
            link.close()
            self._on_link_lost(lasted=self.clock() - linked_at)

    def _receive(self, messages: list[bytes]) -> None:
        self._silent_seconds = 0.0
        wants_masks = False
        for data in messages:
            message: ToFrontEnd = pickle.loads(data)
            self.state = message.state or self.state
            self.outputs.on_milestones(message.milestones)
            self.outputs.on_updates(message.updates)
            for answer in message.answers:
                self._resolve(answer.id, answer)
            for question in message.questions:
                self._tasks.spawn(self._answer(question))
            wants_masks |= message.wants_masks
            if message.updates:
                self._num_futile_links = 0
        self._flush(has_masks=wants_masks)

    def _resolve(self, ask_id: int, answer: Answer | None) -> None:
        future = self._answers.get(ask_id)
        if future and not future.done():
            future.set_result(answer)

    async def _answer(self, question: Question) -> None:
        link = self._link
        value = await self.on_question(question.content) if self.on_question else None
        if self._link is link:  # another router numbers its questions anew
            self._send(Answer(question.id, value))

    def _on_link_lost(self, lasted: float) -> None:
        log.warning("Lost the router. %d requests wait for the next.", self.outputs.num_requests)
        self._link = None
        self._is_linked.clear()
        self.outputs.on_link_lost()
        for ask_id in self._answers:
            self._resolve(ask_id, None)
        self._num_futile_links = self._num_futile_links + 1 if lasted < FUTILE_SECONDS else 0
        if self._num_futile_links >= MAX_FUTILE_LINKS:
            self._num_futile_links = 0
            cause = f"The request was given up: the router died {MAX_FUTILE_LINKS} times in a row without a token."
            self.outputs.fail_unsent(RequestError(cause, status=500), waited=-math.inf)

    def _send(self, command: Command) -> None:
        self._commands.append(command)
        self._flush()

    def _flush(self, *, has_masks: bool = False, even_if_empty: bool = False) -> None:
        if self._link is None:
            return
        self.outputs.fill_masks()
        if self.outputs.has_resting_grammars and self._rest is None:
            self._rest = self._loop.call_later(REST_SECONDS, self._after_rest)
        commands = self._commands + self.outputs.take_commands()
        if not (commands or has_masks or even_if_empty):
            return
        if self.pending_report.calls:
            commands.append(self.pending_report.message())
            self.pending_report = PendingReport()
        self._counts["generation_tokens"] += self.outputs.num_generated
        self._link.send(pickle.dumps(ToRouter(commands, dict(self._counts), has_masks), pickle.HIGHEST_PROTOCOL))
        self.outputs.num_generated = 0
        self._counts.clear()
        self._commands = []
        self._quiet_seconds = 0.0

    def _after_rest(self) -> None:
        self._rest = None
        self._flush()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            limits = self.state.limits
            if self._link is None:
                cause = f"The router is not running, after {limits.recovery_timeout_s:g} s of waiting."
                self.outputs.fail_unsent(RequestError(cause, status=503), waited=limits.recovery_timeout_s)
                continue
            self._silent_seconds += TICK_SECONDS
            self._quiet_seconds += TICK_SECONDS
            if self._silent_seconds > max(limits.hang_timeout_s, LEAST_SILENCE_SECONDS):
                self._link.close()
            elif self._quiet_seconds >= HEARTBEAT_SECONDS or self.pending_report.calls:
                self._flush(even_if_empty=True)
