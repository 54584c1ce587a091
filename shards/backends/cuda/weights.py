"""Specs in the form that the kernels take. All are views, so a weight update needs no second step."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.cuda.moe_gemm import MIN_BLOCK_K, QUANTIZED_FORMATS, ExpertMatrices, grouped_gemm
from shards.backends.cuda.norms import Norm
from shards.backends.fusion import fuse_alike
from shards.checkpoint.encodings import Packed
from shards.checkpoint.formats import GroupedWeight, QuantizedWeight
from shards.model.spec import LinearSpec, NormSpec
from shards.protocol.errors import NoKernel

CODE_DTYPES = {"int8": torch.int8, "int4": torch.int16}  # as the kernel loads them; all others are bytes


def norm_of(spec: NormSpec) -> Norm:
    return Norm(spec.weight, spec.eps, spec.offset, spec.width)


class Linear:
    """Linear layers over one input, with one product for each run of them that has one format."""

    def __init__(self, *linears: LinearSpec) -> None:
        self.products = [product for fused in fuse_alike(*linears) for product in _products_of(fused)]
        self.sizes = [linear.out_features for linear in linears]
        self.in_features = linears[0].weight.shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        return side_by_side([product(x) for product in self.products])


def _products_of(spec: LinearSpec) -> list[Callable[[Tensor], Tensor]]:
    """cuBLAS, unless the weights are quantised."""
    weight = spec.weight
    if isinstance(weight, Tensor):
        return [lambda x: F.linear(x.to(weight.dtype), weight, spec.bias)]

    def product(matrix: ExpertMatrices, x: Tensor) -> Tensor:
        return grouped_gemm(x.to(weight.dtype).contiguous(), matrix, choices=None)

    return [partial(product, matrix) for matrix in matrices_of(spec)]


def side_by_side(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def matrices_of(spec: LinearSpec) -> list[ExpertMatrices]:
    """One for each part of the rows that has an order of columns of its own. Mostly that is one for all."""
    weight = spec.matrix
    if not isinstance(weight, QuantizedWeight):
        if not weight.is_contiguous():
            raise NoKernel("its experts are not laid out as [experts, out, in]")
        return [ExpertMatrices("plain", tuple(weight.shape), weight, None, 0, spec.bias)]
    if weight.name not in QUANTIZED_FORMATS:
        raise NoKernel(f"its weights are {weight.name}")
    if weight.group_size < weight.shape[-1] and weight.group_size % MIN_BLOCK_K:
        raise NoKernel(f"a scale covers {weight.group_size} columns, which is not a multiple of {MIN_BLOCK_K}")
    if not isinstance(weight, GroupedWeight) or weight.order is None:
        return [_quantized_rows(weight, spec.bias, slice(None))]
    orders = weight.order.view(-1, *weight.order.shape[-2:]).unbind(1)
    parts = [slice(*bounds) for bounds in pairwise(accumulate(weight.part_rows, initial=0))]
    return [_quantized_rows(weight, spec.bias, rows)._replace(columns=order) for rows, order in zip(parts, orders)]


def _quantized_rows(weight: QuantizedWeight, bias: Tensor | None, rows: slice) -> ExpertMatrices:
    def select(buffer: Tensor) -> Tensor:
        return buffer.view(-1, *buffer.shape[-2:])[:, rows]

    if isinstance(weight, GroupedWeight):
        packed = weight.view(select)
    else:
        packed = Packed(select(weight.codes), select(weight.scales))
    columns = weight.shape[-1]
    return ExpertMatrices(
        format=weight.name,
        shape=(*packed.codes.shape[:2], columns),
        codes=packed.codes.view(CODE_DTYPES.get(weight.name, torch.uint8)),
        scales=packed.scales,
        group=weight.group_size if weight.group_size < columns else 0,
        bias=None if bias is None else bias[..., rows],
        zero_points=packed.zero_points,
        row_scales=packed.row_scales,
    )
