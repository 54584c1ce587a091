"""What keeps the host off a GPU step's path: graphs that are recorded at the start, and one wait for each step."""

# ruff: noqa: F811 (fixtures are imported)

import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from lapstrake.placement.spans import likely_spans
from shards.backends.batch import Batch
from shards.backends.cuda import graphs, recording
from shards.backends.cuda.recording import Limits, record_graphs
from shards.backends.cuda.split_kv import TARGET_PROGRAMS
from shards.backends.drafts import NO_DRAFTS
from shards.protocol.messages import BLOCK, Sampling, Span, cdiv
from tests import checkpoints, gpu, hops, late_copies, oracle
from tests.cases import sample
from tests.driver import Driver
from tests.test_cuda import kernels, needs_gpu, short  # noqa: F401
from tests.toy_requests import assert_complete, join, request

on_cpu = pytest.mark.skipif(gpu.DEVICE != "cpu", reason="emulates a GPU")


def cache_tensors(shard):
    cache = shard.runner.cache
    return [
        tensor
        for layer, layout in cache.layouts.items()
        for name, part in layout.parts.items()
        for tensor in part.tensors(cache.parts[layer][name])
    ]


FAMILIES = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "glm_moe_dsa", "deepseek_v4", "qwen4_moe"]


@pytest.mark.parametrize("family", sample(["llama", *FAMILIES], ["llama"], with_cuda=["qwen3_5_moe", "glm_moe_dsa"]))
def test_decode_replays_the_graphs_of_the_start_which_leave_the_cache_alone(short, monkeypatch, caplog, family):
    shard = gpu.load(short(family), max_num_seqs=2)
    gpu.enable_graphs(shard, monkeypatch)
    monkeypatch.setattr(recording, "DRAFTING_TOKENS", 2)
    monkeypatch.setattr(graphs, "MAX_SHAPES", 1)
    backend = shard.runner.backend
    backend.inputs.min_context = max(backend.inputs.min_context, 2 * BLOCK)
    before = [tensor.clone() for tensor in cache_tensors(shard)]
    shard.warm_up(context=2 * BLOCK)
    assert "failed" not in caplog.text
    assert all(map(torch.equal, before, cache_tensors(shard)))
    recorded = list(backend.graphs.entries.values())

    hops.assert_like_transformers(short(family), [(shard, (0, 1))], [oracle.prompt(3), oracle.prompt(2)], count=3)
    assert [(len(entry.batch.x), entry.runs) for entry in recorded if entry.runs] == [(2, 2)]
    assert set(map(id, recorded)) < set(map(id, backend.graphs.entries.values()))  # none was evicted


@pytest.mark.parametrize("family", sample(["glm_moe_dsa", "glm5_next"], [], with_cuda=["glm_moe_dsa"]))
def test_a_hop_that_takes_over_an_indexers_choice_finds_its_graph(short, monkeypatch, family):
    changes = {"layer_types": ["full_attention"] * 2, "indexer_types": ["full", "shared"]}
    monkeypatch.setitem(checkpoints.TWO_LAYERS, "glm5_next", checkpoints.TWO_LAYERS["glm5_next"] | changes)
    folder = short(family, tie_word_embeddings=False)
    shard = gpu.load(folder, max_num_seqs=1)
    gpu.enable_graphs(shard, monkeypatch)
    monkeypatch.setattr(recording, "DRAFTING_TOKENS", 1)
    backend = shard.runner.backend
    backend.inputs.min_context = max(backend.inputs.min_context, 4 * BLOCK)  # beyond the budget, as on a GPU
    shard.options = replace(shard.options, spans=(Span(0, 0), Span(1, 1)))
    shard.warm_up(context=4 * BLOCK)
    hops.assert_like_transformers(folder, hops.at_every_cut(shard), [[5]], count=2)
    assert [(entry.is_permanent, entry.runs) for entry in backend.graphs.entries.values()] == [(True, 2)] * 2


def batch_of(chunks):
    """chunks: (context, length)"""
    positions = np.concatenate([np.arange(context - length, context) for context, length in chunks])
    blocks = np.zeros((len(chunks), cdiv(positions.max() + 1, BLOCK)), int)
    starts = np.cumsum([0, *(length for _, length in chunks)])
    return Batch(positions, starts, blocks, np.zeros(len(chunks), int), tokens=positions)


@pytest.fixture
def unlaunched(short, monkeypatch):
    """A backend with a GPU's padding, whose recording only marks the shapes."""

    def load(family):
        backend = gpu.load(short(family), dtype="bfloat16").runner.backend
        backend.inputs.min_decode_programs = TARGET_PROGRAMS
        backend.inputs.min_context = 4096
        backend.graphs.enabled = True
        monkeypatch.setattr(backend.graphs, "record", lambda entry, launch: setattr(entry, "graph", True))
        return backend

    return load


