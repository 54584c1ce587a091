"""Steps that fail, and who is blamed, over toy shards."""

import pytest

from shards.protocol.errors import StaleStep
from shards.protocol.fence import Fence, epoch_after
from shards.protocol.messages import NOT_FINITE, Span, Token
from tests.driver import HANG_TIMEOUT, Driver, NeverReturns
from tests.toy_requests import assert_complete, join, request

POISON = 99


def poisoned(step):
    return any(POISON in chunk.tokens for chunk in step.chunks)


@pytest.mark.parametrize("seed", range(10))
def test_a_request_that_kills_shards_fails_alone(seed):
    driver, deaths = Driver(seed=seed), []

    def add_victim():
        def wrap(toy_shard):
            def run(step, previous):
                if poisoned(step):
                    shard.worker.dead = True
                    deaths.append(add_victim())
                    raise RuntimeError
                return toy_shard(step, previous)

            return run

        shard = join(driver, 4, 7, wrap)

    join(driver, 0, 3), add_victim()
    before, killer, after = driver.run([request([1] * 9, 20), request([POISON] * 3, 5), request([2] * 9, 20)])
    assert killer.finish.error.status == 500 and len(deaths) == 4
    assert_complete(before, after)
    driver.assert_empty()


def test_a_step_that_raises_blames_one_request_and_no_shard():
    def wrap(toy_shard):
        def run(step, previous):
            if poisoned(step):
                raise RuntimeError
            return toy_shard(step, previous)

        return run

    driver = Driver()
    join(driver, 0, 3), join(driver, 4, 7, wrap)
    innocent, guilty = driver.run([request([1] * 9, 20), request([POISON] * 3, 5)])
    assert "RuntimeError" in guilty.finish.error.message
    assert_complete(innocent)
    assert len(driver.admission.shards) == 2 and driver.count("recoveries") == 0
    driver.assert_empty()


def test_a_step_that_runs_out_of_memory_shrinks():
    def wrap(toy_shard):
        def run(step, previous):
            if sum(len(chunk.tokens) for chunk in step.chunks) > 5:
                raise MemoryError
            return toy_shard(step, previous)

        return run

    driver = Driver()
    join(driver, 0, 3), join(driver, 4, 7, wrap)
    assert_complete(*driver.run([request([index] * 40, 6) for index in range(3)]))
    driver.assert_empty()


def test_spans_that_do_not_tile_the_model_are_refused():
    def wrap(toy_shard):
        return lambda step, previous: toy_shard(step._replace(span=Span(5, 7)), previous)

    driver = Driver()
    join(driver, 0, 3), join(driver, 4, 7, wrap)
    (refused,) = driver.run([request([1], 3)])
    assert refused.finish.error and not refused.output_tokens


def failing(error, when):
    """Wraps a toy shard."""

    def wrap(toy_shard):
        def run(step, previous):
            if when(step):
                raise error
            return toy_shard(step, previous)

        return run

    return wrap


def size(step):
    return sum(len(chunk.tokens) for chunk in step.chunks)


def test_a_request_that_always_runs_out_of_memory_leaves_the_step_size_alone():
    driver = Driver()
    shards = [join(driver, 0, 3), join(driver, 4, 7, failing(MemoryError, poisoned))]
    innocent, hungry = driver.run([request([1] * 40, 20), request([POISON] * 40, 5)])
    assert "MemoryError" in hungry.finish.error.message
    assert_complete(innocent)
    assert [shard.step_limit.tokens for shard in shards] == [32, 32]


def test_only_the_shard_that_ran_out_of_memory_shrinks_and_it_grows_back():
    driver, faults = Driver(), [True]
    shards = [join(driver, 0, 3), join(driver, 4, 7, failing(MemoryError, lambda step: faults and faults.pop()))]
    assert_complete(*driver.run([request([1] * 4, 3)]))
    assert [shard.step_limit.tokens for shard in shards] == [32, 2]
    for _ in range(4):
        driver.wait(1)
    assert shards[1].step_limit.tokens == 32


def test_a_lasting_shortage_is_tried_ever_more_rarely():
    driver, failed_at = Driver(), []
    join(driver, 0, 7, failing(MemoryError, lambda step: size(step) > 16 and not failed_at.append(driver.now)))
    for second in range(100):
        assert_complete(*driver.run([request([1] * 40, 1, salt=str(second))]))
        driver.wait(1)
    assert failed_at == [0, 1, 5, 21, 85]


@pytest.mark.parametrize("error", [RuntimeError, MemoryError, NeverReturns])
def test_a_shard_that_fails_every_step_costs_no_request_while_a_copy_works(error):
    driver = Driver()
    join(driver, 0, 3), join(driver, 4, 7, failing(error, lambda step: True)), join(driver, 4, 7, seconds=0.01)
    assert_complete(*driver.finish([request([index] * 20, 9) for index in range(4)], HANG_TIMEOUT))
    driver.assert_empty()


def test_a_request_that_fails_on_every_copy_is_given_up():
    driver = Driver()
    for _ in range(3):
        join(driver, 0, 7, failing(RuntimeError, poisoned))
    (guilty,) = driver.run([request([POISON], 5)])
    assert guilty.finish.error.status == 500 and len(driver.sent) == 4


