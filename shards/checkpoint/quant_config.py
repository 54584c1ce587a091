"""Reads each tool's description of its quantisation, and refuses by name what cannot be served."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shards.checkpoint.schemes import MXFP4, MXFP8, Quantization, Scheme, short_name
from shards.protocol.errors import SetupError

Fields = dict[str, Any]
MODELOPT_FILE = "hf_quant_config.json"
# Where ModelOpt, AutoGPTQ and AutoAWQ name the format, often with nothing in config.json.
SIDE_FILES = {MODELOPT_FILE: "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
ROUTED_EXPERT = re.compile(r".*\.experts\.\d+\.")
MODULE_IN_A_LAYER = re.compile(r"[\w.]+\.\d+\.[\w.]+")
MODELOPT_SCHEMES = {  # Activations are never quantised, so algorithms that differ only in those are one.
    "FP8": Scheme("fp8", bits=8),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", bits=8),
    "FP8_PB_WO": Scheme("fp8", bits=8, group=128, block_rows=128),
    "W8A16": Scheme("int", bits=8),
    "MXFP8": MXFP8,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
    "NVFP4": Scheme("nvfp4", bits=4, group=16),
    "W4A16_NVFP4": Scheme("nvfp4", bits=4, group=16),
    "W4A8_NVFP4_FP8": Scheme("nvfp4", bits=4, group=32),
}
AUTO_ROUND_LAYOUTS = {  # by `packing_format`
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}
AUTO_ROUND_FLOATS = {("mx_fp", 4): "mxfp4", ("mx_fp", 8): "mxfp8", ("nv_fp", 4): "nvfp4"}
# GPTQModel's and AutoRound's options under which the codes alone do not give a layer's result.
UNSERVED_OPTIONS = ("rotation", "rotation_config", "spinquant_config", "adapter", "is_marlin_format")


def quantization_of(fields: Any, expert_dtype: object = None) -> Quantization | None:
    """From config.json's `quantization_config`, and the `expert_dtype` that DeepSeek V4 has beside it."""
    if not fields:
        return None
    with _reading("`quantization_config` in config.json"):
        method = str(fields.get("quant_method") or fields.get("method") or _unlabelled(fields)).strip().lower()
        if fields.get("quant_algo") or method == "modelopt":  # it may keep the method of the model that it converted
            own = fields.get("quantization", fields)
            is_whole = own.get("quant_algo") and (own["quant_algo"] != "MIXED_PRECISION" or "quantized_layers" in own)
            return _modelopt(own) if is_whole else None  # the rest is then in MODELOPT_FILE
        if method == "fp8":
            fp4_experts = ((ROUTED_EXPERT, MXFP4),) if expert_dtype == "fp4" else ()
            return Quantization((_fp8(fields.get("weight_block_size")),), by_pattern=fp4_experts)
        if method in ("mxfp4", "mxfp8"):
            return Quantization((MXFP4 if method == "mxfp4" else MXFP8,))
        if method in ("gptq", "awq"):
            return _qweight(method, fields)
        if method == "auto-round":
            return _auto_round(fields)
        if method == "compressed-tensors":
            return _compressed_tensors(fields)
    raise unserved(method)


def side_file_quantization(name: str, fields: Fields) -> Quantization | None:
    """From one of SIDE_FILES."""
    with _reading(name):
        if name == MODELOPT_FILE:
            return _modelopt(fields.get("quantization", fields))
        method = str(fields.get("quant_method") or fields.get("method") or SIDE_FILES[name]).strip().lower()
        if method not in ("gptq", "awq"):
            raise unserved(method)
        return _qweight(method, fields)


def unserved(name: str) -> SetupError:
    return SetupError(
        f"The quantisation {name!r} is not served: use a checkpoint that is unquantised, FP8, MXFP8, MXFP4, NVFP4, "
        "or of 4 or 8 bits in GPTQ's, AWQ's, AutoRound's or compressed-tensors' format."
    )


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except KeyError as error:
        raise SetupError(f"{what} has no `{error.args[0]}`: restore it.") from None
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise SetupError(f"{what} is not valid ({error}): repair it.") from None


def _unlabelled(fields: Fields) -> str:
    """A name for the schemes that are saved without `quant_method`."""
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "bitsandbytes"
    return f"{fields['bits']}-bit" if "bits" in fields else "unnamed"