@pytest.mark.parametrize("family", sample(FAMILIES[:5], ["gpt_oss", "glm_moe_dsa"]))
def test_no_decode_has_a_new_shape_and_no_step_outgrows_the_buffers(unlaunched, family):
    backend = unlaunched(family)
    limits = Limits(tokens=512, requests=200, context=20_000)
    assert record_graphs(backend, [Span(0, 1)], limits) < 64
    recorded = {layout for _, layout in backend.graphs.entries}
    choose = random.Random(0)

    def layout_of(lengths, drafted=False):
        longest = choose.choice([8, 200, 3000, limits.context])
        contexts = [choose.choice([longest, choose.randint(1, longest)]) for _ in lengths]
        batch = batch_of([(max(context, length), length) for context, length in zip(contexts, lengths)])
        batch.drafts = [NO_DRAFTS.followed_by(length - 1, 0) for length in lengths if drafted]
        experts = np.zeros((2, sum(lengths), backend.model.config.top_k), int)
        return backend.inputs.upload(batch, experts, range(2))

    for _ in range(60):
        assert layout_of([1] * choose.randint(1, choose.choice([8, limits.requests]))) in recorded
        if not backend.needs.sparse_rings:
            assert layout_of([choose.randint(1, 8) for _ in range(choose.randint(1, 4))], drafted=True) in recorded
        ends = sorted(choose.sample(range(1, limits.tokens + 1), choose.choice([1, 3, limits.requests])))
        assert layout_of(np.diff([0, *ends]).tolist()).capacity == next(iter(recorded)).capacity


def test_recording_stops_at_its_budget_with_the_likeliest_spans(unlaunched, monkeypatch):
    backend = unlaunched("llama")
    monkeypatch.setattr(recording, "DRAFTING_TOKENS", 1)
    monkeypatch.setattr(recording, "MAX_RECORDED_LAYERS", 9)
    assert record_graphs(backend, [Span(0, 1), Span(1, 1), Span(0, 0)], Limits(8, 4, 64)) == 6
    assert {layers for layers, _ in backend.graphs.entries} == {range(2), range(1, 2)}


def test_a_failed_recording_leaves_a_shard_that_works(short, monkeypatch, caplog):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    shard = gpu.load(short("llama"), max_num_seqs=1)
    gpu.enable_graphs(shard, monkeypatch)
    monkeypatch.setattr(shard.runner.backend.graphs, "_capture", exhausted)
    shard.warm_up(context=BLOCK)
    assert "recording failed" in caplog.text
    hops.assert_like_transformers(short("llama"), [(shard, (0, 1))], [[5]], count=2)


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("ranges", [[(0, 5), (2, 7)], [(0, 3), (1, 6), (4, 7)], [(0, 7)]])
def test_the_likely_spans_hold_those_that_routes_take(ranges, moves):
    driver = Driver(move_hand_overs=moves)
    for index, layers in enumerate(ranges):
        join(driver, *layers, seconds=0.01 / (1 + 9 * index))
    for size in (1, 8, 8):
        assert_complete(*driver.run([request([size, index], 30) for index in range(size)]))
    ranges = [Span(*layers) for layers in ranges]
    taken = {hop for step in driver.sent for hop in step.route}
    assert (len(taken) > len(ranges)) == (moves and len(ranges) > 1)
    assert all(span in likely_spans(shard.layers, ranges, moves) for shard, span in taken)
    assert all(span == likely_spans(shard.layers, ranges, moves)[0] for shard, span in driver.sent[0].route)


@on_cpu
def test_each_hop_waits_once_a_step_and_reads_nothing_before(short, monkeypatch):
    folder = short("qwen3_moe")
    route = hops.at_every_cut(gpu.load(folder))
    stream = late_copies.emulate(monkeypatch)
    hops.assert_like_transformers(folder, route, [oracle.prompt(3)], count=2, chunk=2)
    assert stream.num_waits == 3 * len(route)


@on_cpu
def test_prompt_logprobs_come_with_that_wait(short, monkeypatch):
    prompt = oracle.prompt(70)
    shard = hops.load(short("qwen3_moe"), backend="transformers")
    expected, _ = oracle.forward(oracle.load(str(short("qwen3_moe"))), prompt)
    stream = late_copies.emulate(monkeypatch)
    np.testing.assert_allclose(hops.distributions(shard, prompt), expected, atol=1e-4)
    assert stream.num_waits == 1


@needs_gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3"])
def test_a_gpu_is_waited_for_only_at_the_end_of_a_step(short, family):
    shard = gpu.load(short(family))
    shard.options = replace(shard.options, spans=(Span(0, 0), Span(1, 1)))
    shard.warm_up(context=4 * BLOCK)
    route = hops.at_every_cut(shard)
    sampling = Sampling(top_p=0.9, min_p=0.01, logprobs=2, repetition_penalty=1.2, report_kept=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            hops.generate(route, [oracle.prompt(5), oracle.prompt(2)], count=4, sampling=sampling)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = {each.filename for each in caught if "called a synchronizing" in str(each.message)}
    assert places and all(place.endswith("torch/cuda/streams.py") for place in places)
