"""Quantised weights on the CUDA backend: on a GPU if there is one, else interpreted."""

from itertools import product

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from shards.backends.cuda.weights import Linear
from shards.checkpoint.formats import QuantizedWeight
from shards.model.spec import LinearSpec
from tests import gpu, hops, oracle, packers, whole_models
from tests.cases import sample
from tests.checkpoints import shortened, write_checkpoint

PROMPTS = [oracle.prompt(19)]  # for the larger tiles; the next token takes the smaller
DISTINCT = ["modelopt mixed", "fp4 beside fp8", "compressed mxfp8", "w4a16 beside w8a16", "gptq dynamic"]


@pytest.fixture(autouse=True)
def kernels():
    with gpu.kernels():
        yield


@pytest.mark.parametrize("name", sample(packers.CASES, [], with_cuda=DISTINCT))
def test_a_format_equals_transformers(tmp_path, name):
    folder, plain = packers.write_case(tmp_path, name)
    head, tail = hops.load(folder, (0, 0), backend="transformers"), gpu.load(folder, (1, 1))
    assert not tail.runner.backend.fallbacks
    hops.assert_like_transformers(plain, [(head, (0, 0)), (tail, (1, 1))], PROMPTS, count=2)


@pytest.mark.parametrize(
    ("name", "dtype"),
    sample(
        product([*DISTINCT, "compressed mxfp4", "gptq groups of 48"], ["bfloat16", "float16"]),
        always=[("modelopt mixed", "bfloat16"), ("gptq dynamic", "bfloat16")],
    ),
)
def test_a_linear_layer_in_half_precision(tmp_path, name, dtype):
    if name == "fp4 beside fp8" and dtype == "float16":
        pytest.skip("DeepSeek V4 does not run in float16")
    folder, plain = packers.write_case(tmp_path, name)
    model = hops.load(folder, (1, 1), backend="transformers", device=gpu.DEVICE, dtype=dtype, cache_gib=0.1).model
    leaf = "o_b_proj" if name == "fp4 beside fp8" else "o_proj"
    weight = getattr(model.layers[1].self_attn, leaf).weight
    assert isinstance(weight, QuantizedWeight)
    values = oracle.text_tensors(str(plain))[f"model.layers.1.self_attn.{leaf}.weight"]
    for tokens in (3, 70):
        x = torch.randn(tokens, values.shape[1], generator=torch.Generator().manual_seed(0)).to(weight.dtype)
        found = Linear(LinearSpec(weight))(x.to(gpu.DEVICE)).float().cpu()
        expected = x.float() @ values.T
        assert (found - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("format", sample(["int8", "int4"], [], with_cuda=["int8", "int4"]))
def test_the_setting_gives_a_gpu_the_weights_of_a_cpu_so_that_one_route_has_both(tmp_path, format):
    sizes = dict(hidden_size=128, moe_intermediate_size=128)
    folder = write_checkpoint(tmp_path, *shortened("qwen3_moe", **sizes))
    on_cpu, on_gpu = hops.load(folder, quantization=format), gpu.load(folder, (1, 1), quantization=format)
    assert not on_gpu.runner.backend.fallbacks
    assert on_gpu.info.model_identity == on_cpu.info.model_identity
    assert on_gpu.info.digests.items() <= on_cpu.info.digests.items()

    model = oracle.load(str(folder))
    for name, each in on_cpu.model.module.named_modules():
        if isinstance(each, QuantizedWeight):
            model.get_parameter(name).data = each.dequantize(slice(None))
    truth = oracle.greedy(folder, PROMPTS[0], 2)
    (run,) = hops.generate([(on_cpu, (0, 0)), (on_gpu, (1, 1))], PROMPTS, 2, forced=truth.experts)
    assert run.output_tokens == truth.tokens
    np.testing.assert_allclose(run.logprobs, truth.chosen(), atol=5e-3)  # the CPU rounds tokens to 16 bits


@pytest.mark.parametrize("name", sample(packers.CASES, [], with_cuda=["modelopt mixed", "w4a16 act-order"]))
def test_experts_in_host_memory_equal_transformers(tmp_path, name):
    pytest.importorskip("numba")
    folder, plain = packers.write_case(tmp_path, name)
    if oracle.greedy(plain, PROMPTS[0], 2).experts is None:
        pytest.skip("it has no experts")
    shard = gpu.load(folder, experts="cpu")
    assert not shard.runner.backend.fallbacks
    hops.assert_like_transformers(plain, [(shard, (0, 1))], PROMPTS, count=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", whole_models.DTYPES)
@pytest.mark.parametrize("name", packers.CASES)
def test_a_whole_model_with_and_without_graphs(tmp_path, monkeypatch, name, dtype):
    folder, plain = packers.write_case(tmp_path, name)
    whole_models.assert_like_transformers(gpu.load(folder, dtype=dtype), plain, monkeypatch)
