"""Conversations as the padded arrays of a training batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np


class Rollout(Protocol):
    tokens: list[int]
    logprobs: list[float | None]

    @property
    def routed_experts(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Batch:
    """In every array, column i is about token i."""

    tokens: np.ndarray  # int64 [batch, length]
    attention_mask: np.ndarray  # int64 [batch, length]: 0 for padding
    loss_mask: np.ndarray  # bool [batch, length]: the token was sampled
    logprobs: np.ndarray  # float32 [batch, length]: of a sampled token, given those before it; else 0
    routed_experts: np.ndarray | None  # int32 [batch, length, layers, top_k]; -1 for padding and each last token


def collate(
    conversations: Sequence[Rollout], *, pad_token_id: int = 0, padding_side: Literal["left", "right"] = "right"
) -> Batch:
    """`routed_experts` is None if no conversation has any."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"`padding_side` must be 'left' or 'right', not {padding_side!r}.")
    shape = (len(conversations), max((len(each.tokens) for each in conversations), default=0))
    row_shape = next((each.routed_experts.shape[1:] for each in conversations if each.routed_experts.size), None)
    batch = Batch(
        tokens=np.full(shape, pad_token_id, np.int64),
        attention_mask=np.zeros(shape, np.int64),
        loss_mask=np.zeros(shape, bool),
        logprobs=np.zeros(shape, np.float32),
        routed_experts=np.full((*shape, *row_shape), -1, np.int32) if row_shape else None,
    )
    for row, conversation in enumerate(conversations):
        length = len(conversation.tokens)
        start = shape[1] - length if padding_side == "left" else 0
        columns = slice(start, start + length)
        batch.tokens[row, columns] = conversation.tokens
        batch.attention_mask[row, columns] = 1
        batch.loss_mask[row, columns] = [logprob is not None for logprob in conversation.logprobs]
        batch.logprobs[row, columns] = [logprob or 0.0 for logprob in conversation.logprobs]
        if batch.routed_experts is not None and length > 1:
            if len(conversation.routed_experts) != length - 1:
                raise ValueError(f"Conversation {row} lacks routed experts, which others in the batch have.")
            batch.routed_experts[row, start : start + length - 1] = conversation.routed_experts
    return batch
