"""Stop strings and grammar masks, between the scheduler's steps, over toy shards."""

import numpy as np
import pytest

from router.errors import RequestError
from router.frontend.outputs import RequestStream
from router.scheduling.request import Finish
from tests import toy
from tests.driver import Driver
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


def started(*streams):
    driver = Driver()
    join(driver, 0, 7)
    driver.outputs.add(streams)
    return driver


@pytest.mark.parametrize("max_tokens", [4, 6, 30])
def test_a_stop_string_within_accepted_drafts_ends_the_request_there(max_tokens):
    stream = RequestStream(stopped := request(PROMPT, max_tokens), StopsAt(4))
    stopped.drafter = Foresight(stopped.tokens)
    driver = started(stream)
    driver.run()
    assert driver.count("spec_decode_num_accepted_tokens") == min(max_tokens, 10) - 2
    assert stopped.finish == Finish("stop", "END")
    assert stream.detokenizer.tokens == stopped.tokens[3:] == toy.answer(PROMPT, 4)[0]
    assert stream.detokenizer.closed == 1 and driver.count("generation_tokens") == 4
    labels = {"model_name": "test", "finished_reason": "stop"}
    assert driver.metrics.registry.get_sample_value("lapstrake_request_success_total", labels) == 1
    assert_right(stopped)
    driver.assert_empty()


def test_each_token_is_sampled_under_its_own_mask_also_after_a_recovery():
    stream = RequestStream(request(PROMPT, 6), constraint=Grammar())
    driver = started(stream)
    driver.run(until=lambda: len(stream.request.output_tokens) == 3 and driver.pending)
    driver.kill(driver.admission.shards[0])
    join(driver, 0, 7)
    driver.run()
    assert [step.hop_chunks[0][-1].allowed[0] for step in driver.sent] == [0, 1, 2, 3, 3, 4, 5]
    assert stream.constraint.tokens == stream.request.tokens[3:]
    assert_complete(stream.request)


def test_a_grammar_that_has_had_its_share_of_the_router_sits_out_steps():
    costly, plain = RequestStream(request([1], 5), constraint=Grammar()), RequestStream(request([2], 5))
    costly.constraint.is_ready = False
    driver = started(costly, plain)
    driver.run()
    assert_complete(plain.request)
    assert not costly.request.output_tokens
    costly.constraint.is_ready = True
    driver.run()
    assert_complete(costly.request)


@pytest.mark.parametrize("method", ["mask", "advance"])
def test_a_grammar_that_fails_ends_only_its_own_request(method):
    failing, plain = RequestStream(request([1], 5), constraint=Grammar(method)), RequestStream(request([2], 5))
    driver = started(failing, plain)
    driver.run()
    assert str(failing.request.finish.error) == "stuck"
    assert_complete(plain.request)
    driver.assert_empty()
