"""A request's routed experts."""

import numpy as np

from shards.protocol.messages import BLOCK, cdiv


class RoutedExperts:
    """Row i is the routing of token i: [layers, top_k]. A row is written once, by the first pass that computes it.

    Rows are kept block by block. A full block never changes, so the prefix cache shares it without a copy.
    """

    def __init__(self) -> None:
        self.blocks: list[np.ndarray] = []
        self.length = 0

    def write(self, position: int, rows: np.ndarray) -> None:
        if position > self.length:
            raise RuntimeError(f"The routed experts of positions {self.length} to {position - 1} are missing")
        if len(rows) == 1 and position == self.length and position % BLOCK:  # most decoded tokens
            self.blocks[-1][position % BLOCK] = rows
            self.length += 1
        while self.length < position + len(rows):
            offset = self.length % BLOCK
            first = self.length - position
            if offset == 0:
                self.blocks.append(np.empty((BLOCK, *rows.shape[1:]), rows.dtype))
            part = rows[first : first + BLOCK - offset]
            self.blocks[-1][offset : offset + len(part)] = part
            self.length += len(part)

    def read(self, start: int, end: int) -> np.ndarray:
        """Positions start:end, which must not be empty. The cost follows their number, not the context."""
        if end > self.length:
            raise RuntimeError(f"The routed experts of positions {self.length} to {end - 1} are missing")
        joined = np.concatenate(self.blocks[start // BLOCK : cdiv(end, BLOCK)])
        return joined[start % BLOCK : start % BLOCK + end - start]

    def agrees(self, index: int, block: np.ndarray) -> bool:
        """Whether a cached block was computed with the rows that are recorded here already."""
        known = min(BLOCK, self.length - index * BLOCK)
        return known <= 0 or block is self.blocks[index] or np.array_equal(block[:known], self.blocks[index][:known])

    def adopt(self, blocks: list[np.ndarray]) -> None:
        """Takes over the rows of a cached prefix that agrees."""
        self.blocks[: len(blocks)] = blocks
        self.length = max(self.length, len(blocks) * BLOCK)
