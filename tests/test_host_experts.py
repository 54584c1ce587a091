"""The setting `experts`: where the weights go, and what a shard, `check` and `plan` make of both memories.

tests/test_cuda_host_experts.py has the numbers.
"""

import os
import re

import pytest
import torch
import yaml

from lapstrake.cli import main
from lapstrake.commands.check import check
from lapstrake.config_file import applications
from lapstrake.planning.automatic import goal_of
from lapstrake.planning.devices import CUDA_CONTEXT_BYTES, MIB, PROCESS_BYTES, read_devices
from lapstrake.planning.kuberay import HOST_BYTES_PER_GPU
from lapstrake.settings import Settings, ShardSettings
from shards.checkpoint.config import ModelConfig
from shards.checkpoint.source import Source
from shards.model.layer_range import LayerRange
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.protocol.options import ShardOptions
from shards.runtime import gpus, hardware, memory
from shards.runtime.memory import GIB, GPU_WORKSPACE_BYTES
from shards.runtime.shard import Shard, plan_range
from tests import hops
from tests.checkpoints import build, write_checkpoint
from tests.test_flags import settings_of
from tests.test_gpus import pretend

EXPERTS = 3 * GIB  # of each of the 8 layers of `large`: 8 experts of three bfloat16 matrices [64, 2^20]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its config describes 24 GiB of experts, beside under 1 MiB of all else. Only names are read of its files."""
    config, tensors = build("mixtral")
    return str(write_checkpoint(tmp_path_factory.mktemp("large"), config | {"intermediate_size": 1 << 20}, tensors))


@pytest.fixture
def unread(monkeypatch):
    monkeypatch.setattr("shards.model.loading.LoadPlan.validate", lambda plan: None)


@pytest.mark.parametrize(
    ("name", "experts", "layers"),
    [("gpt_oss", "cpu", [2, 3, 4]), ("gpt_oss-mxfp4", 2, [2, 3]), ("deepseek_v3-fp8", 9, [2, 3, 4])],
)
def test_only_the_chosen_experts_are_allocated_on_the_host(checkpoint, name, experts, layers):
    """The meta device stands for the GPU."""
    config = ModelConfig.read(Source(str(checkpoint(name))))
    model = plan_range(config, ShardOptions("", Span(2, 4), experts=experts)).model
    model.allocate(torch.device("meta"))
    tensors = dict(model.module.named_parameters()) | dict(model.module.named_buffers())
    on_host = {key for key, tensor in tensors.items() if tensor.is_cpu}
    assert on_host == {key for key in tensors if ".experts." in key and int(key.split(".")[2]) in layers}
    assert (model.host_layers, model.host_bytes) == (layers, sum(tensors[key].nbytes for key in on_host))


def test_a_number_counts_only_layers_with_experts_and_a_cpu_shard_reports_none(checkpoint):
    shard = hops.load(checkpoint("deepseek_v3"), backend="transformers", experts=2)
    assert shard.info.dense == (0,) and shard.model.host_layers == [1, 2]
    assert (shard.info.host_expert_layers, shard.info.host_weight_bytes) == ((), 0)


@pytest.mark.parametrize("experts", ["cpu", 3])
def test_a_plan_counts_what_shards_keep_on_the_host_with_a_draft_head(checkpoint, experts):
    settings = Settings.read({"model": str(checkpoint("deepseek_v3")), "experts": experts, "speculation": "mtp"})
    config = ModelConfig.read(Source(settings.model))
    footprint = goal_of(settings, config, read_devices(["24GiB"])).footprint
    for span in (Span(0, 4), Span(6, 7)):
        model = plan_range(config, settings.options(ShardSettings(layers=span))).model
        assert footprint.host_weights(span) == model.host_bytes
    assert bool(model.draft_head.host_bytes) == (experts == "cpu")


def test_a_dense_model_is_refused(checkpoint):
    with pytest.raises(SetupError, match="no routed experts"):
        hops.load(checkpoint("llama"), experts="cpu")


def test_a_shard_takes_its_own_setting_or_the_flags():
    (settings,) = settings_of("model", "--experts", "CPU", "--layers", "0-7")
    assert settings.options(settings.shards[0]).experts == "cpu"
    shards = [{"layers": "0-7", "experts": each} for each in (None, "gpu", 0, "12")]
    settings = Settings.read({"model": "m", "experts": 3, "shards": shards})
    assert [settings.options(shard).experts for shard in settings.shards] == [3, 0, 0, 12]


@pytest.mark.parametrize("value", [-1, 1.5, True, "host", "", None, [1]])
def test_a_wrong_value_is_named(value):
    with pytest.raises(SetupError, match="`experts` is wrong: write cpu, gpu, or the number of layers"):
        Settings.read({"model": "m", "experts": value})


def test_it_is_not_for_a_cpu_shard():
    with pytest.raises(SetupError, match="`experts` is for a GPU shard"):
        Settings.read({"model": "m", "shards": [{"layers": "0-7", "device": "cpu", "experts": "cpu"}]})


def test_gpu_shards_that_share_all_cores_for_experts_are_one_stage(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(hardware, "_cgroup_cpu_limit", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))

    def stages(**options):
        return len({hardware.claim(ShardOptions("m", device="cuda", **options), gpu)[1] for gpu in "01"})

    assert [stages(), stages(experts="cpu"), stages(experts="cpu", threads=4)] == [2, 1, 2]


