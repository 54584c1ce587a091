"""What `lapstrake serve` and `lapstrake join` make of the devices that they find."""

import pytest

from lapstrake.commands.serve_config import add_plan
from lapstrake.config_file import applications
from lapstrake.planning import discovery
from lapstrake.planning.automatic import goal_of
from lapstrake.planning.devices import MIB, PROCESS_BYTES, Device
from lapstrake.planning.joining import plan_join
from lapstrake.settings import Settings
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.runtime.gpus import Card
from shards.runtime.memory import GIB

# The tiny qwen3_moe needs about 8.7 MiB for each layer at the usual load, and 0.7 MiB at the lightest.
MODEL = "qwen3_moe"


@pytest.fixture
def planned(checkpoint, monkeypatch):
    """The shards for a machine whose cards have these MiB for weights and cache."""

    def plan(cards, host_gib=64, device=None, **args):
        found = [Card("card", GIB + int(mib * MIB)) for mib in cards]
        monkeypatch.setattr(discovery, "probe", lambda: (found, "" if found else "there is none"))
        monkeypatch.setattr(discovery, "free_bytes", lambda device: int(host_gib * GIB))
        args |= {"model": str(checkpoint(MODEL)), "gpu_memory_utilization": 1}
        config = {"applications": [{"import_path": "lapstrake:build", "args": args}]}
        add_plan(config, device, on_cluster=False)
        return [(shard.device, str(shard.layers), shard.standby) for shard in applications(config)[0][1].shards]

    return plan


def test_every_gpu_gets_a_shard(planned):
    assert planned([1000] * 4) == [("cuda", "0-7", False)] * 4


def test_the_cpu_stands_by_where_a_layer_has_one_gpu(planned):
    assert planned([38, 38]) == [("cuda", "0-3", False), ("cpu", "0-7", True), ("cuda", "4-7", False)]
    assert planned([38, 38], device="cuda") == [("cuda", "0-3", False), ("cuda", "4-7", False)]


def test_a_smaller_cache_comes_before_a_cpu_on_the_route(planned, capsys):
    assert planned([20]) == [("cuda", "0-7", False), ("cpu", "0-7", True)]
    assert "Assumed: one request of 2,048 tokens" in capsys.readouterr().out


def test_a_machine_without_a_gpu_gets_one_shard_and_the_reason(planned, capsys):
    assert planned([]) == [("cpu", "0-7", False)]
    assert "No GPU is used, since there is none." in capsys.readouterr().out
    with pytest.raises(SetupError, match="asks for a GPU, but there is none"):
        planned([], device="cuda")


def test_where_only_the_planners_reserves_do_not_fit_one_shard_tries(planned):
    assert planned([], host_gib=2) == []


@pytest.fixture(scope="module")
def joins(checkpoint):
    model = str(checkpoint(MODEL))
    config = ModelConfig.read(Source(model))

    def plan(held, mib, beside_gpus=False):
        goal = goal_of(Settings(model=model), config, [Device("cpu", PROCESS_BYTES + mib * MIB, "new")])
        return plan_join(goal, [Span(*each) for each in held], beside_gpus)

    return plan


@pytest.mark.parametrize(
    ("held", "taken"),
    [
        ([(0, 7), (0, 4)], (5, 7)),  # those with one copy
        ([(0, 1), (0, 1), (5, 7)], (2, 4)),  # those with none come first
        ([(0, 7)], (0, 2)),  # machines that join in turn make a whole route
        ([(0, 7), (0, 2)], (3, 5)),
    ],
)
def test_a_machine_that_joins_takes_the_layers_with_the_fewest_copies(joins, held, taken):
    plan = joins(held, mib=29)
    assert (plan.ranges, plan.spares) == ({0: taken}, set())


def test_a_cpu_that_joins_gpus_stands_by_and_one_too_small_takes_nothing(joins):
    assert joins([(0, 7)], mib=29, beside_gpus=True).shard(0)["standby"]
    assert joins([(0, 7)], mib=0) is None
