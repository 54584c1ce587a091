"""The final norm and the output projection."""

import numpy as np
import torch
from torch import Tensor

from shards.backends.cpu.connections import merger_of
from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import linear
from shards.backends.cpu.pointwise import rms_norm
from shards.backends.cpu.struct_refs import StructRef, struct_ref
from shards.backends.cpu.weights import floats, matrix_of, norm_of
from shards.model.layer_range import LayerRange
from shards.model.spec import HeadSpec


@kernel()
def _logits(weights: StructRef, x: np.ndarray) -> np.ndarray:
    norm, divisor, matrix = weights.value
    normed = rms_norm(norm, x) if norm.width else x
    return linear(matrix, normed / divisor)


class OutputHead:
    def __init__(self, spec: HeadSpec, model: LayerRange, threads: int) -> None:
        self.merge = merger_of(spec.streams, model.streams, threads)
        self.weights = struct_ref(
            (norm_of(spec.norm), np.float32(model.logit_divisor), matrix_of(spec.linear, threads))
        )
        self.cap = model.logit_cap

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = torch.from_numpy(_logits(self.weights, self.merge(floats(hidden))))
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits
