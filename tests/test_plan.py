"""`lapstrake plan`, against the shards that its configs start."""

import gc
import re
import shutil

import pytest
import torch
import yaml

import lapstrake.planning.plan  # noqa: F401  before a test swaps `amount`
from lapstrake.cli import main
from lapstrake.config_file import applications, read_config
from lapstrake.planning.devices import MIB, PROCESS_BYTES
from shards.protocol.messages import BLOCK
from shards.runtime.shard import Shard
from tests import quantised
from tests.checkpoints import LAYERS, build, write_checkpoint

# At this load the tiny qwen3_moe needs 16 MiB for each layer, nearly all of it cache.
LOAD = ["--context", "4096", "--concurrency", "16"]


def cpu(mib, machine=""):
    return f"cpu:{PROCESS_BYTES // MIB + mib}MiB{machine}"


def command(model, devices, *more):
    return ["plan", str(model), *(f"--device={device}" for device in devices), *map(str, more)]


@pytest.fixture
def plan(checkpoint, tmp_path, capsys):
    """Returns what was printed and what was written."""

    def run(devices, *more, model=None):
        output = tmp_path / "planned.yaml"
        assert main(command(model or checkpoint("qwen3_moe"), devices, *more, "--output", output)) == 0
        return capsys.readouterr().out, yaml.safe_load(output.read_text())

    return run


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Quantisation needs rows of 128."""
    return write_checkpoint(
        tmp_path_factory.mktemp("wide"), *build("granitemoe", hidden_size=128, intermediate_size=128)
    )


def shards_of(config):
    return applications(config)[0][1].shards


def held_bytes():
    """Of all live tensors, each piece of memory once."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.is_cpu]
    plain = [each.untyped_storage() for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in plain}.values())


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("granitemoe", ["--dtype", "float32"]),
        ("qwen3_5_moe", []),
        ("deepseek_v3", []),
        ("gpt_oss", []),
        (sorted(quantised.NAMES)[0], []),
        ("wide", ["--quantization", "int8"]),
        ("wide", ["--quantization", "int4"]),
    ],
)
def test_the_estimate_is_what_shards_report_and_hold(plan, checkpoint, wide, monkeypatch, name, more):
    model = wide if name == "wide" else checkpoint(name)
    monkeypatch.setattr("lapstrake.planning.devices.amount", str)  # the table, in bytes
    more = [*more, "--context", 1000, "--concurrency", 3]
    printed, _ = plan([cpu(1000)], *more, model=model)
    whole = sum(map(int, printed.splitlines()[3].split()[3:5]))
    room = f"cpu:{(PROCESS_BYTES + 0.7 * whole) / MIB + 1.1:.3f}MiB"  # cache_gib comes in steps of about 1 MiB
    printed, config = plan([room] * 2, *more, model=model)
    settings = applications(config)[0][1]
    rows = {words[0]: words for line in printed.splitlines() if (words := line.split())}
    for each in settings.shards:
        weights, cache, usable = map(int, rows[each.name][3:6])
        shard = Shard(settings.model_copy(update={"backend": "transformers"}).options(each))
        info = shard.info
        assert (info.weight_bytes, info.cache_bytes) == (weights, cache)
        assert weights + each.cache_gib * 2**30 < usable
        assert info.blocks * BLOCK >= 3 * 1000
        assert info.states >= 3 or name not in ("qwen3_5_moe", "gpt_oss")
    if name == "granitemoe":  # walking the heap is slow
        before = held_bytes()
        del shard
        assert before - held_bytes() == pytest.approx(weights + cache, rel=0.1)


def test_quantization_shrinks_the_estimate_and_reaches_the_config(plan, wide):
    sizes = []
    for more in ([], ["--quantization", "int8"], ["--quantization", "int4"]):
        printed, config = plan(["cpu:24GiB"], *more, model=wide)
        assert applications(config)[0][1].quantization == (more[1] if more else None)
        sizes.append(float(printed.splitlines()[3].split()[3]))
    assert sizes[0] > sizes[1] > sizes[2]


def test_unequal_devices_get_unequal_ranges_pinned_to_their_machines(plan, tmp_path):
    printed, config = plan([cpu(55), cpu(105, "@big")], *LOAD)
    found = {shard.label_selector["lapstrake/machine"]: len(shard.layers.layers) for shard in shards_of(config)}
    assert found == {"machine-1": 3, "big": 6}
    assert "--labels lapstrake/machine=big" in printed
    assert sorted(line.count("█") for line in printed.splitlines() if "█" in line) == [3 * 6, 6 * 6]
    assert main(["check", "--remote", str(tmp_path / "planned.yaml")]) == 0


@pytest.mark.parametrize(
    ("devices", "more", "pinned"),
    [
        (["24GiB", "24GiB"], [], False),
        (["24GiB@a", "24GiB@a"], ["--survive", 1], False),
        (["24GiB", "24GiB"], ["--survive", 1], True),
        (["24GiB@a", "24GiB@b"], [], True),
        (["24GiB", "48GiB"], [], True),
    ],
)
def test_gpus_are_whole_and_pinned_where_it_matters_which(plan, devices, more, pinned):
    found = [(each.device, each.num_gpus, bool(each.label_selector)) for each in shards_of(plan(devices, *more)[1])]
    assert found == [("cuda", 1, pinned)] * 2


def test_copies_lie_on_different_machines(plan):
    printed, config = plan([cpu(55, f"@{machine}") for machine in "aabbcc"], *LOAD, "--survive", 1)
    assert "outlives the loss of any 1 machine" in printed
    for lost in "abc":
        left = [shard for shard in shards_of(config) if shard.label_selector["lapstrake/machine"] != lost]
        assert {layer for shard in left for layer in shard.layers.layers} == set(range(LAYERS))


def test_what_is_said_to_be_missing_is_enough(plan, checkpoint, capsys):
    assert main(command(checkpoint("qwen3_moe"), [cpu(40)] * 2, *LOAD)) == 1
    total, each = map(float, re.search(r"not fit by (\S+) MiB, or (\S+) MiB on each", capsys.readouterr().err).groups())
    assert total == 2 * each
    assert main(command(checkpoint("qwen3_moe"), [cpu(39 + int(each))] * 2, *LOAD)) == 1
    assert len(shards_of(plan([cpu(40 + int(each))] * 2, *LOAD)[1])) == 2


def test_a_device_too_small_is_left_out(plan):
    printed, config = plan(["24GiB", "1GiB@tiny"])
    assert "left out: tiny-gpu0" in printed
    assert len(shards_of(config)) == 1


def test_a_hub_model_is_planned_without_its_weights(plan, checkpoint, tmp_path, monkeypatch):
    commit, repository = "c" * 40, tmp_path / "hub" / "models--some--model"
    weightless = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(checkpoint("qwen3_moe"), repository / "snapshots" / commit, ignore=weightless)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    printed, config = plan(["24GiB"], model="some/model")
    assert applications(config)[0][1].revision == commit
    assert printed.splitlines()[1:] == plan(["24GiB"])[0].splitlines()[1:]


def test_a_ray_service_has_a_pod_of_the_right_size_for_each_shard(plan, tmp_path):
    _, service = plan(["24GiB@a", "24GiB@a", "80GiB@b", "cpu:8GiB@c"], "--survive", 1, "--kuberay", "--image", "own:1")
    (inner := tmp_path / "inner.yaml").write_text(service["spec"]["serveConfigV2"])
    assert main(["check", "--remote", str(inner)]) == 0
    cluster, settings = service["spec"]["rayClusterConfig"], applications(read_config(inner))[0][1]
    assert settings.router.label_selector == cluster["headGroupSpec"]["labels"]
    found = {}
    for group in cluster["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert container["image"] == "own:1"
        assert pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        bounds = re.findall(r"'(Gt|Lt)', 'values': \['(\d+)'\]", str(pod["affinity"]))
        limits, count = (
            container["resources"]["limits"],
            sum(shard.label_selector == group["labels"] for shard in settings.shards),
        )
        found[group["groupName"]] = count, limits.get("nvidia.com/gpu") or limits["memory"], dict(bounds)
    assert found == {
        "a": (2, "2", {"Gt": "24575", "Lt": "81920"}),
        "b": (1, "1", {"Gt": "81919"}),
        "c": (1, "8192Mi", {}),
    }


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--survive", 2], "at least 3 machines, not 2"),
        (["--survive", -1], "--survive is -1"),
        (["--concurrency", 0], "--concurrency is 0"),
        (["--context", 5000], "the model's context is 4096"),
        (["--quantization", "int8"], "on the CPU only"),
        (["--kuberay"], "add --output"),
        (["--image", "own"], "add --kuberay"),
        (["--output", "/"], "cannot be written"),
    ],
)
def test_bad_input_gets_one_sentence(checkpoint, capsys, more, cause):
    assert main(command(checkpoint("qwen3_moe"), ["24GiB"] * 2, *more)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
