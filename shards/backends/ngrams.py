"""The host's part of Qwen4's n-gram embedding: hashes each token's n-grams, and reads those rows of the table."""

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.model.spec import NgramSpec


def ngram_rows(spec: NgramSpec, earlier_tokens: Tensor, batch: Batch) -> Tensor:
    """[T, heads * width]. `earlier_tokens` [slots, 1, n - 1] holds the ids before each chunk, and is advanced."""
    multipliers, sizes, offsets = (each.cpu().numpy() for each in (spec.multipliers, spec.sizes, spec.offsets))
    n = len(multipliers)
    slots = torch.from_numpy(batch.states)
    earlier = earlier_tokens[slots, 0].cpu().numpy()
    replay = batch.replay
    tokens = replay.extend(earlier_tokens, batch.tokens)
    chunks = np.split(tokens, replay.starts[1:-1])
    joined = np.concatenate([part for pair in zip(earlier, chunks) for part in pair])
    owners = np.arange(len(chunks)).repeat(np.diff(replay.starts))
    places = np.arange(len(tokens)) + (n - 1) * (owners + 1)
    grams = joined[places[:, None] - np.arange(n)]  # [R, n]: each token, and then those before it
    grams[replay.positions[:, None] < np.arange(n)] = spec.eos
    latest = grams[replay.starts[1:] - replay.num_drafts - 1, : n - 1]
    earlier_tokens[slots, 0] = torch.from_numpy(latest).flip(1).to(earlier_tokens.device)

    grams = replay.trim(grams)
    before = grams[:, 1:]
    before[np.logical_or.accumulate(before == spec.eos, axis=1)] = spec.eos  # no n-gram reaches across a text's end
    hashes = np.bitwise_xor.accumulate(grams * multipliers, axis=1)[:, 1:]
    ids = hashes.repeat(len(sizes) // (n - 1), axis=1) % sizes + offsets
    return spec.table(torch.from_numpy(ids)).flatten(1)