def kill_in_recomputation(driver, each, times):
    """Each death comes at the same place, after the same progress."""
    for _ in range(times):
        shard, steps = join(driver, 0, 7), len(driver.sent)
        driver.run(until=lambda steps=steps: len(driver.sent) > steps + 2 or each.finish)
        driver.kill(shard)


def test_recomputation_counts_as_progress_but_not_for_ever():
    driver = Driver()
    first = join(driver, 0, 7)
    survivor, doomed = request([1] * 300, 20), request([2] * 300, 20)
    for each, deaths in ((survivor, 8), (doomed, 12)):
        driver.run([each], until=lambda each=each: len(each.output_tokens) > 5)
        driver.kill(first)
        kill_in_recomputation(driver, each, deaths)
        first = join(driver, 0, 7)
        driver.run()
    assert_complete(survivor)
    assert "shards died" in doomed.finish.error.message


def test_a_late_token_that_kills_shards_is_found_in_four_deaths():
    driver, deaths = Driver(), []

    def dies(step):
        if poisoned(step):
            deaths.append(driver.admission.shards[0])
            deaths[-1].worker.dead = True
            join(driver, 0, 7, failing(RuntimeError, dies))
        return poisoned(step)

    join(driver, 0, 7, failing(RuntimeError, dies))
    (killer,) = driver.run([request([1] * 200 + [POISON], 5)])
    assert killer.finish.error.status == 500 and len(deaths) == 4


def test_a_broken_link_moves_its_requests_and_is_used_again_once_mended():
    driver = Driver()
    head, near, spare = join(driver, 0, 3), join(driver, 4, 7), join(driver, 4, 7)
    spare.link_seconds = 1
    (each,) = driver.run([request([1] * 40, 20)], until=lambda: driver.count("generation_tokens") > 5)
    head.worker.cut_off.add(near.worker)
    driver.finish()
    assert_complete(each)
    assert HANG_TIMEOUT <= driver.now < 2 * HANG_TIMEOUT and driver.admission.next_route()[1].shard is spare
    head.worker.cut_off.clear()
    driver.wait(1)
    assert driver.admission.next_route()[1].shard is near
    driver.assert_empty()


def test_with_no_other_route_requests_wait_for_the_link_and_then_hear_its_name():
    driver = Driver(recovery_timeout=30)
    head, tail = join(driver, 0, 3), join(driver, 4, 7)
    head.worker.cut_off.add(tail.worker)
    (early,) = driver.finish([request([1], 3)])
    assert early.finish.error.status == 503 and f"{head.name} to {tail.name}" in early.finish.error.message
    (late,) = driver.run([request([1], 3)])
    head.worker.cut_off.clear()
    driver.finish()
    assert_complete(late)


def test_a_deadline_follows_the_size_of_its_step():
    for tokens, computing in ((1, 0.008), (256, 2.048)):  # a token takes 8 layers of 1 ms
        overdue_after = HANG_TIMEOUT + 4 * computing
        driver = Driver()
        join(driver, 0, 7, step_tokens=512)
        driver.run([request([1], 1)])
        driver.add([request([2] * tokens, 1)])
        (step,) = driver.scheduler.schedule()
        driver.now = overdue_after - 0.01
        assert driver.deadlines.overdue() == []
        driver.now = overdue_after + 0.01
        assert driver.deadlines.overdue() == [step] and driver.deadlines.overdue() == []


def test_an_overdue_step_is_waited_for_only_while_it_can_be_on_its_way():
    driver = Driver()
    join(driver, 0, 7)
    driver.add([request([1], 1)])
    (step,) = driver.scheduler.schedule()
    extend = driver.deadlines.extend
    assert not extend(step, [None, None])
    driver.scheduler.last_step_id = 5
    assert extend(step, [step.id, None]) and extend(step, [None, 5])  # it runs; then one that overtook it
    driver.scheduler.last_step_id = 9
    assert extend(step, [5, 9]) and not extend(step, [6, 9])  # the shards have gone on to later steps


def test_a_row_that_is_not_finite_fails_its_own_request_and_leaves_the_cache():
    def wrap(toy_shard):
        def run(step, previous):
            output = toy_shard(step, previous)
            broken = [[Token(NOT_FINITE)] if POISON in chunk.tokens else None for chunk in step.chunks]
            return output._replace(sampled=[bad or good for bad, good in zip(broken, output.sampled)])

        return run

    driver = Driver()
    join(driver, 0, 7, wrap, step_tokens=40)
    broken, other = driver.run([request([1] * 49 + [POISON], 5), request([2] * 9, 5)])
    assert (
        broken.finish.error.status == 500 and "not finite" in broken.finish.error.message and not broken.output_tokens
    )
    assert_complete(other)
    assert driver.run([request([1] * 49, 1)])[0].cached_tokens == 0
    driver.assert_empty()


def test_epochs_count_on_from_the_workers_and_an_earlier_one_cannot_attach():
    fence = Fence(f"{2**63:020d}")  # as if from a clock that was far ahead
    earlier = fence.epoch
    fence.attach(epoch_after(earlier))
    assert fence.epoch > earlier
    with pytest.raises(StaleStep):
        fence.attach(earlier)


def test_a_superseded_router_blames_nobody():
    driver = Driver()
    shard = join(driver, 0, 7)
    (each,) = driver.run([request([1], 20)], until=lambda: driver.count("generation_tokens") > 5)
    shard.worker.fence.attach(epoch_after(driver.epoch))
    driver.run()
    assert (each.finish, each.strikes) == (None, 0)
