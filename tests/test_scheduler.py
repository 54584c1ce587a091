"""The scheduler alone, over toy shards."""

import pytest

from router.errors import RequestError
from router.scheduling.request import Finish
from shards.protocol.messages import Span
from tests import toy
from tests.driver import Driver
from tests.toy_requests import assert_complete, join, request


def test_a_full_cache_preempts_the_latest_arrival():
    driver = Driver()
    join(driver, 0, 7, blocks=7)
    first, second = driver.run([request([1] * 20, 80), request([2] * 20, 80)])
    assert (first.restarts, second.restarts > 0) == (0, True) and driver.count("num_preemptions") > 0
    assert_complete(first, second)
    driver.assert_empty()


@pytest.mark.parametrize(("hardware", "steps"), [(("a", "b"), (3, 2)), (("a", "a"), (1, 1))])
def test_steps_overlap_only_on_separate_hardware(hardware, steps):
    for requests, in_flight in zip(([request([1] * 200, 1)], [request([index], 9) for index in range(4)]), steps):
        driver = Driver()
        join(driver, 0, 3, hardware=hardware[0]), join(driver, 4, 7, hardware=hardware[1])
        driver.add(requests)
        assert len(driver.scheduler.schedule()) == in_flight


@pytest.mark.parametrize(
    ("hardware", "overhead", "steps"), [("ab", 16, [80] * 5), ("aa", 16, [400]), ("ab", 800, [400])]
)
def test_a_prompt_that_fits_one_step_is_cut_only_where_a_pipeline_gains(hardware, overhead, steps):
    driver = Driver()
    for layers, name in zip((Span(0, 6), Span(1, 7)), hardware):
        shard = toy.ToyShard(layers, step_tokens=512)
        driver.join(shard.info, shard, hardware=name, step_overhead=overhead)
    assert_complete(*driver.run([request([1] * 400, 1)]))
    assert [step.tokens for step in driver.sent] == steps
    assert driver.sent[0].route[0].span == Span(0, 3 if len(steps) > 1 else 6)


def test_the_steps_of_a_burst_do_not_dwindle_as_its_prompts_finish():
    driver = Driver()
    for layers, name in zip((Span(0, 3), Span(4, 7)), "ab"):
        shard = toy.ToyShard(layers, step_tokens=512)
        driver.join(shard.info, shard, hardware=name, step_overhead=16)
    assert_complete(*driver.run([request([seed] * 100, 1) for seed in range(1, 5)]))
    assert [step.tokens for step in driver.sent] == [80] * 5  # as for one prompt of 400


def test_a_hung_shard_delays_only_its_own_routes():
    driver = Driver()
    slow, _, _ = join(driver, 0, 3), join(driver, 0, 3), join(driver, 4, 7)
    slow.worker.hung = True
    first, second = driver.run([request([1] * 5, 9), request([2] * 5, 9)])
    assert (first.output_tokens, second.finish) == ([], Finish("length"))
    driver.scheduler.lose(slow)
    driver.run()
    assert_complete(first, second)


@pytest.mark.parametrize("states", [0, 12])
def test_a_group_computes_its_prompt_once(states):
    driver = Driver()
    join(driver, 0, 7, states=states)
    group = driver.run([request([1, 2, 3] * 20, 4) for _ in range(4)])
    assert [each.cached_tokens for each in group] == [0, 48, 48, 48]
    assert_complete(*group)


def test_a_salt_keeps_prefixes_apart():
    driver = Driver()
    join(driver, 0, 7)
    cached = [driver.run([request([1] * 40, 1, salt=salt)])[0].cached_tokens for salt in ("a", "b", "", "a")]
    assert cached == [0, 0, 0, 32]


def test_recovery_starts_from_what_the_new_route_has_cached():
    driver = Driver()
    spare = join(driver, 0, 7)
    driver.run([request([1] * 50, 1)])
    spare.draining, doomed = True, join(driver, 0, 7)
    (moved,) = driver.run([request([1] * 50 + [2] * 10, 20)], until=lambda: driver.count("generation_tokens") > 5)
    spare.draining = False
    driver.kill(doomed)
    driver.sent.clear()
    driver.run()
    chunk = driver.sent[0].hop_chunks[0][0]
    assert chunk.position == 48 and (chunk.experts == moved.routed_experts.read(48, 48 + len(chunk.experts))).all()
    assert_complete(moved)


def test_requests_wait_for_missing_layers_until_the_timeout():
    driver = Driver(recovery_timeout=10)
    join(driver, 0, 4)
    (early,) = driver.run([request([1], 3)])
    driver.scheduler.tick()
    driver.now = 9
    (late,) = driver.run([request([2], 3)])
    driver.scheduler.tick()
    driver.now = 11
    driver.scheduler.tick()
    assert early.finish.error.status == 503 and "layers 5-7" in early.finish.error.message
    join(driver, 3, 7)
    driver.run()
    assert_complete(late)


