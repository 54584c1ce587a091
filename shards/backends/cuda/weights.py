"""Specs in the form that the kernels take. All are views, so a weight update needs no second step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.cuda.moe_gemm import MIN_BLOCK_K, TILES, ExpertMatrices
from shards.backends.cuda.norms import Norm
from shards.backends.fusion import fuse
from shards.checkpoint.formats import QuantizedWeight
from shards.model.spec import LinearSpec, NormSpec
from shards.protocol.errors import NoKernel


def norm_of(spec: NormSpec) -> Norm:
    return Norm(spec.weight, spec.eps, spec.offset, spec.width)


class Linear:
    """Linear layers over one input, fused into one cuBLAS product."""

    def __init__(self, *linears: LinearSpec) -> None:
        fused = fuse(*linears)
        if isinstance(fused.weight, QuantizedWeight):
            raise NoKernel("a dense matrix is compressed")
        self.weight = fused.weight
        self.bias = fused.bias
        self.sizes = [linear.out_features for linear in linears]

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


def matrices_of(spec: LinearSpec) -> ExpertMatrices:
    weight = spec.matrix
    if not isinstance(weight, QuantizedWeight):
        if not weight.is_contiguous():
            raise NoKernel("its experts are not laid out as [experts, out, in]")
        return ExpertMatrices("plain", tuple(weight.shape), weight, None, 0, spec.bias)
    if weight.name not in TILES:
        raise NoKernel(f"its weights are {weight.name}")
    group = weight.group_size if weight.group_size < weight.shape[-1] else 0  # 0: one scale for the whole row
    if group % MIN_BLOCK_K:
        raise NoKernel(f"a scale covers {group} columns, which is not a multiple of {MIN_BLOCK_K}")
    return ExpertMatrices(weight.name, weight.shape, weight.codes.view(torch.uint8), weight.scales, group, spec.bias)
