"""The router's end of the links to front ends: it reads their commands, and sends each at most one message a step."""

import asyncio
import logging
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from router.cluster.key_usage import KeyUsage
from router.cluster.relay import Listener, Relay
from router.errors import RequestError
from router.history import Incidents
from router.json_types import Json
from router.limits import Overrides
from router.link.links import Link
from router.link.messages import (
    ASK_FRONT_ENDS,
    HEARTBEAT_SECONDS,
    LEAST_SILENCE_SECONDS,
    Answer,
    Ask,
    Command,
    End,
    Hello,
    KeyNames,
    Mask,
    Park,
    Process,
    Report,
    State,
    Submit,
    ToFrontEnd,
    ToRouter,
)
from router.scheduling.metrics import Metrics
from router.sessions.table import RequestTable, Session
from router.tasks import Tasks

log = logging.getLogger("lapstrake")


class Core(Protocol):
    """What links need of the engine."""

    metrics: Metrics
    key_usage: KeyUsage
    incidents: Incidents

    def state(self) -> State: ...

    def greet(self, hello: Hello) -> None: ...

    def submit(self, session: Session, submit: Submit) -> None: ...

    def configure(self, deployment: str, overrides: Overrides) -> None: ...

    def stream_interval(self) -> float: ...

    def wake(self) -> None: ...


@dataclass(eq=False)
class Peer:
    link: Link
    session: Session = field(default_factory=Session)
    process: Process | None = None  # nothing is sent before its `Hello`: its end of the link may not be ready
    answers: list[Answer] = field(default_factory=list)
    listener: Listener = field(default_factory=Listener)
    state: State | None = None  # as last sent
    keys_error: str | None = None
    silent_seconds: float = 0.0  # counted in ticks, so that a pause of this process is not held against it
    quiet_seconds: float = 0.0  # since it was last sent anything
    tokens_sent_at: float = -math.inf


