"""Where a step finds the inputs of accepted drafts, and leaves those of its own: see `backends.drafts`.

A draft's inputs to all layers are one row of bytes. So one copy before a step and one after it serve every layer, and
a CUDA graph can hold all that lies between.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch

MIN_ROWS = 16  # so that the steps of one stream share their graphs, however many drafts were accepted
ALIGN_BYTES = 16


class Columns(NamedTuple):
    """One state's part of a row."""

    first: int  # in bytes
    end: int
    dtype: torch.dtype


class ReplayPlan(NamedTuple):
    """How the R rows of a `Replay` are put together."""

    capacity: int  # of the buffers, in rows
    sources: np.ndarray  # [R]: the token, or -1 - i for row i of the accepted drafts
    targets: np.ndarray  # [R]: the row of the step's drafts that keeps it, or -1


class DraftBuffers:
    def __init__(self) -> None:
        self.row_bytes = 0
        self._by_capacity: dict[int, Tensor] = {}  # uint8 [2, capacity, row_bytes]. None is freed: graphs point there.

    def reserve(self, width: int, dtype: torch.dtype) -> Columns:
        """While the blocks are built."""
        columns = Columns(self.row_bytes, self.row_bytes + width * dtype.itemsize, dtype)
        self.row_bytes = columns.end + -columns.end % ALIGN_BYTES
        return columns

    def views(self, columns: Columns, capacity: int) -> Tensor:
        """[2, capacity, width]: the accepted drafts, and the step's own."""
        return self._by_capacity[capacity][..., columns.first : columns.end].view(columns.dtype)

    def load(self, batch: Batch, device: torch.device) -> ReplayPlan | None:
        """Before a step. None where it has nothing to replay or keep."""
        replay = batch.replay
        if not self.row_bytes or not replay.drafts:
            return None
        capacity = _capacity(batch)
        if capacity not in self._by_capacity:
            self._by_capacity[capacity] = torch.zeros((2, capacity, self.row_bytes), dtype=torch.uint8, device=device)
        num_accepted = len(replay.positions) - len(batch.positions)
        if num_accepted:
            rows = [each.earlier_inputs.pop(self)[: each.accepted] for each in replay.drafts if each.accepted]
            torch.cat(rows, out=self._by_capacity[capacity][0, :num_accepted])

        is_accepted = np.ones(len(replay.positions), bool)
        is_accepted[replay.token_rows] = False
        sources = np.where(is_accepted, -is_accepted.cumsum(), (~is_accepted).cumsum() - 1)
        first_drafts = (replay.starts[1:] - replay.num_drafts).repeat(np.diff(replay.starts))
        is_draft = np.arange(len(sources)) >= first_drafts
        return ReplayPlan(capacity, sources, targets=np.where(is_draft, is_draft.cumsum() - 1, -1))

    def keep(self, batch: Batch) -> None:
        """After a step: hands each request the inputs of its drafts."""
        counts = batch.replay.num_drafts
        if not self.row_bytes or not counts.any():
            return
        rows = self._by_capacity[_capacity(batch)][1, : counts.sum()].clone()
        for drafts, own in zip(batch.drafts, rows.split(counts.tolist())):
            if drafts.count:
                drafts.inputs[self] = own


def _capacity(batch: Batch) -> int:
    replay = batch.replay
    rows = max(MIN_ROWS, len(replay.positions) - len(batch.positions), int(replay.num_drafts.sum()))
    return 1 << (rows - 1).bit_length()
