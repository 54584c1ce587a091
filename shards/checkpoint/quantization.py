"""Reads how a checkpoint's weights are compressed, and refuses by name what cannot be served."""

from typing import Any, NamedTuple

from shards.errors import SetupError

FP8_SCALES = ("_scale_inv", "_scale")  # key suffixes; both multiply, whatever the first one's name says
SCALE_SUFFIXES = (*FP8_SCALES, "_scales")


class Quantization(NamedTuple):
    format: str  # "fp8" or "mxfp4"
    block: tuple[int, int] | None = None  # rows and columns that share an FP8 scale; None: a whole row

    def __str__(self) -> str:
        return f"{self.format} in blocks of {self.block[0]}x{self.block[1]}" if self.block else self.format


def quantization_of(scheme: Any) -> Quantization | None:
    """From config.json's `quantization_config`."""
    if not scheme:
        return None
    try:
        method = str(scheme.get("quant_method") or _unlabelled(scheme)).lower()
        if method == "mxfp4":
            return Quantization("mxfp4")
        if method == "fp8":
            return Quantization("fp8", _block(scheme.get("weight_block_size")))
        if method == "compressed-tensors":
            groups = [group.get("weights") or {} for group in (scheme.get("config_groups") or {}).values()]
            kinds = {f"{group.get('type')}{group.get('num_bits')} per {group.get('strategy')}" for group in groups}
            blocks = {_block(group.get("block_structure")) for group in groups}
            if scheme.get("transform_config"):  # rotations that the activations would need too
                kinds.add("with transforms")
            if len(blocks) == 1 and kinds <= {f"float8 per {unit}" for unit in ("channel", "tensor", "block")}:
                return Quantization("fp8", blocks.pop())
            method = " ".join([method, *sorted(kinds)])
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(f"`quantization_config` in config.json is not valid ({error}): repair it.") from None
    raise SetupError(f"The quantisation {method!r} is not served: use an unquantised, FP8 or MXFP4 checkpoint.")


def _unlabelled(scheme: dict[str, Any]) -> str:
    """A name for the schemes that are saved without `quant_method`."""
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        return "bitsandbytes"
    return scheme.get("quant_algo") or (f"{scheme['bits']}-bit" if "bits" in scheme else "unnamed")


def _block(sizes: Any) -> tuple[int, int] | None:
    if not sizes:
        return None
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"the block size {sizes!r} is not two positive integers")
    return sizes[0], sizes[1]
