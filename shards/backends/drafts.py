"""Speculation over states that every token overwrites: a convolution's, a recurrence's, or a pooling's.

Such a state cannot be rolled back, so drafts never enter it. They advance a copy, and their inputs are kept. The
request's next chunk tells how many were accepted, and those inputs are then replayed ahead of its own.

    chunk 1:  a [b c d]          the slot holds the state after a, and the inputs of b, c and d are kept
    chunk 2:  (b) e [f g]        b was accepted: the slot advances over b and e
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Array = np.ndarray


@dataclass(frozen=True)
class Drafts:
    """Those of one chunk. Inputs have a key and a form that the code which keeps them chooses."""

    count: int = 0  # the chunk's last tokens. Its first is never a draft.
    accepted: int = 0  # of the previous chunk's drafts
    inputs: dict[Hashable, Any] = field(default_factory=dict)  # of this chunk's drafts, which the step fills in
    earlier_inputs: dict[Hashable, Any] = field(default_factory=dict)  # of the previous chunk's, taken by the step

    def followed_by(self, count: int, accepted: int) -> "Drafts":
        """The drafts of the request's next chunk."""
        if not count and not accepted:
            return NO_DRAFTS
        return Drafts(count, accepted, earlier_inputs=self.inputs if accepted else {})


NO_DRAFTS = Drafts()


class Replay:
    """The R rows over which a step's states advance: for each request its accepted drafts, and then its chunk."""

    def __init__(self, starts: Array, positions: Array, drafts: list[Drafts]) -> None:
        self.drafts = drafts if any(each is not NO_DRAFTS for each in drafts) else []
        self.starts = starts  # [S + 1]
        self.positions = positions  # [R]
        self.num_drafts = np.zeros(len(starts) - 1, np.int64)  # [S]: the last rows, which must not enter the slot
        self.token_rows: Array | slice = slice(None)  # [T]: the row of each of the batch's tokens
        self._token_starts = starts
        if self.drafts:
            accepted = np.array([each.accepted for each in drafts])
            self.num_drafts[:] = [each.count for each in drafts]
            self.starts = starts + np.cumsum([0, *accepted])
            self.token_rows = np.arange(starts[-1]) + accepted.cumsum().repeat(np.diff(starts))
            row_to_position = positions[starts[:-1]] - accepted - self.starts[:-1]
            self.positions = np.arange(self.starts[-1]) + row_to_position.repeat(np.diff(self.starts))

    def extend(self, key: Hashable, x: Array) -> Array:
        """A state's inputs, [T, ...] -> [R, ...]. Keeps those of the drafts under `key`."""
        if not self.drafts:
            return x
        parts = []
        for drafts, chunk in zip(self.drafts, np.split(x, self._token_starts[1:-1])):
            if drafts.accepted:
                parts.append(drafts.earlier_inputs.pop(key)[: drafts.accepted])
            parts.append(chunk)
            if drafts.count:
                drafts.inputs[key] = chunk[-drafts.count :].copy()
        return np.concatenate(parts)

    def trim(self, y: Array) -> Array:
        """[R, ...] -> [T, ...]"""
        return y[self.token_rows]
