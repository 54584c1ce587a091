"""Bounds what one call's answer costs: the memory that holds it, and its text, which Serve buffers for a slow reader.

Plain text and logprobs of generated tokens are not counted, since the model makes them slowly.
"""

from collections.abc import Sequence

from router.api.intake import Order
from router.errors import RequestError
from router.model_info import ModelCard
from router.scheduling.request import Request

# Bytes, as Python objects and as JSON together.
ALTERNATIVE_BYTES = 160
SCORED_TOKEN_BYTES = 250
KEPT_ID_BYTES = 10
ECHOED_ID_BYTES = 7


class AnswerSize:
    """Refuses before the work what is certain to be too large, and counts the rest as it is generated."""

    def __init__(self, orders: Sequence[Order], card: ModelCard, limit: int) -> None:
        self._limit = limit
        self.bytes = 0
        self._per_token: list[int] = []  # by choice
        certain = 0
        for order in orders:
            for _ in range(order.sampled.n):
                # The context bounds one choice's routed experts, and a trainer needs them all.
                row_bytes = order.row_bytes if self._per_token else 0
                per_token = (order.sampling.logprobs or 0) * ALTERNATIVE_BYTES + row_bytes
                self._per_token.append(per_token)
                self.bytes += _prompt_bytes(order) + row_bytes * max(0, len(order.tokens) - order.rows_from)
                certain += per_token * (order.max_tokens if order.sampled.ignore_eos else order.sampling.min_tokens)
                if _keeps_every_id(order):
                    certain += order.max_tokens * card.vocab_size * KEPT_ID_BYTES
        self._counted = [0] * len(self._per_token)  # generated tokens, by choice
        self._check(self.bytes + certain)

    def count(self, index: int, request: Request) -> None:
        """Adds a choice's new tokens."""
        if self._per_token[index] or request.sampling.report_kept:
            new = request.made[self._counted[index] :]
            self._counted[index] += len(new)
            self.bytes += len(new) * self._per_token[index]
            self.bytes += sum(len(token.kept) for token in new if token.kept is not None) * KEPT_ID_BYTES
            self._check(self.bytes)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise RequestError(
                f"The answer would take more than {self._limit >> 20} MiB, the server's `max_answer_mib`. "
                "Ask for fewer choices, logprobs, kept ids or routed experts in one call."
            )


def _prompt_bytes(order: Order) -> int:
    size = len(order.echo) + order.returns_prompt * len(order.tokens) * ECHOED_ID_BYTES
    if order.score_from is not None:
        scored = max(0, len(order.tokens) - order.score_from)
        size += scored * (SCORED_TOKEN_BYTES + (order.sampling.logprobs or 0) * ALTERNATIVE_BYTES)
    return size


def _keeps_every_id(order: Order) -> bool:
    sampling = order.sampling
    cuts = sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p > 0 or not sampling.temperature
    return sampling.report_kept and not cuts and order.grammar is None
