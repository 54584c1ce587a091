"""The default model in bfloat16, by the measure of `benchmarks.quality`."""

import pytest
import torch

from benchmarks import quality
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError


@pytest.mark.exhaustive  # tests/test_precision.py asks the same of every family
def test_bfloat16_is_as_close_to_float32_as_transformers_own():
    try:
        Source(quality.MODEL).path("model.safetensors")
    except SetupError as error:
        pytest.skip(f"the hub cannot supply the model: {error}")
    _, tokens = quality.stretches(1)
    truth = quality.by_transformers(tokens, torch.float32)
    theirs = quality.divergence(truth, quality.by_transformers(tokens, torch.bfloat16))
    assert 0 < quality.divergence(truth, quality.by_lapstrake(tokens)) <= 1.25 * theirs
