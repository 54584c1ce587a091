"""Legal cuts. The tiny Mistral Large 4 shares keys within layers 1-2 and 4-6."""

from dataclasses import replace

import pytest

from lapstrake.model.pin import pin_model
from lapstrake.planning.devices import PROCESS_BYTES, Device
from lapstrake.planning.footprint import Footprint, Load, as_cache_gib
from lapstrake.planning.plan import Goal
from lapstrake.settings import Settings
from router.scheduling.balancer import Balancer
from router.scheduling.shard_state import ShardState
from shards.checkpoint.config import ModelConfig, read_cuts
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from shards.protocol.messages import BLOCK, Span
from shards.protocol.options import ShardOptions
from tests import hops, oracle
from tests.cases import MODELS, sample

GROUPS = [(0, 0), (1, 2), (3, 3), (4, 6), (7, 7)]


@pytest.fixture
def folder(checkpoint):
    return str(checkpoint("mistral_large4"))


def ranges_of(folder, *ranges):
    _, shards = pin_model(Settings.read({"model": folder, "shards": [{"layers": each} for each in ranges]}))
    return [str(shard.layers) for shard in shards]


def test_a_model_states_its_cuts(checkpoint, folder):
    assert read_cuts(Source(folder)).groups == GROUPS
    assert read_cuts(Source(str(checkpoint("gemma4_small")))).groups == [(0, 0), (1, 1), (2, 2), (3, 3), (4, 7)]
    assert len(read_cuts(Source(str(checkpoint("gemma4")))).groups) == 8


def test_the_build_narrows_ranges_to_cuts_and_refuses_with_the_nearest_that_would_work(folder):
    assert ranges_of(folder, "0-5", "2-7") == ["0-3", "3-7"]
    with pytest.raises(SetupError, match=r"range 5-6 allows no cut, since layers 4-6 share keys .*: make it 4-6\."):
        ranges_of(folder, "0-7", "5-6")
    with pytest.raises(SetupError, match=r"Layers 4-6 share keys .* widen the range 5-7 to 4-7\."):
        ranges_of(folder, "0-4", "5-7")


def test_a_shard_holds_and_runs_only_what_lies_between_cuts(folder):
    head, tail = (hops.load(folder, layers, backend="transformers") for layers in ((0, 5), (2, 7)))
    assert (head.info.layers, tail.info.layers) == ((0, 3), (3, 7))
    hops.assert_like_transformers(folder, [(head, (0, 2)), (tail, (3, 7))], [oracle.prompt(18)], count=2)
    with pytest.raises(ValueError, match="cannot run 0-1"):
        hops.generate([(head, (0, 1))], [oracle.prompt(18)], 1)


def test_a_hand_over_moves_only_to_legal_cuts(folder):
    infos = [hops.load(folder, layers, backend="transformers").info for layers in ((0, 6), (1, 7))]
    starts = set()
    for slowness in (0.05, 0.2, 0.35, 0.5, 0.7, 1, 1.5, 2, 3, 5, 20):
        shards = [ShardState(replace(info, hardware=str(info.layers))) for info in infos]
        shards[0].slowness = slowness
        ((route, *_), _) = Balancer(8).propose(shards, {}, tokens=100_000, answer=1)
        starts.add(route[1].span.first)
    assert starts == {1, 3, 4, 7}


def footprint_of(folder, dtype):
    load = Load(concurrency=2, typical=256, longest=256, max_model_len=256, max_num_seqs=2, max_num_batched_tokens=16)
    return Footprint.measure(ModelConfig.read(Source(folder)), ShardOptions(folder, dtype=dtype), load)


def test_a_plan_uses_only_legal_cuts_and_true_sizes(folder):
    footprint = footprint_of(folder, "float32")
    room = footprint.need(Span(3, 6))
    devices = [Device("cpu", PROCESS_BYTES + room, "node") for _ in range(3)]
    plan = Goal(footprint, devices, gpu_memory_utilization=0.9).solve()
    firsts, lasts = zip(*GROUPS)
    for span in plan.ranges.values():
        assert span.first in firsts and span.last in lasts
        loaded = hops.load(folder, span, backend="transformers").info
        assert loaded.weight_bytes == pytest.approx(footprint.weights(span), abs=32)  # each holds the learned rope


@pytest.mark.parametrize("family", sample(MODELS, ["deepseek_v4"]))
def test_the_planner_knows_the_bytes_that_a_shard_allocates(checkpoint, family):
    folder = str(checkpoint(family))
    options = dict(dtype="bfloat16", max_model_len=256, max_num_seqs=2, max_step_tokens=16)
    footprint = footprint_of(folder, "bfloat16")
    for span in (Span(0, 3), Span(4, 7)):
        cache_gib = as_cache_gib(footprint.least_cache(span))
        shard = hops.load(folder, span, backend="transformers", cache_gib=cache_gib, **options)
        cache = shard.runner.cache
        allocated = sum(
            tensor.nbytes
            for layer, layout in cache.layouts.items()
            for name, part in layout.parts.items()
            for tensor in part.tensors(cache.parts[layer][name])
        )
        assert allocated == shard.info.cache_bytes == footprint.cache(span, int(cache_gib * 2**30)).nbytes
        assert shard.info.blocks == 2 * 256 // BLOCK
        assert shard.info.weight_bytes == pytest.approx(footprint.weights(span), abs=32)
