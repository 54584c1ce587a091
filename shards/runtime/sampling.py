"""The sampler. Its random number is a hash of the seed and the position, so any shard can repeat a sample."""

import hashlib
import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from shards.protocol.messages import NOT_FINITE, Sampling, Token
from shards.runtime.history import History

GREEDY_BELOW = 1e-5
TOP_P_CANDIDATES = (64, 2048)  # top_p tries a top-k of each size before it sorts the whole vocabulary
SAMPLED_ROWS = 32  # at a time, to bound memory
BANNED = -1e30  # the logit of a token that must wait or is banned. Finite: a grammar may leave nothing else

SparseRows = dict[int, tuple[ArrayLike, ArrayLike]]  # by row of the logits: token ids, and one value or one for each


class SampleRequest(NamedTuple):
    """One token to sample."""

    sampling: Sampling
    position: int  # of that token
    prompt_len: int
    history: History  # holds at least the tokens before that position, where penalties need them
    allowed: np.ndarray | None = None  # a grammar's bit mask over the vocabulary


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def score(
    logits: Tensor, ids: list[int], alternatives: list[int], named: Sequence[tuple[int, ...]] = ()
) -> list[Token]:
    """The logprob of ids[i] under logits[i], with that row's number of best alternatives, and its `named` tokens."""
    logprobs = logits.log_softmax(-1).clamp_(min=-9999.0)  # JSON has no infinity
    chosen = logprobs.gather(1, _to_device(ids, logits)[:, None])[:, 0].tolist()
    top = logprobs.topk(min(max(alternatives), logits.shape[1]))
    top_logprobs = top.values.tolist()
    top_ids = top.indices.tolist()
    tokens = []
    for row, count in enumerate(alternatives):
        if math.isnan(chosen[row]):
            tokens.append(Token(NOT_FINITE))
        else:
            tokens.append(Token(ids[row], chosen[row], tuple(zip(top_ids[row][:count], top_logprobs[row][:count]))))
    named_rows: SparseRows = {row: (row_ids, 0) for row, row_ids in enumerate(named) if row_ids}
    if named_rows:
        indices, _ = _flatten(logprobs, named_rows)
        values = iter(logprobs.view(-1)[indices].tolist())
        for row in named_rows:
            tokens[row] = tokens[row]._replace(named=tuple(islice(values, len(named[row]))))
    return tokens


def score_prompt(logits: Tensor, ids: list[int], sampling: Sampling) -> list[Token]:
    """`score`, for positions of one request's prompt."""
    named = [sampling.logprob_ids] * len(ids)
    if sampling.prompt_logprobs is None:
        return score(logits, ids, [sampling.logprobs or 0] * len(ids), named)
    tokens = score(logits, ids, [sampling.prompt_logprobs] * len(ids), named)
    ranks = 1 + (logits > logits.gather(1, _to_device(ids, logits)[:, None])).sum(1)
    return [token._replace(rank=rank) for token, rank in zip(tokens, ranks.tolist())]


def sample(logits: Tensor, requests: list[SampleRequest]) -> list[Token]:
    """logits: float32 [requests, vocabulary]; overwritten. A row that is not finite gives NOT_FINITE."""
    reported = [row for row, request in enumerate(requests) if request.sampling.logprobs is not None]
    # A copy, from before any penalty.
    reported_logits = logits[_to_device(reported, logits)] if reported else logits[:0]
    _process_logits(logits, requests)
    # All rows share one cumulative sum, so a row without probability mass would sample from its neighbour's.
    not_finite = [row for row, row_max in enumerate(logits.amax(1).tolist()) if not math.isfinite(row_max)]
    if not_finite:
        logits[_to_device(not_finite, logits)] = 0
    scaled = [i for i, row in enumerate(reported) if requests[row].sampling.scale_logprobs]
    if scaled:
        reported_logits[_to_device(scaled, logits)] = logits[_to_device([reported[i] for i in scaled], logits)]

    tokens = _choose_tokens(logits, requests)
    if reported:
        samplings = [requests[row].sampling for row in reported]
        with_logprobs = _with_logprobs(reported_logits, [tokens[row] for row in reported], samplings)
        for row, token in zip(reported, with_logprobs):
            tokens[row] = token
    for row in not_finite:
        tokens[row] = Token(NOT_FINITE)
    return tokens


def _choose_tokens(logits: Tensor, requests: list[SampleRequest]) -> list[Token]:
    """Greedy or random, as each row asks."""
    random_rows = [row for row, request in enumerate(requests) if request.sampling.temperature >= GREEDY_BELOW]
    tokens = [Token(NOT_FINITE)] * len(requests)
    if len(random_rows) < len(requests):
        best = logits.numpy().argmax(-1) if logits.is_cpu else logits.argmax(-1)  # numpy's is vectorised
        for row, token_id in enumerate(best.tolist()):
            kept = np.array([token_id], np.int32) if requests[row].sampling.report_kept else None
            tokens[row] = Token(token_id, kept=kept)
    for start in range(0, len(random_rows), SAMPLED_ROWS):
        rows = random_rows[start : start + SAMPLED_ROWS]
        selected = logits if len(rows) == len(requests) else logits[_to_device(rows, logits)]
        for row, token in zip(rows, _sample_randomly(selected, [requests[row] for row in rows])):
            tokens[row] = token
    return tokens


def _with_logprobs(logits: Tensor, tokens: list[Token], samplings: list[Sampling]) -> list[Token]:
    """Where kept ids are reported, logprobs are normalised over those, as a trainer that replays top_p does.

    A greedy token's logprobs stay over the whole vocabulary, as in SGLang.
    """
    for row, (token, sampling) in enumerate(zip(tokens, samplings)):
        if token.kept is not None and sampling.temperature >= GREEDY_BELOW:
            _keep_only(logits[row], _to_device(token.kept, logits))
    scored = score(
        logits,
        ids=[token.id for token in tokens],
        alternatives=[sampling.logprobs or 0 for sampling in samplings],
        named=[sampling.logprob_ids for sampling in samplings],
    )
    return [result._replace(kept=token.kept) for result, token in zip(scored, tokens)]


