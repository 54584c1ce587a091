"""A key's limits over several front ends and routers, on a simulated clock."""

import asyncio

from router.frontend.outputs import RequestStream
from router.limits import Quota
from tests.local_cluster import until
from tests.test_engine import simulated
from tests.test_front_ends import finished, local_service
from tests.toy_requests import assert_complete, request

LONG = 300  # tokens, which take 6 s


async def two_front_ends():
    service = local_service()
    fronts = service.front_end(), service.front_end()
    await until(lambda: all(front.state.capacity for front in fronts))
    return service, *fronts


async def call(front, quota, count=1, tokens=1, prompt=3):
    """Returns its requests and its submission, at its first token or its refusal."""
    requests = [request([1] * prompt, tokens, returns_experts=True) for _ in range(count)]
    submission = front.add([RequestStream(each) for each in requests], quota=quota)
    await until(lambda: all(each.output_tokens or each.finish for each in requests))
    return requests, submission


async def refusal(front, quota, **options):
    """None if the call ran."""
    requests, _ = await call(front, quota, **options)
    return (await finished(requests))[0].finish.error


@simulated
async def test_running_requests_are_counted_over_all_front_ends_and_for_each_key():
    _, first, second = await two_front_ends()
    quota = Quota("alice", max_running_requests=3)
    _, submission = await call(first, quota, count=2, tokens=LONG)
    error = await refusal(second, quota, count=2)
    assert error.status == 429 and "may have 3 requests running" in error.message and "has 2" in error.message
    assert await refusal(second, quota) is None
    assert await refusal(second, Quota("bob", max_running_requests=3), count=3) is None
    first.drop(submission)
    assert await refusal(second, quota, count=3) is None
    assert (await refusal(second, quota, count=4)).status == 400, "no retry could succeed"


@simulated
async def test_a_new_router_counts_the_running_requests_and_refuses_none_of_them():
    service, first, second = await two_front_ends()
    quota = Quota("alice", max_running_requests=2, tokens_per_minute=10_000)
    requests = [(await call(front, quota, tokens=LONG))[0][0] for front in (first, second)]
    service.replace_router()
    await until(lambda: all(each.restarts for each in requests))
    assert "has 2" in (await refusal(first, quota)).message
    assert_complete(*await finished(requests))
    assert await refusal(first, quota, count=2) is None


@simulated
async def test_a_lost_front_end_frees_its_places_and_a_broken_link_counts_none_twice():
    service, first, second = await two_front_ends()
    quota = Quota("alice", max_running_requests=2)
    (running,), _ = await call(first, quota, tokens=LONG)
    for link in service.links[:]:
        link.close()
    await until(lambda: running.restarts)
    assert await refusal(second, quota) is None
    assert await refusal(second, quota, count=2)
    first.close()
    await asyncio.sleep(0.1)
    assert await refusal(second, quota, count=2) is None


@simulated
async def test_tokens_come_back_evenly_and_retry_after_is_right():
    _, first, second = await two_front_ends()
    quota = Quota("alice", tokens_per_minute=120)
    assert await refusal(first, quota, count=2, prompt=90, tokens=10) is None  # 110: the prompt counts once
    error = await refusal(second, quota, prompt=50)
    assert (error.status, error.retry_after) == (429, 20) and "120 tokens a minute" in error.message
    await asyncio.sleep(18.5)
    assert await refusal(second, quota, prompt=50)
    await asyncio.sleep(1.5)
    assert await refusal(second, quota, prompt=50) is None


@simulated
async def test_a_stream_is_charged_as_it_grows_and_is_never_cut():
    _, first, second = await two_front_ends()
    quota = Quota("alice", tokens_per_minute=60)
    requests, _ = await call(first, quota, tokens=LONG)
    await until(lambda: len(requests[0].output_tokens) > 100)
    assert (await refusal(second, quota)).status == 429
    assert_complete(*await finished(requests))
    assert await refusal(second, quota._replace(tokens_per_minute=10_000)) is None, "a raised limit holds at once"


@simulated
async def test_a_prompt_above_the_limit_runs_and_is_paid_for_afterwards():
    _, first, _ = await two_front_ends()
    quota = Quota("alice", tokens_per_minute=60)
    assert await refusal(first, quota, prompt=179) is None
    assert (await refusal(first, quota, prompt=179)).retry_after == 180
