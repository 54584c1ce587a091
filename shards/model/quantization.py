"""The `quantization` setting: which matrices become int8 or int4 while they load."""

import logging

import torch.nn.functional as F
from torch import Tensor, nn

from shards.checkpoint.formats import ONLINE_QUANTIZED, Int8Weight, OnlineQuantizedWeight
from shards.model.layer_range import LayerRange
from shards.model.parts import MLP_MATRICES, NEVER_QUANTIZED
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")


class QuantizedLinear(nn.Module):
    """Replaces an `nn.Linear`. Only transformers' code calls `forward`: the tuned kernels read `weight` themselves."""

    def __init__(self, linear: nn.Linear, format: type[OnlineQuantizedWeight]) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        self.weight = format(tuple(linear.weight.shape))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.dequantize(slice(None)).to(x.dtype), self.bias)


def swap_in_quantized_weights(model: LayerRange, setting: str, device: str) -> None:
    """Changes a model on the meta device. With int4, all but experts and MLPs take int8: every token reads those."""
    format = ONLINE_QUANTIZED[setting]
    multiple = format.COLUMN_MULTIPLE
    expert_matrices = list(model.expert_matrices())
    if device != "cpu":
        raise SetupError("`quantization` runs on the CPU only: on a GPU, leave it out or use an FP8 checkpoint.")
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
            model.replace(name, format(shape))
    for name, linear in list(model.module.named_modules()):
        leaf = name.rpartition(".")[2]
        if type(linear) is not nn.Linear or leaf in NEVER_QUANTIZED or not linear.weight.numel():
            continue
        if linear.in_features % multiple:
            skipped.add(leaf)
        else:
            model.replace(name, QuantizedLinear(linear, format if leaf in MLP_MATRICES else Int8Weight))
    if skipped:
        log.warning("%s stay unquantised: their rows are no multiple of %d", ", ".join(sorted(skipped)), multiple)
