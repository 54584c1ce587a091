"""Puts a row that is not finite beside healthy requests, and into the cache that they use later."""

import numpy as np
import torch

from shards.backends.batch import Batch
from tests import oracle

TOKEN = 263  # in no prompt of `oracle.prompt`


@torch.inference_mode()
def run(shard, chunks, positions):
    """One step of request i in blocks 2i and 2i + 1 and state slot i. Returns each one's logits, and all experts."""
    backend, layers, seq_slots = shard.runner.backend, shard.model.span.layers, np.arange(len(chunks))
    starts = np.cumsum([0, *map(len, chunks)])
    places = np.concatenate([first + np.arange(len(chunk)) for first, chunk in zip(positions, chunks)])
    for seq_slot in seq_slots[np.array(positions) == 0]:
        shard.runner.cache.copy_state(layers, -1, seq_slot)
    experts = np.full((len(layers), starts[-1], shard.model.config.top_k), -1)
    batch = Batch(places, starts, np.stack([2 * seq_slots, 2 * seq_slots + 1], 1), seq_slots, np.concatenate(chunks))
    hidden = backend.run(layers, backend.embed(np.concatenate(chunks)), batch, experts, lambda: None)
    return backend.logits(hidden).cpu().split(np.diff(starts).tolist()), experts


def assert_contained(folder, shard, value, tolerance=1e-4):
    """The cache starts full of NaN, as if broken requests had held all of it. TOKEN's embedding holds `value`."""
    with torch.inference_mode():
        shard.model.embedding.weight[TOKEN, 3] = value
        for parts in shard.runner.cache.parts.values():
            for tensor in (value for cache in parts.values() for value in vars(cache).values()):
                if torch.is_tensor(tensor) and tensor.is_floating_point():
                    tensor.fill_(torch.nan)
    before, after = oracle.prompt(6), oracle.prompt(19)
    prefill, first_experts = run(shard, [before[:-1], [5, TOKEN, 6], after[:-1]], [0, 0, 0])
    decode, last_experts = run(shard, [before[-1:], [7], after[-1:]], [5, 3, 18])
    assert not prefill[1][1:].isfinite().all(1).any() and not decode[1].isfinite().all()
    experts = np.concatenate([first_experts[-1], last_experts[-1]])
    assert ((experts >= 0) & (experts < shard.model.config.num_experts)).all()
    for seq_slot, prompt in ((0, before), (2, after)):
        expected, _ = oracle.forward(oracle.load(str(folder)), prompt)
        errors = np.abs(torch.cat([prefill[seq_slot], decode[seq_slot]]).log_softmax(-1).numpy() - expected).max(1)
        assert np.isfinite(errors).all()
        assert (errors.max() if shard.info.dtype == "float32" else np.median(errors)) < tolerance  # near-ties may flip
