"""The GPU benchmark counts the right tokens and bytes. Nothing here reads a real clock."""

import numpy as np
import pytest
import torch

from benchmarks import gpu
from tests import hops


@pytest.mark.kernels("cuda")  # without a GPU, Triton's interpreter takes most of a minute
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
    cells = [row.split(" | ")[1:7] for row in capsys.readouterr().out.splitlines()[4:]]
    works = ["prefill 9", "decode"]
    assert cells == [[device, work, streams, "1000", "1000", "1.00"] for streams in "12" for work in works]


def test_a_step_reads_only_its_own_experts_and_context(checkpoint):
    shard = hops.load(checkpoint("mixtral"), backend="transformers")
    layers, hidden, inner, kv, vocabulary = 8, 64, 96, 32, 264
    dense = layers * (2 * hidden + 2 * kv + 8 + 2) * hidden + (vocabulary + 1) * hidden  # attention, router, norms
    experts = np.array([[[0, 1]] * layers, [[1, 5]] * layers])  # two streams, three distinct experts
    expected = 4 * (dense + layers * 3 * 3 * hidden * inner + layers * 2 * 100 * 2 * kv)
    assert gpu.step_bytes(shard.runner, experts, 2, 100) == pytest.approx(expected)
