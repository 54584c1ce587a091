"""The pre-norm residual connection. A block calls both halves itself, so that it can be one call from Python."""

from typing import NamedTuple

import numpy as np

from shards.backends.cpu.jit import kernel
from shards.backends.cpu.pointwise import Norm, rms_norm

Array = np.ndarray


class Residual(NamedTuple):
    norm: Norm  # of width 0 for none
    scale: float
    replaces: bool  # x becomes the block's output alone, for a connection in `connections` to add


@kernel()
def pre_norm(residual: Residual, x: Array) -> Array:
    normed = rms_norm(residual.norm, x) if residual.norm.width else x.copy()
    if residual.replaces:
        x.fill(0)
    return normed


@kernel()
def add_residual(residual: Residual, x: Array, added: Array) -> None:
    """x += scale * added, in place. Both are [T, hidden]."""
    scale = np.float32(residual.scale)
    for token in range(len(x)):
        for i in range(x.shape[1]):
            x[token, i] += scale * added[token, i]
