"""Choosing ranges, on made-up sizes."""

from dataclasses import replace
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lapstrake.planning.cover import Problem
from lapstrake.planning.devices import Device, read_devices
from lapstrake.planning.ranges import choose, fits
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span


def make(layers, rooms, machines=None, copies=1, ends=(0, 0), speeds=None, gpus=()):
    def work(span):
        return sum(layers[span.first : span.last + 1])

    def need(span):
        return work(span) + ends[0] * (span.first == 0) + ends[1] * (span.last == len(layers) - 1)

    machines = machines or range(len(rooms))
    groups = [[index for index, each in enumerate(machines) if each == machine] for machine in sorted(set(machines))]
    speeds = speeds or [1] * len(rooms)
    return Problem(len(layers), need, work, rooms, speeds, groups, min(copies, len(groups)), set(gpus))


@st.composite
def problems(draw, most_layers=24, most_devices=7, shared=True):
    layers = draw(st.lists(st.integers(1, 9), min_size=1, max_size=most_layers))
    rooms = draw(st.lists(st.integers(-3, sum(layers) + 9), min_size=1, max_size=most_devices))
    machines = [draw(st.integers(0, 3)) for _ in rooms] if shared else None
    speeds = [draw(st.sampled_from([1, 3, 20])) for _ in rooms]
    gpus = draw(st.sets(st.sampled_from(range(len(rooms)))))
    ends = draw(st.integers(0, 9)), draw(st.integers(0, 9))
    return make(layers, rooms, machines, draw(st.integers(1, 3)), ends, speeds, gpus)


def survives(problem, ranges):
    for lost in combinations(problem.groups, problem.copies - 1):
        left = [span for device, span in ranges.items() if not any(device in group for group in lost)]
        if {layer for span in left for layer in span.layers} != set(range(problem.num_layers)):
            return False
    return True


def fitting(problem, device):
    spans = (Span(first, last) for last in range(problem.num_layers) for first in range(last + 1))
    return [span for span in spans if problem.need(span) <= problem.rooms[device]]


def larger(problem, extra):
    return replace(problem, rooms=[room + extra for room in problem.rooms])


def shortfall(problem):
    return next(extra for extra in range(1000) if fits(larger(problem, extra)))


def layers_on(devices, ranges):
    return {layer for device, span in ranges.items() if device in devices for layer in span.layers}


@settings(max_examples=60)
@given(problems(most_devices=5))
def test_a_plan_fits_survives_and_leaves_no_room_for_another_layer(problem):
    problem = larger(problem, shortfall(problem))
    ranges, parts, spares = choose(problem)
    assert survives(problem, ranges) and survives(problem, parts)
    assert layers_on(ranges.keys() - spares, ranges) == set(range(problem.num_layers))
    for device in range(len(problem.rooms)):
        options = fitting(problem, device)
        assert ranges[device] in options if options else device not in ranges
        if device in spares or device in problem.gpus or not problem.gpus:
            assert not any(set(span.layers) > set(ranges[device].layers) for span in options)


@given(problems(most_layers=5, most_devices=4, shared=False))
def test_no_plan_exists_with_less_memory_than_the_planner_asks_for(problem):
    problem = larger(problem, shortfall(problem) - 1)
    options = [fitting(problem, device) or [None] for device in range(len(problem.rooms))]
    exists = any(
        survives(problem, {device: span for device, span in enumerate(spans) if span}) for spans in product(*options)
    )
    assert (choose(problem) is not None) == exists


@given(problems(most_layers=6, most_devices=4, shared=False))
def test_no_cpu_is_on_a_route_that_the_gpus_could_cover(problem):
    problem = larger(problem, shortfall(problem))
    options = [fitting(problem, device) or [None] for device in problem.gpus]
    one_copy = replace(problem, copies=1)
    covers = (dict(zip(problem.gpus, spans)) for spans in product(*options))
    gpus_suffice = any(survives(one_copy, {device: span for device, span in each.items() if span}) for each in covers)
    ranges, _, spares = choose(problem)
    assert (ranges.keys() - spares <= problem.gpus) == gpus_suffice


def test_a_cpu_runs_only_the_first_layers_that_the_gpus_cannot_hold():
    ranges, _, spares = choose(make([1] * 24, [100, 10, 10], speeds=[1, 20, 20], gpus=[1, 2]))
    assert ranges[0] == Span(0, 3) and not spares


def test_a_second_copy_on_cpus_avoids_the_machine_of_the_first():
    problem = make([1] * 24, [12, 12, 12, 12], machines=[0, 0, 1, 1], copies=2, gpus=[0, 2])
    ranges, _, spares = choose(problem)
    assert survives(problem, ranges) and spares == {1, 3}


def test_parts_follow_speed_as_far_as_memory_allows():
    def parts(room):
        choice = choose(make([1] * 24, [room] * 3, speeds=[4, 1, 1]))
        return [len(choice.parts[device].layers) for device in range(3)]

    assert parts(room=24) == [16, 4, 4]
    assert parts(room=12) == [12, 6, 6]


def test_spare_memory_becomes_overlap_on_both_sides():
    assert list(choose(make([1] * 24, [10, 10, 10])).ranges.values()) == [Span(0, 9), Span(7, 16), Span(14, 23)]


def test_three_machines_with_two_devices_each_hold_two_copies_with_nothing_to_spare():
    problem = make([1] * 12, [4] * 6, [0, 0, 1, 1, 2, 2], copies=2)
    assert survives(problem, choose(problem).ranges)


def test_many_different_devices():
    problem = make([10] * 61, range(80, 140, 5), copies=2)
    assert survives(problem, choose(problem).ranges)


def test_devices_are_read():
    assert read_devices(["24GiB", "cpu:1.5gb@machine-1", "512 MiB", "2x80GB:3.35TB/s@a"]) == [
        Device("gpu", 24 << 30, "machine-2"),
        Device("cpu", 1_500_000_000, "machine-1"),
        Device("gpu", 512 << 20, "machine-3"),
        *[Device("gpu", 80 * 10**9, "a", 3350 * 10**9)] * 2,
    ]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["24"], "not understood"),
        (["0GiB"], "not understood"),
        (["tpu:8GiB"], "not understood"),
        (["0x8GiB"], "not understood"),
        (["8GiB:0GB/s"], "not understood"),
        (["999x8GiB"], "at most 256"),
        (["8GiB:1TB/s@a", "8GiB:2TB/s@a"], "GPUs of a differ"),
        (["8GiB@"], "cannot be a label"),
        (["8GiB@My Box"], "cannot be a label"),
        (["8GiB@a", "16GiB@a"], "GPUs of a differ"),
    ],
)
def test_bad_devices_are_refused(texts, cause):
    with pytest.raises(SetupError, match=cause):
        read_devices(texts)
