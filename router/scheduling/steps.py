"""Packs the running requests of a route into steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from router.scheduling.allocation import Allocation, ScheduledChunk
from router.scheduling.routes import Route, max_step_tokens, prompt_step
from shards.protocol.messages import BLOCK, Chunk, Output, Step

DRAFT_WITH_AT_MOST = 4  # requests in a step; a fuller one has no idle arithmetic to spend on guesses


@dataclass(eq=False)
class PendingStep:
    """A step, from when it is packed until the scheduler has taken in its result."""

    route: Route
    chunks: list[ScheduledChunk] = field(default_factory=list)
    hop_chunks: list[list[Chunk]] = field(default_factory=list)  # the messages: [chunk][hop]
    tokens: int = 0
    num_samples: int = 0
    id: int = 0
    live: tuple[int, ...] = ()
    after: list["PendingStep"] = field(default_factory=list)  # hold earlier chunks of its requests: each hop must wait
    sent_at: float = 0.0
    deadline_from: float | None = 0.0  # None while the step loop looks for the step
    excused_up_to: int | None = None  # once overdue: the latest step that it may be queued behind
    outcome: Output | BaseException | None = None
    dropped: bool = False
    leads: bool = False  # it may get a follower: a step that takes its samples straight from the last hop
    leader: "PendingStep | None" = None  # the step that it follows, until that one's result is taken in
    is_followed: bool = False
    has_returned: bool = False  # its outcome has reached the router, so it is too late to follow it

    @property
    def is_independent(self) -> bool:
        """It needs no order with other steps: it continues none in flight but its leader, and every chunk samples."""
        return not self.after and all(hop_chunks[0].num_samples for hop_chunks in self.hop_chunks)

    @property
    def wants_follower(self) -> bool:
        """Only one step goes ahead of the router, since each would be wasted on a request that stops."""
        return self.leads and not (self.is_followed or self.leader or self.has_returned)

    def messages(self, epoch: str, now: float = 0.0) -> list[Step]:
        by_hop = zip(self.route, zip(*self.hop_chunks))
        return [Step(self.id, epoch, hop.span, list(hop_chunks), self.live, now) for hop, hop_chunks in by_hop]

    def forget_inputs(self) -> None:
        """Once it is sent. Or each step of a long prompt would keep all the earlier ones alive."""
        self.after = []
        self.hop_chunks = []


def pack(
    route: Route,
    allocations: list[Allocation],
    quota: int,
    make_room: Callable[[Allocation, int], bool],
    sources: Mapping[Allocation, int],
) -> PendingStep | None:
    """Continuous batching with chunked prefill. At most `quota` requests decode, so that all stages have work.

    `sources` are the requests whose next token is still being sampled, each by that chunk of the step's leader.
    """
    step = PendingStep(route)
    budget = max_step_tokens(route)
    unscheduled = {each: len(each.request.tokens) - each.num_scheduled for each in allocations if not each.loading}
    decoding = [each for each, count in unscheduled.items() if count == 1 or each in sources][:quota]
    prefilling = [each for each, count in unscheduled.items() if count > 1]
    prefilling.sort(key=lambda each: each.request.call.turn)
    drafting = not prefilling and may_draft(len(decoding))
    if prefilling:
        budget = min(budget, len(decoding) + prompt_step(route, _peak_backlog(prefilling)))
    for allocation in (*decoding, *prefilling):
        if step.tokens == budget:
            break
        if allocation.closed or allocation.request.awaits_mask:
            continue
        if allocation in sources:
            chunk, hop_chunks = allocation.send_ahead(sources[allocation])
        else:
            end = allocation.next_end(budget - step.tokens)
            if not make_room(allocation, end):
                continue
            drafts = _drafts(allocation, end, (budget - step.tokens) // len(decoding) - 1) if drafting else []
            chunk, hop_chunks = allocation.send(end, drafts)
        step.chunks.append(chunk)
        step.hop_chunks.append(hop_chunks)
        step.tokens += chunk.length
        step.num_samples += hop_chunks[0].num_samples
    return step if step.chunks else None


def may_draft(num_decoding: int) -> bool:
    return num_decoding <= DRAFT_WITH_AT_MOST


def _peak_backlog(prefilling: list[Allocation]) -> int:
    """Chunks are sized by a burst's peak, or they would dwindle as its prompts finish."""
    backlog = sum(len(each.request.tokens) - each.start for each in prefilling)
    for each in prefilling:
        each.backlog = max(each.backlog, backlog)
    return max(each.backlog for each in prefilling)


def _drafts(allocation: Allocation, end: int, most: int) -> list[int]:
    request = allocation.request
    most = min(most, request.most_positions - end)
    if allocation.takes_snapshots:  # a snapshot needs a block's last token to be no draft
        most = min(most, (-end - 1) % BLOCK)
    if not request.drafter or request.constrained or most <= 0:
        return []
    drafts = request.drafter.propose(most)
    return [] if drafts and allocation.grow(end + len(drafts)) else drafts
