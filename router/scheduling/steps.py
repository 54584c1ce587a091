"""Packs the running requests of a route into steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from router.errors import RequestError
from router.scheduling.allocation import Part, Tenancy
from router.scheduling.request import Request
from router.scheduling.routes import Route, max_step_tokens, prompt_step
from shards.messages import BLOCK, Chunk, Output, Step

DRAFT_WITH_AT_MOST = 4  # requests in a step; a fuller one has no idle arithmetic to spend on guesses


@dataclass(eq=False)
class Flight:
    """A step, from when it is packed until the scheduler has taken in its result."""

    route: Route
    parts: list[Part] = field(default_factory=list)
    chunks: list[list[Chunk]] = field(default_factory=list)  # per part, per hop
    tokens: int = 0
    draws: int = 0
    id: int = 0
    live: tuple[int, ...] = ()
    after: list["Flight"] = field(default_factory=list)  # hold earlier chunks of its requests: each hop must wait
    sent_at: float = 0.0
    deadline_from: float | None = 0.0  # None while the engine looks for the step
    excused_up_to: int | None = None  # once overdue: the latest step that it may be queued behind
    outcome: Output | BaseException | None = None
    dropped: bool = False
    handles: list[Any] = field(default_factory=list)  # the engine's, per hop

    @property
    def stands_alone(self) -> bool:
        """It waits for no other step, and none will wait for it: each of its requests needs a token from it first."""
        return not self.after and all(chunks[0].draws for chunks in self.chunks)

    def steps(self, epoch: str, now: float = 0.0) -> list[Step]:
        by_hop = zip(self.route, zip(*self.chunks))
        return [Step(self.id, epoch, hop.span, list(chunks), self.live, now) for hop, chunks in by_hop]


def pack(
    route: Route,
    tenancies: list[Tenancy],
    quota: int,
    make_room: Callable[[Tenancy, int], bool],
    fail: Callable[[Request, RequestError], None],
) -> Flight | None:
    """Single tokens first, but only `quota` of them, so that all stages have work. Prompts fill the rest."""
    flight, budget = Flight(route), max_step_tokens(route)
    decoding = [each for each in tenancies if len(each.request.tokens) - each.sent == 1][:quota]
    prefilling = [each for each in tenancies if len(each.request.tokens) - each.sent > 1]
    prefilling.sort(key=lambda each: each.request.call.turn)
    drafting = not prefilling and len(decoding) <= DRAFT_WITH_AT_MOST and all(hop.peer.info.rewinds for hop in route)
    if prefilling:  # by their whole length, and with those that have finished, so that their steps do not dwindle
        prompts = sum(len(each.request.tokens) - each.start for each in prefilling)
        for each in prefilling:
            each.backlog = max(each.backlog, prompts)
        budget = min(budget, len(decoding) + prompt_step(route, max(each.backlog for each in prefilling)))
    for tenancy in (*decoding, *prefilling):
        if flight.tokens == budget:
            break
        if (constraint := tenancy.request.constraint) and not constraint.ready():
            continue
        end = tenancy.next_end(budget - flight.tokens)
        if tenancy.closed or not make_room(tenancy, end):
            continue
        drafts = _drafts(tenancy, end, (budget - flight.tokens) // len(decoding) - 1) if drafting else []
        try:
            part, chunks = tenancy.send(end, drafts)
        except RequestError as error:
            fail(tenancy.request, error)
            continue
        flight.parts.append(part)
        flight.chunks.append(chunks)
        flight.tokens += part.length
        flight.draws += chunks[0].draws
    return flight if flight.parts else None


def _drafts(tenancy: Tenancy, end: int, most: int) -> list[int]:
    request = tenancy.request
    most = min(most, request.most_positions - end)
    if tenancy.slotted:  # a snapshot needs a chunk that ends with the block
        most = min(most, -end % BLOCK)
    if not request.drafter or request.constraint or most <= 0:
        return []
    drafts = request.drafter.propose(most)
    return [] if drafts and tenancy.grow(end + len(drafts)) else drafts
