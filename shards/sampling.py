"""Turns logits into tokens. A draw depends on the seed and the position alone, so it can be repeated anywhere."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.messages import Sampling, Token

GREEDY_BELOW = 1e-5
CANDIDATES = (64, 2048)  # top_p looks among this many before it sorts the whole vocabulary


class Draw(NamedTuple):
    """One token to draw."""

    sampling: Sampling
    position: int  # of that token
    prompt_len: int
    history: list[int]  # holds at least the tokens before it, where penalties need them
    allowed: np.ndarray | None = None


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def score(logits: Tensor, ids: list[int], alternatives: list[int]) -> list[Token]:
    """The logprob of ids[i] under logits[i], with that row's number of best alternatives."""
    logprobs = logits.log_softmax(-1).clamp_(min=-9999.0)  # JSON has no infinity
    own = logprobs.gather(1, torch.tensor(ids, device=logits.device)[:, None])[:, 0].tolist()
    values, indices = (part.tolist() for part in logprobs.topk(min(max(alternatives), logits.shape[1])))
    return [Token(ids[i], own[i], tuple(zip(indices[i][:n], values[i][:n]))) for i, n in enumerate(alternatives)]


def sample(logits: Tensor, draws: list[Draw]) -> list[Token]:
    """logits: float32 [draws, vocabulary]; overwritten."""
    reported = [i for i, draw in enumerate(draws) if draw.sampling.logprobs is not None]
    basis = logits[reported]  # a copy, from before any penalty
    for row, draw in zip(logits, draws):
        _adjust(row, draw)
    for at, i in enumerate(reported):
        if draws[i].sampling.scale_logprobs:
            basis[at] = logits[i]
    best = logits.numpy().argmax(-1) if logits.is_cpu else logits.argmax(-1)  # numpy's is vectorised
    tokens = [Token(token) for token in best.tolist()]
    for i, draw in enumerate(draws):
        if draw.sampling.temperature >= GREEDY_BELOW:
            tokens[i] = _draw(logits[i], draw)
        elif draw.sampling.report_kept:
            tokens[i] = Token(tokens[i].id, kept=np.array([tokens[i].id], np.int32))
    if reported:
        scored = score(basis, [tokens[i].id for i in reported], [draws[i].sampling.logprobs or 0 for i in reported])
        for i, token in zip(reported, scored):
            tokens[i] = token._replace(kept=tokens[i].kept)
    return tokens


def _adjust(row: Tensor, draw: Draw) -> None:
    sampling = draw.sampling

    def tensor(values: list) -> Tensor:
        return torch.tensor(values, device=row.device)

    if sampling.repetition_penalty != 1:
        seen = tensor(draw.history[: draw.position]).unique()
        logits, penalty = row[seen], sampling.repetition_penalty
        row[seen] = torch.where(logits > 0, logits / penalty, logits * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and draw.position > draw.prompt_len:
        made, counts = tensor(draw.history[draw.prompt_len : draw.position]).unique(return_counts=True)
        row[made] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    if sampling.logit_bias:
        row[tensor(list(sampling.logit_bias))] += tensor(list(sampling.logit_bias.values()))
    if sampling.stop_ids and draw.position - draw.prompt_len < sampling.min_tokens:
        row[tensor(list(sampling.stop_ids))] = -1e30  # finite: a grammar may leave nothing else
    if draw.allowed is not None:
        bits = np.unpackbits(draw.allowed.view(np.uint8), count=len(row), bitorder="little")
        row.masked_fill_(torch.from_numpy(bits == 0).to(row.device), -torch.inf)
    if sampling.temperature >= GREEDY_BELOW and sampling.temperature != 1:
        row /= sampling.temperature


def _draw(row: Tensor, draw: Draw) -> Token:
    """Filters in transformers' order (top_k, top_p, min_p), then inverts the cumulative distribution."""
    sampling, ids = draw.sampling, None
    if 0 < sampling.top_k < len(row):
        row, ids = row.topk(sampling.top_k)
    probs = row.softmax(-1)
    if sampling.top_p < 1:
        for count in (*CANDIDATES, len(probs)):
            best, order = probs.topk(min(count, len(probs)))
            mass = best.cumsum(0, dtype=torch.float64)
            if mass[-1] >= sampling.top_p:
                break
        keep = int((mass < sampling.top_p).sum()) + 1
        probs, ids = best[:keep], (order if ids is None else ids[order])[:keep]
    if sampling.min_p > 0:
        probs = probs * (probs >= sampling.min_p * probs.max())
    if ids is not None:  # in id order, so that near-ties which round differently do not swap places
        ids, order = ids.sort()
        probs = probs[order]
    mass = (probs * 2.0**52).long().cumsum(0)  # whole numbers, since a GPU sums floats in no fixed order
    threshold = (mass[-1].double() * uniform(sampling.seed, draw.position)).long()
    at = min(int(torch.searchsorted(mass, threshold, right=True)), len(mass) - 1)
    kept = None
    if sampling.report_kept:
        kept = (probs.nonzero()[:, 0] if ids is None else ids[probs > 0]).int().cpu().numpy()
    return Token(at if ids is None else int(ids[at]), kept=kept)
