"""What a request's timeline and the service's incidents say of failures, on a simulated clock."""

import asyncio
from itertools import pairwise

import pytest

from lapstrake.placement.cluster import Demand
from lapstrake.placement.pending import why_pending
from router.frontend.outputs import RequestStream
from router.history import MAX_INCIDENTS, REPEAT_SECONDS, Incident, Incidents
from tests.local_cluster import LocalService, until
from tests.test_engine import reason, simulated, worker
from tests.toy_requests import assert_complete, request


async def start(front, tokens=200):
    stream = RequestStream(request([1, 2, 3], tokens, returns_experts=True))
    front.add([stream])
    return stream, front.clock()


async def grown(stream):
    target = len(stream.request.output_tokens) + 3
    await until(lambda: len(stream.request.output_tokens) >= target)


async def incidents(front):
    return [(each["kind"], each["text"]) for each in (await front.overview())["incidents"]]


@simulated
async def test_a_timeline_names_each_wait_with_its_cause_and_route():
    head, tail = worker("head"), worker("tail")
    service = LocalService([head, tail])
    front = service.front_end()
    await front.pause("in_place")
    stream, began = await start(front)
    await asyncio.sleep(5)
    await front.resume()
    await grown(stream)
    tail.dead = True
    await asyncio.sleep(7)
    service.workers.append(worker("copy"))
    await grown(stream)
    await front.pause("retract")
    await front.resume()
    await grown(stream)
    service.replace_router()
    await until(lambda: stream.request.finish)
    assert_complete(stream.request)

    phases = stream.timeline.phases(began, front.clock())
    old, new = "head[0-4] > tail[5-7]", "head[0-4] > copy[5-7]"
    assert [(phase.name, phase.route, phase.cause) for phase in phases] == [
        ("queue", "", ""),
        ("prefill", old, ""),
        ("decode", old, ""),
        ("recovery", new, "The shard tail was lost."),
        ("decode", new, ""),
        ("preemption", new, ""),
        ("decode", new, ""),
        ("recovery", new, "The router was lost."),
        ("decode", new, ""),
    ]
    assert all(earlier.end == later.start for earlier, later in pairwise(phases))
    seconds = [phase.end - phase.start for phase in phases]
    assert seconds[:2] == pytest.approx([5, 0.02], abs=0.01) and 7 <= seconds[3] < 10


@simulated
async def test_incidents_outlive_the_router_and_are_the_same_from_every_front_end():
    tail = worker("tail")
    service = LocalService([worker("head"), tail])
    fronts = [service.front_end(), service.front_end()]
    stream, _ = await start(fronts[0], tokens=900)
    await grown(stream)
    assert await incidents(fronts[1]) == []
    tail.dead = True
    service.workers.append(worker("tail"))
    await grown(stream)
    await asyncio.sleep(1)
    service.replace_router()
    await grown(stream)
    fronts[0].close()
    await asyncio.sleep(1)
    expected = [
        ("failure", "The shard tail was lost."),
        ("recovery", "The shard tail is back."),
        ("recovery", "A new router has taken over."),
        ("recovery", "An interrupted request went on."),
        ("failure", "A front end was lost. Its open requests: 1."),
    ]
    assert await incidents(fronts[1]) == await incidents(service.front_end()) == expected
    assert [each["times"] for each in (await fronts[1].overview())["incidents"]] == [1, 1, 1, 2, 1]


def test_a_flood_is_one_incident_and_the_oldest_go_first():
    log = Incidents()
    log.add(Incident(0, 0, "failure", "cause"))
    for number in range(500):
        log.add(Incident(1, 1, "failure", "effect", request_id=str(number)))
    log.add(Incident(2 + REPEAT_SECONDS, 2 + REPEAT_SECONDS, "failure", "effect"))
    assert [(each.text, each.times, each.request_id) for each in log.recent] == [
        ("cause", 1, None),
        ("effect", 500, "499"),
        ("effect", 1, None),
    ]
    log.merge(Incident(100 + at, 100 + at, "change", str(at)) for at in range(MAX_INCIDENTS))
    assert [each.text for each in log.recent] == list(map(str, range(MAX_INCIDENTS)))


def test_a_shard_that_is_lost_again_is_not_left_standing_as_back():
    log = Incidents()
    for at, text in enumerate(["lost", "back", "lost"]):
        log.add(Incident(at, at, "change", text))
    assert [(each.text, each.since, each.time) for each in log.recent] == [("back", 1, 1), ("lost", 0, 2)]


@simulated
async def test_a_loading_shard_says_how_far_it_has_come():
    slow = worker("tail")
    slow.heartbeat = slow.heartbeat._replace(loaded=False, activity="tail: 3 of 9 GiB")
    service = LocalService([slow])
    assert await until(lambda: reason(service.router, "tail")) == "It is loading. Its log says: 3 of 9 GiB"


def test_a_pending_deployment_says_what_it_waits_for():
    demand = Demand("a", 2, gpus=0.5, resources={"memory": 3 << 30, "CPU": 2}, selector={"zone": "b"})
    expected = "2 replicas wait for a node with 0.5 GPU, 3 GiB of memory, 2 CPU, the label zone=b."
    assert why_pending(demand, "") == expected
    assert (
        why_pending(Demand("a", 0), "Traceback\nSetupError: No such folder.\n") == "It could not start. No such folder."
    )
    assert why_pending(Demand("a", 0), "") is None
