"""What the runner needs from a backend. Every backend works over the same weights and the same cache."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from shards.backends.batch import Batch
from shards.backends.pinned import Downloads
from shards.model.spec import NormSpec


class Backend(Protocol):
    name: str
    fallbacks: tuple[str, ...]  # a sentence for each kind of block that runs transformers' code instead of a kernel

    def embed(self, tokens: np.ndarray) -> Tensor:
        """[T] -> [T, streams * hidden]: the residual streams, side by side"""

    def run(
        self,
        layers: range,
        hidden: Tensor,
        batch: Batch,
        experts: np.ndarray,
        progress: Callable[[], None],
        downloads: Downloads | None = None,
    ) -> Tensor:
        """Runs `layers` on [T, streams * hidden] of any float type, and calls `progress` after each.

        `experts` is int64 [layers, T, top_k]. A row of -1 is routed and then filled in; any other row is forced.
        Dense layers leave theirs alone. With `downloads`, it may be filled in only when the caller waits for those.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[n, streams * hidden] -> float32 [n, vocabulary], which the caller may overwrite."""

    def linear(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        """Runs one of the model's linear layers that is in no block, on [n, in] of any float type."""

    def norm(self, spec: NormSpec) -> Callable[[Tensor], Tensor]:
        """Likewise for a norm. Valid until `refresh`."""

    def mixers_only(self) -> "Backend":
        """A backend that writes the same cache, and may skip each layer's feed-forward block. Valid until `refresh`."""

    def refresh(self) -> None:
        """Called after the weights were overwritten in place: renews whatever was derived from them."""
