"""A packed batch: the tokens of several requests in one array, and where their cache lies."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from shards.backends.drafts import Drafts, Replay
from shards.protocol.messages import BLOCK


@dataclass
class Batch:
    """T tokens of S requests. Request s owns rows starts[s]:starts[s + 1]. All arrays are int64."""

    positions: np.ndarray  # [T]
    starts: np.ndarray  # [S + 1]
    blocks: np.ndarray  # [S, pages]: each request's block table
    states: np.ndarray  # [S]: each request's state slot
    tokens: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # [T]: their ids
    # What layers hand to later ones beside the residual stream, each [T, ...]. "indices" is int32 [T, k]: the positions
    # that the latest indexer chose, with -1 for none. "layer_inputs" is Gemma's [T, layers, width].
    carried: dict[str, Tensor] = field(default_factory=dict)
    drafts: list[Drafts] = field(default_factory=list)  # each request's; empty stands for none
    ropes: dict[str | None, dict[str, object]] = field(default_factory=dict)  # the reference backend's memo, by rope
    _pages: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # memo of `pages`, by ring

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.starts, self.positions, self.drafts)

    def pages(self, ring: int) -> tuple[np.ndarray, np.ndarray]:
        """Each request's page table [S, pages], and the page that each token is written to [T].

        `ring` is the number of pages in a sliding window's ring buffer, or 0 where pages are blocks.
        """
        if ring not in self._pages:
            table = self.blocks
            if ring:
                table = self.states[:, None] * ring + np.arange(table.shape[1]) % ring
            self._pages[ring] = table, table[self.owners(), self.positions // BLOCK]
        return self._pages[ring]

    def owners(self) -> np.ndarray:
        """[T]: each token's request."""
        return np.arange(len(self.states)).repeat(self.starts[1:] - self.starts[:-1])

    def segments(self) -> list[tuple[slice, int]]:
        """Each request's rows, and its length once they are computed."""
        starts = self.starts.tolist()
        return [(slice(start, end), int(self.positions[end - 1]) + 1) for start, end in itertools.pairwise(starts)]


def block_table(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """[S, pages]: each request's blocks, padded with zeros."""
    table = np.zeros((len(blocks), max(map(len, blocks))), np.int64)
    for index, own in enumerate(blocks):
        table[index, : len(own)] = own
    return table
