"""A front end's requests against a scheduler over toy shards: stop strings, grammar masks and routed experts."""

import numpy as np
import pytest

from router.errors import RequestError
from router.frontend.outputs import RequestStream
from router.scheduling.request import Finish
from tests import toy
from tests.driver import Driver
from tests.front_end import FrontEnd
from tests.toy_requests import assert_complete, assert_right, join, request

PROMPT = [1, 2, 3]


class StopsAt:
    """A detokeniser whose `count`th token completes a stop string."""

    def __init__(self, count):
        self.count, self.tokens, self.closed = count, [], 0

    def push(self, token, is_stop, may_stop):
        self.tokens.append(token)
        return "END" if len(self.tokens) == self.count else None

    def close(self):
        self.closed += 1


class Foresight:
    """A drafter that is always right."""

    def __init__(self, tokens):
        self.tokens, self.all = tokens, tokens + toy.answer(tokens, 40)[0]

    def propose(self, most):
        return self.all[len(self.tokens) :][: min(most, 8)]

    def learn(self, drafted, accepted):
        pass


class Grammar:
    """Its mask tells how many tokens it has seen."""

    def __init__(self, fails_in=None):
        self.is_ready, self.tokens, self.fails_in = True, [], fails_in

    def ready(self):
        return self.is_ready

    def mask(self):
        self.check("mask")
        return np.array([len(self.tokens)])

    def advance(self, token):
        self.check("advance")
        self.tokens.append(token)

    def check(self, method):
        if method == self.fails_in and len(self.tokens) == 2:
            raise RequestError("stuck")


def stream_of(prompt, count, **parts):
    return RequestStream(request(prompt, count, returns_experts=True), **parts)


def started(*streams, **options):
    driver = Driver()
    join(driver, 0, 7)
    front = FrontEnd(driver, **options)
    front.outputs.add(streams)
    return front, driver


@pytest.mark.parametrize("max_tokens", [4, 6, 30])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_stop_string_ends_the_request_there_however_far_the_router_has_run(max_tokens, is_late):
    stream = stream_of(PROMPT, max_tokens, detokenizer=StopsAt(4))
    front, driver = started(stream, drafter=lambda copy: Foresight(copy.tokens))
    if is_late:
        front.exchange()
        driver.run()
    front.run()
    assert driver.count("spec_decode_num_accepted_tokens") >= min(max_tokens, 10) - 2
    assert stream.request.finish == Finish("stop", "END")
    assert stream.detokenizer.tokens == stream.request.tokens[3:] == toy.answer(PROMPT, 4)[0]
    assert stream.detokenizer.closed == 1 and front.outputs.num_generated == 4
    sample = driver.metrics.registry.get_sample_value
    assert sample("lapstrake_request_success_total", {"model_name": "test", "finished_reason": "stop"}) == 1
    assert sample("lapstrake_request_generation_tokens_sum", {"model_name": "test"}) == 4
    assert_right(stream.request)
    driver.assert_empty()


@pytest.mark.parametrize("victim", ["shard", "router"])
def test_each_token_is_sampled_under_its_own_mask_also_after_a_recovery(victim):
    stream = stream_of(PROMPT, 6, constraint=Grammar())
    front, first = started(stream)
    front.run(until=lambda: len(stream.request.output_tokens) == 3 and first.pending)
    if victim == "shard":
        first.kill(first.admission.shards[0])
    else:
        front.link(Driver())
    join(front.driver, 0, 7)
    front.run()
    steps = dict.fromkeys(first.sent + front.driver.sent)
    assert [step.hop_chunks[0][-1].allowed[0] for step in steps] == [0, 1, 2, 3, 3, 4, 5]
    assert stream.constraint.tokens == stream.request.tokens[3:]
    assert_complete(stream.request)


def test_a_grammar_that_has_had_its_share_of_the_front_end_sits_out_steps():
    costly, plain = stream_of([1], 5, constraint=Grammar()), stream_of([2], 5)
    costly.constraint.is_ready = False
    front, _ = started(costly, plain)
    front.run()
    assert_complete(plain.request)
    assert not costly.request.output_tokens
    costly.constraint.is_ready = True
    front.run()
    assert_complete(costly.request)


@pytest.mark.parametrize("method", ["mask", "advance"])
def test_a_grammar_that_fails_ends_only_its_own_request(method):
    failing, plain = stream_of([1], 5, constraint=Grammar(method)), stream_of([2], 5)
    front, driver = started(failing, plain)
    front.run()
    assert str(failing.request.finish.error) == "stuck"
    assert_complete(plain.request)
    driver.assert_empty()


def test_a_new_router_forces_the_experts_that_the_front_end_holds():
    stream = stream_of([1] * 20, 9)
    front, _ = started(stream)
    front.run(until=lambda: len(stream.request.output_tokens) == 5)
    front.link(Driver())
    join(front.driver, 0, 7)
    front.run()
    (chunk,) = front.driver.sent[0].hop_chunks[0]
    np.testing.assert_array_equal(chunk.experts, toy.answer([1] * 20, 5)[1])
    assert_complete(stream.request)


def test_choices_share_their_prompts_rows_on_both_sides_and_others_get_none():
    group = [stream_of([1] * 40, 9) for _ in range(3)]
    plain = RequestStream(request([1] * 40, 9))
    front, _ = started(*group, plain)
    front.run(until=lambda: all(each.request.output_tokens for each in group))
    assert len({id(each.request.routed_experts.blocks[1]) for each in group}) == 1
    front.link(Driver())
    front.exchange()
    copies = front.driver.scheduler.requests[:3]
    assert len({(id(each.routed_experts.blocks[1]), id(each.digest(1))) for each in copies}) == 1
    join(front.driver, 0, 7)
    front.run()
    assert_complete(*(each.request for each in group))
    assert plain.request.tokens == group[0].request.tokens and not plain.request.routed_experts.length
