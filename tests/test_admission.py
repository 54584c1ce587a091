"""Who gets a sequence slot, and how long a request may grow, over toy shards."""

from collections import Counter

import pytest

from router.scheduling import admission
from router.scheduling.request import Finish
from shards.protocol.messages import Span
from tests.driver import Driver
from tests.toy import ToyShard
from tests.toy_requests import assert_complete, assert_right, join, request

OPEN_ENDED = 4000  # the rest of the context, which is what a chat without `max_tokens` asks for


def assert_filled(each, blocks):
    """The last token needs no cache."""
    assert (each.finish, len(each.tokens)) == (Finish("length"), 16 * blocks + 1)
    assert_right(each)


def restart(driver, shard, blocks):
    driver.kill(shard)
    new = join(driver, *shard.layers, blocks=blocks)
    new.name = shard.name
    return new


@pytest.mark.parametrize(("made", "blocks"), [(5, 5), (85, 5.5)])
def test_an_open_ended_request_outlives_a_shard_that_returns_one_block_smaller(made, blocks):
    driver = Driver()
    _, tail = join(driver, 0, 3), join(driver, 4, 7, blocks=6)
    (each,) = driver.run([request([1] * 4, OPEN_ENDED)], until=lambda: driver.count("generation_tokens") == made)
    restart(driver, tail, 5)
    driver.finish()
    assert_filled(each, blocks)
    assert driver.now <= 2


def test_an_open_ended_request_that_arrives_in_an_outage_is_served():
    driver = Driver()
    (each,) = driver.run([request([1] * 4, OPEN_ENDED)])
    join(driver, 0, 7, blocks=3)
    driver.run()
    assert_filled(each, 3)


def test_a_smaller_copy_shares_the_load_and_passes_on_what_outgrows_it():
    driver = Driver()
    large, small = join(driver, 0, 7, blocks=21), join(driver, 0, 7, blocks=20)
    requests = [request([index] * 4, OPEN_ENDED) for index in range(4)]
    driver.add(requests)
    assert (large.running, small.running) == (2, 2)
    driver.run()
    for each in requests:
        assert_filled(each, 21)
    driver.assert_empty()


def test_a_request_that_outgrows_its_route_preempts_nobody_there():
    driver = Driver()
    join(driver, 0, 3, blocks=40), join(driver, 4, 7, blocks=2)
    (each,) = driver.run([request([1] * 4, 60)], until=lambda: driver.count("generation_tokens"))
    join(driver, 4, 7, blocks=40)
    (other,) = driver.run([request([2] * 40, 60)])
    assert_complete(each, other)
    assert (each.restarts, other.restarts) == (1, 0)


@pytest.mark.parametrize("returns", [True, False])
def test_what_only_a_lost_shard_could_hold_waits_for_it(returns):
    driver = Driver(recovery_timeout=30)
    large, _ = join(driver, 0, 7, blocks=9), join(driver, 0, 7, blocks=2)
    (running,) = driver.run([request([1] * 60, OPEN_ENDED)], until=lambda: driver.count("generation_tokens") == 5)
    driver.kill(large)
    assert driver.scheduler.capacity() == 9 * 16
    (new,) = driver.run([request([2] * 60, 3)])
    for _ in range(20):
        driver.wait(1)
    assert (running.finish, new.finish) == (None, None)
    if returns:
        restart(driver, large, 9)
    driver.finish()
    assert_filled(running, 9 if returns else 4)
    assert new.finish == Finish("length") if returns else "context_length_exceeded" in new.finish.error.message


def slots_by_call(driver, *calls):
    held = Counter(each.call for each in driver.admission.running)
    return [held[call[0].call] for call in calls]


def call_of(driver, count, token, max_tokens=40):
    requests = [request([token], max_tokens) for _ in range(count)]
    driver.add(requests)
    return requests


