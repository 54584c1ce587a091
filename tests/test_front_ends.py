"""What outlives a router: front ends and routers in one process, without Ray and without waiting for a clock."""

import asyncio
from dataclasses import replace

import pytest

from router.errors import RequestError
from router.frontend.client import MAX_FUTILE_LINKS
from router.frontend.outputs import RequestStream
from router.limits import Overrides
from router.sessions import parking
from shards.protocol.fence import epoch_after
from tests.local_cluster import HANG_TIMEOUT, LIMITS, LocalService, until, write_weights
from tests.test_engine import metric, simulated, worker
from tests.test_outputs import Grammar
from tests.toy_requests import assert_complete, request

TOKENS = 60


def local_service(**options):
    return LocalService([worker("head"), worker("tail")], **options)


def add(front, count=3, tokens=TOKENS, resume_key="", **fields):
    requests = [request([seed, 1, 2], tokens, returns_experts=True, **fields) for seed in range(count)]
    for each in requests:
        each.arrived_at = front.clock()
    submission = front.add([RequestStream(each) for each in requests], resume_key)
    return requests, submission


async def under_way(front, **options):
    requests, _ = add(front, **options)
    await until(lambda: all(each.output_tokens for each in requests))
    return requests


async def finished(requests):
    await until(lambda: all(each.finish for each in requests))
    return requests


def lengths(requests):
    return [len(each.output_tokens) for each in requests]


@pytest.mark.parametrize("fault", ["dies", "hangs", "is superseded"])
@simulated
async def test_the_requests_of_all_front_ends_go_on_with_the_next_router(fault):
    service = local_service()
    fronts = [service.front_end(), service.front_end()]
    await asyncio.sleep(1)
    requests = await under_way(fronts[0]) + await under_way(fronts[1])
    if fault == "is superseded":
        epoch = epoch_after(service.router.epoch)
        for each in service.workers:
            await each.attach(epoch)
        await until(lambda: service.router.failure)
    for link in service.links:
        link.is_frozen = fault == "hangs"
    service.kill_router()
    service.start_router()
    assert_complete(*await finished(requests))
    await fronts[0].load()
    assert {(each.restarts, each.cached_tokens) for each in requests} == {(1, 0)}
    assert metric(service.router, "recoveries_total") == metric(service.router, "recovery_pause_seconds_count") == 6
    assert metric(service.router, "prompt_tokens_total") == 0, "they were counted when they first ran"
    assert len((await fronts[1].overview())["front_ends"]) == 2


@simulated
async def test_a_router_that_is_known_to_be_dead_needs_no_lease_to_run_out():
    service = local_service()
    front = service.front_end()
    requests = await under_way(front)
    service.replace_router()
    await asyncio.sleep(0)
    began, before = front.clock(), lengths(requests)
    await until(lambda: lengths(requests) > before)
    assert front.clock() - began < 1  # of the simulated clock


@pytest.mark.parametrize("survivor", ["front end", "workers"])
@simulated
async def test_a_pause_and_the_weights_outlive_the_router(tmp_path, survivor):
    service = local_service(weight_folders=[tmp_path])
    front = service.front_end()
    await finished(await under_way(front))
    await front.update_weights(str(write_weights(tmp_path, "second")), "2", abort=False, keep_pause=False)
    await front.pause("in_place")
    service.kill_router()
    if survivor == "workers":
        front.close()
        front = service.front_end()
    else:
        service.workers[:] = [worker("head"), worker("tail")]
    service.start_router()
    requests, _ = add(front)
    await asyncio.sleep(60)
    assert lengths(requests) == [0, 0, 0] and (await front.overview())["paused"]
    await front.resume()
    service.replace_router()
    assert_complete(*await finished(requests))
    assert {digest for each in service.workers for digest in each.info.digests.values()} == {"second"}
    assert all(each.versions == [("2", 0)] for each in requests)


@simulated
async def test_an_update_that_the_router_dies_in_is_finished_by_the_next(tmp_path):
    service = local_service(weight_folders=[tmp_path])
    front = service.front_end()
    requests = await under_way(front)

    def die_once(weights):
        service.workers[1].on_load = lambda weights: None
        service.replace_router()

    service.workers[1].on_load = die_once
    await front.update_weights(str(write_weights(tmp_path, "second")), "2", abort=False, keep_pause=False)
    assert_complete(*await finished(requests))
    assert all([name for name, _ in each.versions] == ["default", "2"] for each in requests)
    (later,) = await finished(add(front, 1)[0])
    follower = request(later.tokens[:40], 1)
    front.add([RequestStream(follower)])
    assert (await finished([follower]))[0].cached_tokens == 32


@simulated
async def test_an_abort_through_one_front_end_reaches_the_others_requests_across_a_restart():
    service = local_service()
    first, second = service.front_end(), service.front_end()
    requests = await under_way(first, tokens=900, id="r")
    service.replace_router()
    await second.abort("r")
    assert {each.finish.reason for each in await finished(requests)} == {"abort"}


@simulated
async def test_without_a_router_requests_wait_within_the_limits():
    service = local_service()
    front = service.front_end()
    front.configure(Overrides({"max_queued_requests": 2, "recovery_timeout_s": 30}))
    running = await under_way(front)
    service.kill_router()
    await asyncio.sleep(20)
    front.require_room()
    waiting, _ = add(front, 2)
    with pytest.raises(RequestError, match="queue is full"):
        front.require_room()
    with pytest.raises(RequestError, match="router is not running"):
        await front.require_route()
    assert {each.finish.error.status for each in await finished(running)} == {503}
    service.start_router()
    assert_complete(*await finished(waiting))
    assert (await front.overview())["limits"]["max_queued_requests"] == 2
    assert metric(service.router, "admission_rejections_total") == 1


