"""The step loop, the membership and weight updates, without Ray and without waiting for a clock."""

import asyncio
import shutil
from dataclasses import replace
from functools import wraps

import pytest

from router.cluster.workers import CallFailed
from router.errors import RequestError
from shards.protocol.fence import epoch_after
from shards.protocol.messages import Span
from tests.local_cluster import HANG_TIMEOUT, LocalCluster, LocalWorker, SkippingLoop, submit, until, write_weights
from tests.toy import ToyShard
from tests.toy_requests import assert_complete, request

RANGES = {"head": (0, 4), "tail": (3, 7), "copy": (4, 7)}


def simulated(test):
    @wraps(test)
    def run(*args, **options):
        with asyncio.Runner(loop_factory=SkippingLoop) as runner:
            runner.run(test(*args, **options))

    return run


def worker(name, **options):
    return LocalWorker(ToyShard(Span(*RANGES[name])), name, **options)


def states(engine):
    return {entry["shard"]: entry["state"] for entry in engine.status.shards()}


def reason(engine, name):
    return next((entry["reason"] or "" for entry in engine.status.shards() if entry["shard"] == name), "")


async def all_ready(engine, count):
    await until(lambda: list(states(engine).values()) == ["ready"] * count)


async def serve(workers, **options):
    engine = LocalCluster(workers).engine(**options)
    await all_ready(engine, len(workers))
    return engine


async def under_way(engine, count=4):
    requests = [request([seed, 1, 2], 60) for seed in range(count)]
    submit(engine, requests)
    await until(lambda: all(each.output_tokens for each in requests))
    return requests


async def assert_finish(engine, requests):
    await until(lambda: all(each.finish for each in requests))
    assert_complete(*requests)
    assert engine.failure is None


def metric(engine, name):
    return engine.metrics.registry.get_sample_value(f"lapstrake_{name}", {"model_name": "test"})


@pytest.mark.parametrize("fault", ["dead", "frozen"])
@simulated
async def test_requests_move_off_a_lost_shard(fault):
    _, tail, _ = workers = list(map(worker, RANGES))
    engine = await serve(workers)
    requests = await under_way(engine)
    setattr(tail, fault, True)
    await assert_finish(engine, requests)
    assert metric(engine, "recoveries_total") > 0
    tail.frozen = False
    await all_ready(engine, 2 if fault == "dead" else 3)


@simulated
async def test_a_draining_shard_hands_its_requests_over():
    _, tail, _ = workers = list(map(worker, RANGES))
    tail.step_seconds = 0.5
    engine = await serve(workers)
    requests = await under_way(engine)
    tail.heartbeat = tail.heartbeat._replace(draining=True)
    await until(lambda: metric(engine, "recoveries_total"))
    assert states(engine)["tail"] == "draining"
    await assert_finish(engine, requests)


@simulated
async def test_a_step_far_past_its_deadline_is_waited_for_while_a_shard_works_on_it():
    head, tail = workers = [worker("head"), worker("tail")]
    engine = await serve(workers)
    tail.step_seconds = 5 * HANG_TIMEOUT
    submit(engine, requests := [request([1], 2)])
    await assert_finish(engine, requests)
    assert head.steps_run == tail.steps_run == 2


@simulated
async def test_a_step_that_never_returns_is_sent_again():
    cluster = LocalCluster([worker("head"), worker("tail")])
    engine = cluster.engine()
    requests = await under_way(engine)
    cluster.lose_next_step = True
    await assert_finish(engine, requests)
    assert any(each.restarts for each in requests)


@simulated
async def test_a_broken_link_is_named_avoided_and_taken_again():
    head, tail, copy = workers = list(map(worker, RANGES))
    engine = await serve(workers)
    requests = await under_way(engine)
    head.cut_off = {tail}
    await assert_finish(engine, requests)
    assert "do not reach tail" in reason(engine, "head") and metric(engine, "links_broken") == 1

    head.cut_off = {tail, copy}
    submit(engine, requests := [request([1], 3)])
    await until(lambda: metric(engine, "links_broken") == 2, every=1)
    with pytest.raises(RequestError, match="head to copy, head to tail"):
        await engine.require_route()
    head.cut_off = set()
    await assert_finish(engine, requests)
    await until(lambda: metric(engine, "links_broken") == 0, every=1)


@simulated
async def test_a_second_router_waits_for_the_first_and_learns_its_weights(tmp_path):
    workers = [worker("head"), worker("tail")]
    first = await serve(workers, weight_folders=[tmp_path])
    await first.update_weights(str(write_weights(tmp_path, "second")), "2", abort=False, keep_pause=False)
    second = LocalCluster(workers).engine()
    await asyncio.sleep(60)
    await assert_finish(first, await under_way(first))
    assert "Another router" in reason(second, "head")
    first.close()
    await assert_finish(second, await under_way(second))
    assert second.state().weights.version == "2"


