"""An indexer's kernels around its scores: pooling keys into entries before, and top-k selection after."""

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import exp
from shards.backends.cpu.jit import cdiv, kernel

Array = np.ndarray
f32 = np.float32
HIGHEST = 2**31 - 1


@kernel()
def _pool_tail(tail: Array, position_bias: Array, group: int, first_row: int, out: Array) -> None:
    """The mean of the rows from `first_row` on, or their sum under a softmax of each column's gates."""
    width = len(out)
    gates = position_bias.shape[1]  # also the column at which they start
    highest = np.full(width, -np.inf, f32)
    totals = np.zeros(width, f32)
    weights = np.ones(width, f32)
    for row in range(first_row, len(tail)):
        column = row // group * width
        keys = tail[row, column:]
        if gates:  # an online softmax
            logits = tail[row, gates + column :]
            bias = position_bias[row % group, column:]
            for i in range(width):
                logit = logits[i] + bias[i]
                new_highest = max(highest[i], logit)
                rescale = exp(highest[i] - new_highest)
                out[i] *= rescale
                totals[i] *= rescale
                weights[i] = exp(logit - new_highest)
                highest[i] = new_highest
        for i in range(width):
            out[i] += weights[i] * keys[i]
            totals[i] += weights[i]
    for i in range(width):
        out[i] /= totals[i]


@kernel()
def pool(
    x: Array,
    tails: Array,
    starts: Array,
    slots: Array,
    num_drafts: Array,
    positions: Array,
    position_bias: Array,
    group: int,
    out: Array,
) -> None:
    """Appends each row of x to its request's tail, and adds a row to `out`, which is zeros, for each finished group.

    tails: [slots, rows, columns]. With twice `group` rows, the previous group comes first, and counts with the first
    halves of its keys and gates; the present one counts with the second halves. Drafts go to a copy of the tail.
    """
    present = tails.shape[1] - group
    finished = 0
    for request in range(len(slots)):
        tail = tails[slots[request]]
        for token in range(starts[request], starts[request + 1]):
            if token == starts[request + 1] - num_drafts[request]:
                tail = tail.copy()
            position = positions[token]
            for i in range(x.shape[1]):
                tail[present + position % group, i] = x[token, i]
            if (position + 1) % group == 0:
                _pool_tail(tail, position_bias, group, present if position < group else 0, out[finished])
                finished += 1
                for row in range(present):
                    for i in range(x.shape[1]):
                        tail[row, i] = tail[present + row, i]


@kernel()
def _count_from(ranks: Array, threshold: int) -> np.int32:
    least = np.int32(threshold)
    count = np.int32(0)
    for i in range(len(ranks)):
        count = np.int32(count + (ranks[i] >= least))
    return count


@kernel()
def _choose(scores: Array, block: int, local_blocks: int, budget: int, span: int, end: int, out: Array) -> None:
    """One token's top-k, in ascending order. The k-th score is found bit by bit, and ties go to the earliest."""
    bits = scores.view(np.int32)
    ranks = np.empty(len(bits), np.int32)
    for i in range(len(bits)):  # integers that order as the floats do
        ranks[i] = bits[i] ^ (bits[i] >> 31 & HIGHEST)
    if block > 1:
        for i in range(len(bits)):
            ranks[i // block] = max(ranks[i // block], ranks[i]) if i % block else ranks[i]
    ranks = ranks[: cdiv(len(bits), block)]
    for i in range(max(0, len(ranks) - local_blocks), len(ranks)):
        ranks[i] = HIGHEST

    threshold = -HIGHEST - 1
    for bit in range(31, -1, -1):
        if _count_from(ranks, threshold + (1 << bit)) >= budget:
            threshold += 1 << bit
    ties = budget - (_count_from(ranks, threshold + 1) if threshold < HIGHEST else 0)
    count = 0
    for i in range(len(ranks)):
        if ranks[i] > threshold or (ranks[i] == threshold and ties > 0):
            ties -= ranks[i] == threshold
            for position in range(i * span, min((i + 1) * span, end)):
                out[count] = position
                count += 1
    for position in range(len(ranks) * span, end):
        out[count] = position
        count += 1


@kernel(parallel=True)
def choose(
    scores: Array,  # [T, lists, entries]
    counts: Array,  # [T]: the entries that each token sees
    block: int,  # so many entries are chosen together, by the best of their scores
    local_blocks: int,  # the latest blocks, which are always chosen
    budget: int,  # in blocks
    span: int,  # the positions that a block stands for
    ends: Array,  # [T]: no position from here on is chosen, and all from the last block's end up to here are
    out: Array,  # int32 [T, lists, k], filled with -1
) -> None:
    lists = scores.shape[1]
    for task in prange(len(scores) * lists):
        token = np.int64(task) // lists
        which = np.int64(task) % lists
        _choose(
            scores[token, which, : counts[token]], block, local_blocks, budget, span, ends[token], out[token, which]
        )
