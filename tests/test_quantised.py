"""FP8 and MXFP4 checkpoints, against transformers on the values that their codes stand for."""

from itertools import product

import pytest
import torch

from shards.checkpoint.formats import QuantizedWeight
from shards.protocol.errors import SetupError
from tests import hops, oracle, quantised
from tests.cases import DESIGNS, assert_fallbacks, sample
from tests.checkpoints import build, shortened, write_checkpoint
from tests.test_families import BACKENDS, PROMPTS

FURTHER = ("glm_moe_dsa", "minimax_m3_vl", "nemotron_h", "step3p7")  # families that repeat a format
LEAN = [name for name in quantised.NAMES if not name.startswith(FURTHER)]
EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"


@pytest.mark.parametrize(
    ("name", "backend"),
    sample(
        product(quantised.NAMES, BACKENDS),
        always=[*product(LEAN, ["auto"]), *product(["deepseek_v3-fp8", "gpt_oss-mxfp4"], ["transformers"])],
    ),
)
def test_split_equals_whole_equals_transformers(checkpoint, name, backend):
    folder = checkpoint(name)
    plain = checkpoint(name + quantised.PLAIN)
    whole, head, tail = (hops.load(folder, layers, backend=backend) for layers in (None, (0, 4), (3, 7)))
    assert_fallbacks(whole.runner.backend, name.split("-")[0])
    hops.assert_like_transformers(plain, [(whole, (0, 7))], PROMPTS[:1], count=2)
    hops.assert_like_transformers(plain, [(head, (0, 3)), (tail, (4, 7))], PROMPTS[:2], count=2, chunk=16)

    mxfp4 = "mxfp4" in name
    assert (whole.info.dtype, whole.info.quantization) == ("float32", "mxfp4" if mxfp4 else "fp8")
    matrices = [linear.weight for _, linear in whole.model.expert_matrices()]
    assert matrices and all(isinstance(matrix, QuantizedWeight) for matrix in matrices)
    sizes = {key: tensor.nbytes for key, tensor in oracle.text_tensors(str(plain)).items()}
    in_experts = sum(size for key, size in sizes.items() if key.endswith("_proj"))
    bytes_each = 4 * (whole.info.weight_bytes - (sum(sizes.values()) - in_experts)) / in_experts
    assert 0.5 < bytes_each < 0.55 if mxfp4 else 1 < bytes_each < 1.15


@pytest.mark.parametrize("family", sample(DESIGNS, []))
def test_every_design_runs_in_int8(tmp_path, family):
    folder = write_checkpoint(tmp_path, *shortened(family, hidden_size=128))
    prompt = oracle.prompt(64)
    true, _ = oracle.forward(oracle.load(str(folder)), prompt)
    for backend in BACKENDS:
        shard = hops.load(folder, backend=backend, quantization="int8")
        assert any(isinstance(module, QuantizedWeight) for module in shard.model.module.modules())
        assert oracle.divergence(true, hops.distributions(shard, prompt)) < 0.02


def test_a_format_without_a_kernel_is_served_through_its_class(checkpoint, monkeypatch):
    monkeypatch.setattr("shards.backends.cpu.weights.CODE_BITS", {})
    shard = hops.load(checkpoint("mixtral-fp8-tensor"))
    (fallback,) = shard.runner.backend.fallbacks
    assert fallback.endswith("its weights are e4m3")
    hops.assert_like_transformers(checkpoint("mixtral-fp8-tensor" + quantised.PLAIN), [(shard, (0, 7))], PROMPTS[:1])


def test_transformers_decodes_our_mxfp4_fixture_as_its_twin_says():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight = torch.randn(2, 64, 48, generator=torch.Generator().manual_seed(0))
    stored, values = quantised.mxfp4("w", weight)
    assert torch.equal(convert_moe_packed_tensors(stored["w_blocks"], stored["w_scales"]).float(), values)


def test_a_label_left_on_unquantised_weights_is_not_reported(checkpoint, tmp_path):
    config, tensors = build("qwen3_moe")
    shard = hops.load(write_checkpoint(tmp_path, dict(config, quantization_config=quantised.BY_BLOCK), tensors))
    assert shard.info.quantization is None
    hops.assert_like_transformers(checkpoint("qwen3_moe"), [(shard, (0, 7))], PROMPTS[:1])


def test_damaged_quantisation_is_named(tmp_path):
    config, tensors = quantised.build("deepseek_v3-fp8")
    scale = f"{EXPERT}_scale_inv"
    unlabelled = {key: value for key, value in config.items() if key != "quantization_config"}
    other_blocks = dict(config, quantization_config=dict(quantised.BY_BLOCK, weight_block_size=[16, 16]))
    cases = [
        (config, {key: value for key, value in tensors.items() if key != scale}, f"{EXPERT} is .* without scales"),
        (config, tensors | {scale: torch.ones(1, 1)}, rf"{scale} has shape \[1, 1\].* \[2, 2\]"),
        (config, tensors | {scale: torch.ones(2, 2).int()}, f"{scale} holds torch.int32"),
        (config, tensors | {EXPERT: tensors[EXPERT].view(torch.float8_e5m2)}, f"{EXPERT} is torch.float8_e5m2"),
        (unlabelled, tensors, "does not fit the model's quantisation"),
        (other_blocks, tensors, "weight_scale_inv has shape"),
    ]
    for fields, weights, message in cases:
        with pytest.raises(SetupError, match=message):
            hops.load(write_checkpoint(tmp_path, fields, weights), (1, 1))