@pytest.mark.parametrize("limit", [{"seq_slots": 64, "blocks": 999}, {"seq_slots": 999, "blocks": 64}])
def test_a_call_that_fills_the_service_lets_a_newcomer_in_at_once(limit):
    driver = Driver()
    join(driver, 0, 7, step_tokens=256, **limit)
    large = call_of(driver, 200, 1)
    driver.run(until=lambda: len(driver.sent) > 2)
    small, steps = call_of(driver, 1, 2), len(driver.sent)
    driver.run(until=lambda: small[0].output_tokens)
    assert len(driver.sent) <= steps + 2
    driver.run()
    assert_complete(*large, *small)
    driver.assert_empty()


def test_large_calls_share_the_slots_evenly():
    driver = Driver()
    join(driver, 0, 7, seq_slots=60, blocks=999, step_tokens=256)
    calls = []
    for token, shares in enumerate(([60], [30, 30], [20, 20, 20])):
        calls.append(call_of(driver, 100, token))
        steps = len(driver.sent)
        driver.run(until=lambda steps=steps: len(driver.sent) > steps + 4)
        assert slots_by_call(driver, *calls) == shares
    driver.run()
    assert_complete(*(each for call in calls for each in call))


def test_rollout_groups_run_together_and_in_order():
    driver = Driver()
    join(driver, 0, 7, seq_slots=32, blocks=999, step_tokens=256)
    calls = [call_of(driver, 8, index % 5) for index in range(12)]
    assert slots_by_call(driver, *calls) == [8] * 4 + [0] * 8
    driver.run()
    assert driver.count("num_preemptions") == 0


def test_a_newcomer_that_needs_the_whole_cache_does_not_wait_for_a_whole_call():
    driver = Driver()
    join(driver, 0, 7, blocks=12, seq_slots=64)
    large = call_of(driver, 50, 1, 10)
    (long,) = driver.run([request([2] * 180, 2)], until=lambda: driver.sent)
    driver.run(until=lambda: long.finish)
    assert sum(each.finish is not None for each in large) <= 2
    driver.run()
    assert_complete(long, *large)


def test_calls_take_turns_at_computing_prompts():
    driver = Driver()
    join(driver, 0, 7, seq_slots=64, blocks=999)
    large = [request([1] * 90, 1, salt=str(index)) for index in range(20)]
    driver.add(large)
    (small,) = driver.run([request([2] * 90, 1)], until=lambda: driver.sent)
    driver.run(until=lambda: small.finish)
    assert sum(each.finish is not None for each in large) == 1


def test_requests_that_follow_a_long_prompt_look_it_up_twice(monkeypatch):
    lookups, cached_prefix = Counter(), admission.cached_prefix
    monkeypatch.setattr(
        admission, "cached_prefix", lambda each, route: lookups.update([each]) or cached_prefix(each, route)
    )
    driver = Driver()
    join(driver, 0, 7, blocks=200)
    group = driver.run([request([1] * 1000 + [index] * 20, 2) for index in range(4)])
    assert [lookups[each] for each in group] == [1, 2, 2, 2]
    assert [each.cached_tokens for each in group] == [0, 992, 992, 992]
    assert_complete(*group)


def test_a_twin_shares_the_digests_of_the_prompt_only():
    first = request([1] * 40, 20)
    first.tokens += [2] * 20
    first.digest(2)
    twin, stranger = request([1] * 40, 20, twin=first), request([1] * 40 + [3] * 20, 1)
    twin.tokens += [3] * 20
    assert [twin.digest(block) for block in range(3)] == [stranger.digest(block) for block in range(3)]


def test_a_standby_shard_serves_only_what_the_others_cannot():
    driver = Driver()
    main = join(driver, 0, 7, blocks=4, seq_slots=2)
    toy = ToyShard(Span(0, 7))
    standby = driver.join(toy.info, toy, standby=True)

    def shards_used(*requests):
        driver.sent.clear()
        assert_complete(*driver.finish(requests))
        return {hop.shard for step in driver.sent for hop in step.route}

    assert shards_used(*(request([seed] * 4, 3) for seed in range(9))) == {main}  # though most had to wait
    assert shards_used(request([1] * 100, 3)) == {standby}
    driver.kill(main)
    assert shards_used(request([2] * 40, 3)) == {standby}
    again = join(driver, 0, 7)
    assert shards_used(request([2] * 40, 3)) == {again}
