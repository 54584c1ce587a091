"""Reads how a checkpoint's weights are compressed, and refuses by name what cannot be served."""

from typing import Any, NamedTuple

from shards.protocol.errors import SetupError

MODELOPT_FILE = "hf_quant_config.json"  # where NVIDIA's ModelOpt names the format, often with nothing in config.json


class Quantization(NamedTuple):
    format: str  # a name in `formats.PREQUANTIZED`
    block: tuple[int, int] | None = None  # rows and columns that share an FP8 scale; None: a whole row

    def __str__(self) -> str:
        return f"{self.format} in blocks of {self.block[0]}x{self.block[1]}" if self.block else self.format


def quantization_of(scheme: Any) -> Quantization | None:
    """From config.json's `quantization_config`."""
    if not scheme:
        return None
    try:
        if scheme.get("quant_algo"):  # ModelOpt's, which may keep the `quant_method` of the model that it converted
            return _modelopt(scheme["quant_algo"])
        method = str(scheme.get("quant_method") or _unlabelled(scheme)).lower()
        if method == "mxfp4":
            return Quantization("mxfp4")
        if method == "fp8":
            return Quantization("fp8", _block(scheme.get("weight_block_size")))
        if method == "compressed-tensors":
            return _compressed_tensors(scheme)
    except SetupError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(f"`quantization_config` in config.json is not valid ({error}): repair it.") from None
    raise unserved(method)


def modelopt_quantization_of(fields: dict[str, Any]) -> Quantization | None:
    """From MODELOPT_FILE. Its `quant_algo` is null where only the cache was quantised."""
    scheme = fields.get("quantization", fields)
    has_field = isinstance(scheme, dict) and "quant_algo" in scheme
    if not has_field or not isinstance(scheme["quant_algo"], str | None):
        raise SetupError(f"{MODELOPT_FILE} names no format in `quantization.quant_algo`: repair it.")
    return _modelopt(scheme["quant_algo"]) if scheme["quant_algo"] else None


def _compressed_tensors(scheme: dict[str, Any]) -> Quantization:
    groups = (scheme.get("config_groups") or {}).values()
    weights = [group.get("weights") or {} for group in groups]
    kinds = {f"{each.get('type')}{each.get('num_bits')} per {each.get('strategy')}" for each in weights}
    blocks = {_block(each.get("block_structure")) for each in weights}
    if scheme.get("transform_config"):  # rotations that the activations would need too
        kinds.add("with transforms")
    served = {"float8 per channel", "float8 per tensor", "float8 per block"}
    if len(blocks) != 1 or not kinds <= served:
        raise unserved(" ".join(["compressed-tensors", *sorted(kinds)]))
    return Quantization("fp8", blocks.pop())


def _modelopt(algorithm: str) -> Quantization:
    if algorithm.strip().upper() != "FP8":  # with one `weight_scale` for each tensor
        raise unserved(algorithm)
    return Quantization("fp8")


def unserved(name: str) -> SetupError:
    return SetupError(f"The quantisation {name!r} is not served: use an unquantised, FP8 or MXFP4 checkpoint.")


def _unlabelled(scheme: dict[str, Any]) -> str:
    """A name for the schemes that are saved without `quant_method`."""
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        return "bitsandbytes"
    return f"{scheme['bits']}-bit" if "bits" in scheme else "unnamed"


def _block(sizes: Any) -> tuple[int, int] | None:
    if not sizes:
        return None
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"the block size {sizes!r} is not two positive integers")
    return sizes[0], sizes[1]
