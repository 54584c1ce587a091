"""Views of transformers' modules in the form that the kernels take. Matrices are shared, never copied."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shards.cpu import matmul, pointwise
from shards.model import zeros
from shards.packed import Packed

WIDTH_MULTIPLE = 16  # the widest vector
NO_SCALES, NO_BIAS = np.empty((1, 0, 0), np.float32), np.empty((0, 0), np.float32)
CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float8_e4m3fn: torch.uint8}


class NoKernel(Exception):
    """A block has a shape or a feature that the kernels lack."""


def stored(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, under the dtype by which `simd.FORMATS` knows its format."""
    return tensor.view(CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


def floats(tensor: Tensor) -> np.ndarray:
    return tensor.float().contiguous().numpy()


def demand_vectors(*widths: int) -> None:
    for width in widths:
        if width % WIDTH_MULTIPLE:
            raise NoKernel(f"a width of {width} is not a multiple of {WIDTH_MULTIPLE}")


class Matrix:
    """[rows, columns], or one such per expert."""

    def __init__(self, weight: Tensor | Packed, bias: Tensor | None, threads: int) -> None:
        rows, columns = weight.shape[-2:]
        if isinstance(weight, Packed):
            codes, scales, group = stored(weight.codes), weight.scales.numpy(), weight.group
            codes = codes.view(np.uint32) if weight.format == "mxfp4" else codes
        else:
            codes, scales, group = stored(weight), NO_SCALES, 0
        demand_vectors(columns, group)
        biases = NO_BIAS if bias is None else floats(bias).reshape(-1, rows)
        self.arguments = codes.reshape(-1, rows, codes.shape[-1]), scales, group, biases
        self.threads = threads

    @classmethod
    def of(cls, *linears: Any, threads: int) -> "Matrix":
        """Several linear layers over one input become one matrix, and their weights become views of it."""
        weight = linears[0].weight
        if len(linears) > 1:
            sizes = [len(linear.weight) for linear in linears]
            weight = zeros((sum(sizes), weight.shape[1]), weight.dtype, weight.device)
            for linear, part in zip(linears, weight.split(sizes)):
                linear.weight.data = part.copy_(linear.weight)
        biased = getattr(linears[0], "bias", None) is not None
        return cls(weight, torch.cat([linear.bias for linear in linears]) if biased else None, threads)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return matmul.linear(*self.arguments, x, self.threads)

    def by_expert(self, x: np.ndarray, index: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        return matmul.grouped(*self.arguments, x, index, bounds, self.threads)


class Norm:
    def __init__(self, module: Any, centred: bool) -> None:
        self.weight = floats(module.weight) + np.float32(centred)
        self.eps = float(module.eps if hasattr(module, "eps") else module.variance_epsilon)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return pointwise.rms_norm(x, self.weight, self.eps)
