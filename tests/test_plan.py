"""`lapstrake plan`, against the shards that its configs start."""

import gc
import re
import shutil

import pytest
import torch
import yaml

from lapstrake.cli import main
from lapstrake.config_file import applications, read_config
from lapstrake.planning.devices import MIB, PROCESS_BYTES
from lapstrake.settings import parse_span
from shards.protocol.messages import BLOCK
from shards.runtime.shard import Shard
from tests import quantised
from tests.checkpoints import LAYERS, build, write_checkpoint

# At this load the tiny qwen3_moe needs 16 MiB for each layer, nearly all of it cache.
LOAD = ["--context", "4096", "--typical-length", "4K", "--concurrency", "16"]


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


def rows_of(printed):
    """By shard: its layers, their drawing, weights, cache, usable memory, tokens and what it runs."""
    rows = [re.split(" {2,}", line) for line in printed.splitlines() if "█" in line]
    return {name: cells for name, *cells in rows}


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
        ("gpt_oss", ["--kv-cache-dtype", "int8"]),
    ],
)
def test_the_estimate_is_what_shards_report_and_hold(plan, checkpoint, wide, monkeypatch, name, more):
    model = wide if name == "wide" else checkpoint(name)
    monkeypatch.setattr("lapstrake.commands.plan_report.amount", str)  # the table, in bytes
    more = [*more, "--context", 1000, "--typical-length", 400, "--concurrency", 3]
    printed, _ = plan([cpu(1000)], *more, model=model)
    whole = sum(map(int, rows_of(printed)["machine-1-cpu0"][2:4]))
    room = f"cpu:{(PROCESS_BYTES + 0.7 * whole) / MIB + 1.1:.3f}MiB"  # cache_gib comes in steps of about 1 MiB
    printed, config = plan([room] * 2, *more, model=model)
    settings = applications(config)[0][1]
    for each in settings.shards:
        weights, cache, usable, tokens = (int(cell.replace(",", "")) for cell in rows_of(printed)[each.name][2:6])
        shard = Shard(settings.model_copy(update={"backend": "transformers"}).options(each))
        info = shard.info
        assert (info.weight_bytes, info.cache_bytes) == (weights, cache)
        assert weights + each.cache_gib * 2**30 < usable
        assert info.blocks * BLOCK == tokens >= 1000 + 2 * 400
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
        sizes.append(float(rows_of(printed)["machine-1-cpu0"][2].split()[0]))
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


def test_the_cache_holds_one_full_context_beside_typical_requests(plan):
    """Full contexts for all would take 128 MiB."""
    printed, _ = plan([cpu(20)], "--context", 4096, "--typical-length", 256, "--concurrency", 16)
    assert "16 requests at once, one of 4,096 tokens and the others of 256" in printed
    assert int(rows_of(printed)["machine-1-cpu0"][5].replace(",", "")) >= 4096 + 15 * 256


def test_a_cpu_beside_gpus_that_suffice_is_a_spare(plan):
    printed, config = plan(["cpu:64GiB:2TB/s@a", "24GiB@b"])
    assert {shard.device: shard.standby for shard in shards_of(config)} == {"cpu": True, "cuda": False}
    assert "Main route: b-gpu0 [0-7]\n" in printed
    assert "Without b: streams go on over the spare a-cpu0" in printed
    assert applications(config)[0][1].max_num_batched_tokens == 2048


def test_each_loss_is_told(plan):
    printed, config = plan([cpu(90, "@a"), cpu(90, "@b")], *LOAD)
    assert [str(shard.layers) for shard in shards_of(config)] == ["0-4", "3-7"]
    assert "Without a: requests wait for layers 0-2.\nWithout b: requests wait for layers 5-7." in printed


def test_the_bound_on_speed_counts_the_weights_that_a_token_reads(plan, checkpoint):
    fields, tensors = build("qwen3_moe")
    chosen = fields["num_experts_per_tok"] / fields["num_experts"]
    shares = {key: chosen if ".experts." in key else "embed_tokens" not in key for key in tensors}
    read = sum(4 * tensors[key].numel() * share for key, share in shares.items())
    printed, _ = plan(["24GiB:100MB/s"], "--dtype", "float32")
    assert f"One stream decodes at most {1e8 / read:.0f} tokens/s" in printed


def test_the_faster_device_runs_more_layers(plan):
    printed, _ = plan(["24GiB:1TB/s@slow", "24GiB:3TB/s@fast"])
    runs = {name: len(parse_span(cells[6]).layers) for name, cells in rows_of(printed).items()}
    assert runs == {"slow-gpu0": 2, "fast-gpu0": 6}


def test_gpu_memory_utilization_sizes_the_plan_and_reaches_the_shards(plan):
    printed, config = plan(["20.75GiB"], "--gpu-memory-utilization", 0.5)
    assert rows_of(printed)["machine-1-gpu0"][4] == "9.0 GiB"
    settings = applications(config)[0][1]
    assert settings.options(settings.shards[0]).gpu_memory_utilization == 0.5


def test_each_remedy_that_is_named_fits_and_none_is_too_cautious(checkpoint, capsys):
    def fits(devices, *more):
        return main(command(checkpoint("qwen3_moe"), devices, *LOAD, "--survive", 1, *more)) == 0

    assert not fits([cpu(70)] * 2)
    told = capsys.readouterr().err
    mib = int(re.search(r"(\d+) MiB more on each device", told)[1])
    assert fits([cpu(70 + mib)] * 2) and not fits([cpu(69 + mib)] * 2)
    count = int(re.search(r"(\d+) more CPU", told)[1])
    assert fits([cpu(70)] * (2 + count)) and not fits([cpu(70)] * (1 + count))
    steps = {"--concurrency": 1, "--max-model-len": 256, "--survive": 1}
    for flag, step in steps.items():
        value = int(re.search(rf"{flag} (\d+)", told)[1])
        assert fits([cpu(70)] * 2, flag, value) and not fits([cpu(70)] * 2, flag, value + step)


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
        (["--concurrency", 9, "--max-num-seqs", 8], "lets only 8 run"),
        (["--gpu-memory-utilization", 90], "--gpu-memory-utilization is wrong"),
        (["--context", 5000], "the model's context is 4096"),
        (["--quantization", "int8"], "a hidden size that is a multiple of 128"),
        (["--kuberay"], "add --output"),
        (["--image", "own"], "add --kuberay"),
        (["--output", "/"], "cannot be written"),
    ],
)
def test_bad_input_gets_one_sentence(checkpoint, capsys, more, cause):
    assert main(command(checkpoint("qwen3_moe"), ["24GiB"] * 2, *more)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
