"""Top-k routing, and the sort of its choices by expert for the grouped GEMM.

T tokens make T * top_k choices among E experts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.recurrence import softplus
from shards.model.routing import Routing

SORT_BLOCK = 4096  # choices in one iteration of the sort
UNSORTED_TOKENS = 16  # so many fit in one GEMM tile, which finds its own rows faster than a sort would


class ExpertChoices(NamedTuple):
    """A choice is numbered token * top_k + rank."""

    ids: Tensor  # [T, top_k]
    order: Tensor | None = None  # [T * top_k]: the choices, sorted by expert; None for a few tokens
    counts: Tensor | None = None  # [E]


@triton.jit
def _mask_groups(score: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr) -> tl.tensor:
    """Group-limited routing: all but the best KEPT_GROUPS groups get -inf. A group scores the sum of its top two."""
    expert = tl.arange(0, score.shape[0])
    group_score = tl.full(score.shape, float("-inf"), tl.float32)
    for index in range(GROUPS):
        own = tl.where(group == index, score, float("-inf"))
        runner_up = tl.max(tl.where(expert == tl.argmax(own, 0), float("-inf"), own), 0)
        group_score = tl.where(group == index, tl.max(own, 0) + runner_up, group_score)
    kept = tl.full(score.shape, float("-inf"), tl.float32)
    for _ in range(KEPT_GROUPS):
        best = group == tl.min(tl.where(group_score == tl.max(group_score, 0), group, GROUPS), 0)
        kept = tl.where(best, score, kept)
        group_score = tl.where(best, float("-inf"), group_score)
    return kept


@triton.jit(do_not_specialize_on_alignment=["ids"])  # a layer's rows start wherever the previous layer's end
def _route(
    logits: tl.tensor,  # [T, E]
    correction: tl.tensor,  # [E], or None: biases the choice, but not the weights
    expert_scales: tl.tensor,  # [E], or None: multiply the weights
    ids: tl.tensor,  # [T, TOP_K]
    weights: tl.tensor,  # [T, TOP_K]
    scale: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    SQRT_SOFTPLUS: tl.constexpr,
    RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    """Grid: (token,). Weights are computed in log space, where small ones do not underflow."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK_E)
    rank = tl.arange(0, BLOCK_TOP_K)
    logit = tl.load(logits + token * E + expert, expert < E, float("-inf")).to(tl.float32)
    if SIGMOID:
        score = tl.sigmoid(logit)
        log_probs = tl.minimum(logit, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(logit)))
    elif SQRT_SOFTPLUS:
        score = tl.sqrt(softplus(logit))
        log_probs = tl.log(tl.maximum(score, 1e-30))
    else:
        score = logit
        log_probs = logit - tl.max(logit, 0)
        log_probs -= tl.log(tl.sum(tl.exp(log_probs), 0))
    if correction is not None:
        score += tl.load(correction + expert, expert < E, 0.0).to(tl.float32)
    score = tl.where(score > -1e30, score, -1e30)  # even NaNs choose experts that exist
    score = tl.where(expert < E, score, float("-inf"))
    if KEPT_GROUPS < GROUPS:
        score = _mask_groups(score, expert // (E // GROUPS), GROUPS, KEPT_GROUPS)

    chosen = tl.load(ids + token * TOP_K + rank, rank < TOP_K, 0)
    for k in range(TOP_K):
        best = tl.argmax(score, 0)
        chosen = tl.where((rank == k) & (chosen < 0), best, chosen)
        score = tl.where(expert == best, float("-inf"), score)
    log_weights = tl.sum(tl.where(chosen[:, None] == expert[None, :], log_probs[None, :], 0.0), 1)
    log_weights = tl.where(rank < TOP_K, log_weights, float("-inf"))
    if RENORMALISE:
        log_weights -= tl.max(log_weights, 0)
        log_weights -= tl.log(tl.sum(tl.exp(log_weights), 0))
    if expert_scales is not None:
        scale *= tl.load(expert_scales + chosen, chosen < E, 0.0).to(tl.float32)
    tl.store(ids + token * TOP_K + rank, chosen, rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, tl.exp(log_weights) * scale, rank < TOP_K)


def route(logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
    """Fills the rows of ids [T, top_k] that are -1, and returns the float32 weights [T, top_k] of all rows."""
    weights = logits.new_empty(ids.shape, dtype=torch.float32)
    experts = logits.shape[1]
    top_k = ids.shape[1]
    _route[(len(ids),)](
        logits=logits,
        correction=routing.correction,
        expert_scales=routing.expert_scales,
        ids=ids,
        weights=weights,
        scale=routing.scale,
        E=experts,
        TOP_K=top_k,
        SIGMOID=routing.sigmoid,
        SQRT_SOFTPLUS=routing.sqrt_softplus,
        RENORMALISE=routing.renormalise,
        GROUPS=routing.groups,
        KEPT_GROUPS=routing.kept_groups,
        BLOCK_E=triton.next_power_of_2(experts),
        BLOCK_TOP_K=triton.next_power_of_2(top_k),
        num_warps=1,
        launch_pdl=pdl_enabled(),
    )
    return weights


@triton.jit(do_not_specialize=["num_choices"], do_not_specialize_on_alignment=["ids"])
def _sort(ids: tl.tensor, order: tl.tensor, counts: tl.tensor, num_choices: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A stable counting sort. Grid: (expert,). With no atomics, the order is the same on every run.

    The first pass counts the choices of lower experts, and the second writes this expert's choices after them.
    """
    pdl_wait()
    expert = tl.program_id(0)
    first = tl.full((), 0, tl.int32)
    for start in range(0, num_choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        first += tl.sum((tl.load(ids + choice, choice < num_choices, expert) < expert).to(tl.int32), 0)
    end = first
    for start in range(0, num_choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        own = (tl.load(ids + choice, choice < num_choices, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, choice, own > 0)
        end += tl.sum(own, 0)
    tl.store(counts + expert, end - first)


def sort_by_expert(ids: Tensor, experts: int, distinct: bool = True) -> ExpertChoices:
    """A few tokens need no sort, provided that each one's experts are `distinct`."""
    if distinct and len(ids) <= UNSORTED_TOKENS:
        return ExpertChoices(ids)
    order = ids.new_empty(ids.numel())
    counts = ids.new_empty(experts)
    _sort[(experts,)](
        ids=ids,
        order=order,
        counts=counts,
        num_choices=ids.numel(),
        BLOCK=SORT_BLOCK,
        num_warps=8,
        launch_pdl=pdl_enabled(),
    )
    return ExpertChoices(ids, order, counts)
