"""Specs in the form that the kernels take. Matrices are shared with the model, never copied."""

import numpy as np
import torch
from torch import Tensor

from shards.backends.cpu import quantize
from shards.backends.cpu.codegen.emitter import FORMATS
from shards.backends.cpu.matmul import Matrix, matrix
from shards.backends.cpu.pointwise import Norm
from shards.backends.cpu.residual import Residual
from shards.checkpoint.formats import QuantizedWeight
from shards.model.spec import LinearSpec, NormSpec, ResidualSpec
from shards.protocol.errors import NoKernel

WIDTH_MULTIPLE = 16  # the widest vector
NO_SCALES = np.empty((1, 0, 0), np.float32)
NO_NORM = Norm(np.empty(0, np.float32), 0.0, 0)
NO_BIAS = np.empty((0, 0), np.float32)
# numpy lacks these types, so they travel as integers.
CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float8_e4m3fn: torch.uint8}
KERNEL_DTYPES = {format: dtype for dtype, format in FORMATS.items()}  # the dtype of codes selects their kernel
QUANTIZE_KERNELS = {"int8": quantize.to_int8, "int4": quantize.to_int4}


def stored(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, under the dtype by which `emitter.FORMATS` knows its format."""
    return tensor.view(CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


def floats(tensor: Tensor) -> np.ndarray:
    return tensor.float().contiguous().numpy()


def require_vectors(*widths: int) -> None:
    for width in widths:
        if width % WIDTH_MULTIPLE:
            raise NoKernel(f"a width of {width} is not a multiple of {WIDTH_MULTIPLE}")


def matrix_of(spec: LinearSpec, threads: int, exact: bool = False) -> Matrix:
    weight = spec.matrix
    rows, columns = weight.shape[-2:]
    if isinstance(weight, QuantizedWeight):
        if weight.name not in KERNEL_DTYPES:
            raise NoKernel(f"its weights are {weight.name}")
        codes = stored(weight.codes).view(KERNEL_DTYPES[weight.name])
        scales = weight.scales.numpy()
        group = weight.group_size
    else:
        codes = stored(weight)
        scales = NO_SCALES
        group = 0
    require_vectors(columns, group)
    bias = NO_BIAS if spec.bias is None else floats(spec.bias).reshape(-1, rows)
    return matrix(codes, scales, group, bias, threads, exact)


def quantize_into(format: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Overwrites `codes` and `scales` with `values` [..., columns] in this format."""
    matrices = [tensor.view(-1, tensor.shape[-1]).numpy() for tensor in (values.float(), codes, scales)]
    QUANTIZE_KERNELS[format](*matrices)


def norm_of(spec: NormSpec | None) -> Norm:
    return Norm(floats(spec.weight) + np.float32(spec.offset), spec.eps, spec.width) if spec else NO_NORM


def residual_of(spec: ResidualSpec, replaces: bool = False) -> Residual:
    return Residual(norm_of(spec.norm), spec.scale, replaces)
