"""Experts in host memory beside the CUDA backend, against transformers: on a GPU if there is one, else interpreted."""

from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from shards.backends import reference, selfcheck
from shards.backends.cuda import graphs, host_experts, moe_gemm, recording
from shards.checkpoint.formats import QuantizedWeight
from shards.protocol.messages import Weights
from tests import gpu, hops, oracle, poison, quantised
from tests.cases import MODELS, assert_fallbacks, sample
from tests.checkpoints import shortened, write_checkpoint

PROMPTS = [oracle.prompt(length) for length in (5, 2, 14)]  # three, so that every step is padded
REPLAYED = graphs.CAPTURE_AT_RUN + 2  # tokens
CHANGED = pytest.mark.kernels("cuda")
# Shared experts, dense layers, biases, experts between projections, beside a dense MLP and by token id, and fallbacks.
DISTINCT = ["qwen3_5_moe", "deepseek_v3", "nemotron_h_latent", "gemma4", "deepseek_v4", "ernie4_5_moe", "phimoe"]
needs_numba = pytest.mark.skipif(not find_spec("numba"), reason="the CPU's kernels need Numba")


@pytest.fixture(autouse=True)
def kernels():
    with gpu.kernels():
        yield


def short(folder, family, **changes):
    return write_checkpoint(folder, *shortened(family, **changes))


def pieces_of(shard):
    return [len(entry.graph.pieces) for entry in shard.runner.backend.graphs.entries.values() if entry.graph]


@needs_numba
@pytest.mark.parametrize("family", sample(MODELS, [], with_cuda=DISTINCT))
def test_every_family_equals_transformers(tmp_path, monkeypatch, family):
    folder = short(tmp_path, family)
    if oracle.greedy(folder, PROMPTS[0], REPLAYED).experts is None:
        pytest.skip("it has no experts")
    shard = gpu.load(folder, experts="cpu")
    assert_fallbacks(shard.runner.backend, family)
    if not shard.runner.backend.fallbacks:
        gpu.enable_graphs(shard, monkeypatch)
    monkeypatch.setattr(moe_gemm, "grouped_gemm", mock.Mock(side_effect=AssertionError("experts ran on the GPU")))
    hops.assert_like_transformers(folder, [(shard, (0, 1))], PROMPTS, REPLAYED)
    assert shard.runner.backend.fallbacks or pieces_of(shard) == [len(shard.model.host_layers) + 1]


@needs_numba
def test_one_layer_on_the_host_replays_from_graphs_also_after_an_update(tmp_path, monkeypatch):
    """The CPU's kernels hold copies of gpt-oss's biases."""
    config, tensors = shortened("gpt_oss")
    flipped = {key: tensor.flip(0) if ".experts." in key else tensor for key, tensor in tensors.items()}
    old, new = write_checkpoint(tmp_path / "old", config, tensors), write_checkpoint(tmp_path / "new", config, flipped)
    shard = gpu.load(old, experts=1)
    gpu.enable_graphs(shard, monkeypatch)
    devices = [layer.mlp.experts.down_proj.device.type for layer in shard.model.layers.values()]
    assert devices == ["cpu", gpu.DEVICE]
    prompts = [[7], [8], [9]]  # so that every step has one shape
    hops.assert_like_transformers(old, [(shard, (0, 1))], prompts, count=graphs.CAPTURE_AT_RUN)
    shard.load_weights(Weights(1, "new", str(new)))
    hops.assert_like_transformers(new, [(shard, (0, 1))], prompts, count=1)
    assert pieces_of(shard) == [2]


@needs_numba
@CHANGED
def test_decode_replays_the_graphs_of_the_start(tmp_path, monkeypatch, caplog):
    folder = short(tmp_path, "mixtral")
    shard = gpu.load(folder, experts="cpu", max_num_seqs=1)
    gpu.enable_graphs(shard, monkeypatch)
    monkeypatch.setattr(recording, "DRAFTING_TOKENS", 1)
    shard.warm_up(context=16)
    assert "failed" not in caplog.text
    hops.assert_like_transformers(folder, [(shard, (0, 1))], [[7]], count=2)
    (entry,) = shard.runner.backend.graphs.entries.values()
    assert entry.is_permanent and entry.runs == 2 and pieces_of(shard) == [3]


@CHANGED
def test_graphs_and_copies_are_right_with_transformers_experts_as_the_hosts_kernel(tmp_path, monkeypatch):
    """It needs no Numba. The prompts' step is larger than the pinned buffers."""
    folder = short(tmp_path, "qwen3_moe")
    shard = hops.load(folder, backend="transformers", device=gpu.DEVICE, cache_gib=0.1, experts="cpu")
    forwards = iter([experts.forward for _, experts in shard.model.experts()])
    monkeypatch.setattr(host_experts, "cpu_kernel", lambda spec, threads: next(forwards))
    monkeypatch.setattr(host_experts, "MAX_GRAPH_TOKENS", 16)
    shard.runner.backend = gpu.CudaBackend(shard.reference)
    gpu.enable_graphs(shard, monkeypatch)
    with mock.patch.object(shard.runner, "_progress", wraps=shard.runner._progress) as progress:
        hops.assert_like_transformers(folder, [(shard, (0, 1))], PROMPTS, REPLAYED)
        progress.reset_mock()
        hops.generate([(shard, (0, 1))], [[7], [8], [9]], count=1)
    assert pieces_of(shard) == [3]
    assert progress.call_count == 3  # as the replay began, and after each layer's experts