def _fp8(block: Any) -> Scheme:
    if not block:
        return Scheme("fp8", bits=8)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise ValueError(f"the block size {block!r} is not two positive integers")
    return Scheme("fp8", bits=8, group=block[1], block_rows=block[0])


def _modelopt(fields: Fields) -> Quantization | None:
    """`quant_algo` is null where only the cache was quantised."""
    if fields["quant_algo"] is None:
        return None
    if _word(fields, "quant_algo") != "mixed_precision":
        return Quantization((_modelopt_scheme(fields),))
    layers = {short_name(name): _modelopt_scheme(each) for name, each in fields["quantized_layers"].items()}
    if not layers:
        raise ValueError("`quantized_layers` is empty")
    converted_from_fp8 = fields.get("quant_method") == "fp8"  # the other modules are then as they were
    return Quantization((_fp8(fields.get("weight_block_size")),) if converted_from_fp8 else (), layers)


def _modelopt_scheme(fields: Fields) -> Scheme:
    algorithm = _word(fields, "quant_algo").upper()
    if algorithm not in MODELOPT_SCHEMES:
        raise unserved(algorithm)
    scheme = MODELOPT_SCHEMES[algorithm]
    if scheme.block_rows > 1:
        side = _group_size(fields.get("group_size")) or scheme.block_rows
        return _fp8([side, side])
    if scheme.kind != "nvfp4":
        return scheme
    groups = [group.get("weights") or {} for group in (fields.get("config_groups") or {}).values()]
    stated = filter(None, (_group_size(each.get("group_size")) for each in (fields, *groups)))
    return scheme._replace(group=next(stated, scheme.group))


