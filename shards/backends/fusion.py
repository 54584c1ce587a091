"""Fuses linear layers that read one input, such as q, k and v, into one matrix product."""

from collections.abc import Hashable, Sequence
from itertools import groupby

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
    if len(set(map(_format, linears))) > 1:
        raise NoKernel("its projections differ in format")
    weight = _concatenate_quantized(quantized) if quantized else _concatenate(plain, sizes)
    biases = [linear.bias for linear in linears]
    biased = any(bias is not None for bias in biases)
    return LinearSpec(weight, _concatenate(biases, sizes) if biased else None)


def fuse_alike(*linears: LinearSpec) -> list[LinearSpec]:
    """Fuses each run of neighbours that have one format."""
    return [fuse(*run) for _, run in groupby(linears, key=_format)]


def _format(linear: LinearSpec) -> Hashable:
    return linear.weight.dtype if isinstance(linear.weight, Tensor) else linear.weight.format


def _concatenate_quantized(parts: list[QuantizedWeight]) -> QuantizedWeight:
    whole = parts[0].with_rows([rows for part in parts for rows in part.part_rows])
    for name, _ in list(whole.named_buffers()):
        buffers = [part.get_buffer(name) for part in parts]
        setattr(whole, name, _concatenate(buffers, [len(buffer) for buffer in buffers]))
    return whole


def _concatenate(parts: Sequence[Tensor | None], sizes: list[int]) -> Tensor:
    """Along the first axis, with zeros for a part that is None. Each part is rebound to its slice of the result."""
    like = next(part for part in parts if part is not None)
    whole = zeros((sum(sizes), *like.shape[1:]), like.dtype, like.device)
    for part, place in zip(parts, torch.split(whole, sizes)):
        if part is not None:
            part.data = place.copy_(part)
    return whole
