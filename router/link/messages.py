"""What a front end and the router say to each other. Each side batches its news into one message a step."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from router.errors import RequestError
from router.history import Incident, Milestone
from router.limits import NO_QUOTA, Limits, Overrides, Quota
from router.scheduling.request import Finish
from shards.protocol.heartbeat import Pause
from shards.protocol.messages import Sampling, Token, Weights

HEARTBEAT_SECONDS = 1.0  # each side sends at least this often
LEAST_SILENCE_SECONDS = 3.0  # before either gives the other up, however short `hang_timeout_s` is
ASK_FRONT_ENDS = "ask_front_ends"


class Process(NamedTuple):
    pid: int
    node_id: str


class Details(NamedTuple):
    """What seldom changes about a request."""

    cached_tokens: int | None = None
    restarts: int = 0
    loaded_at: int | None = None
    versions: tuple[tuple[str, int], ...] = ()
    finish: Finish | None = None
    prompt_logprobs: tuple[Token, ...] = ()  # the new ones


class RequestUpdate(NamedTuple):
    """What a request has gained since its last update."""

    key: int  # the front end's number for the request
    tokens: list[Token]
    details: Details | None = None  # None: unchanged
    rows: np.ndarray | None = None  # routed experts, where the client asks for them
    shared_blocks: int = 0  # leading blocks of routed experts that its twin has too, and `rows` leaves out


class PackedRequest(NamedTuple):
    """All that is needed to go on with a request elsewhere. Twins share the first two, which pickle then sends once."""

    prompt: "array[int]"
    digests: bytes  # of the prompt's blocks, so that the router need not hash them
    sampling: Sampling
    max_tokens: int
    id: str
    salt: str
    prompt_logprobs_from: int | None
    returns_experts: bool
    constrained: bool
    allowed: np.ndarray | None
    age: float  # seconds since it arrived; the two sides share no clock
    progress: RequestUpdate


class Answer(NamedTuple):
    id: int
    value: object = None
    error: RequestError | None = None


# From a front end to the router


class Hello(NamedTuple):
    """The first command on a link. It passes on what the front end has heard from earlier routers."""

    process: Process
    weights: Weights
    pause: Pause
    incidents: tuple[Incident, ...] = ()


class Submit(NamedTuple):
    """The requests of one call."""

    requests: list[PackedRequest]
    resume_key: str = ""  # under which the router keeps them for a client that comes back
    is_new: bool = True  # else it has passed the queue's limit before
    interrupted_for: float | None = None  # seconds since its router was lost
    quota: Quota = NO_QUOTA


class Mask(NamedTuple):
    key: int
    num_output_tokens: int  # so far: it is for the next one
    allowed: np.ndarray


class End(NamedTuple):
    """How a request ended for its client. Every request gets one, since a stop string shows only in the front end."""

    key: int
    num_output_tokens: int
    finish: Finish


class Park(NamedTuple):
    """The client of a resumable call has left."""

    key: int  # of any of its requests that has had no `End`


class Ask(NamedTuple):
    """Calls one of `Engine`'s coroutines or, with `ASK_FRONT_ENDS`, puts its one argument to the other front ends."""

    id: int
    method: str
    args: tuple[object, ...]


class Report(NamedTuple):
    """The calls that have ended since the last report."""

    calls: dict[tuple[str, int], int]  # by the key's name and the status
    tokens: dict[tuple[str, str], int]  # by the key's name and their kind
    failures: tuple[Incident, ...]


class KeyNames(NamedTuple):
    """Of the keys that a front end takes."""

    names: tuple[str, ...] = ()
    error: str | None = None  # why it has refused its keys file


Command = Hello | Submit | Mask | End | Park | Ask | Answer | Overrides | Report | KeyNames


class ToRouter(NamedTuple):
    commands: list[Command]
    counts: dict[str, int]  # to add to the counters of these names in `Metrics`
    has_masks: bool = False  # it answers `wants_masks`


# From the router to a front end


class State(NamedTuple):
    """What a front end must know without asking."""

    limits: Limits
    weights: Weights = Weights()
    pause: Pause = Pause()
    capacity: int = 0  # the most tokens of one request that a route can hold; 0 while there is none
    is_full: bool = False  # the queue
    incidents: tuple[Incident, ...] = ()  # only to pass on to the next router


class Question(NamedTuple):
    """From another front end. The reply is an `Answer`, whose value is None if this one cannot tell."""

    id: int
    content: object


class ToFrontEnd(NamedTuple):
    updates: list[RequestUpdate]
    answers: list[Answer]
    state: State | None = None  # None: unchanged
    wants_masks: bool = False  # the next step waits a moment for those of the updated requests
    questions: tuple[Question, ...] = ()
    milestones: tuple[tuple[int, Milestone], ...] = ()  # each with its request's key

    def __reduce__(self) -> tuple[Callable[..., "ToFrontEnd"], tuple[object, ...]]:
        """Updates and their tokens travel as plain tuples, which pickle several times as fast as named ones."""
        updates = [(update.key, list(map(tuple, update.tokens)), update[2:]) for update in self.updates]
        return _unpickle_news, (updates, self[1:])


def _unpickle_news(updates: list[tuple[Any, ...]], rest: tuple[Any, ...]) -> ToFrontEnd:
    named = [RequestUpdate(key, list(map(Token._make, tokens)), *others) for key, tokens, others in updates]
    return ToFrontEnd(named, *rest)