def test_a_shard_needs_room_in_both_memories(large, unread, monkeypatch):
    def start(experts, host_gib):
        free = {"cuda": 10 * GIB, "cpu": host_gib * GIB}
        for module in ("memory", "shard"):
            monkeypatch.setattr(f"shards.runtime.{module}.free_bytes", lambda device, *_: free[device.type])
        Shard(ShardOptions(large, device="cuda", experts=experts))

    def allocate(model, device):
        raise InterruptedError

    pretend(monkeypatch)
    monkeypatch.setattr(LayerRange, "allocate", allocate)
    with pytest.raises(SetupError, match=r"need 12.00 GiB, .* \(enough with `experts: cpu`, which takes 24.00 GiB"):
        start(4, host_gib=64)
    with pytest.raises(SetupError, match=r"needs 15\.00 GiB of host memory for its experts, but 14\.00 GiB is free"):
        start(5, host_gib=14)
    with pytest.raises(InterruptedError):
        start(5, host_gib=16)


def test_check_counts_both_memories(large, unread, monkeypatch):
    def checked(experts, host_gib, replicas=1):
        monkeypatch.setattr(memory, "free_bytes", lambda device: host_gib * GIB)
        shard = {"layers": "0-7", "device": "cuda", "experts": experts, "replicas": replicas}
        args = {"model": large, "gpu_memory_utilization": 1, "shards": [shard]}
        return check({"applications": [{"import_path": "lapstrake:build", "args": args}]}, local=True)

    monkeypatch.setattr(gpus, "probe", lambda: ([gpus.Card("card", 11 * GIB)] * 2, ""))
    assert checked(5, 16)[1].endswith("24.00 GiB of weights, of which 15.00 are experts in host memory (layers 0-4)")
    with pytest.raises(SetupError, match=r"fits no GPU here, since its weights and cache need 12\.00 GiB"):
        checked(4, 16)
    with pytest.raises(SetupError, match=r"need 30\.0 GiB of memory, .* a smaller number for `experts`"):
        checked(5, 16, replicas=2)


def gpu(gib, more=""):
    """A card with so much for weights and cache."""
    return f"--device={(CUDA_CONTEXT_BYTES + GPU_WORKSPACE_BYTES + gib * GIB) // MIB}MiB{more}"


def cpu(gib, more=""):
    return f"--device=cpu:{(PROCESS_BYTES + gib * GIB) // MIB}MiB{more}"


@pytest.fixture
def plan(large, tmp_path, capsys):
    """Returns what was printed, and what was written or None."""

    def run(*words):
        output = tmp_path / "planned.yaml"
        failed = main(["plan", large, "--gpu-memory-utilization=1", f"--output={output}", *map(str, words)])
        return "".join(capsys.readouterr()), None if failed else yaml.safe_load(output.read_text())

    return run


def shards_of(config):
    settings = applications(config)[0][1]
    return [(each.device, str(each.layers), settings.options(each).experts) for each in settings.shards]


def test_plan_offers_the_least_number_that_fits(plan):
    told, config = plan(gpu(10))
    assert config is None and "any one of these: --experts 5, which takes 15.0 GiB of host memory;" in told
    assert plan(gpu(10), "--experts", 4)[1] is None
    printed, config = plan(gpu(10), "--experts", 5)
    assert shards_of(config) == [("cuda", "0-7", 5)]
    assert "machine-1-gpu0 also keeps 15.0 GiB in host memory: the experts of layers 0-4." in printed
    assert "Assumed: the host memory of machine-1 has room" in printed
    assert re.search(r"█  9\.0 GiB", printed)


def test_plan_offers_it_where_a_cpu_would_run_whole_layers_and_bounds_its_speed(plan):
    per_layer = EXPERTS * build("mixtral")[0]["num_experts_per_tok"] / 8
    devices = gpu(10, ":1000GB/s@a"), cpu(16, ":100GB/s@a")
    rate = 1 / (5 * per_layer / 100e9 + 3 * per_layer / 1000e9)
    printed, config = plan(*devices)
    assert [device for device, _, _ in shards_of(config)] == ["cpu", "cuda"]
    assert (
        f"With --experts 5, which takes 15.0 GiB of host memory, all else runs on GPUs: at most {rate:.0f} " in printed
    )
    printed, config = plan(*devices, "--experts", 5)
    assert shards_of(config) == [("cuda", "0-7", 5)] and "left out" not in printed
    assert plan(*devices, "--experts", 6)[1] is None  # too much for the host


def test_each_machines_memory_bounds_its_range_and_sizes_its_pod(plan):
    devices = gpu(1, "@a"), cpu(10, "@a"), gpu(1, "@b"), cpu(19, "@b")
    _, service = plan(*devices, "--experts", "cpu", "--kuberay")
    settings = applications(yaml.safe_load(service["spec"]["serveConfigV2"]))[0][1]
    assert settings.experts == "cpu" and settings.max_num_batched_tokens == 512
    assert {shard.name: len(shard.layers.layers) for shard in settings.shards} == {"a-gpu0": 3, "b-gpu0": 6}
    groups = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    limits = {each["groupName"]: each["template"]["spec"]["containers"][0]["resources"]["limits"] for each in groups}
    assert {name: each["memory"] for name, each in limits.items()} == {
        name: f"{(HOST_BYTES_PER_GPU + layers * EXPERTS) // MIB}Mi" for name, layers in (("a", 3), ("b", 6))
    }


def test_host_memory_of_unknown_size_is_not_spent_on_overlap(plan):
    assert shards_of(plan(gpu(1), gpu(1), "--experts", "cpu")[1]) == [("cuda", "0-3", "cpu"), ("cuda", "4-7", "cpu")]
    assert shards_of(plan(gpu(1), gpu(1), "--experts", "cpu", "--survive", 1)[1]) == [("cuda", "0-7", "cpu")] * 2
