"""Two-layer checkpoints in the published 4-bit and 8-bit formats, each with a float32 twin for transformers.

A packer takes a module's name and weight. It gives the stored tensors by their last name, and the values that they
stand for, or None to leave the module as it is. compressed-tensors packs its own formats. The other tools are too
heavy for every run, so their layouts are spelled out here, and checks/test_format_libraries.py uses the tools.
"""

import re
import zlib
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests import checkpoints, quantised
from tests.checkpoints import shortened, write_checkpoint

# Rows of one step of the int16 kernels, and of one and a half.
SIZES = dict(hidden_size=128, intermediate_size=192, moe_intermediate_size=192)
UNQUANTISED = re.compile(r"embed|visual|vision|router|gate$|in_proj_[ab]$|hc_|indexer|compressor|^mtp|layers\.8\.")
STACKED_IN_TRANSFORMERS = ("gemma4", "qwen3_vl_moe")  # which has no rule for their experts one by one


def write(folder, family, packer, scheme, change=lambda tensors: tensors, **changes):
    """The folders of the checkpoint and of its twin."""
    config, stored, plain = build(family, packer, change, **changes)
    return (
        write_checkpoint(folder / "packed", dict(config, quantization_config=scheme), stored),
        write_checkpoint(folder / "plain", config, plain),
    )


def build(family, packer, change=lambda tensors: tensors, **changes):
    sizes = dict(SIZES, shared_expert_intermediate_size=64) if family.startswith(("qwen2", "qwen3_5")) else SIZES
    make = partial(checkpoints.build, num_hidden_layers=2) if "hybrid_override_pattern" in changes else shortened
    config, tensors = make(family, per_expert=True, **sizes | changes)
    stored = {}
    plain = change(tensors)
    for key, tensor in plain.items():
        module = key.removesuffix(".weight")
        is_linear = tensor.ndim == 2 and module != key and not UNQUANTISED.search(module)
        packed = packer(module, tensor) if is_linear else None
        if packed:
            stored |= {f"{module}.{name}": each.contiguous() for name, each in packed[0].items()}
            plain[key] = packed[1].float().contiguous()
        else:
            stored[key] = tensor
    return config, stored, _stacked(plain) if family in STACKED_IN_TRANSFORMERS else plain


def _stacked(tensors):
    stacked = {key: tensor for key, tensor in tensors.items() if ".experts." not in key}
    for stem in {key.split(".experts.")[0] + ".experts" for key in tensors if ".experts." in key}:
        gate, up, down = (
            torch.stack([tensors[f"{stem}.{expert}.{part}_proj.weight"] for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        stacked |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return stacked


def by_pattern(packers):
    """The packer of the first pattern that a module's name holds."""

    def pack(module, weight):
        packer = next((packer for pattern, packer in packers.items() if re.search(pattern, module)), None)
        return packer and packer(module, weight)

    return pack


def shuffled(module, groups):
    """Each module gets an order of its own, although real tools give one order to those that read one input."""
    return groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(zlib.crc32(module.encode())))]


# compressed-tensors


def preset(name, *targets):
    return preset_name_to_scheme(name, list(targets or ["Linear"]))


def integers(bits, *targets, **options):
    weights = QuantizationArgs(num_bits=bits, type="int", **options)
    return QuantizationScheme(targets=list(targets or ["Linear"]), weights=weights)


def compressed_config(*schemes):
    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    return QuantizationConfig(config_groups=groups, quantization_status="compressed").model_dump(mode="json")


def compressed(format, scheme, scale_dtype=torch.bfloat16):
    """The library's own `decompress` rounds to bfloat16, so it is given the scales in float32."""
    args = scheme.weights
    compressor = BaseCompressor.get_value_from_registry(format)

    def pack(module, weight):
        state = dict(weight=weight.to(scale_dtype))
        groups = state["weight"].unflatten(1, (-1, args.group_size or weight.shape[1]))
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min().float(), weight.max().float())
        global_scale = state.get("weight_global_scale")
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale)
        stored = compressor.compress(dict(state, weight_scale=scale, weight_zero_point=zero_point), scheme)
        if args.type == "int":
            exact = dict(stored, weight_scale=stored["weight_scale"].float())
            return stored, compressor.decompress(exact, scheme)["weight"]
        if args.num_bits == 4:
            codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, dtype=torch.float32)
        else:
            codes = stored["weight"].float()
        return stored, dequantize(codes, scale.float(), args=args, global_scale=global_scale, dtype=torch.float32)

    return pack


