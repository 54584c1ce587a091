"""The `quantization` setting: which matrices become int8 or int4 while they load."""

import logging

from torch import Tensor, nn

from shards.checkpoint.formats import WHOLE_BLOCK, WHOLE_GROUPS, QuantizedLinear, QuantizedWeight
from shards.model.describe import EXPERT_MATRICES, MLP_MATRICES, NEVER_QUANTIZED
from shards.model.layer_range import LayerRange
from shards.protocol.errors import SetupError

log = logging.getLogger("lapstrake")


def compress(model: LayerRange, format: str, device: str) -> None:
    """Swaps the meta model's matrices. With int4, all but experts and MLPs take int8: every token reads those."""
    if device != "cpu":
        raise SetupError("`quantization` runs on the CPU only: on a GPU, leave it out or use an FP8 checkpoint.")
    if model.config.quantization or any(experts.is_transposed for _, experts in model.experts()):
        raise SetupError("This model comes with a quantisation of its own: use that, and leave out `quantization`.")
    skipped = set()
    for name, experts in model.experts():
        for leaf in EXPERT_MATRICES:
            if (shape := tuple(getattr(experts, leaf).shape))[-1] % WHOLE_BLOCK:
                skipped.add(f"{name.rpartition('.')[2]}.{leaf}")
            else:
                delattr(experts, leaf)
                setattr(experts, leaf, QuantizedWeight(format, shape, WHOLE_GROUPS[format]))
    for name, linear in list(model.module.named_modules()):
        owner, _, leaf = name.rpartition(".")
        if type(linear) is nn.Linear and leaf not in NEVER_QUANTIZED and linear.weight.numel():
            if linear.in_features % WHOLE_BLOCK:
                skipped.add(leaf)
            else:
                own = format if leaf in MLP_MATRICES else "int8"
                setattr(model.module.get_submodule(owner), leaf, QuantizedLinear(linear, own))
    if model.config.text.hidden_size % WHOLE_BLOCK:
        raise SetupError(f"`quantization` needs a hidden size that is a multiple of {WHOLE_BLOCK}: leave it out.")
    if skipped:
        log.warning("%s stay unquantised: their rows are no multiple of %d", ", ".join(sorted(skipped)), WHOLE_BLOCK)


def convert(format: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    from shards.backends.cpu import quantize  # loads Numba

    kernel = quantize.to_int8 if format == "int8" else quantize.to_int4
    kernel(*(each.view(-1, each.shape[-1]).numpy() for each in (values.float(), codes, scales)))
