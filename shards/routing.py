"""How a family turns router logits into experts and weights, as plain values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shards.families import Family
from shards.model import router_of


class Routing(NamedTuple):
    sigmoid: bool  # else softmax over all experts
    renormalise: bool  # the chosen weights sum to 1...
    scale: float  # ...times this
    groups: int  # experts are chosen from the best `kept_groups` of `groups`
    kept_groups: int
    correction: Tensor | None  # [experts], added to the scores for choosing only

    @classmethod
    def of(cls, block: Any, family: Family) -> "Routing":
        router = router_of(block)
        grouped = getattr(router, "topk_method", None) != "greedy"
        return cls(
            sigmoid=family.scoring == "sigmoid",
            renormalise=bool(getattr(router, "norm_topk_prob", family.renormalise)),
            scale=float(getattr(router, "routed_scaling_factor", getattr(router, "router_scaling_factor", 1.0))),
            groups=getattr(router, "num_group", 1) if grouped else 1,
            kept_groups=getattr(router, "topk_group", 1) if grouped else 1,
            correction=getattr(router, "e_score_correction_bias", getattr(block, "e_score_correction_bias", None)),
        )

    def merits(self, logits: Tensor) -> Tensor:
        """What experts are ranked by, within the groups that are kept."""
        scores = logits.sigmoid() if self.sigmoid else logits
        return scores if self.correction is None else scores + self.correction

    def weights(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The weights that these experts get, whether or not the router would choose them."""
        logits = logits.float()
        log_scores = torch.nn.functional.logsigmoid(logits) if self.sigmoid else logits.log_softmax(-1)
        chosen = log_scores.gather(-1, ids)
        return (chosen.softmax(-1) if self.renormalise else chosen.exp()) * self.scale