@simulated
async def test_a_router_that_was_cut_off_resigns_to_the_next():
    workers = [worker("head", step_seconds=1), worker("tail")]
    engine = await serve(workers)
    requests = await under_way(engine)
    epoch = epoch_after(workers[0].fence.epoch)
    for each in workers:
        await each.attach(epoch)
    await until(lambda: engine.failure)
    assert "Another router" in str(engine.failure) and not any(each.finish for each in requests)


@simulated
async def test_a_router_takes_back_workers_whose_later_router_is_gone():
    head, _ = workers = [worker("head"), worker("tail")]
    engine = await serve(workers)
    requests = await under_way(engine)
    head.fence.attach(epoch_after(head.fence.epoch))
    head.router_seen_at = -1000
    await assert_finish(engine, requests)


@simulated
async def test_a_spare_with_other_settings_waits_until_it_can_be_compared():
    workers = [worker("head"), worker("copy", settings_digest="theirs")]
    engine = LocalCluster(workers).engine()
    await until(lambda: "has loaded layers 5-7" in reason(engine, "copy"))
    workers.append(worker("tail"))
    await all_ready(engine, 3)


@simulated
async def test_a_shard_is_refused_with_the_cause_and_joins_when_that_goes(tmp_path):
    workers = [worker("head"), worker("tail")]
    engine = await serve(workers)
    coarse = worker("head", settings_digest="theirs")
    coarse.info = replace(coarse.info, model_identity={"precision": "bfloat16"})
    coarse.heartbeat = coarse.heartbeat._replace(name="coarse")
    workers += [worker("copy", folder=write_weights(tmp_path, "another fine-tune")), coarse]
    await asyncio.sleep(600)
    assert "weights differ" in reason(engine, "copy") and "precision is bfloat16" in reason(engine, "coarse")
    write_weights(tmp_path, "first")
    await until(lambda: states(engine)["copy"] == "ready")
    assert states(engine)["coarse"] == "refused"


class TestUpdates:
    @pytest.fixture(autouse=True)
    def folders(self, tmp_path):
        self.root = tmp_path
        self.first, self.second = (write_weights(tmp_path / name, name) for name in ("first", "second"))

    async def start(self, **options):
        self.workers = [worker(name, folder=self.first) for name in RANGES]
        self.engine = await serve(self.workers, weight_folders=[self.root], **options)
        return self.workers

    async def update(self):
        return await self.engine.update_weights(str(self.second), "2", abort=False, keep_pause=False)

    def held(self):
        return {digest for each in self.workers if not each.dead for digest in each.info.digests.values()}

    @simulated
    async def test_requests_wait_through_it_and_say_where_the_version_changed(self):
        await self.start()
        requests = await under_way(self.engine)
        assert await self.update() == len(requests)
        await assert_finish(self.engine, requests)
        assert self.held() == {"second"}
        assert all([name for name, _ in each.versions] == ["default", "2"] for each in requests)

    @pytest.mark.parametrize("first_is_gone", [False, True])
    @simulated
    async def test_a_lost_copy_does_not_undo_it(self, first_is_gone):
        _, _, copy = await self.start(weights_archive=str(self.root / "archive"))
        copy.on_load = lambda weights: setattr(copy, "dead", True)
        restarted = worker("copy", folder=self.first)
        if first_is_gone:
            shutil.rmtree(self.first)
        await self.update()
        shutil.rmtree(self.second)
        self.workers.append(restarted)
        await until(lambda: restarted.info.weights.version == "2")
        await all_ready(self.engine, 3)
        assert self.held() == {"second"}

    @pytest.mark.parametrize("first_is_gone", [False, True])
    @simulated
    async def test_a_failed_load_rolls_back_unless_there_is_nothing_to_go_back_to(self, first_is_gone):
        def fail(weights):
            if weights.version == "2":
                raise CallFailed("The disk failed.")

        _, _, copy = await self.start()
        copy.on_load = fail
        if first_is_gone:
            shutil.rmtree(self.first)
            await self.update()
            await until(lambda: reason(self.engine, "copy") == "The disk failed.")
            copy.on_load = lambda weights: None
        else:
            with pytest.raises(RequestError, match=r"restored\. The disk failed"):
                await self.update()
        await all_ready(self.engine, 3)
        assert self.held() == {"second" if first_is_gone else "first"}
        await assert_finish(self.engine, await under_way(self.engine))

    @simulated
    async def test_a_pause_holds_through_it(self):
        await self.start()
        requests = await under_way(self.engine)
        await self.engine.pause("in_place")
        lengths = [len(each.tokens) for each in requests]
        await self.update()
        await asyncio.sleep(600)
        assert [len(each.tokens) for each in requests] == lengths
        await self.engine.resume()
        await assert_finish(self.engine, requests)
