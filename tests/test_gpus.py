"""What a shard makes of a GPU. The driver's answers are stood in for, so that these run without one."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from lapstrake.commands.check import check
from shards.protocol.errors import SetupError
from shards.protocol.options import ShardOptions
from shards.runtime import gpus
from shards.runtime.gpus import GpuUnfit
from shards.runtime.memory import GIB, GPU_WORKSPACE_BYTES, free_bytes, gpu_budget, shared_pool
from shards.runtime.shard import Shard

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


def pretend(monkeypatch, cuda="13.0", hip=None, capability=(8, 6), error=None, free=24 * GIB):
    def properties(device=None):
        if error:
            raise RuntimeError(error)
        return SimpleNamespace(name="card", major=capability[0], minor=capability[1])

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 24 * GIB))


@pytest.mark.parametrize(
    ("capability", "runs"),
    [((6, 1), False), ((7, 0), False), ((7, 5), True), ((8, 9), True), ((11, 0), False), ((13, 0), True)],
)
def test_which_cards_a_build_has_kernels_for(capability, runs):
    assert gpus.has_kernels(capability, CUDA_13) == runs


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"cuda": None}, "built without CUDA"),
        ({"cuda": None, "hip": "7.0"}, "built for AMD"),
        ({"error": OLD_DRIVER}, r"driver on your system is too old \(found version 12040\)\)"),
        ({"capability": (7, 0)}, "no kernels for the card, of compute capability 7.0"),
        ({"free": GIB}, "the GPU has room for 0.00"),
    ],
)
def test_auto_gives_up_a_gpu_that_will_not_do(checkpoint, monkeypatch, machine, reason):
    folder = str(checkpoint("mixtral"))
    pretend(monkeypatch, **machine)
    with pytest.raises(GpuUnfit, match=reason):
        Shard(ShardOptions(folder, device="cuda", cpu_fallback=True))
    if "hip" not in machine:  # `device: cuda` may try AMD's
        with pytest.raises(SetupError, match=f"{reason}.*`device: auto`") as raised:
            Shard(ShardOptions(folder, device="cuda"))
        assert not isinstance(raised.value, GpuUnfit)


def test_auto_gives_up_a_gpu_that_fills_while_it_loads(checkpoint, monkeypatch):
    def allocate(model, device):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    folder = str(checkpoint("mixtral"))
    pretend(monkeypatch)
    monkeypatch.setattr("shards.model.layer_range.LayerRange.allocate", allocate)
    with pytest.raises(GpuUnfit, match="CUDA out of memory"):
        Shard(ShardOptions(folder, device="cuda", cpu_fallback=True))


def test_the_probe_looks_from_another_process(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent))
    pretend(monkeypatch)  # a usable card, which only this process sees
    cards, reason = gpus.probe()
    assert cards == [] and reason.startswith("torch ")


def test_check_asks_the_driver_nothing_in_the_launchers_process(checkpoint, monkeypatch):
    """The launcher lives as long as the service, and so would a context."""

    def touch(*details):
        pytest.fail("the launcher touched a GPU")

    args = {"model": str(checkpoint("mixtral")), "shards": [{"layers": "0-7", "device": "cuda"}]}
    monkeypatch.setattr(gpus, "probe", lambda: ([gpus.Card("card", 24 * GIB)], ""))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("_lazy_init", "mem_get_info", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, touch)
    lines = check({"applications": [{"import_path": "lapstrake:build", "args": args}]}, local=True)
    assert "layers-0-7: layers 0-7" in lines[1]


def test_shards_on_one_card_divide_what_was_free_before_the_first(tmp_path):
    """A lock belongs to an open file, so each call here stands for a shard."""
    record = tmp_path / "card"
    assert [shared_pool(record, free) for free in (20, 11)] == [20, 20]
    for file in psutil.Process().open_files():  # both end
        if file.path == str(record):
            os.close(file.fd)
    assert shared_pool(record, 8) == 8


def test_two_halves_fit_beside_another_program(monkeypatch, tmp_path):
    """It holds 4 of 24 GiB. The second shard looks before the first has allocated, or after."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="card"))
    budgets = []
    for free in (20 * GIB, 20 * GIB, 20 * GIB - gpu_budget(10 * GIB) - GPU_WORKSPACE_BYTES):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free, 24 * GIB))
        budgets.append(free_bytes(torch.device("cuda"), 0.5))
    assert budgets == [8 * GIB] * 3


def test_the_share_of_the_free_memory_is_a_setting(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20 * GIB, 24 * GIB))
    assert free_bytes(torch.device("cuda"), utilization=0.5) == 9 * GIB
