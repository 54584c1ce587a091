"""Filling a range: every parameter exactly once, within its memory, and again from another checkpoint."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights, cdiv
from shards.runtime import shard as shard_module
from tests import hops, oracle, quantised
from tests.cases import MODELS, sample
from tests.checkpoints import build, shortened, write_checkpoint
from tests.test_families import BACKENDS, PROMPTS

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ATTENTION = "model.layers.2.self_attn"
EXPERTS = "model.layers.2.mlp.experts"


def assert_whole(folder, shard):
    hops.assert_like_transformers(folder, [(shard, (0, 7))], PROMPTS[:1], 3)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{ATTENTION}.q_norm.weight", None, f"no tensor for {ATTENTION}.q_norm.weight"),
        (HEAD, None, f"no tensor for {HEAD}"),
        (f"{EXPERTS}.5.up_proj.weight", None, f"expert 5 of {EXPERTS}.gate_up_proj"),
        (f"{EXPERTS}.down_proj", torch.ones(8, 64, 48), rf"Both {EXPERTS}.0.down_proj.weight and .* would fill"),
        (f"{EXPERTS}.8.up_proj.weight", torch.ones(48, 64), f"{EXPERTS}.8.up_proj.weight is beyond"),
        (f"{EXPERTS}.1.up_proj.weight", torch.ones(64, 48), rf"{EXPERTS}.1.up_proj.weight has shape \[64, 48\]"),
        (f"{ATTENTION}.q_norm.weight", torch.ones(1), r"q_norm.weight has shape \[1\], but .* \[32\]"),
        (f"{ATTENTION}.q_norm.weight", torch.ones(32).int(), "q_norm.weight is torch.int32"),
        (f"{ATTENTION}.q_proj.bias", torch.ones(128), f"{ATTENTION}.q_proj.bias has no place"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, key, tensor, message):
    config, tensors = build("qwen3_moe", num_hidden_layers=3)
    tensors = {name: value for name, value in (tensors | {key: tensor}).items() if value is not None}
    with pytest.raises(SetupError, match=message):
        hops.load(write_checkpoint(tmp_path, config, tensors))


def test_only_the_ends_hold_embeddings_and_a_tied_head_is_held_once(checkpoint):
    folder = checkpoint("granitemoe")
    tensors = build("granitemoe")[1]
    first, middle, last, whole = (hops.load(folder, layers) for layers in ((0, 1), (2, 3), (6, 7), None))
    layers = 4 * sum(tensor.numel() for key, tensor in tensors.items() if ".layers.2." in key or ".layers.3." in key)
    embedding = 4 * tensors[EMBEDDING].numel()
    norm = 4 * 64
    assert [shard.info.weight_bytes - layers for shard in (first, middle, last)] == [embedding, 0, embedding + norm]
    assert whole.info.weight_bytes == 4 * layers + embedding + norm
    assert whole.model.module.lm_head.weight.data_ptr() == whole.model.module.model.embed_tokens.weight.data_ptr()


@pytest.mark.parametrize("kept", [[HEAD], [HEAD, EMBEDDING]])
def test_tied_weights_may_be_saved_under_either_name_or_both(checkpoint, tmp_path, kept):
    config, tensors = build("qwen3")
    embedding = tensors.pop(EMBEDDING)
    write_checkpoint(tmp_path, config, tensors | {key: embedding.clone() for key in kept})
    route = [(hops.load(tmp_path, span), span) for span in ((0, 3), (4, 7))]
    hops.assert_like_transformers(checkpoint("qwen3"), route, PROMPTS[:1], 3)
    assert_whole(checkpoint("qwen3"), hops.load(tmp_path))


@pytest.mark.parametrize("family", sample(MODELS, ["deepseek_v4", "kimi_k25", "qwen4_moe"]))
def test_what_save_pretrained_writes_gives_the_same_weights(checkpoint, tmp_path, family):
    """As it restores the published names, and under transformers' own."""
    expected = hops.load(checkpoint(family), backend="transformers")
    for original in (True, False):
        folder = tmp_path / str(original)
        oracle.load(str(checkpoint(family))).save_pretrained(folder, save_original_format=original)
        found = hops.load(folder, backend="transformers")
        assert found.info.digests == expected.info.digests
        torch.testing.assert_close(found.model.tensors(), expected.model.tensors(), rtol=0, atol=0)
    assert_whole(checkpoint(family), found)


@pytest.mark.parametrize(
    ("family", "key", "tensor", "message"),
    [
        ("kimi_linear", "model.layers.0.self_attn.k_conv1d.weight", None, "lacks a tensor that joins .*q_conv1d"),
        ("deepseek_v4", "layers.0.ffn.gate.tid2eid", torch.full((264, 2), 8), "tid2eid names an expert beyond"),
        ("deepseek_v4", "layers.0.ffn.gate.tid2eid", torch.ones(264, 2), "tid2eid is torch.float32, but must hold"),
    ],
)
def test_a_wrong_part_or_table_of_experts_is_named(tmp_path, family, key, tensor, message):
    config, tensors = shortened(family)
    assert key in tensors
    tensors = {name: value for name, value in (tensors | {key: tensor}).items() if value is not None}
    with pytest.raises(SetupError, match=message):
        hops.load(write_checkpoint(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("gemma4_small", "model.language_model.layers.{}.self_attn.k_proj.weight"),
        ("glm_moe_dsa", "model.layers.{}.self_attn.indexer.wk.weight"),
    ],
)
def test_a_layer_that_shares_a_module_may_come_with_an_unused_one_of_its_own(checkpoint, tmp_path, family, key):
    config, tensors = build(family)
    assert key.format(6) not in tensors
    write_checkpoint(tmp_path, config, tensors | {key.format(6): tensors[key.format(4)].clone()})
    assert_whole(checkpoint(family), hops.load(tmp_path, backend="transformers"))


