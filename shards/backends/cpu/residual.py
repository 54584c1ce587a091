"""How a block reads the residual stream and adds to it. Blocks do both themselves, so that each can be one call."""

from typing import NamedTuple

import numpy as np

from shards.backends.cpu.jit import kernel
from shards.backends.cpu.pointwise import Norm, rms_norm

Array = np.ndarray


class Residual(NamedTuple):
    norm: Norm
    scale: float


@kernel()
def pre_norm(residual: Residual, x: Array) -> Array:
    return rms_norm(residual.norm, x)


@kernel()
def add_residual(residual: Residual, x: Array, added: Array) -> None:
    scale = np.float32(residual.scale)
    for token in range(len(x)):
        for i in range(x.shape[1]):
            x[token, i] += scale * added[token, i]
