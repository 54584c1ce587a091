"""The sampler. Its random number is a hash of the seed and the position, so any shard can repeat a sample.

It queues all its work without reading a value back, so that a step waits for a GPU only once.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.pinned import Downloads, to_device
from shards.protocol.messages import NOT_FINITE, Sampling, Token
from shards.runtime.logit_processors import GREEDY_BELOW, SampleRequest, process_logits
from shards.runtime.logprobs import ReadTokens, queue_scores

TOP_P_CANDIDATES = (64, 2048)  # top_p tries a top-k of each size before it sorts the whole vocabulary
SAMPLED_ROWS = 32  # at a time, to bound memory


class Choices(NamedTuple):
    """Each row's token, still on the device."""

    ids: Tensor
    kept_rows: list[int]  # the random rows that report the ids which they could have drawn
    kept: Tensor | None  # bool [kept_rows, vocabulary]
    covered: Tensor | None  # whether the candidates held each top_p, where that is not known yet


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: Tensor, requests: list[SampleRequest]) -> list[Token]:
    """logits: float32 [requests, vocabulary]; overwritten. A row that is not finite gives NOT_FINITE."""
    downloads = Downloads(logits.device)
    read = queue_samples(logits, requests, downloads)
    downloads.wait()
    return read()


def queue_samples(logits: Tensor, requests: list[SampleRequest], downloads: Downloads) -> ReadTokens:
    """As `sample`, for a caller that has more to wait for."""
    reported = [row for row, request in enumerate(requests) if request.sampling.logprobs is not None]
    # A copy, from before any penalty.
    reported_logits = logits[to_device(reported, logits)] if reported else logits[:0]
    process_logits(logits, requests)
    scaled = [i for i, row in enumerate(reported) if requests[row].sampling.scale_logprobs]
    if scaled:
        reported_logits[to_device(scaled, logits)] = logits[to_device([reported[i] for i in scaled], logits)]
    # On a CPU numpy finds a maximum much faster than torch.
    row_maxima = logits.numpy().max(1) if logits.is_cpu else downloads.add(logits.amax(1))

    choices = _choose_tokens(logits, requests, may_wait=not downloads.is_asynchronous)
    covered = None if choices.covered is None else downloads.add(choices.covered)
    read_tokens = _queue_tokens(choices, requests, reported, reported_logits, downloads)

    def read() -> list[Token]:
        if covered is None or covered.all():
            tokens = read_tokens()
        else:  # a distribution so flat that top_p needs a full sort, which is too slow to do on a guess
            exact = _choose_tokens(logits, requests, may_wait=True)
            read_exact = _queue_tokens(exact, requests, reported, reported_logits, downloads)
            downloads.wait()
            tokens = read_exact()
        is_finite = map(math.isfinite, row_maxima.tolist())
        return [token if finite else Token(NOT_FINITE) for token, finite in zip(tokens, is_finite)]

    return read


def _choose_tokens(logits: Tensor, requests: list[SampleRequest], may_wait: bool) -> Choices:
    """Greedy or random, as each row asks. `logits` stay as they are."""
    random_rows = [row for row, request in enumerate(requests) if request.sampling.temperature >= GREEDY_BELOW]
    if len(random_rows) == len(requests):
        ids = logits.new_empty(len(requests), dtype=torch.int64)
    elif logits.is_cpu:
        ids = torch.from_numpy(logits.numpy().argmax(-1))  # numpy's is vectorised
    else:
        ids = logits.argmax(-1)
    kept = []
    covered = []
    for start in range(0, len(random_rows), SAMPLED_ROWS):
        rows = random_rows[start : start + SAMPLED_ROWS]
        index = slice(None) if len(rows) == len(requests) else to_device(rows, logits)
        samplings = [requests[row].sampling for row in rows]
        probs, is_covered = _filtered_probs(logits[index], samplings, may_wait)
        ids[index] = _draw(probs, [uniform(requests[row].sampling.seed, requests[row].position) for row in rows])
        if reporting := [i for i, sampling in enumerate(samplings) if sampling.report_kept]:
            kept.append(probs[to_device(reporting, probs)] > 0)
        if is_covered is not None:
            covered.append(is_covered)
    kept_rows = [row for row in random_rows if requests[row].sampling.report_kept]
    return Choices(ids, kept_rows, torch.cat(kept) if kept else None, torch.cat(covered) if covered else None)


