"""transformers with its keys and values rounded as `kv_cache_dtype: int8` says, and shards compared with that."""

from unittest import mock

import numpy as np
import torch
from transformers.cache_utils import Cache

from tests import hops, oracle

INT8 = dict(kv_cache_dtype="int8_per_token_head")


def rounded(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


@torch.inference_mode()
def logprobs(folder, tokens):
    """[T, vocabulary]. Sparse attention keeps its cache as it is."""
    model = oracle.load(str(folder))
    kinds = getattr(model.config.get_text_config(), "layer_types", None)

    def update(cache, keys, values, layer, *args, plain=Cache.update, **kwargs):
        if not kinds or kinds[layer] != "indexed_attention":
            keys, values = rounded(keys), rounded(values)
        return plain(cache, keys, values, layer, *args, **kwargs)

    with mock.patch.object(Cache, "update", update):
        return model(torch.tensor([tokens]), use_cache=True).logits[0].log_softmax(-1).numpy()


def assert_rounded_alike(folder, prompt, output_tokens, found):
    """A value that is nearly a tie may round either way, so the error is compared with the effect of all rounding."""
    tokens = [*prompt, *output_tokens[:-1]]
    places = np.arange(len(prompt) - 1, len(tokens)), output_tokens
    expected = logprobs(folder, tokens)[places]
    unrounded = oracle.forward(oracle.load(str(folder)), tokens)[0][places]
    assert np.abs(found - expected).mean() < 0.2 * np.abs(unrounded - expected).mean()


def assert_like_transformers(folder, route, prompts, count, chunk):
    for prompt, run in zip(prompts, hops.generate(route, prompts, count, chunk)):
        assert_rounded_alike(folder, prompt, run.output_tokens, run.logprobs)
