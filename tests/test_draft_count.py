"""How many drafts the router asks of a head, on toy shards whose steps take simulated time."""

import random
from collections import Counter

import pytest

from router.scheduling.ngram_drafter import NgramDrafter
from shards.protocol.messages import Span
from tests import toy
from tests.driver import Driver
from tests.toy_requests import assert_complete, request

DRAFT_SECONDS = 0.1  # of a pass through the head; a step of one token takes about 1


class Lookup(NgramDrafter):
    """Proposes the truth up to a length, and by default nothing."""

    length = 0

    def propose(self, most):
        return toy.answer(self.tokens, min(most, self.length))[0] if self.length else []

    def is_promising(self):
        return self.length > 0


class Service:
    """One toy shard. Each draft of its head is right with the chance `accuracy`."""

    def __init__(self, accuracy, seconds_of=lambda tokens: 0.9 + 0.1 * tokens, has_head=True):
        self.accuracy = accuracy
        self.seconds_of = seconds_of
        self.random = random.Random(0)
        self.driver = Driver(caching=False)
        self.shard = toy.ToyShard(Span(0, 7), blocks=256, seq_slots=16, step_tokens=128)
        self.driver.join(self.shard.info, self.step, has_draft_head=has_head)
        self.truth = {}  # by sequence slot
        self.asked = Counter()

    def step(self, step, previous):
        output = self.shard(step, previous)
        drafts = []
        for chunk, sampled in zip(step.chunks, output.sampled):
            if chunk.init:
                self.truth[chunk.seq_slot] = chunk.tokens + toy.answer(chunk.tokens, 110)[0]
            ahead = self.truth[chunk.seq_slot][chunk.position + 1 + len(sampled) :][: chunk.num_drafts]
            drafts.append([(token + (self.random.random() > self.accuracy)) % toy.VOCABULARY for token in ahead])
        passes = max(map(len, drafts))
        self.asked[passes] += 1
        seconds = self.seconds_of(sum(len(chunk.tokens) for chunk in step.chunks)) * self.random.uniform(0.95, 1.05)
        self.driver.now += seconds + DRAFT_SECONDS * passes
        return output._replace(drafts=drafts, draft_seconds=DRAFT_SECONDS * passes)

    def run(self, streams=1, turns=3, lookup=0, drafts=True):
        """Tokens a second."""
        began = self.driver.now
        self.asked.clear()
        for _ in range(turns):
            requests = [request([self.random.randrange(5), 1], 100) for _ in range(streams)]
            for each in requests if drafts else ():
                each.drafter = Lookup(each.tokens)
                each.drafter.length = lookup
            assert_complete(*self.driver.run(requests))
        self.driver.assert_empty()
        return 100 * streams * turns / (self.driver.now - began)

    @property
    def usual_count(self):
        return self.asked.most_common(1)[0][0]


def best_rate(accuracy, seconds_of):
    rounds = [(sum(accuracy**depth for depth in range(k + 1)), seconds_of(k + 1) + DRAFT_SECONDS * k) for k in range(5)]
    return max(tokens / seconds for tokens, seconds in rounds)


@pytest.mark.parametrize("accuracy", [0, 0.6, 0.95])
@pytest.mark.parametrize("extra", [0.05, 0.6])  # what one more token adds to a step: on a GPU, and on a CPU
def test_one_stream_comes_close_to_the_best_count(accuracy, extra):
    service = Service(accuracy, lambda tokens: 1 + extra * (tokens - 1))
    assert service.run(turns=6) > (0.9 if accuracy else 0.96) * best_rate(accuracy, service.seconds_of)


def test_a_head_is_given_up_and_taken_up_again():
    service = Service(accuracy=0)
    service.run()
    assert service.usual_count == 0
    service.accuracy = 1
    service.run(turns=6)
    assert service.usual_count == 4


def test_a_batch_that_is_bound_by_arithmetic_gets_no_drafts():
    service = Service(accuracy=0.8, seconds_of=lambda tokens: max(1, tokens / 6))
    service.run(streams=12, turns=1)
    assert service.usual_count == 0
    service.run(streams=1)
    assert service.usual_count >= 3


def test_prompt_lookup_goes_on_beside_a_head_and_without_one():
    with_head = Service(accuracy=1).run(turns=1)
    assert Service(accuracy=1).run(turns=1, lookup=20) > 1.3 * with_head
    headless = Service(accuracy=1, has_head=False)
    assert headless.run(turns=1, lookup=20) > 1.3 * with_head and set(headless.asked) == {0}


def test_without_speculation_a_joined_head_is_asked_for_nothing():
    service = Service(accuracy=1)
    service.run(turns=1, drafts=False)
    assert set(service.asked) == {0}
