"""Which matrices are quantised in memory: those that the checkpoint has so, or those of the `quantization` setting.

Both functions change a model on the meta device.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shards.checkpoint.encodings import Encoding, common_encoding
from shards.checkpoint.formats import (
    ONLINE_QUANTIZED,
    GroupedWeight,
    Int8Weight,
    OnlineQuantizedWeight,
    QuantizedWeight,
)
from shards.checkpoint.tensors import Shape
from shards.model.layer_range import LayerRange
from shards.model.parts import FUSED_MATRICES, MLP_MATRICES, NEVER_QUANTIZED
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")
DEQUANTIZED_AT_ONCE = 1 << 24  # weights; a whole head in float32 would take gigabytes


class QuantizedLinear(nn.Module):
    """Replaces an `nn.Linear`. Only transformers' code calls `forward`: the tuned kernels read `weight` themselves."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        stride = max(1, DEQUANTIZED_AT_ONCE // self.in_features)
        outputs = []
        for first in range(0, self.out_features, stride):
            rows = slice(first, first + stride)
            bias = None if self.bias is None else self.bias[rows]
            outputs.append(F.linear(x, self.weight.dequantize(rows).to(x.dtype), bias))
        return torch.cat(outputs, -1)


class StoredAs(NamedTuple):
    """How a checkpoint holds one matrix, or one stack of them."""

    encodings: set[Encoding | None]  # of its tensors; None for one that is not quantised
    parts: int  # tensors whose rows make up one matrix


def keep_quantized(model: LayerRange, stored_as: Callable[[str, Shape], StoredAs], dense: bool) -> list[str]:
    """Gives the experts, and with `dense` the linear layers, the checkpoint's encodings. Others are dequantised.

    Matrices that the kernels fuse need a common encoding. Returns the names of the quantised ones that have none.
    """
    weights = {name: experts.matrix for name, experts in model.expert_matrices()}
    linears = {f"{name}.weight": linear for name, linear in _linears(model)} if dense else {}
    weights |= {name: linear.weight for name, linear in linears.items()}
    stored = {name: stored_as(name, tuple(weight.shape)) for name, weight in weights.items()}
    fused = defaultdict(list)
    for name in weights:
        fused[_fused_matrix(name)].append(name)

    expanded = []
    for names in fused.values():
        found = set().union(*(stored[name].encodings for name in names))
        encodings = [each for each in found if each]
        encoding = common_encoding(encodings) if encodings and None not in found else None
        if encoding is None:
            expanded += [name for name in names if any(stored[name].encodings)]
            continue
        for name in names:
            shape = tuple(weights[name].shape)
            parts = stored[name].parts
            weight = GroupedWeight(shape, weights[name].dtype, encoding, [shape[-2] // parts] * parts)
            if name in linears:
                model.replace(name.removesuffix(".weight"), QuantizedLinear(weight, linears[name].bias))
            else:
                model.replace(name, weight)
    return expanded


def _fused_matrix(key: str) -> tuple[str, tuple[str, ...]]:
    """Equal for the `state_dict` keys of the linear layers that become one matrix."""
    parent, _, leaf = key.removesuffix(".weight").rpartition(".")
    return parent, next((names for names in FUSED_MATRICES if leaf in names and key.endswith(".weight")), (leaf,))


def swap_in_quantized_weights(model: LayerRange, setting: str) -> None:
    """With int4, all but experts and MLPs take int8: every token reads those."""
    format = ONLINE_QUANTIZED[setting]
    multiple = format.COLUMN_MULTIPLE
    expert_matrices = list(model.expert_matrices())
    if model.config.quantization or any(linear.transposed for _, linear in expert_matrices):
        raise SetupError("This model comes with a quantisation of its own: use that, and leave out `quantization`.")
    if model.config.text.hidden_size % multiple:
        raise SetupError(f"`quantization` needs a hidden size that is a multiple of {multiple}: leave it out.")

    skipped = set()
    for name, experts in expert_matrices:
        shape = tuple(experts.matrix.shape)
        if shape[-1] % multiple:
            skipped.add(".".join(name.split(".")[-2:]))
        else:
            model.replace(name, format(shape, experts.matrix.dtype))
    for name, linear in list(_linears(model)):
        leaf = name.rpartition(".")[2]
        if linear.in_features % multiple:
            skipped.add(leaf)
            continue
        own_format: type[OnlineQuantizedWeight] = format if leaf in MLP_MATRICES else Int8Weight
        weight = own_format((linear.out_features, linear.in_features), linear.weight.dtype)
        model.replace(name, QuantizedLinear(weight, linear.bias))
    if skipped:
        log.warning("%s stay unquantised: their rows are no multiple of %d", ", ".join(sorted(skipped)), multiple)


def _linears(model: LayerRange) -> Iterator[tuple[str, nn.Linear | QuantizedLinear]]:
    """Those that may be quantised. A subclass has a `forward` of its own, which reads its weight."""
    for name, module in model.module.named_modules():
        is_plain = type(module) is nn.Linear or type(module) is QuantizedLinear
        if is_plain and name.rpartition(".")[2] not in NEVER_QUANTIZED and 0 not in module.weight.shape:
            yield name, module
