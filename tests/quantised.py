"""Tiny quantised checkpoints in the published layouts, each with a twin that transformers can serve as the oracle for.

The twin, `name + PLAIN`, holds in float32 what the codes and scales mean. It is worked out here, block by block,
with none of the product's code.
"""

import itertools

import torch

from tests import checkpoints

PLAIN = "-plain"
BLOCK = (40, 32)  # leaves ragged last blocks on both axes of the tiny matrices, and is not square
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
UNQUANTISED = ("embed_tokens", "lm_head", "gate.weight", "in_proj_a", "in_proj_b", "visual")
UNQUANTISED += ("embed.", "embeddings", "head.weight", "ngram", "hc_", "tid2eid", ".ape", "indexer.", "compressor.")


def fp8_tiles(weight, height, width, round_scale):
    """Codes, one scale for each tile, and the values they stand for."""
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    values = torch.empty(weight.shape)
    tops = range(0, weight.shape[0], height)
    lefts = range(0, weight.shape[1], width)
    scales = torch.empty(len(tops), len(lefts))
    for (i, top), (j, left) in itertools.product(enumerate(tops), enumerate(lefts)):
        tile = slice(top, top + height), slice(left, left + width)
        scales[i, j] = scale = round_scale(weight[tile].abs().max() / 400 * (1 + (i + j) % 3))
        codes[tile] = (weight[tile] / scale).to(codes.dtype)
        values[tile] = codes[tile].float() * scale
    return codes, scales, values


def block_fp8(key, weight):
    codes, scales, values = fp8_tiles(weight, *BLOCK, lambda scale: scale)
    return {key: codes, f"{key}_scale_inv": scales}, values


def block_fp8_exponents(key, weight):
    codes, scales, values = fp8_tiles(weight, *BLOCK, lambda scale: scale.log2().ceil().exp2())
    return {key: codes, f"{key}_scale_inv": scales.to(torch.float8_e8m0fnu)}, values


def block_fp8_beside(key, weight):
    """As DeepSeek V4 names its scales."""
    stored, values = block_fp8_exponents(key, weight)
    return {name.replace(".weight_scale_inv", ".scale"): tensor for name, tensor in stored.items()}, values


def stacked_fp8(key, weight):
    """All experts in one tensor. Blocks are square, so that the tensor may be stored either way round."""
    experts = [fp8_tiles(matrix, 32, 32, lambda scale: scale) for matrix in weight]
    codes, scales, values = map(torch.stack, zip(*experts))
    return {key: codes, f"{key}_scale_inv": scales}, values


def tensor_fp8(key, weight):
    codes, scales, values = fp8_tiles(weight, *weight.shape, lambda scale: scale)
    input_scale = key.replace(".weight", ".input_scale")
    return {key: codes, f"{key}_scale": scales.view(()), input_scale: torch.tensor(0.1)}, values


def channel_fp8(key, weight):
    scales = (weight.abs().amax(1, keepdim=True) / 400).bfloat16()
    codes = (weight / scales.float()).to(torch.float8_e4m3fn)
    return {key: codes, f"{key}_scale": scales}, codes.float() * scales.float()


def mxfp4(key, weight):
    """[experts, in, out] is stored as [experts, out, in / 32, 16] bytes."""
    groups = weight.mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    nearest = ((groups.abs() / 2**exponents)[..., None] - FP4).abs().argmin(-1)
    nibbles = nearest + 8 * (groups < 0)
    blocks = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).byte().contiguous()
    values = (groups.sign() * FP4[nearest] * 2**exponents).flatten(-2).mT.contiguous()
    return {f"{key}_blocks": blocks, f"{key}_scales": (exponents[..., 0] + 127).byte().contiguous()}, values


BY_BLOCK = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=list(BLOCK))
BY_CHANNEL = dict(
    quant_method="compressed-tensors",
    format="float-quantized",
    ignore=["lm_head"],
    config_groups={"group_0": dict(targets=["Linear"], weights=dict(type="float", num_bits=8, strategy="channel"))},
)
VARIANTS = {
    "deepseek_v3-fp8": (block_fp8, BY_BLOCK),
    "qwen3_5_moe-fp8": (block_fp8, BY_BLOCK),
    "qwen3_moe-fp8-ue8m0": (block_fp8_exponents, dict(BY_BLOCK, scale_fmt="ue8m0")),
    "glm4_moe-fp8-channel": (channel_fp8, BY_CHANNEL),
    "mixtral-fp8-tensor": (tensor_fp8, dict(quant_method="fp8", activation_scheme="static")),
    "deepseek_v4-fp8": (block_fp8_beside, dict(BY_BLOCK, scale_fmt="ue8m0")),
    "glm_moe_dsa-fp8": (block_fp8, BY_BLOCK),
    "minimax_m3_vl-fp8": (block_fp8, BY_BLOCK),
    "nemotron_h_latent-fp8-tensor": (tensor_fp8, dict(quant_method="fp8", activation_scheme="static")),
    "qwen3_vl_moe-fp8": (stacked_fp8, dict(BY_BLOCK, weight_block_size=[32, 32])),
    "step3p7-fp8": (stacked_fp8, dict(BY_BLOCK, weight_block_size=[32, 32])),
    "gpt_oss-mxfp4": (mxfp4, dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn"])),
}
NAMES = list(VARIANTS)


def build(name, change=lambda tensors: tensors):
    """config.json and the tensors of a name in NAMES, or of its twin. `change` alters the weights beforehand."""
    quantise, scheme = VARIANTS[name.removesuffix(PLAIN)]
    stacked = quantise in (mxfp4, stacked_fp8)
    config, tensors = checkpoints.build(name.split("-")[0], per_expert=not stacked)
    stored = {}
    plain = {}
    for key, tensor in change(tensors).items():
        linear = tensor.ndim == 2 and not any(part in key for part in UNQUANTISED)
        chosen = tensor.ndim == 3 if stacked else linear
        parts, plain[key] = quantise(key, tensor.float()) if chosen else ({key: tensor}, tensor)
        stored |= parts
    return (config, plain) if name.endswith(PLAIN) else (dict(config, quantization_config=scheme), stored)
