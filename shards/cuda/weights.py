"""transformers' modules in the form that the kernels take. All are views, so new weights need no second step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shards.cuda.grouped import MIN_DEPTH, Stack
from shards.cuda.norms import Norm
from shards.errors import NoKernel
from shards.packed import Packed


def demand_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise NoKernel(f"its activation is {activation}")


def plain(linear: Any) -> Tensor:
    weight = getattr(linear, "weight", None)
    if not isinstance(weight, Tensor):
        raise NoKernel("a dense matrix is compressed")
    return weight


def norm_of(module: Any, centred: bool = False) -> Norm:
    return Norm(module.weight, float(module.eps if hasattr(module, "eps") else module.variance_epsilon), float(centred))


class Linear:
    """Linear layers over one input, as one product. Their parameters become views of the joined ones."""

    def __init__(self, *linears: Any) -> None:
        self.sizes = [len(plain(linear)) for linear in linears]
        biases = [bias for linear in linears if (bias := getattr(linear, "bias", None)) is not None]
        if 0 < len(biases) < len(linears):
            raise NoKernel("only some of its projections have a bias")
        self.weight = self._join([linear.weight for linear in linears])
        self.bias = self._join(biases) if biases else None

    def _join(self, parameters: list[Tensor]) -> Tensor:
        if len(parameters) == 1:
            return parameters[0]
        joined = torch.cat(parameters)
        for parameter, part in zip(parameters, joined.split(self.sizes)):
            parameter.data = part
        return joined

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def stack_of(experts: Any, name: str) -> Stack:
    weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias", None)
    if not isinstance(weight, Packed):
        weight = weight.mT if experts.is_transposed else weight
        if not weight.is_contiguous():
            raise NoKernel(f"its {name} is not laid out as [experts, out, in]")
        return Stack("plain", tuple(weight.shape), weight, None, 0, bias)
    if weight.format not in ("fp8", "mxfp4"):
        raise NoKernel(f"its weights are {weight.format}")
    group = weight.group if weight.group < weight.shape[-1] else 0
    if group % MIN_DEPTH:
        raise NoKernel(f"a scale covers {group} columns, which is not a multiple of {MIN_DEPTH}")
    return Stack(weight.format, weight.shape, weight.codes.view(torch.uint8), weight.scales, group, bias)
