"""Compares a shard that holds a whole model on the CUDA backend with transformers, without graphs and from them."""

from unittest import mock

import numpy as np
import torch

from shards.backends.cuda.graphs import CAPTURE_AT_RUN
from shards.backends.cuda.piecewise import PiecewiseGraph
from shards.protocol.messages import Sampling, Step
from tests import gpu, hops, oracle

DTYPES = ["float32", "bfloat16"]
# Of prompts. Their steps are padded, and the first enters a new page during the replays. The interpreter is slow.
LENGTHS = (46, 2, 19) if gpu.DEVICE == "cuda" else (14, 1, 3)
STEPS = CAPTURE_AT_RUN + 2  # of decode
# KL divergence in bfloat16. transformers' layers reach up to a quarter of each: rounding flips an indexer's choices.
MOST_DIVERGENCE = 0.004
MOST_SPARSE_DIVERGENCE = 0.05


def assert_like_transformers(shard, plain, monkeypatch):
    """`plain` is a checkpoint of the values that the shard's weights stand for."""
    backend = shard.runner.backend
    assert not backend.fallbacks
    with mock.patch.object(PiecewiseGraph, "replay", autospec=True, side_effect=PiecewiseGraph.replay) as replay:
        backend.graphs.enabled = False
        compare(shard, plain)
        assert not replay.called

        backend.graphs.entries.clear()  # so that the shapes count as new
        backend.graphs.enabled = True
        gpu.enable_graphs(shard, monkeypatch)
        compare(shard, plain, seed=1)  # or the cache would hold the right values already
        assert replay.call_count >= 2


def compare(shard, plain, seed=0):
    prompts = [oracle.prompt(length, seed) for length in LENGTHS]
    if shard.model.dtype == torch.float32:
        hops.assert_like_transformers(plain, [(shard, tuple(shard.model.span))], prompts, count=1 + STEPS)
    else:
        _assert_near(shard, plain, prompts[0])


def _assert_near(shard, plain, prompt):
    """Rounding may flip near-ties, so tokens and experts are forced. Whole distributions are compared instead."""
    tokens = prompt + oracle.prompt(STEPS, seed=1)
    true, experts = oracle.forward(oracle.load(str(plain)), tokens)
    sampling = Sampling(temperature=0, logprobs=true.shape[1])
    run = hops.Run(tokens, len(tokens))
    found = []
    for size in [len(prompt)] + [1] * STEPS:
        chunk = hops._chunk(shard, 0, run, size, sampling, experts)
        chunk = chunk._replace(targets=(0, chunk.tokens))
        (scored,) = shard.runner.step(Step(0, "", shard.info.layers, [chunk])).prompt_logprobs
        found += [[logprob for _, logprob in sorted(token.top)] for token in scored]
        run.computed += size
    is_sparse = any("index" in parts for parts in shard.runner.cache.parts.values())
    bound = MOST_SPARSE_DIVERGENCE if is_sparse else MOST_DIVERGENCE
    for rows in (slice(len(prompt)), slice(len(prompt), None)):
        assert oracle.divergence(true[rows], np.array(found)[rows]) < bound
