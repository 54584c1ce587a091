"""Fuses linear layers that read one input, such as q, k and v, into one matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shards.checkpoint.formats import QuantizedWeight
from shards.model.layer_range import zeros
from shards.model.spec import LinearSpec
from shards.protocol.errors import NoKernel


def fuse(*linears: LinearSpec) -> LinearSpec:
    """The model's parameters become views of the result, so nothing is held twice and weight updates reach it."""
    if len(linears) == 1:
        return linears[0]
    sizes = [linear.out_features for linear in linears]
    plain = [linear.weight for linear in linears if isinstance(linear.weight, Tensor)]
    quantized = [linear.weight for linear in linears if isinstance(linear.weight, QuantizedWeight)]
    formats = {tensor.dtype for tensor in plain} | {part.name for part in quantized}
    if len(formats) > 1:
        raise NoKernel("its projections differ in format")
    weight: Tensor | QuantizedWeight
    if quantized:
        first = quantized[0]
        weight = type(first)((sum(sizes), first.shape[1]), first.block)
        weight.codes = _concatenate([part.codes for part in quantized], sizes)
        weight.scales = _concatenate([part.scales for part in quantized], sizes)
    else:
        weight = _concatenate(plain, sizes)
    biases = [linear.bias for linear in linears]
    biased = any(bias is not None for bias in biases)
    return LinearSpec(weight, _concatenate(biases, sizes) if biased else None)


def _concatenate(parts: Sequence[Tensor | None], sizes: list[int]) -> Tensor:
    """Along the first axis, with zeros for a part that is None. Each part is rebound to its slice of the result."""
    like = next(part for part in parts if part is not None)
    whole = zeros((sum(sizes), *like.shape[1:]), like.dtype, like.device)
    for part, place in zip(parts, torch.split(whole, sizes)):
        if part is not None:
            part.data = place.copy_(part)
    return whole