def _queue_tokens(
    choices: Choices, requests: list[SampleRequest], reported: list[int], reported_logits: Tensor, downloads: Downloads
) -> ReadTokens:
    """Brings the choices to the host, with logprobs for the `reported` rows."""
    ids = downloads.add(choices.ids)
    masks = () if choices.kept is None else downloads.add(choices.kept)
    samplings = [request.sampling for request in requests]
    read_scores: ReadTokens = list
    if reported:
        read_scores = queue_scores(
            _among_kept(reported_logits, reported, choices),
            ids=choices.ids[to_device(reported, choices.ids)],
            alternatives=[samplings[row].logprobs or 0 for row in reported],
            named=[samplings[row].logprob_ids for row in reported],
            downloads=downloads,
        )

    def read() -> list[Token]:
        tokens = list(map(Token, ids.tolist()))
        for row, token in zip(reported, read_scores()):
            tokens[row] = token
        kept = {row: np.flatnonzero(mask) for row, mask in zip(choices.kept_rows, masks)}
        for row, sampling in enumerate(samplings):
            if sampling.report_kept:
                tokens[row] = tokens[row]._replace(kept=np.array(kept.get(row, [tokens[row].id]), np.int32))
        return tokens

    return read


def _among_kept(logits: Tensor, rows: list[int], choices: Choices) -> Tensor:
    """Where kept ids are reported, logprobs are normalised over those, as a trainer that replays top_p does.

    A greedy token's logprobs stay over the whole vocabulary, as in SGLang.
    """
    mask_by_row = {row: index for index, row in enumerate(choices.kept_rows)}
    masks = {index: mask_by_row[row] for index, row in enumerate(rows) if row in mask_by_row}
    if choices.kept is None or not masks:
        return logits
    dropped = torch.zeros_like(logits, dtype=torch.bool)
    dropped[to_device(list(masks), logits)] = ~choices.kept[to_device(list(masks.values()), logits)]
    return logits.masked_fill(dropped, -torch.inf)


def _filtered_probs(logits: Tensor, samplings: list[Sampling], may_wait: bool) -> tuple[Tensor, Tensor | None]:
    """Filters in transformers' order: top_k, top_p, min_p. Also returns `Choices.covered`."""
    probs = logits.softmax(-1).nan_to_num_(0.0)  # all rows share one cumulative sum, which a NaN would spoil
    vocab_size = logits.shape[1]
    covered = None
    truncated = [row for row, sampling in enumerate(samplings) if 0 < sampling.top_k < vocab_size or sampling.top_p < 1]
    if truncated:
        rows = to_device(truncated, probs)
        probs[rows], covered = _top_k_top_p(probs[rows], [samplings[row] for row in truncated], may_wait)
    if any(sampling.min_p for sampling in samplings):
        min_p = to_device([sampling.min_p for sampling in samplings], probs, np.float32)
        probs *= probs >= (min_p * probs.amax(1))[:, None]
    return probs, covered


def _draw(probs: Tensor, uniforms: list[float]) -> Tensor:
    """By inverse CDF, in the order of ids and not of probabilities, so that near-ties do not swap as they round.

    A row without probability mass gets some id of the vocabulary.
    """
    vocab_size = probs.shape[1]
    # The CDF is in fixed point, since a GPU sums floats in no fixed order.
    # One scan runs over all rows, which a GPU does far faster than a scan of each.
    cdf = (probs * 2.0**52).long().view(-1).cumsum(0)
    row_ends = cdf[vocab_size - 1 :: vocab_size]
    row_totals = row_ends.diff(prepend=row_ends.new_zeros(1))
    mass_above = (row_totals - (row_totals * to_device(uniforms, probs, np.float64)).long()).clamp_(min=1)
    return torch.searchsorted(cdf, row_ends - mass_above, right=True) % vocab_size


def _top_k_top_p(probs: Tensor, samplings: list[Sampling], may_wait: bool) -> tuple[Tensor, Tensor | None]:
    """Zeroes what top_k, and then top_p, leave out. Takes more candidates until they cover every row's top_p.

    If it may not wait to see that, it tries once, and also returns whether each row was covered.
    """
    vocab_size = probs.shape[1]
    limits = [sampling.top_k if 0 < sampling.top_k < vocab_size else vocab_size for sampling in samplings]
    top_k = to_device(limits, probs)[:, None]
    top_p = to_device([sampling.top_p for sampling in samplings], probs, np.float64)[:, None]
    largest_top_k = max((limit for limit in limits if limit < vocab_size), default=1)
    only_try = TOP_P_CANDIDATES[-1 if vocab_size in limits else 0]
    candidates = [*TOP_P_CANDIDATES, vocab_size] if may_wait else [only_try]
    for count in sorted({max(largest_top_k, min(count, vocab_size)) for count in candidates}):
        top_probs, top_ids = probs.topk(count)
        rank = torch.arange(count, device=probs.device)
        cumulative = top_probs.mul_(rank < top_k).cumsum(1, dtype=torch.float64)
        goal = top_p * cumulative[:, -1:].masked_fill(top_k == vocab_size, 1.0)  # a share of what top_k left
        covered = cumulative[:, -1] >= goal[:, 0]
        if may_wait and covered.all():
            break
    last_rank = (cumulative < goal).sum(1, keepdim=True)
    return probs.zero_().scatter_(1, top_ids, top_probs * (rank <= last_rank)), None if may_wait else covered
