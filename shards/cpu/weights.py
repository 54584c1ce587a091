"""Views of transformers' modules in the form that the kernels take. Matrices are shared, never copied."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shards.cpu.matmul import Matrix, matrix
from shards.cpu.pointwise import Norm
from shards.errors import NoKernel
from shards.model import zeros
from shards.packed import Packed

WIDTH_MULTIPLE = 16  # the widest vector
NO_SCALES, NO_BIAS = np.empty((1, 0, 0), np.float32), np.empty((0, 0), np.float32)
CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float8_e4m3fn: torch.uint8}


def stored(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, under the dtype by which `emitter.FORMATS` knows its format."""
    return tensor.view(CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


def floats(tensor: Tensor) -> np.ndarray:
    return tensor.float().contiguous().numpy()


def demand_vectors(*widths: int) -> None:
    for width in widths:
        if width % WIDTH_MULTIPLE:
            raise NoKernel(f"a width of {width} is not a multiple of {WIDTH_MULTIPLE}")


def matrix_of(weight: Tensor | Packed, bias: Tensor | None, threads: int, exact: bool = False) -> Matrix:
    """[rows, columns], or one such per expert."""
    rows, columns = weight.shape[-2:]
    if isinstance(weight, Packed):
        codes, scales, group = stored(weight.codes), weight.scales.numpy(), weight.group
        codes = codes.view({"mxfp4": np.uint32, "int4": np.int32}.get(weight.format, codes.dtype))
    else:
        codes, scales, group = stored(weight), NO_SCALES, 0
    demand_vectors(columns, group)
    return matrix(codes, scales, group, NO_BIAS if bias is None else floats(bias).reshape(-1, rows), threads, exact)


def joined(*linears: Any, threads: int, exact: bool = False) -> Matrix:
    """Linear layers over one input become one matrix, and their weights become views of it."""
    weight, weights = linears[0].weight, [linear.weight for linear in linears]
    if len(linears) > 1 and isinstance(weight, Packed):
        weight = Packed(weight.format, (sum(each.shape[0] for each in weights), weight.shape[1]), weight.group)
        weight.codes, weight.scales = (_fuse([getattr(w, name) for w in weights]) for name in ("codes", "scales"))
    elif len(linears) > 1:
        weight = _fuse(weights)
    biased = getattr(linears[0], "bias", None) is not None
    return matrix_of(weight, torch.cat([linear.bias for linear in linears]) if biased else None, threads, exact)


def _fuse(parts: list[Tensor]) -> Tensor:
    sizes = [len(part) for part in parts]
    whole = zeros((sum(sizes), parts[0].shape[1]), parts[0].dtype, parts[0].device)
    for part, place in zip(parts, whole.split(sizes)):
        part.data = place.copy_(part)
    return whole


def norm_of(module: Any, centred: bool = False) -> Norm:
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return Norm(floats(module.weight) + np.float32(centred), float(eps))
