"""A piecewise CUDA graph: several graphs, with work for the host between them."""

from collections.abc import Callable
from typing import Any

import torch


class PiecewiseGraph:
    """Used like `torch.cuda.CUDAGraph`. Without a break it is one such graph.

    The pieces share a memory pool and replay in the order of their capture, so a tensor may outlive its piece.
    """

    def __init__(self) -> None:
        self.pieces: list[torch.cuda.CUDAGraph] = []
        self._replays: list[Callable[[], None]] = []  # of the pieces, and the host's work between them
        self._error_mode = "global"

    def capture_begin(self, pool: Any, capture_error_mode: str) -> None:
        self._error_mode = capture_error_mode
        piece = torch.cuda.CUDAGraph()
        piece.capture_begin(pool, capture_error_mode=capture_error_mode)
        self.pieces.append(piece)
        self._replays.append(piece.replay)

    def break_for(self, work: Callable[[], None]) -> None:
        """Ends a piece and begins the next. Each replay calls `work` in between; the capture does not."""
        self.capture_end()
        self._replays.append(work)
        self.capture_begin(self.pool(), self._error_mode)

    def capture_end(self) -> None:
        self.pieces[-1].capture_end()

    def pool(self) -> Any:
        return self.pieces[0].pool()

    def replay(self) -> None:
        for replay in self._replays:
            replay()
