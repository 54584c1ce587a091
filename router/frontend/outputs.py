"""The output processor: a front end's requests, and all work on their text and grammars.

The router knows only token ids. This detokenises them, ends a request at a stop string, and computes each grammar's
next mask. It does no I/O: it takes the router's updates, and leaves commands for it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np

from router.errors import RequestError
from router.frontend.timeline import Timeline
from router.history import Milestone
from router.limits import NO_QUOTA, Quota
from router.link.messages import Command, End, Mask, Park, RequestUpdate, Submit
from router.link.packing import apply, mirrors_of, pack
from router.scheduling.request import Finish, Request


class TokenReader(Protocol):
    """An incremental detokeniser."""

    def push(self, token: int, is_stop: bool, may_stop: bool) -> str | None:
        """Returns the stop string that this token completed."""

    def close(self) -> None: ...


class TokenMatcher(Protocol):
    """A request's place in its grammar. `mask` and `advance` may raise `RequestError`."""

    def ready(self) -> bool:
        """False while its call has used up its share of the front end's time."""

    def mask(self) -> np.ndarray: ...

    def advance(self, token: int) -> None: ...


@dataclass(eq=False)
class RequestStream:
    """A request, and those who follow its tokens."""

    request: Request
    detokenizer: TokenReader | None = None
    constraint: TokenMatcher | None = None
    notify: Callable[[], None] = lambda: None  # called when there are new tokens, and at the end
    num_processed: int = 0  # output tokens
    timeline: Timeline = field(default_factory=Timeline, kw_only=True)

    def read_tokens(self) -> None:
        """Reads the new tokens. The router may have run past a stop string, so what follows one is trimmed."""
        request = self.request
        if finish := self._read_to_an_end():
            request.finish = finish
            request.truncate(self.num_processed)
        if request.finish and self.detokenizer:
            self.detokenizer.close()

    def _read_to_an_end(self) -> Finish | None:
        sampling = self.request.sampling
        for token in self.request.output_tokens[self.num_processed :]:
            self.num_processed += 1
            is_stop = token.id in sampling.stop_ids
            may_stop = self.num_processed >= sampling.min_tokens
            if self.detokenizer and (matched := self.detokenizer.push(token.id, is_stop, may_stop)):
                return Finish("stop", matched)
            if self.constraint and not is_stop:
                try:
                    self.constraint.advance(token.id)
                except RequestError as error:
                    return Finish("error", error=error)
        return None


@dataclass(eq=False)
class Submission:
    """The requests of one call."""

    streams: dict[int, RequestStream]  # by key
    resume_key: str
    is_new: bool  # no router has let it into the queue
    quota: Quota
    interrupted_at: float | None = None  # when its router was lost


class Entry(NamedTuple):
    stream: RequestStream
    submission: Submission
    twin: Request | None


