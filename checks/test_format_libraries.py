"""Checkpoints that ModelOpt, GPTQModel, AutoGPTQ and AutoAWQ pack, against transformers on what those unpack.

The tools are heavy and pin other versions of our dependencies. docs/quantization.md says how to put them on the path.
"""

import importlib
import importlib.util
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests import hops, packers
from tests.packers import AWQ, GPTQ, NVFP4
from tests.test_families import PROMPTS

pytestmark = pytest.mark.exhaustive


def part_of(name):
    """Imports a module without running the `__init__` of its top package, which needs an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = importlib.util.find_spec(package)
        if spec is None:
            pytest.skip(f"{package} is not installed")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def linear_of(codes, scales, zeros, groups):
    """A layer whose weights lie on the grid, as they do when a tool packs them."""
    linear = nn.Linear(codes.shape[1], len(codes), bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
    return linear


def modelopt_nvfp4(module, weight):
    tensor, scale, second = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor.quantize(weight, 16)
    values = tensor.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
    return dict(weight=tensor._quantized_data, weight_scale=scale, weight_scale_2=second), values


def modelopt_mxfp4(module, weight):
    tensor, scale = pytest.importorskip("modelopt.torch.quantization.qtensor").MXFP4QTensor.quantize(weight, 32)
    values = tensor.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})
    return dict(weight=tensor._quantized_data, weight_scale=scale.view(len(weight), -1)), values


def modelopt_mxfp8(module, weight):
    tensor, scale = pytest.importorskip("modelopt.torch.quantization.qtensor").MXFP8QTensor.quantize(weight)
    return dict(weight=tensor._quantized_data, weight_scale=scale), tensor.dequantize(torch.float32, scale=scale)


def gptqmodel(module, weight, bits=4, sym=False, desc_act=False, v2=False):
    """Every third row is positive, so that asymmetric zero points of 0 occur."""
    weight = torch.where(torch.arange(len(weight))[:, None] % 3 == 0, weight.abs() / 4, weight)
    codes, scales, zeros, groups = packers.rounded(module, weight, bits, 32, sym, desc_act)
    rows, columns = weight.shape
    layer = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        bits, 32, sym, desc_act, columns, rows
    )
    layer.pack_original(linear_of(codes, scales, zeros, groups), scales.float(), zeros.float(), groups.int())
    layer.scales = layer.scales.float()
    values = pytest.importorskip("gptqmodel.nn_modules.qlinear").PackableQuantLinear.dequantize_weight(layer).T
    if not v2:
        config = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        pytest.importorskip("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module(layer, config)
    return dict(qweight=layer.qweight, qzeros=layer.qzeros, scales=layer.scales.half(), g_idx=layer.g_idx), values


def autogptq(module, weight):
    """It has no unpacking but its forward pass."""
    codes, scales, zeros, groups = packers.rounded(module, weight, 4, 32, sym=True, desc_act=True)
    rows, columns = weight.shape
    layer = part_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, 32, columns, rows, bias=False)
    layer.pack(linear_of(codes, scales, zeros, groups), scales.float(), zeros.float(), groups.int())
    stored = {name: tensor.half() if name == "scales" else tensor for name, tensor in layer.state_dict().items()}
    return stored, layer.float()(torch.eye(columns)).T


def autoawq(module, weight):
    codes, scales, zeros, groups = packers.rounded(module, weight, 4, 32, sym=False, desc_act=False)
    layer = part_of("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        linear_of(codes, scales, zeros, groups), 4, 32, scales=scales.T.float(), zeros=zeros.T.float()
    )
    values = part_of("awq.utils.packing_utils").dequantize_gemm(
        layer.qweight, layer.qzeros, layer.scales.float(), 4, 32
    )
    return layer.state_dict(), values.T


# The tool's packer, its config, and the packer that stands in for it in tests/.
TOOLS = {
    "modelopt nvfp4": (modelopt_nvfp4, NVFP4, packers.modelopt_nvfp4),
    "modelopt mxfp4": (modelopt_mxfp4, dict(NVFP4, quant_algo="W4A8_MXFP4_FP8"), None),
    "modelopt mxfp8": (modelopt_mxfp8, dict(NVFP4, quant_algo="MXFP8"), None),
    "gptqmodel": (partial(gptqmodel, sym=True), GPTQ, packers.gptq),
    "gptqmodel act-order": (partial(gptqmodel, desc_act=True), dict(GPTQ, sym=False, desc_act=True), None),
    "gptqmodel v2": (partial(gptqmodel, v2=True), dict(GPTQ, sym=False, checkpoint_format="gptq_v2"), None),
    "gptqmodel int8": (partial(gptqmodel, bits=8), dict(GPTQ, sym=False, bits=8), None),
    "autogptq": (autogptq, dict(GPTQ, desc_act=True), partial(packers.gptq, desc_act=True)),
    "autoawq": (autoawq, AWQ, packers.awq),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_what_a_tool_packs_is_served_as_it_unpacks_it(tmp_path, tool):
    packer, scheme, stand_in = TOOLS[tool]
    folder, plain = packers.write(tmp_path, "qwen3_moe", packers.by_pattern({"layers": packer}), scheme)
    shard = hops.load(folder)
    assert not shard.runner.backend.fallbacks
    hops.assert_like_transformers(plain, [(shard, (0, 1))], PROMPTS[:2], count=3)
    if stand_in:
        weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
        theirs, ours = (
            {name: (tensor.dtype, tensor.shape) for name, tensor in each("x", weight)[0].items() if "input" not in name}
            for each in (packer, stand_in)
        )
        assert ours == theirs
