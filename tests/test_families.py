"""Every family, on both backends, against transformers in float32."""

from itertools import product

import numpy as np
import pytest

from shards.checkpoint.config import read_cuts
from shards.checkpoint.families import FAMILIES
from shards.checkpoint.source import Source
from tests import checkpoints, hops, oracle, routers
from tests.cases import DESIGNS, FALLBACKS, KINDS, MODELS, assert_fallbacks, sample

PROMPTS = [oracle.prompt(length) for length in (37, 1, 18)]
LONG = oracle.prompt(70)
BACKENDS = ["auto", "transformers"]


def test_every_family_has_a_fixture():
    assert set(FAMILIES) == set(checkpoints.FAMILIES)


@pytest.mark.parametrize("family", [name for name in MODELS if name not in (*KINDS, *DESIGNS)])
def test_two_layers_of_every_other_family_equal_transformers(tmp_path, family):
    folder = checkpoints.write_checkpoint(tmp_path, *checkpoints.shortened(family))
    shard = hops.load(folder)
    assert_fallbacks(shard.runner.backend, family)
    hops.assert_like_transformers(folder, hops.at_every_cut(shard), PROMPTS[:1], count=2, chunk=27)


@pytest.mark.parametrize(
    ("family", "backend"), sample(product(MODELS, BACKENDS), [*product([*KINDS, *DESIGNS], BACKENDS)])
)
def test_a_hand_over_at_every_cut_equals_transformers(checkpoint, family, backend):
    """The long prompt passes every window and every indexer's budget."""
    shard = hops.load(checkpoint(family), backend=backend)
    assert_fallbacks(shard.runner.backend, family)
    hops.assert_like_transformers(checkpoint(family), hops.at_every_cut(shard), [LONG, PROMPTS[1]], count=3, chunk=27)


@pytest.mark.parametrize(("family", "backend"), sample(product(MODELS, BACKENDS), [("qwen3_5_moe", "auto")]))
def test_every_cut_equals_whole_equals_transformers(checkpoint, family, backend):
    folder = checkpoint(family)
    whole, head, tail = (hops.load(folder, layers, backend=backend) for layers in (None, (0, 6), (1, 7)))
    assert_fallbacks(whole.runner.backend, family)
    hops.assert_like_transformers(folder, [(whole, (0, 7))], PROMPTS[:1])
    for start, _ in whole.model.config.cuts.groups[1:]:
        route = [(head, (0, start - 1)), (tail, (start, 7))]
        hops.assert_like_transformers(folder, route, PROMPTS, chunk=(128, 7)[start % 2])


@pytest.mark.parametrize(
    ("family", "backend"),
    sample(product(["granitemoe", "qwen3_moe", "mixtral", "llama", "qwen2"], BACKENDS), [("granitemoe", "auto")]),
)
def test_every_hand_over_chunked_or_not_alone_or_batched(checkpoint, family, backend):
    folder = checkpoint(family)
    head, tail = (hops.load(folder, layers, backend=backend) for layers in ((0, 6), (1, 7)))
    for start in range(1, 8):
        route = [(head, (0, start - 1)), (tail, (start, 7))]
        for prompts, chunk in ((PROMPTS[:1], 128), (PROMPTS[:1], 7), (PROMPTS, (7, 128)[start % 2])):
            hops.assert_like_transformers(folder, route, prompts, chunk=chunk)


@pytest.mark.parametrize(
    ("family", "backend"),
    sample(
        product([*KINDS, *DESIGNS, "gemma4_small"], BACKENDS),
        always=[("qwen3_5_moe", "transformers"), ("nemotron_h_latent", "auto")],
    ),
)
def test_a_range_may_be_one_layer_of_any_kind(checkpoint, family, backend):
    folder = checkpoint(family)
    route = [(hops.load(folder, group, backend=backend), group) for group in read_cuts(Source(str(folder))).groups]
    hops.assert_like_transformers(folder, route, PROMPTS, chunk=16)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_window_keeps_only_its_own_length(checkpoint, backend):
    folder = checkpoint("mistral")
    shard = hops.load(folder, backend=backend, max_step_tokens=16)
    longer = hops.load(folder, backend=backend, max_step_tokens=16, max_model_len=4096)
    assert shard.info.cache_bytes == longer.info.cache_bytes
    hops.assert_like_transformers(folder, [(shard, (0, 7))], [oracle.prompt(200), oracle.prompt(77)], chunk=13)


ROUTED = [name for name in MODELS if name not in routers.DENSE]


@pytest.mark.parametrize(
    "family",
    sample(
        ROUTED,
        [
            "deepseek_v3",
            "gpt_oss",
            "qwen2_moe",
            "granitemoe",
            "minimax_m2",
            "hy_v3",
            "gemma4",
            "deepseek_v4",
            *FALLBACKS,
        ],
    ),
)
def test_forced_experts_are_used_and_reported(checkpoint, family):
    folder = checkpoint(family)
    prompt = PROMPTS[0]
    truth = oracle.greedy(folder, prompt, 1)
    other = np.where(truth.experts.any(-1, keepdims=True), (truth.experts + 3) % 8, 0)
    found = []
    for backend in BACKENDS:
        route = [(hops.load(folder, backend=backend), (0, 7))]
        (same,) = hops.generate(route, [prompt], 1, forced=truth.experts)
        oracle.assert_matches(truth, same.output_tokens, same.logprobs, same.experts)
        (changed,) = hops.generate(route, [prompt], 1, forced=other)
        np.testing.assert_array_equal(changed.experts, other)
        found.append(changed.logprobs[0])
    assert found[0] == pytest.approx(found[1], abs=1e-4)
    assert found[0] != pytest.approx(truth.chosen()[0], abs=1e-3)


def test_a_shard_clamps_its_start_and_reports_the_span_it_ran(checkpoint):
    folder = checkpoint("qwen3_moe")
    route = [(hops.load(folder, (0, 3)), (0, 3)), (hops.load(folder, (4, 7)), (2, 7))]
    hops.assert_like_transformers(folder, route, PROMPTS[:1])


def test_the_reference_attends_in_pieces_where_the_scores_would_be_large(checkpoint, monkeypatch):
    monkeypatch.setattr("shards.backends.eager.attention.MAX_SCORES", 500)
    folder = checkpoint("gpt_oss")
    hops.assert_like_transformers(folder, [(hops.load(folder, backend="transformers"), (0, 7))], PROMPTS)
