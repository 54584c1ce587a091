"""Specs in the form that the kernels take. Matrices are shared with the model, never copied."""

import numpy as np
import torch
from torch import Tensor

from shards.backends.cpu import quantize
from shards.backends.cpu.codegen.grouped_format import CODE_BITS, GroupedFormat
from shards.backends.cpu.matmul import Matrix, grouped_matrix, matrix
from shards.backends.cpu.pointwise import Norm
from shards.backends.cpu.residual import Residual
from shards.checkpoint.formats import GroupedWeight, QuantizedWeight
from shards.model.spec import LinearSpec, NormSpec, ResidualSpec
from shards.protocol.errors import NoKernel

WIDTH_MULTIPLE = 16  # the widest vector
NO_NORM = Norm(np.empty(0, np.float32), 0.0, 0)
NO_BIAS = np.empty((0, 0), np.float32)
# numpy lacks these types, so they travel as integers.
CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
SCALE_FORMATS = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "e4m3",
    torch.uint8: "e8m0",
}
ONLINE_FORMATS = {"int8": GroupedFormat("int8", "float32"), "int4": GroupedFormat("int4", "pairs")}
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
    bias = NO_BIAS if spec.bias is None else floats(spec.bias).reshape(-1, rows)
    if not isinstance(weight, QuantizedWeight):
        require_vectors(columns)
        return matrix(stored(weight), bias, threads, exact)
    require_vectors(columns, weight.group_size)
    if isinstance(weight, GroupedWeight) and weight.name in CODE_BITS:
        # FP8 may round activations to bfloat16, which is coarser than float16. The integers' int16 is not.
        is_finer = weight.dtype == torch.float32 or (weight.dtype == torch.float16 and weight.name == "e4m3")
        return _grouped_matrix_of(weight, bias, threads, exact or is_finer)
    if weight.name not in ONLINE_FORMATS:
        raise NoKernel(f"its weights are {weight.name}")
    format = ONLINE_FORMATS[weight.name]
    return grouped_matrix(format, weight.codes.numpy(), weight.scales.numpy(), weight.group_size, bias, threads)


def _grouped_matrix_of(weight: GroupedWeight, bias: np.ndarray, threads: int, exact: bool) -> Matrix:
    encoding = weight.encoding
    format = GroupedFormat(encoding.codes, SCALE_FORMATS[encoding.scales], encoding.zero_points, encoding.row_scales)
    codes, scales = (buffer.view(torch.uint8).numpy() for buffer in (weight.codes, weight.scales))
    in_order = grouped_matrix(format, codes, scales, encoding.group, bias, threads, exact)
    if weight.order is None:
        return in_order
    order = weight.order.view(-1, *weight.order.shape[-2:]).numpy()
    return in_order._replace(order=order, parts=np.cumsum([0, *weight.part_rows]))


def quantize_into(format: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Overwrites `codes` and `scales`, on any device, with `values` [..., columns] in this format."""
    results = [torch.empty(target.shape, dtype=target.dtype) for target in (codes, scales)]
    matrices = [tensor.contiguous().view(-1, tensor.shape[-1]).numpy() for tensor in (values.float(), *results)]
    QUANTIZE_KERNELS[format](*matrices)
    codes.copy_(results[0])
    scales.copy_(results[1])


def norm_of(spec: NormSpec | None) -> Norm:
    return Norm(floats(spec.weight) + np.float32(spec.offset), spec.eps, spec.width) if spec else NO_NORM


def residual_of(spec: ResidualSpec, replaces: bool = False) -> Residual:
    return Residual(norm_of(spec.norm), spec.scale, replaces)
