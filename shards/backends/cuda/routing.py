"""Kernels that send tokens to experts. T tokens make T * K choices among E experts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.model.routing import Routing

SCANNED = 4096  # choices in one turn of the sort
FEW_TOKENS = 16  # so many fit in one tile of a product, which then finds its own rows sooner than a sort would


class Choices(NamedTuple):
    """A choice is numbered token * K + rank. A token's experts all differ."""

    ids: Tensor  # [T, K]
    order: Tensor | None = None  # [T * K]: the choices, expert by expert
    counts: Tensor | None = None  # [E]


@triton.jit
def _drop_groups(merit: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    """A group is worth its two best experts. All but the best KEPT groups get a merit of minus infinity."""
    expert = tl.arange(0, merit.shape[0])
    worth = tl.full(merit.shape, float("-inf"), tl.float32)
    for index in range(GROUPS):
        own = tl.where(group == index, merit, float("-inf"))
        runner_up = tl.max(tl.where(expert == tl.argmax(own, 0), float("-inf"), own), 0)
        worth = tl.where(group == index, tl.max(own, 0) + runner_up, worth)
    kept = tl.full(merit.shape, float("-inf"), tl.float32)
    for _ in range(KEPT):
        best = group == tl.min(tl.where(worth == tl.max(worth, 0), group, GROUPS), 0)
        kept = tl.where(best, merit, kept)
        worth = tl.where(best, float("-inf"), worth)
    return kept


@triton.jit(do_not_specialize_on_alignment=["ids"])  # a layer's rows start wherever the previous layer's end
def _route(
    logits: tl.tensor, correction: tl.tensor, ids: tl.tensor, weights: tl.tensor, scale: tl.tensor, E: tl.constexpr,
    K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    EXPERTS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, EXPERTS)
    rank = tl.arange(0, RANKS)
    logit = tl.load(logits + token * E + expert, expert < E, float("-inf")).to(tl.float32)
    if SIGMOID:
        merit = tl.sigmoid(logit)
        log_scores = tl.minimum(logit, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(logit)))
    else:
        merit = logit
        log_scores = logit - tl.max(logit, 0)
        log_scores -= tl.log(tl.sum(tl.exp(log_scores), 0))
    if correction is not None:
        merit += tl.load(correction + expert, expert < E, 0.0).to(tl.float32)
    merit = tl.where(merit > -1e30, merit, -1e30)  # even NaNs choose experts that exist
    merit = tl.where(expert < E, merit, float("-inf"))
    if KEPT < GROUPS:
        merit = _drop_groups(merit, expert // (E // GROUPS), GROUPS, KEPT)

    chosen = tl.load(ids + token * K + rank, rank < K, 0)
    for k in range(K):
        best = tl.argmax(merit, 0)
        chosen = tl.where((rank == k) & (chosen < 0), best, chosen)
        merit = tl.where(expert == best, float("-inf"), merit)
    logs = tl.sum(tl.where(chosen[:, None] == expert[None, :], log_scores[None, :], 0.0), 1)
    logs = tl.where(rank < K, logs, float("-inf"))
    if RENORMALISE:
        logs -= tl.max(logs, 0)
        logs -= tl.log(tl.sum(tl.exp(logs), 0))
    tl.store(ids + token * K + rank, chosen, rank < K)
    tl.store(weights + token * K + rank, tl.exp(logs) * scale, rank < K)


def route(logits: Tensor, ids: Tensor, rule: Routing) -> Tensor:
    """Fills the rows of ids [T, K] that are -1, and returns the float32 weights [T, K] of all rows."""
    weights = logits.new_empty(ids.shape, dtype=torch.float32)
    experts = logits.shape[1]
    top_k = ids.shape[1]
    _route[(len(ids),)](
        logits, rule.correction, ids, weights, rule.scale, experts, top_k, rule.sigmoid, rule.renormalise, rule.groups,
        rule.kept_groups, triton.next_power_of_2(experts), triton.next_power_of_2(top_k), num_warps=1,
        launch_pdl=pdl_enabled(),
    )  # fmt: skip
    return weights


@triton.jit(do_not_specialize=["choices"], do_not_specialize_on_alignment=["ids"])
def _sort(ids: tl.tensor, order: tl.tensor, counts: tl.tensor, choices: tl.tensor, SPAN: tl.constexpr) -> None:
    """Each expert finds its own choices. With no atomics, the order is the same on every run."""
    pdl_wait()
    expert = tl.program_id(0)
    first = tl.full((), 0, tl.int32)
    for at in range(0, choices, SPAN):
        choice = at + tl.arange(0, SPAN)
        first += tl.sum((tl.load(ids + choice, choice < choices, expert) < expert).to(tl.int32), 0)
    end = first
    for at in range(0, choices, SPAN):
        choice = at + tl.arange(0, SPAN)
        own = (tl.load(ids + choice, choice < choices, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, choice, own > 0)
        end += tl.sum(own, 0)
    tl.store(counts + expert, end - first)


def sort_by_expert(ids: Tensor, experts: int) -> Choices:
    if len(ids) <= FEW_TOKENS:
        return Choices(ids)
    found = Choices(ids, ids.new_empty(ids.numel()), ids.new_empty(experts))
    _sort[(experts,)](*found, ids.numel(), SCANNED, num_warps=8, launch_pdl=pdl_enabled())
    return found
