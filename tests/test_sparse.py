"""Sparse attention on the reference backend. tests/test_families.py compares its results with transformers."""

import numpy as np
import pytest
import torch

from shards.backends.batch import Batch
from shards.protocol.messages import BLOCK
from tests import hops, oracle
from tests.cases import sample

LENGTH = 96


def run_layer(shard, layer, hidden, positions):
    blocks = np.arange(LENGTH // BLOCK + 1)[None]
    batch = Batch(positions, np.array([0, len(positions)]), blocks, np.zeros(1, int), tokens=positions)
    experts = np.full((1, len(positions), 2), -1)
    return shard.runner.backend.run(range(layer, layer + 1), hidden[positions], batch, experts, lambda: None), batch


@pytest.mark.parametrize(
    ("family", "layer", "budget"), [("qwen4_moe", 3, 12 + 1), ("glm_moe_dsa", 3, 12), ("glm5_next", 2, 32 + 1)]
)
@torch.inference_mode()
def test_a_token_reads_only_the_chosen_keys(checkpoint, family, layer, budget):
    """All other keys become NaN, which a mask would not hide."""
    shard = hops.load(checkpoint(family), (layer, layer), backend="transformers")
    hidden = torch.randn(LENGTH + 1, 64 * shard.model.streams, generator=torch.Generator().manual_seed(0))
    run_layer(shard, layer, hidden, np.arange(LENGTH))
    expected, batch = run_layer(shard, layer, hidden, np.array([LENGTH]))
    unread = np.setdiff1d(np.arange(LENGTH + 1), batch.carried["indices"][0].numpy())
    assert len(unread) == LENGTH + 1 - budget
    cache = shard.runner.cache.layers[layer]
    cache.keys[unread // BLOCK, :, unread % BLOCK] = torch.nan
    cache.values[unread // BLOCK, :, unread % BLOCK] = torch.nan
    found, _ = run_layer(shard, layer, hidden, np.array([LENGTH]))
    assert expected.isfinite().all() and torch.equal(found, expected)


@pytest.mark.parametrize("family", sample(["deepseek_v4", "qwen4_moe", "glm5_next", "minimax_m3_vl"], ["deepseek_v4"]))
def test_a_long_context_is_scored_and_gathered_in_pieces(checkpoint, monkeypatch, family):
    """What an earlier request left in the cache, NaN included, must not show either."""
    monkeypatch.setattr("shards.backends.eager.indexing.MAX_PAIRS", 700)
    monkeypatch.setattr("shards.backends.eager.sparse.MAX_GATHERED", 10_000)
    shard = hops.load(checkpoint(family), backend="transformers")
    cache = shard.runner.cache
    for layer, layout in cache.layouts.items():
        for name, part in layout.parts.items():
            for tensor in filter(torch.is_floating_point, part.tensors(cache.parts[layer][name])):
                tensor.fill_(torch.nan)
    hops.assert_like_transformers(checkpoint(family), [(shard, (0, 7))], [oracle.prompt(70)], count=3)


def test_a_hop_passes_indices_on_only_where_the_next_layer_reuses_them(checkpoint, monkeypatch):
    route = hops.at_every_cut(hops.load(checkpoint("glm_moe_dsa"), backend="transformers"))
    outputs = []
    for shard, _ in route:
        step = shard.runner.step
        monkeypatch.setattr(shard.runner, "step", lambda *args, step=step: outputs.append(step(*args)) or outputs[-1])
    hops.generate(route, [oracle.prompt(20)], 1)
    assert [list(output.carried or ()) for output in outputs] == [["indices"], ["indices"], [], []] * 2
    assert [report.sent_bytes for report in outputs[-1].hops[1:3]] == [20 * 4 * (64 + 12), 20 * 4 * 64]
