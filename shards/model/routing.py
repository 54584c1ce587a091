"""How a family turns router logits into experts and weights, as plain values."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Routing:
    sigmoid: bool  # else softmax over all experts
    renormalise: bool  # the chosen weights sum to 1...
    scale: float  # ...times this
    groups: int  # experts are chosen from the best `kept_groups` of `groups`
    kept_groups: int
    correction: Tensor | None  # [experts], added to the scores for choosing only
    sparsemixer_eps: float | None = None  # set for PhiMoE's router, to which none of the above applies
    sqrt_softplus: bool = False  # a score is sqrt(softplus(logit)), and not a softmax
    expert_scales: Tensor | None = None  # [experts], which multiply the final weights
    table: Tensor | None = None  # int64 [vocabulary, top_k]: the token's id chooses the experts, and not the scores

    def choice_scores(self, logits: Tensor) -> Tensor:
        """What experts are ranked by, within the groups that are kept."""
        scores = logits.sigmoid() if self.sigmoid else logits
        if self.sqrt_softplus:
            scores = F.softplus(logits).sqrt()
        return scores if self.correction is None else scores + self.correction

    def weights(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The weights that these experts get, in any order, and whether or not the router would choose them."""
        logits = logits.float()
        if self.sparsemixer_eps is not None:
            return _sparsemixer_weights(logits, ids, self.sparsemixer_eps)
        if self.sqrt_softplus:
            log_scores = F.softplus(logits).clamp(min=torch.finfo(logits.dtype).tiny).log() / 2
        else:
            log_scores = F.logsigmoid(logits) if self.sigmoid else logits.log_softmax(-1)
        chosen = log_scores.gather(-1, ids)
        weights = chosen.softmax(-1) if self.renormalise else chosen.exp()
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[ids]
        return weights * self.scale


def _sparsemixer_weights(logits: Tensor, ids: Tensor, eps: float) -> Tensor:
    """Each chosen expert gets its share of a softmax over its rivals.

    Those are the experts whose logits lie at most a relative 2 * eps below its own, less the ones chosen before it.
    """
    weights = torch.empty_like(ids, dtype=logits.dtype)
    remaining = logits
    best_first = logits.gather(-1, ids).argsort(dim=-1, descending=True, stable=True)
    for rank in best_first.split(1, -1):
        expert = ids.gather(-1, rank)
        own = logits.gather(-1, expert)
        far_below = (own - logits) / logits.abs().clamp(min=own) > 2 * eps
        shares = remaining.masked_fill(far_below, -torch.inf).softmax(-1)
        weights.scatter_(-1, rank, shares.gather(-1, expert))
        remaining = remaining.scatter(-1, expert, -torch.inf)
    return weights
