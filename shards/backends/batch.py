"""A packed batch: the tokens of several requests in one array, and where their cache lies."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from shards.protocol.messages import BLOCK


@dataclass
class Batch:
    """T tokens of S requests. Request s owns rows starts[s]:starts[s + 1]. All arrays are int64."""

    positions: np.ndarray  # [T]
    starts: np.ndarray  # [S + 1]
    blocks: np.ndarray  # [S, pages]: each request's block table
    states: np.ndarray  # [S]: each request's state slot
    _pages: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def pages(self, ring: int) -> tuple[np.ndarray, np.ndarray]:
        """For a cache with this ring (0: none): the page of each BLOCK positions [S, pages], and of each token [T]."""
        if ring not in self._pages:
            table = self.blocks
            if ring:
                table = self.states[:, None] * ring + np.arange(table.shape[1]) % ring
            owners = np.repeat(np.arange(len(self.states)), np.diff(self.starts))
            self._pages[ring] = table, table[owners, self.positions // BLOCK]
        return self._pages[ring]

    def segments(self) -> list[tuple[slice, int]]:
        """Each request's rows, and its length once they are computed."""
        starts = self.starts.tolist()
        return [(slice(a, b), int(self.positions[b - 1]) + 1) for a, b in itertools.pairwise(starts)]
