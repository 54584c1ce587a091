"""Packs the running requests of a route into steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from router.scheduling.allocation import Allocation, ScheduledChunk
from router.scheduling.drafting import choose_count, drafts_to_request, drafts_to_verify
from router.scheduling.routes import Route, max_step_tokens, prompt_step
from shards.protocol.messages import Chunk, Output, Step


@dataclass(eq=False)
class PendingStep:
    """A step, from when it is packed until the scheduler has taken in its result."""

    route: Route
    chunks: list[ScheduledChunk] = field(default_factory=list)
    hop_chunks: list[list[Chunk]] = field(default_factory=list)  # the messages: [chunk][hop]
    tokens: int = 0
    num_samples: int = 0
    wants_drafts: bool = False  # of the last hop's head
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
    count = 0 if prefilling else choose_count(route, len(decoding))
    if prefilling:
        budget = min(budget, len(decoding) + prompt_step(route, _peak_backlog(prefilling)))
    for allocation in (*decoding, *prefilling):
        if step.tokens == budget:
            break
        if allocation.closed or allocation.request.awaits_mask:
            continue
        if allocation in sources:
            wanted = drafts_to_request(allocation, allocation.num_scheduled + 1, count)
            chunk, hop_chunks = allocation.send_ahead(sources[allocation], wanted)
        else:
            end = allocation.next_end(budget - step.tokens)
            if not make_room(allocation, end):
                continue
            drafts = []
            if not prefilling:
                most = (budget - step.tokens) // (len(decoding) - len(step.chunks)) - 1
                drafts = drafts_to_verify(allocation, end, most, len(decoding))
            wanted = drafts_to_request(allocation, end + len(drafts), count)
            chunk, hop_chunks = allocation.send(end, drafts, wanted)
        step.wants_drafts |= wanted > 0
        step.chunks.append(chunk)
        step.hop_chunks.append(hop_chunks)
        step.tokens += chunk.length
        step.num_samples += hop_chunks[0].num_samples
    return step if step.chunks else None


def _peak_backlog(prefilling: list[Allocation]) -> int:
    """Chunks are sized by a burst's peak, or they would dwindle as its prompts finish."""
    backlog = sum(len(each.request.tokens) - each.start for each in prefilling)
    for each in prefilling:
        each.backlog = max(each.backlog, backlog)
    return max(each.backlog for each in prefilling)