class OutputProcessor:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.num_generated = 0  # tokens that were kept; the caller resets it
        self._clock = clock
        self._keys = count()
        self._entries: dict[int, Entry] = {}  # the unfinished requests, by key
        self._unsent: dict[Submission, None] = {}  # in order of arrival
        self._awaiting_mask: dict[int, TokenMatcher] = {}
        self._commands: list[Command] = []

    @property
    def num_requests(self) -> int:
        return len(self._entries)

    @property
    def num_new_requests(self) -> int:
        """Those that no router has seen."""
        return sum(len(submission.streams) for submission in self._unsent if submission.is_new)

    @property
    def has_resting_grammars(self) -> bool:
        return bool(self._awaiting_mask)

    def add(
        self, streams: Sequence[RequestStream], resume_key: str = "", is_new: bool = True, quota: Quota = NO_QUOTA
    ) -> Submission:
        """The streams of a resumed call have read the tokens that they come with, and some may have finished."""
        submission = Submission({next(self._keys): stream for stream in streams}, resume_key, is_new, quota)
        for mirror in mirrors_of(_requests_of(submission)):
            stream = submission.streams[mirror.key]
            if stream.request.finish is None:
                self._entries[mirror.key] = Entry(stream, submission, mirror.twin.request if mirror.twin else None)
                if stream.constraint:
                    stream.request.constrained = True
                    self._awaiting_mask[mirror.key] = stream.constraint
        self._unsent[submission] = None
        return submission

    def drop(self, submission: Submission, may_resume: bool) -> None:
        """Its client has left, or has got an error."""
        keys = [key for key in submission.streams if key in self._entries]
        if keys and may_resume and submission.resume_key and submission not in self._unsent:
            self._commands.append(Park(keys[0]))
            self._unsent[submission] = None  # so that no `End` follows
        for key in keys:
            self._end(key, Finish("abort"))
        self._unsent.pop(submission, None)

    def fail_unsent(self, error: RequestError, waited: float) -> None:
        """Ends the requests that have waited for a router for this many seconds."""
        for submission in list(self._unsent):
            arrived_at = next(iter(submission.streams.values())).request.arrived_at
            if self._clock() - max(arrived_at, submission.interrupted_at or arrived_at) >= waited:
                for key in submission.streams.keys() & self._entries.keys():
                    self._end(key, Finish("error", error=error))
                del self._unsent[submission]

    def on_milestones(self, milestones: Iterable[tuple[int, Milestone]]) -> None:
        for key, milestone in milestones:
            if entry := self._entries.get(key):
                entry.stream.timeline.note(self._clock(), milestone)

    def on_updates(self, updates: Iterable[RequestUpdate]) -> None:
        for update in updates:
            entry = self._entries.get(update.key)
            if entry is None:  # it has ended here, and the router has yet to hear
                continue
            stream = entry.stream
            request = stream.request
            num_before = stream.num_processed
            apply(update, request, entry.twin)
            stream.read_tokens()
            self.num_generated += stream.num_processed - num_before
            if request.finish:
                self._close(update.key)
            elif stream.constraint and update.tokens:
                request.allowed = None
                self._awaiting_mask[update.key] = stream.constraint
            stream.notify()

    def fill_masks(self) -> None:
        """A request whose grammar must rest gets no mask, and so takes a later step."""
        for key, constraint in list(self._awaiting_mask.items()):
            if not constraint.ready():
                continue
            del self._awaiting_mask[key]
            stream, submission, _ = self._entries[key]
            try:
                stream.request.allowed = constraint.mask()
            except RequestError as error:
                self._end(key, Finish("error", error=error))
            else:
                if submission not in self._unsent:
                    self._commands.append(Mask(key, stream.num_processed, stream.request.allowed))

    def take_commands(self) -> list[Command]:
        """For the present link, which must deliver them or break."""
        now = self._clock()
        commands, self._commands = self._commands, []
        for submission in self._unsent:
            interrupted_for = None if submission.interrupted_at is None else now - submission.interrupted_at
            requests = pack(_requests_of(submission), now)
            commands.append(
                Submit(requests, submission.resume_key, submission.is_new, interrupted_for, submission.quota)
            )
            submission.is_new = False
        self._unsent.clear()
        return commands

    def on_link_lost(self) -> None:
        """The next router gets every unfinished call, with all that it has made so far."""
        self._commands.clear()
        submissions = dict.fromkeys(entry.submission for entry in self._entries.values())
        for submission in submissions.keys() - self._unsent.keys():
            submission.interrupted_at = self._clock()
            self.on_milestones((key, Milestone("interrupted", "The router was lost.")) for key in submission.streams)
        self._unsent = submissions

    def _end(self, key: int, finish: Finish) -> None:
        stream = self._entries[key].stream
        stream.request.finish = finish
        stream.read_tokens()
        self._close(key)
        stream.notify()

    def _close(self, key: int) -> None:
        stream, submission, _ = self._entries.pop(key)
        self._awaiting_mask.pop(key, None)
        stream.timeline.ended_at = self._clock()
        assert stream.request.finish
        if submission not in self._unsent:
            self._commands.append(End(key, stream.num_processed, stream.request.finish))


def _requests_of(submission: Submission) -> dict[int, Request]:
    return {key: stream.request for key, stream in submission.streams.items()}
