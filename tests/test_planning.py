"""Choosing ranges, on made-up sizes."""

from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lapstrake.planning.devices import MIB, Device, read_devices
from lapstrake.planning.ranges import Problem, choose, shortfall
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span


def make(layers, rooms, machines=None, copies=1, ends=(0, 0)):
    """Sizes are in MiB."""

    def need(span):
        extra = ends[0] * (span.first == 0) + ends[1] * (span.last == len(layers) - 1)
        return MIB * (sum(layers[span.first : span.last + 1]) + extra)

    machines = machines or range(len(rooms))
    groups = [[index for index, each in enumerate(machines) if each == machine] for machine in sorted(set(machines))]
    return Problem(len(layers), need, [room * MIB for room in rooms], groups, min(copies, len(groups)))


@st.composite
def problems(draw, most_layers=24, most_devices=7, shared=True):
    layers = draw(st.lists(st.integers(1, 9), min_size=1, max_size=most_layers))
    rooms = draw(st.lists(st.integers(-3, sum(layers) + 9), min_size=1, max_size=most_devices))
    machines = [draw(st.integers(0, 3)) for _ in rooms] if shared else None
    return make(layers, rooms, machines, draw(st.integers(1, 3)), (draw(st.integers(0, 9)), draw(st.integers(0, 9))))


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
    return Problem(**vars(problem) | {"rooms": [room + extra for room in problem.rooms]})


@given(problems())
def test_a_plan_fits_survives_and_leaves_no_room_for_another_layer(problem):
    problem = larger(problem, shortfall(problem))
    ranges = choose(problem)
    assert survives(problem, ranges)
    for device in range(len(problem.rooms)):
        options = fitting(problem, device)
        assert ranges[device] in options if options else device not in ranges
        assert not any(set(span.layers) > set(ranges[device].layers) for span in options)


@given(problems())
def test_the_shortfall_is_the_least_that_helps(problem):
    if extra := shortfall(problem):
        assert choose(larger(problem, extra - MIB)) is None
    assert choose(larger(problem, extra)) is not None


@given(problems(most_layers=5, most_devices=4, shared=False))
def test_no_plan_exists_with_less_memory_than_the_planner_asks_for(problem):
    problem = larger(problem, shortfall(problem) - MIB)
    options = [fitting(problem, device) or [None] for device in range(len(problem.rooms))]
    exists = any(
        survives(problem, {device: span for device, span in enumerate(spans) if span}) for spans in product(*options)
    )
    assert (choose(problem) is not None) == exists


def test_spare_memory_becomes_overlap_on_both_sides():
    assert list(choose(make([1] * 24, [10, 10, 10])).values()) == [Span(0, 9), Span(7, 16), Span(14, 23)]


def test_three_machines_with_two_devices_each_hold_two_copies_with_nothing_to_spare():
    problem = make([1] * 12, [4] * 6, [0, 0, 1, 1, 2, 2], copies=2)
    assert survives(problem, choose(problem))


def test_many_different_devices():
    problem = make([10] * 61, range(80, 140, 5), copies=2)
    assert survives(problem, choose(problem))


def test_devices_are_read():
    assert read_devices(["24GiB", "cpu:1.5gb@machine-1", "512 MiB"]) == [
        Device("gpu", 24 << 30, "machine-2"),
        Device("cpu", 1_500_000_000, "machine-1"),
        Device("gpu", 512 << 20, "machine-3"),
    ]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["24"], "not understood"),
        (["0GiB"], "not understood"),
        (["tpu:8GiB"], "not understood"),
        (["8GiB@"], "cannot be a label"),
        (["8GiB@My Box"], "cannot be a label"),
        (["8GiB@a", "16GiB@a"], "GPUs of a differ"),
    ],
)
def test_bad_devices_are_refused(texts, cause):
    with pytest.raises(SetupError, match=cause):
        read_devices(texts)
