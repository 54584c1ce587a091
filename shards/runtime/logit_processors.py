"""What a request's settings do to its logits before a token is chosen."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shards.backends.pinned import to_device
from shards.protocol.messages import Sampling
from shards.runtime.history import History

GREEDY_BELOW = 1e-5
BANNED = -1e30  # the logit of a token that must wait or is banned. Finite: a grammar may leave nothing else

SparseRows = dict[int, tuple[ArrayLike, ArrayLike]]  # by row of the logits: token ids, and one value or one for each


class SampleRequest(NamedTuple):
    """One token to sample."""

    sampling: Sampling
    position: int  # of that token
    prompt_len: int
    history: History  # holds at least the tokens before that position, where penalties need them
    allowed: np.ndarray | None = None  # a grammar's bit mask over the vocabulary


def flatten_rows(logits: Tensor, rows: SparseRows) -> tuple[Tensor, Tensor]:
    """Indices into the flattened logits, and a value for each."""
    indices = [row * logits.shape[1] + np.asarray(ids) for row, (ids, _) in rows.items()]
    values = [np.broadcast_to(value, index.shape) for index, (_, value) in zip(indices, rows.values())]
    return to_device(np.concatenate(indices), logits), to_device(np.concatenate(values), logits, np.float32)


def process_logits(logits: Tensor, requests: list[SampleRequest]) -> None:
    """Penalties, biases, masks and temperature, in place. Each is applied to all its rows at once."""
    repetition_penalties: SparseRows = {}
    count_penalties: SparseRows = {}  # frequency and presence
    biases: SparseRows = {}
    bans: SparseRows = {}  # stop tokens before min_tokens, and the ends of bad words
    masks: dict[int, np.ndarray] = {}  # a grammar's, or else the allowed ids
    temperatures = []
    for row, (sampling, position, prompt_len, history, allowed) in enumerate(requests):
        if sampling.repetition_penalty != 1:
            repetition_penalties[row] = history.seen(position), sampling.repetition_penalty
        if (sampling.frequency_penalty or sampling.presence_penalty) and position > prompt_len:
            ids, counts = history.generated(position)
            count_penalties[row] = ids, -sampling.frequency_penalty * counts - sampling.presence_penalty
        if sampling.logit_bias:
            biases[row] = list(sampling.logit_bias), list(sampling.logit_bias.values())
        banned = _bad_word_ends(sampling.bad_words, history, position) if sampling.bad_words else set()
        if position - prompt_len < sampling.min_tokens:
            banned |= sampling.stop_ids
        if banned:
            bans[row] = list(banned), BANNED
        if allowed is not None:
            masks[row] = allowed.view(np.uint8)
        elif sampling.allowed_ids:
            masks[row] = np.frombuffer(sampling.allowed_ids, np.uint8)
        temperatures.append(sampling.temperature if sampling.temperature >= GREEDY_BELOW else 1)

    flat = logits.view(-1)
    if repetition_penalties:
        indices, penalty = flatten_rows(logits, repetition_penalties)
        seen = flat[indices]
        flat[indices] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if count_penalties:
        flat.index_add_(0, *flatten_rows(logits, count_penalties))
    if biases:
        flat.index_add_(0, *flatten_rows(logits, biases))
    if bans:
        flat.index_copy_(0, *flatten_rows(logits, bans))
    if masks:
        vocab_size = logits.shape[1]
        bits = np.stack([np.unpackbits(mask, count=vocab_size, bitorder="little") for mask in masks.values()])
        rows = to_device(list(masks), logits)
        logits[rows] = logits[rows].masked_fill_(to_device(bits == 0, logits, bool), -torch.inf)
    if set(temperatures) != {1}:
        logits /= to_device(temperatures, logits, np.float32)[:, None]


def _bad_word_ends(bad_words: tuple[tuple[int, ...], ...], history: History, position: int) -> set[int]:
    """The tokens that would complete a bad word. As in vLLM, a word that begins in the prompt does not count."""
    tails = {length: history.output_tail(position, length - 1) for length in set(map(len, bad_words))}
    return {word[-1] for word in bad_words if word[:-1] == tails[len(word)]}
