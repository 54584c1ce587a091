"""Turns logits into tokens. A draw depends on the seed and the position alone, so it can be repeated anywhere."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from shards.protocol.messages import NOT_FINITE, Sampling, Token
from shards.runtime.history import History

GREEDY_BELOW = 1e-5
CANDIDATES = (64, 2048)  # top_p looks among this many before it sorts the whole vocabulary
SAMPLED_ROWS = 32  # at a time, to bound memory


class SampleRequest(NamedTuple):
    """One token to draw."""

    sampling: Sampling
    position: int  # of that token
    prompt_len: int
    history: History  # holds at least the tokens before it, where penalties need them
    allowed: np.ndarray | None = None


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def score(logits: Tensor, ids: list[int], alternatives: list[int]) -> list[Token]:
    """The logprob of ids[i] under logits[i], with that row's number of best alternatives."""
    logprobs = logits.log_softmax(-1).clamp_(min=-9999.0)  # JSON has no infinity
    own = logprobs.gather(1, _send(ids, logits)[:, None])[:, 0].tolist()
    values, indices = (part.tolist() for part in logprobs.topk(min(max(alternatives), logits.shape[1])))
    return [
        Token(NOT_FINITE) if math.isnan(own[i]) else Token(ids[i], own[i], tuple(zip(indices[i][:n], values[i][:n])))
        for i, n in enumerate(alternatives)
    ]


def sample(logits: Tensor, requests: list[SampleRequest]) -> list[Token]:
    """logits: float32 [draws, vocabulary]; overwritten. A row that is not finite gives NOT_FINITE."""
    reported = [i for i, request in enumerate(requests) if request.sampling.logprobs is not None]
    basis = logits[_send(reported, logits)] if reported else logits[:0]  # a copy, from before any penalty
    _adjust(logits, requests)
    # Such a row has no probability mass, and all rows share one cumulative sum: it would draw from its neighbour's.
    broken = [i for i, peak in enumerate(logits.amax(1).tolist()) if not math.isfinite(peak)]
    if broken:
        logits[_send(broken, logits)] = 0
    if scaled := [at for at, i in enumerate(reported) if requests[i].sampling.scale_logprobs]:
        basis[_send(scaled, logits)] = logits[_send([reported[at] for at in scaled], logits)]
    random = [i for i, request in enumerate(requests) if request.sampling.temperature >= GREEDY_BELOW]
    tokens = [Token(NOT_FINITE)] * len(requests)
    if len(random) < len(requests):
        best = logits.numpy().argmax(-1) if logits.is_cpu else logits.argmax(-1)  # numpy's is vectorised
        for i, token in enumerate(best.tolist()):
            tokens[i] = Token(token, kept=np.array([token], np.int32) if requests[i].sampling.report_kept else None)
    for at in range(0, len(random), SAMPLED_ROWS):
        rows = random[at : at + SAMPLED_ROWS]
        own = logits if len(rows) == len(requests) else logits[_send(rows, logits)]
        for i, sampled in zip(rows, _sample_randomly(own, [requests[i] for i in rows])):
            tokens[i] = sampled
    for at, i in enumerate(reported):
        # A trainer that replays top_p normalises over the same ids. A greedy draw stays as it is, as in SGLang.
        if (kept := tokens[i].kept) is not None and requests[i].sampling.temperature >= GREEDY_BELOW:
            _keep_only(basis[at], _send(kept, basis))
    if reported:
        with_logprobs = score(
            basis, [tokens[i].id for i in reported], [requests[i].sampling.logprobs or 0 for i in reported]
        )
        for i, sampled in zip(reported, with_logprobs):
            tokens[i] = sampled._replace(kept=tokens[i].kept)
    for i in broken:
        tokens[i] = Token(NOT_FINITE)
    return tokens


def _keep_only(logits: Tensor, ids: Tensor) -> None:
    kept = logits[ids]
    logits.fill_(-torch.inf)
    logits[ids] = kept


def _send(values: ArrayLike, like: Tensor, dtype: DTypeLike = np.int64) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype)).to(like.device, non_blocking=True)


def _entries(logits: Tensor, rows: dict[int, tuple[ArrayLike, ArrayLike]]) -> tuple[Tensor, Tensor]:
    """Some ids of some rows, each with a value -> indices into the flattened logits, and the values."""
    at = [row * logits.shape[1] + np.asarray(ids) for row, (ids, _) in rows.items()]
    values = [np.broadcast_to(given, own.shape) for own, (_, given) in zip(at, rows.values())]
    return _send(np.concatenate(at), logits), _send(np.concatenate(values), logits, np.float32)