def test_a_range_past_the_last_layer_is_refused(checkpoint):
    with pytest.raises(SetupError, match="end it at 7"):
        hops.load(checkpoint("llama"), (4, 8))


def test_too_little_memory_is_told_before_a_weight_file_is_opened(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(SetupError, match="a smaller `cache_gib`"):
        hops.load(folder, cache_gib=1e6)
    monkeypatch.setattr(shard_module, "free_bytes", lambda *_: 1 << 20)
    with pytest.raises(SetupError, match=r"GiB is free: give it fewer layers"):
        hops.load(folder)


MEASURE = """
import re, sys
from shards.protocol.messages import Span
from shards.protocol.options import ShardOptions
from shards.runtime.shard import Shard

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

Shard(ShardOptions(sys.argv[1], max_model_len=64))  # imports and kernels are the fixed base
base = status("VmRSS")
shard = Shard(ShardOptions(sys.argv[2], Span(1, 6), max_model_len=64, max_num_seqs=1))
print(shard.info.weight_bytes, status("VmRSS") - base, status("VmHWM") - base)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_never_holds_a_second_copy(checkpoint, tmp_path):
    config, tensors = build("granitemoe")
    sizes = {"input_linear": (8, 2 * 16384, 64), "output_linear": (8, 64, 16384)}
    for key, tensor in tensors.items():
        if size := sizes.get(key.split(".")[-2]):
            tensors[key] = (tensor / 16).repeat(*map(cdiv, size, tensor.shape))
            tensors[key] = tensors[key][:, : size[1], : size[2]].contiguous()
    write_checkpoint(tmp_path, dict(config, intermediate_size=16384), tensors)
    command = [sys.executable, "-c", MEASURE, checkpoint("granitemoe"), tmp_path]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout
    shutil.rmtree(tmp_path)
    weights, resident, peak = map(int, output.split()[-3:])
    assert weights > 280 << 20
    assert 0.9 * weights < resident < 1.2 * weights and peak < 1.3 * weights


def trained(tensors):
    """Changes every tensor, so that anything a backend derived from the old ones shows."""
    generator = torch.Generator().manual_seed(1)
    return {
        key: (tensor * (1 + 0.2 * torch.randn(tensor.shape, generator=generator))).to(tensor.dtype)
        if tensor.is_floating_point()
        else tensor.roll(1, 0)
        for key, tensor in tensors.items()
    }


UPDATED = ["granitemoe", "qwen3_5_moe", "deepseek_v3-fp8", "gpt_oss-mxfp4"]  # tests/test_tuned_mixers.py has Qwen4


@pytest.mark.parametrize("name", sample([*MODELS, *quantised.NAMES], UPDATED))
def test_updated_weights_equal_transformers_and_outlive_their_folder(checkpoint, tmp_path, name):
    if name in quantised.NAMES:
        plain = name + quantised.PLAIN
        update = quantised.build(name, trained)
        twin = quantised.build(plain, trained)
    else:
        plain = name
        config, tensors = build(name)
        update = twin = dict(config, use_cache=False), trained(tensors)
    before = checkpoint(plain)
    after = write_checkpoint(tmp_path / "twin", *twin)
    for backend in BACKENDS:
        shard = hops.load(checkpoint(name), backend=backend, load_strategy="mmap")
        folder = write_checkpoint(tmp_path / "update", *update)
        old = shard.info
        weights = Weights(1, "new", str(folder))
        shard.check_weights(weights)
        assert_whole(before, shard)
        new = shard.load_weights(weights)
        shutil.rmtree(folder)
        assert_whole(after, shard)
        assert new.weights == weights and all(new.digests[layer] != old.digests[layer] for layer in range(8))
        assert shard.load_weights(Weights(2)).digests == old.digests


def test_a_refused_update_changes_nothing(checkpoint, tmp_path):
    shard = hops.load(checkpoint("granitemoe"))
    config, tensors = build("granitemoe")
    tensors = trained(tensors)
    cases = [
        (dict(config, rope_theta=5e4), tensors, "another model, since its `rope_theta` is 50000 and not 10000"),
        (dict(config, num_hidden_layers=9), tensors, "`num_hidden_layers` is 9"),
        (*build("llama"), "`model_type` is llama"),
        (config, tensors | {"model.norm.weight": torch.ones(3)}, "model.norm.weight has shape"),
        (config, tensors | {HEAD: -tensors[EMBEDDING]}, f"{HEAD} differs from {EMBEDDING}"),
    ]
    for fields, weights, message in cases:
        with pytest.raises(SetupError, match=message):
            shard.load_weights(Weights(1, "new", str(write_checkpoint(tmp_path, fields, weights))))
    with pytest.raises(SetupError, match=r"has no config\.json"):
        shard.load_weights(Weights(1, "new", str(tmp_path / "absent")))
    assert shard.info.weights == Weights()
    assert_whole(checkpoint("granitemoe"), shard)
    shard.check_weights(
        Weights(1, "new", str(write_checkpoint(tmp_path, config, tensors | {HEAD: +tensors[EMBEDDING].clone()})))
    )


def test_an_update_must_keep_the_quantisation(checkpoint):
    shard = hops.load(checkpoint("deepseek_v3-fp8"), (1, 1))
    with pytest.raises(SetupError, match="`quantization_config` is None and not fp8 in blocks of 40x32"):
        shard.check_weights(Weights(1, "new", str(checkpoint("deepseek_v3"))))
