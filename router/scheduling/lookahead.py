"""Asynchronous scheduling: which steps get a follower, which is sent before their tokens are back.

The shards then do not wait for the router between two tokens. The price is one wasted chunk for each request that ends
on a stop token, and up to a step more before a new prompt starts.
"""

from typing import Literal

from router.scheduling.allocation import Allocation
from router.scheduling.balancer import Balancer
from router.scheduling.drafting import LOOKUP_WITH_AT_MOST
from router.scheduling.steps import PendingStep

Mode = bool | Literal["auto"]

# About what the router keeps the shards waiting between two steps. `python -m benchmarks.async_scheduling` measures it.
GAP_SECONDS = 0.001
GAP_SECONDS_PER_CHUNK = 0.00003
LEAST_GAIN = 0.05  # of a step's time


def should_lead(step: PendingStep, mode: Mode, balancer: Balancer) -> bool:
    """Whether to try for a follower, as the step is launched."""
    if not (mode and step.num_samples):
        return False
    # A grammar's mask needs the token, and after drafts even the position is unknown. A request that could not follow
    # would run in only every other step, so the whole step waits.
    if step.wants_drafts or any(chunk.drafts or chunk.allocation.request.constrained for chunk in step.chunks):
        return False
    if mode is True:
        return True
    seconds = balancer.expected_seconds(step.route, step.tokens)  # 0 until a step has been measured
    return 0 < LEAST_GAIN * seconds <= GAP_SECONDS + GAP_SECONDS_PER_CHUNK * len(step.chunks)


def sources_in(leader: PendingStep) -> dict[Allocation, int]:
    """The requests that go on after `leader`, each with the index of its chunk. Empty if any needs the router first."""
    sources = {}
    drafting = len(leader.chunks) <= LOOKUP_WITH_AT_MOST
    for index, chunk in enumerate(leader.chunks):
        allocation = chunk.allocation
        request = allocation.request
        is_sampling = chunk.position + chunk.length == len(request.tokens)
        is_last_token = len(request.output_tokens) + 1 >= request.max_tokens
        if allocation.closed or not is_sampling or is_last_token:
            continue
        if drafting and request.drafter and request.drafter.is_promising():
            return {}
        if allocation.grow(len(request.tokens) + 1):  # a token that may never be needed preempts nobody
            return {}
        sources[allocation] = index
    return sources
