"""NaN and infinity: weights that hold them are refused, and a row that holds them stays in its own request."""

from itertools import product

import pytest
import torch

from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights
from tests import hops, poison, quantised
from tests.cases import sample
from tests.checkpoints import build, shortened, write_checkpoint
from tests.test_families import BACKENDS, PROMPTS
from tests.test_files import record_reads
from tests.test_kernels import WIDE

KINDS = ["mixtral", "qwen3_5_moe", "deepseek_v3", "gpt_oss"]
LAYER = "model.layers.7"


def spoiled(tensors, key, value):
    """An int is written as the last element's byte."""
    tensor = tensors[key].clone()
    (tensor.view(torch.uint8) if isinstance(value, int) else tensor).view(-1)[-1] = value
    return tensors | {key: tensor}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granitemoe", "model.embed_tokens.weight", torch.nan),
        ("granitemoe", f"{LAYER}.block_sparse_moe.output_linear.weight", -torch.inf),
        ("deepseek_v3", f"{LAYER}.mlp.gate.e_score_correction_bias", torch.inf),
        ("deepseek_v3-fp8", f"{LAYER}.mlp.experts.7.up_proj.weight", 0x7F),
        ("deepseek_v3-fp8", f"{LAYER}.mlp.experts.7.down_proj.weight", 0xFF),
        ("deepseek_v3-fp8", f"{LAYER}.mlp.experts.7.up_proj.weight_scale_inv", torch.nan),
        ("deepseek_v3-fp8", f"{LAYER}.self_attn.o_proj.weight", 0x7F),
        ("qwen3_moe-fp8-ue8m0", f"{LAYER}.self_attn.o_proj.weight_scale_inv", 0xFF),
        ("gpt_oss-mxfp4", f"{LAYER}.mlp.experts.down_proj_scales", 0xFF),
    ],
)
def test_weights_that_are_not_finite_are_refused_by_name_and_the_old_ones_stay(checkpoint, tmp_path, name, key, value):
    config, tensors = quantised.build(name) if name in quantised.NAMES else build(name)
    tensors[f"{LAYER}.input_layernorm.weight"] *= 2
    write_checkpoint(tmp_path, config, spoiled(tensors, key, value))
    cause = f"The tensor {key} is not finite"
    with pytest.raises(SetupError, match=cause):
        hops.load(tmp_path, (7, 7), backend="transformers")
    shard = hops.load(checkpoint(name), (7, 7), backend="transformers")
    for call in (shard.check_weights, shard.load_weights):
        with pytest.raises(SetupError, match=cause):
            call(Weights(1, "new", str(tmp_path)))
    assert shard.info.weights == Weights() and shard._digests() == shard.info.digests


def test_a_weight_is_refused_where_it_overflows_the_dtype(tmp_path):
    config, tensors = shortened("llama")
    write_checkpoint(tmp_path, config, spoiled(tensors, "lm_head.weight", 1e5))
    hops.load(tmp_path, dtype="bfloat16", backend="transformers")
    with pytest.raises(SetupError, match=r"lm_head\.weight holds 9.98e\+04, which is not finite in float16"):
        hops.load(tmp_path, dtype="float16")


def test_quantization_does_not_round_a_nan_away(tmp_path):
    config, tensors = shortened("llama", **WIDE)
    write_checkpoint(tmp_path, config, spoiled(tensors, "lm_head.weight", torch.nan))
    with pytest.raises(SetupError, match=r"lm_head\.weight is not finite"):
        hops.load(tmp_path, quantization="int8")


def test_an_update_is_scanned_once_and_again_when_its_files_change(checkpoint, tmp_path, monkeypatch):
    config, tensors = build("mixtral")
    shard = hops.load(checkpoint("mixtral"))
    weights = Weights(1, "new", str(write_checkpoint(tmp_path, config, tensors)))
    reads = record_reads(monkeypatch)
    shard.check_weights(weights)
    shard.load_weights(weights)
    assert len(reads) == 2 * len(tensors)
    write_checkpoint(
        tmp_path, config, spoiled({key: -value for key, value in tensors.items()}, "lm_head.weight", torch.inf)
    )
    with pytest.raises(SetupError, match=r"lm_head\.weight is not finite"):
        shard.load_weights(weights)
    hops.assert_like_transformers(checkpoint("mixtral"), [(shard, (0, 7))], PROMPTS[:1], 2)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "value"),
    sample(product(KINDS, [torch.nan, torch.inf]), [*product(KINDS, [torch.nan]), ("deepseek_v3", torch.inf)]),
)
def test_a_row_that_is_not_finite_reaches_no_other_request(checkpoint, family, backend, value):
    poison.assert_contained(checkpoint(family), hops.load(checkpoint(family), backend=backend), value)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 0.2), ("int8", 0.3), ("int4", 1.5)])
def test_nor_does_it_in_bfloat16_or_whole_numbers(tmp_path, backend, quantization, tolerance):
    folder = write_checkpoint(tmp_path, *shortened("deepseek_v3", **WIDE))
    shard = hops.load(folder, backend=backend, dtype="bfloat16", quantization=quantization)
    poison.assert_contained(folder, shard, torch.nan, tolerance)
