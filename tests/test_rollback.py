"""Drafts over the states that every token overwrites, on each backend, against transformers."""

from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest

from shards.protocol.messages import Span, Step
from tests import checkpoints, hops, oracle
from tests.cases import sample

FAMILIES = [
    "qwen3_5_moe",  # GatedDeltaNet
    "qwen3_next",
    "kimi_linear",  # KDA
    "nemotron_h_latent",  # Mamba2
    "granitemoehybrid",
    "lfm2_moe",  # a convolution alone
    "qwen4_moe",  # n-grams, and an indexer's unfinished group
    "glm5_next",
    "deepseek_v4",  # groups that overlap
]
EACH_STATE = ["qwen4_moe", "nemotron_h_latent", "lfm2_moe", "glm5_next", "deepseek_v4"]
ALWAYS = [("qwen4_moe", "auto"), ("qwen4_moe", "transformers"), ("nemotron_h_latent", "auto")]
# For each request, the (drafts, accepted drafts) of each step that samples.
ROUNDS = [
    [(3, 1), (2, 2), (0, 0), (4, 0), (1, 1), (3, 2), (0, 0)],
    [(0, 0), (19, 17), (2, 0), (0, 0), (5, 4), (0, 0)],
    [(2, 2), (3, 1), (0, 0)],
]
PROMPTS = [oracle.prompt(length) for length in (1, 6, 29)]  # the last is still being read while the others draft
CHUNK = 13


def assert_drafts_change_nothing(folder, route, between_steps=lambda: None):
    truths = [
        oracle.greedy(folder, prompt, sum(accepted + 1 for _, accepted in rounds))
        for prompt, rounds in zip(PROMPTS, ROUNDS)
    ]
    runs = [hops.Run(list(prompt), len(prompt)) for prompt in PROMPTS]
    rounds = [list(each) for each in ROUNDS]
    while live := [slot for slot, left in enumerate(rounds) if left]:
        drafts = {}
        for slot in live:
            run = runs[slot]
            count, accepted = rounds[slot].pop(0) if len(run.tokens) - run.computed <= CHUNK else (0, 0)
            right = truths[slot].tokens[len(run.output_tokens) :]
            drafts[slot] = right[:accepted] + [right[accepted] ^ 1] * (count - accepted)
        output = None
        for shard, span in route:
            chunks = [_with_drafts(shard, slot, runs[slot], drafts[slot]) for slot in live]
            output = shard.runner.step(Step(0, "", Span(*span), chunks), output)
        rows = np.concatenate([hop.experts for hop in output.hops], 1)
        for slot, chunk, sampled in zip(live, chunks, output.sampled):
            run = runs[slot]
            computed = len(chunk.tokens) - len(drafts[slot]) + len(sampled[1:])
            run.rows.append(rows[:computed])
            rows = rows[len(chunk.tokens) :]
            run.computed += computed
            run.tokens += [token.id for token in sampled]
            run.logprobs += [token.logprob for token in sampled]
        between_steps()
    for truth, run in zip(truths, runs):
        oracle.assert_matches(truth, run.output_tokens, run.logprobs, run.experts)


def _with_drafts(shard, slot, run, drafts):
    chunk = hops._chunk(shard, slot, run, CHUNK, hops.GREEDY, None)
    return chunk._replace(tokens=chunk.tokens + drafts, num_samples=chunk.num_samples + len(drafts))


def short(folder, family, **changes):
    return checkpoints.write_checkpoint(folder, *checkpoints.shortened(family, **changes))


@pytest.mark.parametrize(
    ("family", "backend"),
    sample(product(FAMILIES, ["auto", "transformers"]), ALWAYS),
)
def test_each_hop_learns_of_accepted_drafts_with_the_next_step(tmp_path, family, backend):
    """The blocks are built again between the steps, as a weight update would do."""
    shard = hops.load(short(tmp_path, family), backend=backend)
    assert_drafts_change_nothing(tmp_path, hops.at_every_cut(shard), shard.runner.backend.refresh)


@pytest.mark.parametrize("family", sample(FAMILIES, [], with_cuda=EACH_STATE))
def test_drafts_in_padded_steps_that_replay_graphs(tmp_path, monkeypatch, family):
    gpu = pytest.importorskip("tests.gpu")
    with gpu.kernels():
        shard = gpu.load(short(tmp_path, family))
        gpu.enable_graphs(shard, monkeypatch)
        assert_drafts_change_nothing(tmp_path, hops.at_every_cut(shard))
    entries = shard.runner.backend.graphs.entries.values()
    assert any(entry.graph and entry.batch.replay.splice for entry in entries)


@pytest.mark.parametrize("device", sample(["cpu", "cuda"], [], with_cuda=["cuda"]))
def test_drafts_in_a_mixer_that_has_no_kernel(tmp_path, device):
    gpu = pytest.importorskip("tests.gpu") if device == "cuda" else None
    with gpu.kernels() if gpu else nullcontext():
        shard = (gpu or hops).load(short(tmp_path, "qwen3_5_moe", hidden_act="gelu"))
        assert "GatedDeltaNet" in shard.runner.backend.fallbacks[0]
        assert_drafts_change_nothing(tmp_path, [(shard, (0, 1))])
