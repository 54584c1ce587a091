"""The GPU benchmark counts the right tokens and bytes. Nothing here reads a real clock."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import gpu
from tests import hops
from tests.checkpoints import shortened, write_checkpoint


@pytest.mark.exhaustive
def test_each_rate_times_exactly_the_tokens_that_it_counts(checkpoint, monkeypatch, capsys):
    """The clock advances a millisecond for each embedded token, so every rate must come out as 1,000 tokens/s."""
    embedded = []

    def embed(module, ids, forward=torch.nn.Embedding.forward):
        embedded.append(ids.numel())
        return forward(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", embed)
    monkeypatch.setattr(gpu, "now", lambda device: sum(embedded) / 1000)
    monkeypatch.setattr(gpu, "read_bandwidth", lambda device: 1e9)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = f"--device {device} --prompt 9 --new 2 --streams 1 2 --step-tokens 5 --repeats 1"
    monkeypatch.setattr("sys.argv", ["gpu.py", str(checkpoint("qwen3_5_moe")), *options.split()])
    gpu.main()
    cells = [row.split(" | ")[1:7] for row in capsys.readouterr().out.splitlines()[4:] if " | " in row]
    works = [[work, streams, "1000"] for streams in "12" for work in ("prefill 9", "decode")]
    engines = [f"Lapstrake, {device}", "transformers, eager"]
    assert [row[:4] for row in cells] == [[engine, *work] for engine in engines for work in works]
    assert {row[5] for row in cells[4:]} == {"Lapstrake is 1.00x |"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("flag", "count"), [("--experts=1", 1), ("--no-graphs", 0)])
def test_graphs_are_recorded_before_anything_is_timed(tmp_path, monkeypatch, capsys, flag, count):
    interpreter = pytest.importorskip("tests.gpu")

    def choose_backend(reference, setting, threads):
        backend = interpreter.CudaBackend(reference)
        interpreter.enable_graphs(SimpleNamespace(runner=SimpleNamespace(backend=backend, drafter=None)), monkeypatch)
        return backend

    folder = write_checkpoint(tmp_path, *shortened("mixtral"))
    monkeypatch.setattr(gpu, "choose_backend", choose_backend)
    options = f"{folder} {flag} --device {interpreter.DEVICE} --prompt 2 --new 1 --streams 1 --step-tokens 1"
    monkeypatch.setattr("sys.argv", ["gpu.py", *options.split()])
    with interpreter.kernels():
        gpu.load(str(folder), gpu.arguments())
    assert f"| {count} graphs were recorded" in capsys.readouterr().out


def test_a_step_reads_only_its_own_experts_and_context(checkpoint):
    shard = hops.load(checkpoint("mixtral"), backend="transformers")
    layers, hidden, inner, kv, vocabulary = 8, 64, 96, 32, 264
    dense = layers * (2 * hidden + 2 * kv + 8 + 2) * hidden + (vocabulary + 1) * hidden  # attention, router, norms
    experts = np.array([[[0, 1]] * layers, [[1, 5]] * layers])  # two streams, three distinct experts
    expected = 4 * (dense + layers * 3 * 3 * hidden * inner + layers * 2 * 100 * 2 * kv)
    assert gpu.step_bytes(shard.runner, experts, 2, 100) == pytest.approx(expected)