def _keep_only(logits: Tensor, ids: Tensor) -> None:
    kept = logits[ids]
    logits.fill_(-torch.inf)
    logits[ids] = kept


def _to_device(values: ArrayLike, like: Tensor, dtype: DTypeLike = np.int64) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype)).to(like.device, non_blocking=True)


def _flatten(logits: Tensor, rows: SparseRows) -> tuple[Tensor, Tensor]:
    """Indices into the flattened logits, and a value for each."""
    indices = [row * logits.shape[1] + np.asarray(ids) for row, (ids, _) in rows.items()]
    values = [np.broadcast_to(value, index.shape) for index, (_, value) in zip(indices, rows.values())]
    return _to_device(np.concatenate(indices), logits), _to_device(np.concatenate(values), logits, np.float32)


def _process_logits(logits: Tensor, requests: list[SampleRequest]) -> None:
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
        indices, penalty = _flatten(logits, repetition_penalties)
        seen = flat[indices]
        flat[indices] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if count_penalties:
        flat.index_add_(0, *_flatten(logits, count_penalties))
    if biases:
        flat.index_add_(0, *_flatten(logits, biases))
    if bans:
        flat.index_copy_(0, *_flatten(logits, bans))
    if masks:
        vocab_size = logits.shape[1]
        bits = np.stack([np.unpackbits(mask, count=vocab_size, bitorder="little") for mask in masks.values()])
        rows = _to_device(list(masks), logits)
        logits[rows] = logits[rows].masked_fill_(_to_device(bits == 0, logits, bool), -torch.inf)
    if set(temperatures) != {1}:
        logits /= _to_device(temperatures, logits, np.float32)[:, None]


def _bad_word_ends(bad_words: tuple[tuple[int, ...], ...], history: History, position: int) -> set[int]:
    """The tokens that would complete a bad word. As in vLLM, a word that begins in the prompt does not count."""
    tails = {length: history.output_tail(position, length - 1) for length in set(map(len, bad_words))}
    return {word[-1] for word in bad_words if word[:-1] == tails[len(word)]}


def _sample_randomly(logits: Tensor, requests: list[SampleRequest]) -> list[Token]:
    """Filters in transformers' order (top_k, top_p, min_p), then samples by inverse CDF.

    The CDF runs in the order of ids, not of probabilities, so that near-ties which round differently do not swap.
    """
    probs = logits.softmax(-1)
    vocab_size = logits.shape[1]
    samplings = [request.sampling for request in requests]
    truncated = [row for row, sampling in enumerate(samplings) if 0 < sampling.top_k < vocab_size or sampling.top_p < 1]
    if truncated:
        rows = _to_device(truncated, probs)
        probs[rows] = _top_k_top_p(probs[rows], [samplings[row] for row in truncated])
    if any(sampling.min_p for sampling in samplings):
        min_p = _to_device([sampling.min_p for sampling in samplings], probs, np.float32)
        probs *= probs >= (min_p * probs.amax(1))[:, None]

    # The CDF is in fixed point, since a GPU sums floats in no fixed order.
    # One scan runs over all rows, which a GPU does far faster than a scan of each.
    cdf = (probs * 2.0**52).long().view(-1).cumsum(0)
    row_ends = cdf[vocab_size - 1 :: vocab_size]
    row_totals = row_ends.diff(prepend=row_ends.new_zeros(1))
    uniforms = _to_device([uniform(request.sampling.seed, request.position) for request in requests], probs, np.float64)
    mass_above = (row_totals - (row_totals * uniforms).long()).clamp_(min=1)
    ids = (torch.searchsorted(cdf, row_ends - mass_above, right=True) % vocab_size).tolist()

    kept = {}
    kept_rows = [row for row, sampling in enumerate(samplings) if sampling.report_kept]
    if kept_rows:
        masks = (probs[_to_device(kept_rows, probs)] > 0).cpu().numpy()
        kept = {row: np.flatnonzero(mask).astype(np.int32) for row, mask in zip(kept_rows, masks)}
    return [Token(token_id, kept=kept.get(row)) for row, token_id in enumerate(ids)]


def _top_k_top_p(probs: Tensor, samplings: list[Sampling]) -> Tensor:
    """Zeroes what top_k, and then top_p, leave out. Takes more candidates until they cover every row's top_p."""
    vocab_size = probs.shape[1]
    limits = [sampling.top_k if 0 < sampling.top_k < vocab_size else vocab_size for sampling in samplings]
    top_k = _to_device(limits, probs)[:, None]
    top_p = _to_device([sampling.top_p for sampling in samplings], probs, np.float64)[:, None]
    largest_top_k = max((limit for limit in limits if limit < vocab_size), default=1)
    counts = {max(largest_top_k, min(count, vocab_size)) for count in (*TOP_P_CANDIDATES, vocab_size)}
    for count in sorted(counts):
        top_probs, top_ids = probs.topk(count)
        rank = torch.arange(count, device=probs.device)
        cumulative = top_probs.mul_(rank < top_k).cumsum(1, dtype=torch.float64)
        goal = top_p * torch.where(top_k < vocab_size, cumulative[:, -1:], 1.0)  # a share of what top_k left
        if (cumulative[:, -1:] >= goal).all():
            break
    last_rank = (cumulative < goal).sum(1, keepdim=True)
    return probs.zero_().scatter_(1, top_ids, top_probs * (rank <= last_rank))
