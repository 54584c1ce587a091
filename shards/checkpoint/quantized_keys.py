"""The names of the tensors that stand for one quantised weight.

A module is quantised if the checkpoint has these for it. So no config's list of excluded modules needs to be read,
and none that is incomplete does harm.
"""

from collections.abc import Container
from typing import NamedTuple

# Calibration of activations, which are never quantised, and a shape that config.json gives too.
UNUSED_SUFFIXES = (".input_scale", ".input_global_scale", ".weight_shape")
TRANSPOSED_SCALES_SUFFIX = "_weight_scale"  # ModelOpt's, for a stack of transposed experts, which is not served


class QuantizedKeys(NamedTuple):
    codes: str
    scales: str
    zero_points: str | None = None
    groups: str | None = None  # `g_idx`: the group of each column
    tensor_scale: str | None = None  # NVFP4's

    @property
    def module(self) -> str:
        return weight_name(self.codes).removesuffix(".weight")


def weight_name(key: str) -> str:
    """The key that a tensor would have if it were not quantised."""
    if key.endswith(".qweight"):
        return key.removesuffix("qweight") + "weight"
    return key.removesuffix("_blocks").removesuffix("_packed")


def find_keys(key: str, keys: Container[str]) -> QuantizedKeys | None:
    """None unless `key` holds codes, which is told by scales beside it."""

    def first(*names: str) -> str | None:
        return next((name for name in names if name in keys), None)

    if key.endswith(".qweight"):  # GPTQ and AWQ
        module = key.removesuffix(".qweight")
        scales = first(f"{module}.scales")
        return QuantizedKeys(key, scales, first(f"{module}.qzeros"), first(f"{module}.g_idx")) if scales else None
    name = weight_name(key)
    if key.endswith("_blocks"):  # gpt-oss
        scales = first(f"{name}_scales")
    else:  # all of these multiply, whatever the first one's name says. The last is DeepSeek V4's.
        beside = [name.removesuffix("weight") + "scale"] if name.endswith(".weight") else []
        scales = first(f"{name}_scale_inv", f"{name}_scale", *beside)
    if scales is None:
        return None
    return QuantizedKeys(
        codes=key,
        scales=scales,
        zero_points=first(f"{name}_zero_point"),
        groups=first(f"{name}_g_idx"),
        tensor_scale=first(f"{name}_scale_2", f"{name}_global_scale"),
    )
