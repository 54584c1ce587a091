"""Steps that are sent before the tokens of the step before are back, over toy shards."""

import random

import numpy as np
import pytest

from router.scheduling.ngram_drafter import NgramDrafter
from router.scheduling.request import Finish
from shards.protocol.messages import BLOCK, NOT_FINITE, Token
from tests import toy
from tests.driver import Driver
from tests.toy_requests import assert_complete, assert_right, join, request

ROUTES = {"one hop": [(0, 7, "a")], "one stage": [(0, 3, "a"), (4, 7, "a")], "pipeline": [(0, 2, "a"), (3, 7, "b")]}


def service(route="one stage", mode=True, seed=0, **options):
    driver = Driver(seed=seed, move_hand_overs=False, async_scheduling=mode)
    driver.reorders_results = False  # or some steps would be back too early to be followed
    for first, last, hardware in ROUTES[route]:
        join(driver, first, last, hardware=hardware, **options)
    return driver


@pytest.mark.parametrize("route", ROUTES)
def test_every_decode_step_is_sent_ahead_and_none_past_max_tokens(route):
    driver = service(route)
    driver.add([only := request([1] * 5, 40)])
    first, second = driver.scheduler.schedule()
    assert second.leader is first and not driver.scheduler.schedule()

    driver = service(route)
    assert_complete(*driver.run([request(only.tokens, 40)]))
    assert (len(driver.sent), driver.count("async_steps")) == (40, 39)
    driver.assert_empty()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("states", [0, 40])
@pytest.mark.parametrize("seed", range(4))
def test_stops_leave_the_same_answers_and_the_same_prefix_cache(route, states, seed):
    def outcome(mode):
        choose = random.Random(seed)
        driver = service(route, mode, seed, states=states, blocks=200)
        prompts = [[10 + index] * choose.randint(BLOCK - 6, BLOCK) for index in range(16)]  # stops near a block's end
        requests = driver.run([request(prompt, 30, [choose.randrange(toy.VOCABULARY)]) for prompt in prompts])
        requests += driver.run([request([*each.tokens, 1, 2], 3) for each in requests])
        driver.assert_empty()
        assert bool(driver.count("async_steps")) == mode
        for each in requests:
            assert_right(each)
        answers = [(each.tokens, each.finish, each.cached_tokens, each.routed_experts.length) for each in requests]
        return answers, [(set(shard.blocks.cached), set(shard.states.cached)) for shard in driver.admission.shards]

    assert outcome(True) == outcome(False)


def test_a_stop_wastes_one_step_and_its_blocks_stay_held_until_that_is_back():
    (token,), _ = toy.answer([1] * 5, 1)
    driver = service()
    stopping = request([1] * 5, 40, [token])
    driver.run([stopping], until=lambda: stopping.finish)
    assert stopping.finish == Finish("stop", token)
    assert all(shard.blocks.holders for shard in driver.admission.shards)
    driver.run()
    assert len(driver.sent) == 2 and len(stopping.output_tokens) == 1
    driver.assert_empty()


def test_a_token_that_may_not_be_needed_preempts_nobody():
    (token,), _ = toy.answer([1] * BLOCK, 1)
    driver = service("one hop", blocks=3)
    requests = driver.run([request([2] * BLOCK, 9), request([1] * BLOCK, 9, [token])])
    assert not driver.count("num_preemptions")
    assert_complete(requests[0])


def test_a_prompt_joins_the_steps_that_go_ahead():
    driver = service()
    old = request([1] * 5, 60)
    driver.run([old], until=lambda: len(old.output_tokens) > 3)
    (new,) = driver.run([request([2] * 100, 9)])
    assert_complete(old, new)
    assert (len(driver.sent), driver.count("async_steps")) == (60, 59)


def test_a_pipeline_keeps_its_micro_batches_even():
    driver = service("pipeline")
    assert_complete(*driver.run([request([index], 30) for index in range(8)]))
    assert [step.tokens for step in driver.sent] == [4] * 60 and driver.count("async_steps") == 58


def test_a_grammar_keeps_its_step_from_leading_so_that_it_runs_in_every_step():
    driver = service()
    free, constrained = request([1] * 5, 20), request([2] * 5, 10, constrained=True)
    driver.add([free, constrained])
    while not constrained.finish:
        constrained.allowed = np.ones(1, np.int32)
        driver.turn()
    assert len(free.output_tokens) == 10 and not driver.count("async_steps")
    driver.run()
    assert_complete(free, constrained)
    assert driver.count("async_steps") == 9


def test_a_request_that_repeats_itself_waits_for_the_router_and_gets_drafts():
    def parrot(shard):
        def run(step, previous):
            sampled = [
                [Token((chunk.position + len(chunk.tokens) - back) % 12) for back in range(chunk.num_samples)][::-1]
                for chunk in step.chunks
            ]
            return shard(step, previous)._replace(sampled=sampled)

        return run

    driver = service("one hop", wrap=parrot)
    looping = request([0], 100)
    looping.drafter = NgramDrafter(looping.tokens)
    driver.run([looping])
    assert looping.tokens == [position % 12 for position in range(101)]
    assert driver.count("async_steps") >= 12 and driver.count("spec_decode_num_accepted_tokens") > 70


def test_a_request_that_is_not_finite_feeds_no_impossible_token():
    def overflowing(shard):
        def run(step, previous):
            assert min(token for chunk in step.chunks for token in chunk.tokens) >= 0
            output = shard(step, previous)
            if step.chunks[0].tokens[0] == 99:
                output.sampled[0] = [Token(NOT_FINITE)]
            return output

        return run

    driver = service(wrap=overflowing)
    failed, other = driver.run([request([99] * 3, 9), request([1] * 3, 9)])
    assert failed.finish.error.status == 500 and not failed.output_tokens
    assert_complete(other)
    driver.assert_empty()


@pytest.mark.parametrize(("step_seconds", "goes_ahead"), [(0.003, True), (0.2, False)])
def test_auto_goes_ahead_only_of_short_steps(step_seconds, goes_ahead):
    driver = service(mode="auto", seconds=step_seconds / toy.LAYERS)
    assert_complete(*driver.run([request([1] * 5, 20)]))
    assert driver.count("async_steps") == (18 if goes_ahead else 0)  # the first step is not measured yet