class FrontEnds:
    def __init__(self, core: Core, table: RequestTable, tasks: Tasks, clock: Callable[[], float]) -> None:
        self._core = core
        self._clock = clock
        self._table = table
        self._tasks = tasks
        self._peers: list[Peer] = []
        self._relay = Relay(core.wake)
        self._state: State | None = None  # None: it may have changed
        self._owing_masks: set[Peer] = set()
        self._has_masks = asyncio.Event()

    def accept(self, link: Link) -> None:
        peer = Peer(link)
        self._peers.append(peer)
        self._tasks.spawn(self._serve(peer))

    def close(self) -> None:
        for peer in self._peers:
            peer.link.close()

    def describe(self) -> list[Json]:
        entries = [
            peer.process._asdict() | {"requests": len(peer.session.calls)} for peer in self._peers if peer.process
        ]
        return sorted(entries, key=lambda entry: (entry["node_id"], entry["pid"]))

    def keys_errors(self) -> list[str]:
        return sorted({peer.keys_error for peer in self._peers if peer.keys_error})

    # Receiving

    async def _serve(self, peer: Peer) -> None:
        while messages := await peer.link.inbox.take():
            peer.silent_seconds = 0.0
            for message in messages:
                self._receive(peer, pickle.loads(message))
        self._peers.remove(peer)
        self._relay.leave(peer.listener)
        self._settle_masks(peer)
        peer.link.close()
        if peer.session.calls:
            self._core.incidents.note("failure", f"A front end was lost. Its open requests: {len(peer.session.calls)}.")
        self._table.close(peer.session)
        self._core.wake()

    def _receive(self, peer: Peer, message: ToRouter) -> None:
        for name, count in message.counts.items():
            getattr(self._core.metrics, name).inc(count)
        for command in message.commands:
            self._obey(peer, command)
        if message.has_masks:
            self._settle_masks(peer)
        if message.commands:
            self._core.wake()

    def _obey(self, peer: Peer, command: Command) -> None:
        if isinstance(command, Mask):
            return self._table.set_mask(peer.session, command)
        self._state = None
        match command:
            case Submit():
                self._core.submit(peer.session, command)
            case End():
                self._table.end(peer.session, command)
            case Park():
                self._table.park(peer.session, command)
            case Ask():
                self._tasks.spawn(self._answer(peer, command))
            case Answer():
                self._relay.on_answer(peer.listener, command)
            case Overrides():
                self._core.configure("api", command)
            case Report():
                self._core.key_usage.add(command)
                for failure in command.failures:
                    self._core.incidents.add(failure)
            case KeyNames():
                peer.keys_error = command.error
                self._core.key_usage.expect(command.names)
            case Hello():
                peer.process = command.process
                self._core.greet(command)
                self._relay.join(peer.listener)

    async def _answer(self, peer: Peer, ask: Ask) -> None:
        """It runs to its end even if the client or the front end leaves."""
        try:
            if ask.method == ASK_FRONT_ENDS:
                answer = Answer(ask.id, await self._relay.ask(peer.listener, *ask.args))
            else:
                answer = Answer(ask.id, await getattr(self._core, ask.method)(*ask.args))
        except RequestError as error:
            answer = Answer(ask.id, error=error)
        except Exception as error:
            log.exception("The router could not answer %s", ask.method)
            answer = Answer(ask.id, error=RequestError(f"The router failed with {type(error).__name__}.", status=500))
        peer.answers.append(answer)
        self._state = None
        self._core.wake()

    # Sending

    def publish(self) -> None:
        """Plain tokens wait for the stream interval, and then for the next step or tick. All else leaves at once."""
        now = self._clock()
        interval = self._core.stream_interval()
        self._table.collect()
        self._state = state = self._state or self._core.state()
        for peer in self._peers:
            session = peer.session
            is_outdated = peer.state is not state and peer.state != state
            questions = peer.listener.questions
            has_due_updates = session.updates and (now - peer.tokens_sent_at >= interval or session.is_urgent)
            has_news = has_due_updates or session.milestones or peer.answers or questions or is_outdated
            if not (peer.process and (has_news or peer.quiet_seconds >= HEARTBEAT_SECONDS)):
                continue
            new_state = state if is_outdated else None
            message = ToFrontEnd(
                session.updates,
                peer.answers,
                new_state,
                session.wants_masks,
                tuple(questions),
                tuple(session.milestones),
            )
            peer.link.send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
            if session.wants_masks:
                self._owing_masks.add(peer)
            if session.updates:
                peer.tokens_sent_at = now
            session.updates = []
            session.milestones.clear()
            session.wants_masks = False
            peer.answers = []
            questions.clear()
            peer.state = state
            peer.quiet_seconds = 0.0

    def refresh_state(self) -> None:
        """The next message carries any change of the state. Otherwise that takes up to a tick."""
        self._state = None

    async def await_masks(self, patience: float) -> None:
        """Sends the new tokens of constrained requests ahead, so that their masks are in time for the next step.

        Without the wait they would run in every other step, or in steps of their own.
        """
        self._table.collect()
        if any(peer.session.wants_masks for peer in self._peers):
            self._has_masks.clear()
            self.publish()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._has_masks.wait()
            self._owing_masks.clear()

    def _settle_masks(self, peer: Peer) -> None:
        self._owing_masks.discard(peer)
        if not self._owing_masks:
            self._has_masks.set()

    def tick(self, seconds: float, hang_timeout: float) -> None:
        self._state = None
        self._table.parking.expire()
        self._table.quotas.tick()
        self._relay.tick(seconds)
        for peer in self._peers:
            peer.quiet_seconds += seconds
            peer.silent_seconds += seconds
            # Twice as long as the front end waits for the router: a burst of requests can hold up its loop.
            if peer.silent_seconds > 2 * max(hang_timeout, LEAST_SILENCE_SECONDS):
                log.warning("Lost a front end, which has been silent for %g s", peer.silent_seconds)
                peer.link.close()