@simulated
async def test_requests_that_kill_every_router_are_given_up():
    service = local_service()
    front = service.front_end()
    await front.pause("in_place")
    requests, _ = add(front)
    for _ in range(MAX_FUTILE_LINKS):
        assert not any(each.finish for each in requests)
        await front.load()
        service.replace_router()
        await asyncio.sleep(0.01)
    assert all("router died" in each.finish.error.message for each in await finished(requests))


@pytest.mark.parametrize("fault", ["dies", "hangs"])
@simulated
async def test_a_lost_front_ends_requests_free_the_shards(fault):
    service = local_service()
    service.workers[0].step_seconds = 1
    front = service.front_end()
    await under_way(front)
    service.links[0].other.is_frozen = fault == "hangs"
    front.close()
    await asyncio.sleep(3 * HANG_TIMEOUT)
    status = await service.front_end().overview()
    assert (status["running"], len(status["front_ends"])) == (0, 1)
    assert not any(shard["cache_used"] for shard in status["shards"])


@simulated
async def test_constrained_requests_share_every_step_with_the_others():
    service = local_service()
    for each in service.workers:
        each.info = replace(each.info, hardware="shared")
    front = service.front_end()
    await until(lambda: front.state.capacity)
    streams = [RequestStream(request([1], 20), constraint=Grammar()), RequestStream(request([2], 20))]
    front.add(streams)
    await finished([stream.request for stream in streams])
    assert service.workers[0].steps_run == 20


@simulated
async def test_limits_change_in_place_and_the_routers_own_come_last():
    service = local_service()
    first, second = service.front_end(), service.front_end()
    first.configure(Overrides({"max_queued_requests": 0, "hang_timeout_s": 40}))
    await first.pause("in_place")
    add(first, 1)
    (refused,) = await finished(add(second, 1)[0])
    assert refused.finish.error.status == 429
    await asyncio.sleep(2)
    assert {each.heartbeat.hang_timeout_s for each in service.workers} == {40}
    service.router.configure("router", Overrides({"max_queued_requests": 9}, error="A typo."))
    status = await second.overview()
    assert (status["limits"]["max_queued_requests"], status["config_errors"]) == (9, ["A typo."])
    second.require_room()


class TestParking:
    async def parked(self, key="key", **fields):
        requests, submission = add(self.front, 1, resume_key=key, **fields)
        await until(lambda: len(requests[0].output_tokens) > 2)
        self.front.drop(submission, may_resume=True)
        assert await self.front.load() == (0, 0)

    def start(self):
        self.service = local_service()
        self.front = self.service.front_end()

    @simulated
    async def test_a_call_is_kept_until_the_timeout_and_then_counts_as_aborted(self):
        self.start()
        await self.parked()
        await asyncio.sleep(LIMITS.resume_timeout_s - 1)
        (packed,) = await self.front.claim("key")
        assert len(packed.progress.tokens) > 2 and packed.progress.details.finish is None
        assert metric(self.service.router, "e2e_request_latency_seconds_count") == 0
        await asyncio.sleep(2)
        with pytest.raises(RequestError, match="resume_timeout_s"):
            await self.front.claim("key")
        assert metric(self.service.router, "e2e_request_latency_seconds_count") == 1

    @simulated
    async def test_a_trainers_abort_reaches_it(self):
        self.start()
        await self.parked("a", id="a")
        await self.parked("b", id="b")
        await self.front.abort("a")
        finishes = [(await self.front.claim(key))[0].progress.details.finish for key in "ab"]
        assert (finishes[0].reason, finishes[1]) == ("abort", None)

    @simulated
    async def test_past_its_bound_finished_calls_go_first(self, monkeypatch):
        self.start()
        await self.parked("left")
        monkeypatch.setattr(parking, "MAX_PARKED_BYTES", 20_000)
        for key in ("first", "second"):
            await finished(add(self.front, 1, resume_key=key)[0])
        assert [bool(await self.front.claim(key)) for key in ("left", "first", "second")] == [True, False, True]


async def writes_of(front):
    """How many tokens one request has at each time at which its stream gains some."""
    each = request([1, 2, 3], TOKENS, returns_experts=True)
    each.arrived_at = front.clock()
    counts = {}
    front.add([RequestStream(each, notify=lambda: counts.update({front.clock(): len(each.output_tokens)}))])
    await finished([each])
    assert_complete(each)
    return {time - each.arrived_at: count for time, count in counts.items() if count}


@pytest.mark.parametrize(
    ("interval", "is_linked", "info", "most_writes"),
    [(0.2, False, {}, 8), (None, True, {}, 16), (None, True, {"device": "cuda", "host_expert_layers": (0,)}, 16)],
)
@simulated
async def test_a_stream_interval_gathers_tokens_but_delays_neither_the_first_nor_the_end(
    interval, is_linked, info, most_writes
):
    runs = []
    for options in ({"stream_interval_s": interval}, {"stream_interval_s": 0} if is_linked else {}):
        service = local_service(async_scheduling=False, **options)
        front = service.front_end()
        await asyncio.sleep(1)
        for shard in service.router._admission.shards:
            shard.address = "linked" if is_linked else ""
            shard.info = replace(shard.info, **info)
        await writes_of(front)  # so that tokens have just been sent
        runs.append(await writes_of(front))
    gathered, single = runs
    assert list(single.values()) == list(range(1, TOKENS + 1))
    assert 4 < len(gathered) <= most_writes
    assert (min(gathered), max(gathered)) == pytest.approx((min(single), max(single)))