def test_the_queue_is_bounded():
    driver = Driver(max_queued=2)
    join(driver, 0, 7, seq_slots=2)
    accepted = [request([index], 3) for index in range(4)]
    driver.add(accepted[:3])
    for count in (2, 1):
        with pytest.raises(RequestError) as refusal:
            driver.add([request([7], 3) for _ in range(count)])
        assert refusal.value.status == 429
        driver.add(accepted[3:]) if count == 2 else None
    driver.run()
    assert_complete(*accepted)


def test_a_draining_shard_hands_its_requests_over():
    driver = Driver()
    old = join(driver, 0, 7)
    (each,) = driver.run([request([1] * 9, 30)], until=lambda: driver.count("generation_tokens") > 5)
    old.draining = True
    driver.scheduler.tick()
    assert old.running == 1  # with nowhere to go, it goes on
    join(driver, 0, 7)
    driver.scheduler.tick()
    driver.run(until=lambda: not old.running)
    assert each.finish is None
    driver.run()
    assert_complete(each)


def test_the_hand_over_moves_toward_the_faster_shard():
    for seconds, start_layer in (((1, 1), 6), ((3, 1), 2), ((1, 3), 6)):
        driver = Driver()
        join(driver, 0, 5, seconds=seconds[0] / 1000), join(driver, 2, 7, seconds=seconds[1] / 1000)
        driver.run([request([1], 60)])
        assert driver.admission.next_route()[1].span == Span(start_layer, 7)


def test_under_load_equal_shards_share_the_layers_evenly():
    driver = Driver()
    join(driver, 0, 6), join(driver, 1, 7)
    driver.add([request([index], 9) for index in range(6)])
    assert driver.admission.next_route()[1].span.first in (4, 5)


def test_a_second_burst_takes_one_balanced_hand_over_until_the_first_is_forgotten():
    driver = Driver()
    slow, _ = join(driver, 0, 6, seconds=0.002, seq_slots=8), join(driver, 1, 7, seconds=0.001, seq_slots=8)
    driver.run([request([index], 60) for index in range(8)])
    for index in range(8):
        driver.add([request([index], 9)])
    assert [route[0].span for route in driver.admission.running_by_route] == [Span(0, 1)]  # the stages take 4 and 6 ms
    driver.run()
    measured, driver.now = slow.slowness, 1000
    for _ in range(2):
        driver.scheduler.tick()
    slow.slowness = 2 * measured
    assert driver.admission.next_route()[0].span == Span(0, 0)


@pytest.mark.parametrize("together", [True, False])
def test_the_first_request_of_a_burst_follows_the_hand_over(together):
    driver = Driver()
    join(driver, 0, 6, seq_slots=13), join(driver, 1, 7, seq_slots=13)
    first, *others = burst = [request([index] * 20, 9) for index in range(12)]
    if not together:
        driver.run([first], until=lambda: driver.sent)
        assert driver.sent[0].route[0].span == Span(0, 6)
    driver.add(burst if together else others)
    ((route, on_route),) = driver.admission.running_by_route.items()
    assert route[1].span.first in (4, 5) and len(on_route) == 12
    driver.run()
    assert_complete(*burst)
    assert (first.restarts, driver.count("prompt_tokens")) == (0, 12 * 20)
    driver.assert_empty()


def test_a_request_with_more_to_compute_again_than_to_gain_keeps_its_hand_over():
    driver = Driver()
    join(driver, 0, 6), join(driver, 1, 7)
    (first,) = driver.run([request([1] * 20, 2)], until=lambda: driver.sent)
    driver.add([request([index], 9) for index in range(4)])
    assert driver.admission.running[first].route == driver.sent[0].route and len(driver.admission.running_by_route) == 2


def test_a_lone_request_on_another_hand_over_leaves_the_others_pipelined():
    driver = Driver()
    join(driver, 0, 6, seq_slots=12), join(driver, 1, 7, seq_slots=12)
    driver.run([request([0], 12)], until=lambda: driver.count("generation_tokens"))
    driver.add([request([index], 9) for index in range(11)])
    assert [len(on_route) for on_route in driver.admission.running_by_route.values()] == [1, 11]
    driver.run()
    assert max(step.tokens for step in driver.sent) == 6


def test_copies_share_the_load_by_their_speed():
    driver = Driver()
    join(driver, 0, 3, seq_slots=32)
    fast, slow = (join(driver, 4, 7, seconds=seconds, seq_slots=32) for seconds in (0.001, 0.004))
    driver.run([request([index], 40) for index in range(2)])
    driver.add([request([index], 9) for index in range(20)])
    assert fast.running > 2 * slow.running > 0


def test_a_far_shard_is_avoided():
    driver = Driver()
    far, near = join(driver, 0, 7), join(driver, 0, 7)
    far.link_seconds = 0.05
    assert driver.admission.next_route()[0].shard is near


def test_a_later_turn_returns_to_its_cached_prefix():
    driver = Driver()
    shards = [join(driver, 0, 7, blocks=200) for _ in range(2)]
    firsts = driver.run([request([index] * 1000, 2) for index in range(2)])
    assert all(shard.blocks.cached for shard in shards)
    for first in reversed(firsts):
        assert driver.run([request([*first.tokens, 1], 2)])[0].cached_tokens == 992
