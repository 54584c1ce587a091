"""The start-up check of routing: it catches wrong experts, and lets rounding and ties pass."""

import numpy as np
import pytest
import torch

from shards.backends import selfcheck
from shards.backends.cpu.feed_forward import Moe
from shards.protocol.messages import Span
from shards.protocol.options import ShardOptions
from shards.runtime.shard import Shard
from tests import hops
from tests.checkpoints import is_router, shortened, write_checkpoint


def choose_with(monkeypatch, choose):
    """Makes the CPU backend take these experts, and weigh them as the reference would."""

    def call(self, x, places, ids, call=Moe.__call__):
        if (ids < 0).all():
            call(self, x.copy(), places, ids)
            ids[:] = choose(ids)
        call(self, x, places, ids)

    monkeypatch.setattr(Moe, "__call__", call)


@pytest.mark.parametrize(
    "choose",
    [lambda ids: [0, 1], lambda ids: ids[:, :1], lambda ids: ids[:1], lambda ids: np.roll(ids, 1, 0)],
    ids=["always 0 and 1", "the best one twice", "the first token's", "the previous token's"],
)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", dict(dtype="bfloat16")),
        ("qwen3_5_moe", {}),
        ("deepseek_v3", dict(max_model_len=16, max_num_seqs=1)),  # a cache of one block
    ],
)
def test_wrong_experts_fall_back_loudly(checkpoint, monkeypatch, caplog, family, options, choose):
    reference = hops.load(checkpoint(family), (2, 3), **options).reference
    choose_with(monkeypatch, choose)
    assert selfcheck.choose_backend(reference, "auto", 2) is reference
    assert "of the reference's experts" in caplog.text


def test_a_shard_says_that_it_has_lost_its_kernels_unless_it_asked_for_none(checkpoint, monkeypatch):
    def lost(**options):
        return Shard(
            ShardOptions(str(checkpoint("granitemoe")), Span(2, 3), max_model_len=64, **options)
        ).info.lost_kernels

    assert not lost() and not lost(backend="transformers")
    choose_with(monkeypatch, lambda ids: [0, 1])
    assert lost()


def test_ties_may_go_either_way(tmp_path):
    config, tensors = shortened("mixtral")
    tensors = {key: torch.zeros_like(tensor) if is_router(key) else tensor for key, tensor in tensors.items()}
    assert hops.load(write_checkpoint(tmp_path, config, tensors)).info.backend == "cpu"