@needs_numba
@pytest.mark.parametrize("name", sample(quantised.NAMES, [], with_cuda=["deepseek_v3-fp8", "gpt_oss-mxfp4"]))
def test_fp8_and_mxfp4_equal_transformers(checkpoint, name):
    head, tail = (
        hops.load(checkpoint(name), (0, 6), backend="transformers"),
        gpu.load(checkpoint(name), (7, 7), experts=1),
    )
    assert_fallbacks(tail.runner.backend, name.split("-")[0])
    route = [(head, (0, 6)), (tail, (7, 7))]
    hops.assert_like_transformers(checkpoint(name + quantised.PLAIN), route, PROMPTS[:1], count=2)


@needs_numba
@CHANGED
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_weights_quantised_at_load_equal_transformers_on_what_they_stand_for(tmp_path, format):
    folder = short(tmp_path, "qwen3_moe", hidden_size=128, moe_intermediate_size=128)
    shard, on_cpu = gpu.load(folder, quantization=format, experts=1), hops.load(folder, quantization=format)
    assert not shard.runner.backend.fallbacks
    assert shard.info.digests == on_cpu.info.digests
    model = oracle.load(str(folder))
    for name, each in on_cpu.model.module.named_modules():
        if isinstance(each, QuantizedWeight):
            model.get_parameter(name).data = each.dequantize(slice(None))
    truth = oracle.greedy(folder, PROMPTS[2], 2)
    (run,) = hops.generate([(shard, (0, 1))], PROMPTS[2:], 2, forced=truth.experts)
    assert run.output_tokens == truth.tokens
    np.testing.assert_allclose(run.logprobs, truth.chosen(), atol=5e-3)  # the CPU rounds tokens to 16 bits


@needs_numba
@CHANGED
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.01)])
def test_half_precision_stays_near_transformers(tmp_path, dtype, tolerance):
    folder = short(tmp_path, "qwen2_moe")
    truth = oracle.greedy(folder, PROMPTS[2], 1)
    shard = gpu.load(folder, dtype=dtype, experts="cpu")
    (run,) = hops.generate([(shard, (0, 1))], PROMPTS[2:], 1, forced=truth.experts)
    assert run.logprobs[0] == pytest.approx(truth.logprobs[-1, run.output_tokens[0]], abs=tolerance)


@needs_numba
@CHANGED
def test_a_row_that_is_not_finite_reaches_no_other_request(tmp_path):
    folder = short(tmp_path, "deepseek_v3")
    poison.assert_contained(folder, gpu.load(folder, experts="cpu"), torch.nan)


@needs_numba
@CHANGED
def test_experts_without_a_cpu_kernel_run_transformers_code_on_the_host(tmp_path):
    folder = short(tmp_path, "qwen3_moe", moe_intermediate_size=24)
    shard = gpu.load(folder, experts="cpu")
    (fallback,) = shard.runner.backend.fallbacks
    assert "a width of 24 is not a multiple of 16" in fallback
    with mock.patch.object(reference, "on_host", wraps=reference.on_host) as on_host:
        hops.assert_like_transformers(folder, [(shard, (0, 1))], PROMPTS[:1], count=1)
    assert on_host.call_count == len(shard.model.host_layers)


@needs_numba
@CHANGED
def test_the_start_up_check_covers_the_layers_on_the_host(tmp_path):
    """Both layers are of one kind otherwise, of which it would check only the last."""
    shard = gpu.load(short(tmp_path, "mixtral"), experts=1, max_step_tokens=16)
    backend = shard.runner.backend
    selfcheck.check(backend, shard.reference, tokens=9)
    backend.host.layers[0].kernel = lambda x, ids, weights: x
    with pytest.raises(ArithmeticError, match="layer 0 differs"):
        selfcheck.check(backend, shard.reference)


@needs_numba
@pytest.mark.skipif(gpu.DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_a_shard_on_a_gpu_passes_its_check_and_reports_its_experts(checkpoint, backend):
    folder = checkpoint("deepseek_v3")
    shard = hops.load(folder, device="cuda", backend=backend, cache_gib=0.1, experts=3)
    assert len(shard.info.host_expert_layers) == 3
    assert shard.info.host_weight_bytes == sum(each.nbytes for each in shard.model.tensors().values() if each.is_cpu)
    hops.assert_like_transformers(folder, [(shard, (0, 7))], PROMPTS)
