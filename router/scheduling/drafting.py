"""Chooses the drafts of a step, from prompt lookup and from the last hop's head, and learns from how they fared.

A head's drafts come back with the sampled token, and the request's next chunk verifies them.
"""

from router.scheduling.allocation import Allocation, ScheduledChunk
from router.scheduling.draft_count import Round
from router.scheduling.routes import Route, max_step_tokens
from shards.protocol.messages import BLOCK, Output

LOOKUP_WITH_AT_MOST = 4  # requests in a step; a fuller one has no idle arithmetic to spend on long guesses


def drafts_to_verify(allocation: Allocation, end: int, most: int, num_decoding: int) -> list[int]:
    """What follows position `end` in the request's chunk. Takes the blocks for it."""
    request = allocation.request
    most = min(most, request.most_positions - end)
    if allocation.takes_snapshots:  # a snapshot needs a block's last token to be no draft
        most = min(most, (-end - 1) % BLOCK)
    if not request.drafter or request.constrained or most <= 0:
        return []
    drafts = allocation.head_drafts[:most]
    copied = request.drafter.propose(most) if num_decoding <= LOOKUP_WITH_AT_MOST else []
    if len(copied) > len(drafts) and drafts[:1] in ([], copied[:1]):  # lookup sees further, unless the head disagrees
        drafts = copied
        allocation.head_drafts = []
    return [] if drafts and allocation.grow(end + len(drafts)) else drafts


def choose_count(route: Route, num_decoding: int) -> int:
    """How many drafts each request of a decoding step asks of the head."""
    shard = route[-1].shard
    if not (num_decoding and shard.info.has_draft_head):
        return 0
    return max(0, min(shard.draft_count.choose(num_decoding), max_step_tokens(route) // num_decoding - 1))


def drafts_to_request(allocation: Allocation, end: int, count: int) -> int:
    """For a chunk that ends at `end`. Takes the blocks that the head writes to; without them it drafts fewer."""
    request = allocation.request
    count = min(count, request.most_positions - end - 1)
    if count <= 0 or not request.drafter or request.constrained:
        return 0
    allocation.grow(end + count - 1)
    return count


def take_drafts(route: Route, chunks: list[ScheduledChunk], output: Output, seconds: float) -> None:
    """Learns from a step that took `seconds`, and keeps the head's new drafts for the next."""
    count = route[-1].shard.draft_count
    is_typical = True  # only decoding, and only the head's drafts
    for index, (chunk, sampled) in enumerate(zip(chunks, output.sampled)):
        allocation = chunk.allocation
        if chunk.drafts and allocation.head_drafts:
            count.learn(chunk.drafts, len(sampled) - 1)
        elif chunk.drafts and allocation.request.drafter:
            allocation.request.drafter.learn(chunk.drafts, len(sampled) - 1)
        is_typical &= chunk.length == 1 + (chunk.drafts if allocation.head_drafts else 0)
        allocation.head_drafts = output.drafts[index] if output.drafts else []
    if is_typical and output.drafts:
        count.measure(
            Round(
                requests=len(chunks),
                verified=sum(chunk.drafts for chunk in chunks) / len(chunks),
                verify_seconds=seconds - output.draft_seconds,
                drafted=max(map(len, output.drafts)),
                draft_seconds=output.draft_seconds,
            )
        )