def compressed_act_order(module, weight):
    """As its releases with `weight_g_idx` stored it: the columns stay in place, and belong to scattered groups."""
    groups = shuffled(module, torch.arange(weight.shape[1]) // 32)
    order = groups.argsort()
    stored, values = compressed("pack-quantized", W4A16)(module, weight[:, order])
    codes = unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, order.argsort()]
    return dict(stored, weight_packed=pack_to_int32(codes, 4), weight_g_idx=groups.int()), values[:, order.argsort()]


# GPTQ and AWQ


def rounded(module, weight, bits, group, sym, desc_act):
    """Codes [out, in], float16 scales and zero points [out, groups], and each column's group."""
    columns = weight.shape[1]
    groups = torch.arange(columns) // (columns if group == -1 else group)
    groups = shuffled(module, groups) if desc_act else groups
    members = [weight.float()[:, groups == each] for each in range(groups.max() + 1)]
    low = torch.stack([each.amin(1) for each in members], 1).clamp(max=0)
    high = torch.stack([each.amax(1) for each in members], 1).clamp(min=0)
    top = 2**bits - 1
    scales = ((2 * torch.maximum(-low, high) if sym else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round()
    codes = (weight.float() / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes.long(), scales, zeros.long(), groups


def _words(codes, bits, places=None):
    """Along the last axis. Code i of a word lies at bit `bits * places[i]`."""
    shifts = bits * torch.tensor(places or range(32 // bits))
    return (codes.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def gptq(module, weight, bits=4, group=32, sym=True, desc_act=False, v2=False):
    codes, scales, zeros, groups = rounded(module, weight, bits, group, sym, desc_act)
    stored = dict(
        qweight=_words(codes, bits).T,
        qzeros=_words(zeros.T - (0 if v2 else 1), bits),
        scales=scales.T,
        g_idx=groups.int(),
    )
    return stored, (codes - zeros[:, groups]) * scales[:, groups].float()


def autogptq(module, weight, **options):
    """It saves a bias of zeros for the layers that have none."""
    stored, values = gptq(module, weight, **options)
    has_bias = module.endswith(("q_proj", "k_proj", "v_proj"))  # in qwen2_moe
    return stored if has_bias else dict(stored, bias=torch.zeros(len(weight)).half()), values


def awq(module, weight, group=32):
    codes, scales, zeros, groups = rounded(module, weight, 4, group, sym=False, desc_act=False)
    places = [0, 4, 1, 5, 2, 6, 3, 7]
    stored = dict(qweight=_words(codes.T, 4, places), qzeros=_words(zeros.T, 4, places), scales=scales.T)
    return stored, (codes - zeros[:, groups]) * scales[:, groups].float()


# ModelOpt, DeepSeek V4 and MiniMax have compressed-tensors' codes under other names.

COMPRESSED_NVFP4 = compressed("nvfp4-pack-quantized", preset("NVFP4A16"))
COMPRESSED_MXFP4 = compressed("mxfp4-pack-quantized", preset("MXFP4A16"))
COMPRESSED_MXFP8 = compressed("mxfp8-quantized", preset("MXFP8A16"))


def modelopt_nvfp4(module, weight):
    stored, values = COMPRESSED_NVFP4(module, weight)
    scales = dict(weight_scale=stored["weight_scale"], weight_scale_2=1 / stored["weight_global_scale"][0])
    return dict(scales, weight=stored["weight_packed"], input_scale=torch.tensor(0.01)), values


def modelopt_mxfp4(module, weight):
    stored, values = COMPRESSED_MXFP4(module, weight)
    return dict(weight=stored["weight_packed"], weight_scale=stored["weight_scale"]), values


def modelopt_block_fp8(module, weight):
    codes, scales, values = quantised.fp8_tiles(weight.float(), 128, 128, lambda scale: scale)
    return dict(weight=codes, weight_scale=scales[:, None, :, None] if scales.numel() > 1 else scales[0, 0]), values


def modelopt_int8(module, weight):
    stored, values = compressed("int-quantized", W8A16, torch.float32)(module, weight)
    return dict(weight=stored["weight"], weight_scale=stored["weight_scale"][:, 0]), values


def by_transformers(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def deepseek_fp4(module, weight):
    stored, _ = COMPRESSED_MXFP4(module, weight)
    codes = stored["weight_packed"].view(torch.int8)
    scales = stored["weight_scale"].view(torch.float8_e8m0fnu)
    return dict(weight=codes, scale=scales), by_transformers(codes, scales)


def minimax_mxfp8(module, weight):
    stored, _ = COMPRESSED_MXFP8(module, weight)
    codes, scales = stored["weight"], stored["weight_scale"]
    return dict(weight=codes, weight_scale_inv=scales), by_transformers(codes, scales)


def fp8(packer):
    """One of tests/quantised.py."""

    def pack(module, weight):
        stored, values = packer("x.weight", weight.float())
        return {key.removeprefix("x."): tensor for key, tensor in stored.items()}, values

    return pack


def modelopt_mixed(algorithms):
    layers = {name: dict(quant_algo=algorithm) for name, algorithm in algorithms.items()}
    return dict(quant_method="modelopt", quant_algo="MIXED_PRECISION", quantized_layers=layers)


def case_of(family, label, format, scheme, **options):
    return family, label, compressed(format, scheme, **options), compressed_config(scheme)


W4A16 = integers(4, strategy="group", group_size=32)
W4A16_EXPERTS = integers(4, r"re:.*\.experts\.", strategy="group", group_size=64, symmetric=False)
W8A16 = integers(8, strategy="channel")
ACT_ORDER = compressed_config(W4A16)
ACT_ORDER["config_groups"]["group_0"]["weights"]["actorder"] = "group"
GPTQ = dict(quant_method="gptq", bits=4, group_size=32, sym=True, desc_act=False)
AWQ = dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="gemm")
NVFP4 = dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["lm_head"])
AUTO_ROUND = dict(quant_method="auto-round", packing_format="auto_round:auto_gptq", bits=4, group_size=32, sym=True)
EXTRA_CONFIG = {
    r".*model\.layers\.0\.mlp\.gate.*": dict(bits=16, data_type="float"),
    "model.layers.1.mlp.experts.3.down_proj": dict(group_size=16),
    "down_proj": dict(group_size=64),
    "lm_head": dict(bits=8, data_type="int", act_bits=16, sym=None),
}
DEEPSEEK_FP8 = dict(quantised.BY_BLOCK, scale_fmt="ue8m0")
WEIGHTS_ONLY = {f"model.layers.{layer}.mlp.experts": "W4A16_MXFP4" for layer in (0, 1)}
WEIGHTS_ONLY |= {f"model.layers.{layer}.self_attn": "FP8_PB_WO" for layer in (0, 1)} | {"lm_head": "W8A16"}
DYNAMIC = {
    r"-:.*layers\.0\.self_attn": {},
    r"+:.*\.v_proj": dict(bits=8, group_size=-1),
    r".*experts\.[37]\.w[12]": dict(group_size=16, sym=False, desc_act=True),
}
# By name: the family, what shards report, the packer, `quantization_config`, and other fields of config.json.
CASES = {
    "modelopt nvfp4": ("gemma4", "nvfp4", modelopt_nvfp4, NVFP4),
    "modelopt mixed": (  # as nvidia/Qwen3.6-35B-A3B-NVFP4
        "qwen3_5_moe",
        "fp8+nvfp4",
        by_pattern({"attn": fp8(quantised.tensor_fp8), "": modelopt_nvfp4}),
        modelopt_mixed({"model.language_model.layers.0.linear_attn.out_proj": "FP8", "lm_head": "W4A16_NVFP4"}),
    ),
    "modelopt ungated": ("nemotron_h", "nvfp4", modelopt_nvfp4, NVFP4, dict(hybrid_override_pattern="*E")),
    "modelopt weights only": (
        "qwen3_moe",
        "fp8+mxfp4+w8a16",
        by_pattern({"experts": modelopt_mxfp4, "attn": modelopt_block_fp8, "lm_head": modelopt_int8}),
        modelopt_mixed(WEIGHTS_ONLY),
        dict(head_dim=48),
    ),
    "nvfp4 beside fp8": (
        "deepseek_v4",
        "fp8+nvfp4",
        by_pattern({r"\.experts": modelopt_nvfp4, "layers": fp8(quantised.block_fp8_beside)}),
        modelopt_mixed({"layers.0.ffn.experts": "NVFP4", "layers.1.ffn.experts": "NVFP4"}) | DEEPSEEK_FP8,
        dict(expert_dtype="fp4"),
    ),
    "fp4 beside fp8": (
        "deepseek_v4",
        "fp8+mxfp4",
        by_pattern({r"\.experts": deepseek_fp4, "layers": fp8(quantised.block_fp8_beside)}),
        DEEPSEEK_FP8,
        dict(expert_dtype="fp4"),
    ),
    "minimax mxfp8": (
        "minimax_m3_vl",
        "mxfp8",
        minimax_mxfp8,
        dict(quant_method="mxfp8", weight_block_size=[1, 32]),
        dict(shared_intermediate_size=64),
    ),
    "compressed nvfp4": case_of("glm4_moe", "nvfp4", "nvfp4-pack-quantized", preset("NVFP4A16")),
    "compressed mxfp4": case_of("qwen3_vl_moe", "mxfp4", "mxfp4-pack-quantized", preset("MXFP4A16")),
    "compressed mxfp8": case_of("mixtral", "mxfp8", "mxfp8-quantized", preset("MXFP8A16")),
    "kimi w4a16": (
        "kimi_k25",
        "w4a16",
        by_pattern({r"\.experts": compressed("pack-quantized", W4A16)}),
        compressed_config(W4A16),
    ),
    "w4a16 beside w8a16": (
        "qwen3_moe",
        "w4a16+w8a16",
        by_pattern(
            {"experts": compressed("pack-quantized", W4A16_EXPERTS), "": compressed("pack-quantized", W8A16)},
        ),
        compressed_config(W8A16, W4A16_EXPERTS),
    ),
    "w4a16 act-order": ("mixtral", "w4a16", compressed_act_order, ACT_ORDER),
    "w8a8": case_of("llama", "w8a16", "int-quantized", preset("W8A8"), scale_dtype=torch.float32),
    "gptq": ("qwen2_moe", "gptq-int4", by_pattern({"layers": autogptq}), GPTQ),
    "gptq act-order": (
        "qwen3_5_moe",
        "gptq-int4",
        partial(gptq, sym=False, desc_act=True),
        dict(GPTQ, sym=False, desc_act=True),
    ),
    "gptq v2 int8": (  # the last group of a row of 192 is short
        "deepseek_v3",
        "gptq-int8",
        partial(gptq, bits=8, group=128, sym=False, v2=True),
        dict(GPTQ, bits=8, group_size=128, sym=False, checkpoint_format="gptq_v2"),
    ),
    "gptq dynamic": (
        "mixtral",
        "gptq-int4+gptq-int8",
        by_pattern(
            {
                r"layers\.0\.self_attn": None,
                "v_proj": partial(gptq, bits=8, group=-1),
                r"experts\.[37]\.w[12]": partial(gptq, group=16, sym=False, desc_act=True),
                "": gptq,
            }
        ),
        dict(GPTQ, dynamic=DYNAMIC),
    ),
    "gptq groups of 48": ("qwen3_moe", "gptq-int4", partial(gptq, group=48), dict(GPTQ, group_size=48)),
    "awq": ("qwen3_moe", "awq-int4", awq, AWQ),
    "auto-round": (
        "qwen3_moe",
        "gptq-int4+gptq-int8",
        by_pattern(
            {
                r"1\.mlp\.experts\.3\.down": partial(gptq, group=16),
                "down_proj": partial(gptq, group=64),
                "lm_head": partial(gptq, bits=8),
                "": gptq,
            }
        ),
        dict(AUTO_ROUND, extra_config=EXTRA_CONFIG),
    ),
}


def write_case(folder, name, change=lambda tensors: tensors):
    family, _, packer, scheme, *changes = CASES[name]
    return write(folder, family, packer, scheme, change, **dict(*changes))