def _qweight(method: str, fields: Fields) -> Quantization:
    """GPTQ and AWQ. `dynamic` changes fields for the modules that match a pattern, or excludes them with "-:"."""
    _refuse_options(method, fields)
    if not str(fields.get("pack_dtype") or "int32").endswith("int32"):
        raise unserved(f"{method} packed in {fields['pack_dtype']}")
    scheme = _gptq if method == "gptq" else _awq
    dynamic = [
        (re.compile(pattern.removeprefix("+:")), scheme(fields | changes))
        for pattern, changes in (fields.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    ]
    return Quantization((scheme(fields),), by_pattern=tuple(dynamic))


def _refuse_options(method: str, fields: Fields) -> None:
    for option in UNSERVED_OPTIONS:
        if fields.get(option):
            raise unserved(f"{method} with {option}")


def _gptq(fields: Fields) -> Scheme:
    layout = _word(fields, "checkpoint_format", "format", default="gptq")
    bits = _whole(fields, "bits")
    if layout not in ("gptq", "gptq_v2") or bits not in (4, 8):
        raise unserved(f"{bits}-bit gptq" if bits not in (4, 8) else f"gptq in the format {layout}")
    return Scheme(
        kind="gptq",
        bits=bits,
        group=_group_size(fields["group_size"]),
        symmetric=_flag(fields, "sym", default=False),  # unless it says so, the zero points are kept
        reordered=_flag(fields, "desc_act", default=False),
        zero_offset=int(layout == "gptq"),
    )


def _awq(fields: Fields) -> Scheme:
    """AutoAWQ's own file has older names."""
    layout = _word(fields, "version", "checkpoint_format", "format", default="gemm")
    bits = _whole(fields, "w_bit" if "w_bit" in fields else "bits")
    if layout != "gemm" or bits != 4:
        raise unserved(f"{bits}-bit awq" if bits != 4 else f"awq in the format {layout}")
    group = _group_size(fields["q_group_size" if "q_group_size" in fields else "group_size"])
    return Scheme("awq", bits=4, group=group, symmetric=False)


def _auto_round(fields: Fields) -> Quantization:
    """`extra_config` changes fields for a module, or for those whose names hold a pattern. 16 bits exclude them."""
    _refuse_options("auto-round", fields)
    by_name = {}
    by_pattern = []
    for target, changes in (fields.get("extra_config") or {}).items():
        own = fields | {name: value for name, value in changes.items() if value is not None}
        if _whole(own, "bits") >= 16:
            continue
        if MODULE_IN_A_LAYER.fullmatch(target):  # there may be one for each expert, too many to try as patterns
            by_name[short_name(target)] = _auto_round_scheme(own)
        else:
            by_pattern.append((re.compile(f".*(?:{target})"), _auto_round_scheme(own)))
    return Quantization((_auto_round_scheme(fields),), by_name, tuple(by_pattern))


def _auto_round_scheme(fields: Fields) -> Scheme:
    """It has no layout of its own: integers are packed as GPTQ's or AWQ's, and floats as compressed-tensors'."""
    packing = _word(fields, "packing_format")
    number = _word(fields, "data_type", default="int")
    bits = _whole(fields, "bits")
    if number == "int" and packing in AUTO_ROUND_LAYOUTS:
        layout = AUTO_ROUND_LAYOUTS[packing]
        return _awq(fields | {"version": layout}) if layout == "gemm" else _gptq(fields | {"checkpoint_format": layout})
    if packing == "auto_round:llm_compressor" and (number, bits) in AUTO_ROUND_FLOATS:
        return Scheme(AUTO_ROUND_FLOATS[number, bits], bits, _group_size(fields["group_size"]))
    raise unserved(f"auto-round {number}{bits} packed as {packing}")


def _compressed_tensors(fields: Fields) -> Quantization | None:
    """A target is a module's name, a pattern after "re:", or a class. Groups without `weights` concern activations."""
    if fields.get("transform_config"):  # rotations that the activations would need too
        raise unserved("compressed-tensors with transforms")
    if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unserved("compressed-tensors with sparsity")
    by_class = []
    by_name = {}
    by_pattern = {}
    for group in (fields.get("config_groups") or {}).values():
        if not group.get("weights"):
            continue
        scheme = _compressed_scheme(group["weights"])
        targets = group.get("targets") or ["Linear"]
        for target in map(str.strip, [targets] if isinstance(targets, str) else targets):
            if target.startswith("re:"):
                by_pattern[target.removeprefix("re:")] = scheme
            elif target[:1].isupper():
                by_class.append(scheme)
            else:
                by_name[short_name(target)] = scheme
    patterns = tuple((re.compile(pattern), by_pattern[pattern]) for pattern in sorted(by_pattern))  # its own order
    quantization = Quantization(tuple(by_class), by_name, patterns)
    return quantization if quantization.schemes else None


def _compressed_scheme(weights: Fields) -> Scheme:
    number = _word(weights, "type", default="int")
    bits = _whole(weights, "num_bits")
    group = _group_size(weights.get("group_size"))
    strategy = _word(weights, "strategy", default="group" if group else "channel")
    symmetric = _flag(weights, "symmetric", default=True)
    if strategy in ("group", "tensor_group") and not group:
        raise KeyError("group_size")
    match number, bits, strategy:
        case "int", 4 | 8, "tensor" | "channel" | "group":
            reordered = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
            return Scheme("int", bits, group, symmetric=symmetric, reordered=reordered)
        case "float", 8, "tensor" | "channel" | "block" if symmetric:
            return _fp8(weights.get("block_structure"))
        case "float", 8, "group" if symmetric:
            has_exponents = str(weights.get("scale_dtype")).endswith("uint8")
            return Scheme("mxfp8" if has_exponents else "fp8", bits, group)
        case "float", 4, "group" | "tensor_group" if symmetric:
            return Scheme("mxfp4" if strategy == "group" else "nvfp4", bits, group)
    raise unserved(f"compressed-tensors {'' if symmetric else 'asymmetric '}{number}{bits} per {strategy}")


def _word(fields: Fields, *names: str, default: str | None = None) -> str:
    """The first of these fields that is set, in lower case."""
    value = next((fields[name] for name in names if fields.get(name) is not None), default)
    if not isinstance(value, str):
        raise ValueError(f"`{names[0]}` is {value!r}, which is no name")
    return value.strip().lower()


def _whole(fields: Fields, name: str) -> int:
    if type(fields[name]) is not int:
        raise ValueError(f"`{name}` is {fields[name]!r}, which is no whole number")
    return fields[name]


def _flag(fields: Fields, name: str, default: bool) -> bool:
    value = default if fields.get(name) is None else fields[name]
    if value not in (True, False):
        raise ValueError(f"`{name}` is {value!r}, and neither true nor false")
    return bool(value)


def _group_size(size: Any) -> int | None:
    """-1 means a whole row."""
    if size in (None, -1):
        return None
    if type(size) is not int or size < 1:
        raise ValueError(f"the group size {size!r} is neither a positive integer nor -1")
    return size