def _adjust(logits: Tensor, requests: list[SampleRequest]) -> None:
    """Penalties, biases, masks and temperature, each applied to all its rows at once."""
    repeated, counted, biased, barred = (dict[int, tuple[ArrayLike, ArrayLike]]() for _ in range(4))
    for row, (sampling, position, prompt_len, history, _) in enumerate(requests):
        if sampling.repetition_penalty != 1:
            repeated[row] = history.seen(position), sampling.repetition_penalty
        if (sampling.frequency_penalty or sampling.presence_penalty) and position > prompt_len:
            made, counts = history.generated(position)
            counted[row] = made, -sampling.frequency_penalty * counts - sampling.presence_penalty
        if sampling.logit_bias:
            biased[row] = list(sampling.logit_bias), list(sampling.logit_bias.values())
        if sampling.stop_ids and position - prompt_len < sampling.min_tokens:
            barred[row] = list(sampling.stop_ids), -1e30  # finite: a grammar may leave nothing else
    flat = logits.view(-1)
    if repeated:
        at, penalty = _entries(logits, repeated)
        flat[at] = torch.where((seen := flat[at]) > 0, seen / penalty, seen * penalty)
    for added in filter(None, (counted, biased)):
        flat.index_add_(0, *_entries(logits, added))
    if barred:
        flat.index_copy_(0, *_entries(logits, barred))
    if masks := {
        row: request.allowed.view(np.uint8) for row, request in enumerate(requests) if request.allowed is not None
    }:
        bits = np.stack([np.unpackbits(mask, count=logits.shape[1], bitorder="little") for mask in masks.values()])
        rows = _send(list(masks), logits)
        logits[rows] = logits[rows].masked_fill_(_send(bits == 0, logits, bool), -torch.inf)
    temperatures = [
        request.sampling.temperature if request.sampling.temperature >= GREEDY_BELOW else 1 for request in requests
    ]
    if set(temperatures) != {1}:
        logits /= _send(temperatures, logits, np.float32)[:, None]


def _sample_randomly(logits: Tensor, requests: list[SampleRequest]) -> list[Token]:
    """Filters in transformers' order (top_k, top_p, min_p), then inverts the cumulative distribution.

    That runs in id order, so that near-ties which round differently do not swap places.
    """
    probs = logits.softmax(-1)
    size = logits.shape[1]
    samplings = [request.sampling for request in requests]
    if cut := [i for i, sampling in enumerate(samplings) if 0 < sampling.top_k < size or sampling.top_p < 1]:
        rows = _send(cut, probs)
        probs[rows] = _truncate(probs[rows], [samplings[i] for i in cut])
    if any(sampling.min_p for sampling in samplings):
        min_p = _send([sampling.min_p for sampling in samplings], probs, np.float32)
        probs *= probs >= (min_p * probs.amax(1))[:, None]
    # Whole numbers, since a GPU sums floats in no fixed order. One sum runs over all rows, which it does far sooner.
    mass = (probs * 2.0**52).long().view(-1).cumsum(0)
    ends = mass[size - 1 :: size]
    totals = ends.diff(prepend=ends.new_zeros(1))
    shares = _send([uniform(request.sampling.seed, request.position) for request in requests], probs, np.float64)
    thresholds = ends - (totals - (totals * shares).long()).clamp_(min=1)
    ids = (torch.searchsorted(mass, thresholds, right=True) % size).tolist()
    kept = {}
    if asked := [i for i, sampling in enumerate(samplings) if sampling.report_kept]:
        for i, mask in zip(asked, (probs[_send(asked, probs)] > 0).cpu().numpy()):
            kept[i] = np.flatnonzero(mask).astype(np.int32)
    return [Token(token, kept=kept.get(i)) for i, token in enumerate(ids)]


def _truncate(probs: Tensor, samplings: list[Sampling]) -> Tensor:
    """Zeroes what top_k, and then top_p, leave out."""
    size = probs.shape[1]
    limits = [sampling.top_k if 0 < sampling.top_k < size else size for sampling in samplings]
    top_k = _send(limits, probs)[:, None]
    top_p = _send([sampling.top_p for sampling in samplings], probs, np.float64)[:, None]
    least = max((limit for limit in limits if limit < size), default=1)
    for count in sorted({max(least, min(count, size)) for count in (*CANDIDATES, size)}):
        best, order = probs.topk(count)
        rank = torch.arange(count, device=probs.device)
        mass = best.mul_(rank < top_k).cumsum(1, dtype=torch.float64)
        goal = top_p * torch.where(top_k < size, mass[:, -1:], 1.0)
        if (mass[:, -1:] >= goal).all():
            break
    return probs.zero_().scatter_(1, order, best * (rank <= (mass < goal).sum(1, keepdim=True)))
