"""Qwen4's n-gram table, which stays in the checkpoint's files."""

import json
import shutil

import pytest
import torch

from lapstrake.cli import main
from shards.checkpoint.index import INDEX
from shards.protocol.errors import SetupError
from tests import hops, oracle
from tests.checkpoints import shortened, write_checkpoint

TABLE = "model.language_model.layers.0.ple.ple_embedding.ngram_embedding"
EOS = 258


def assert_like(folder, shard):
    """An n-gram does not reach across an end of sequence, also where that ends a chunk."""
    prompt = [*oracle.prompt(6), EOS, *oracle.prompt(3), EOS, 5]
    hops.assert_like_transformers(folder, [(shard, (0, 1))], [prompt], count=2, chunk=7)


def test_an_fp8_table_is_scaled_and_is_no_part_of_the_weights(tmp_path):
    config, tensors = shortened("qwen4_moe")
    codes = {key: (tensor * 32).to(torch.float8_e4m3fn) for key, tensor in tensors.items() if TABLE in key}
    twin = write_checkpoint(
        tmp_path / "twin", config, tensors | {key: each.float() / 32 for key, each in codes.items()}
    )
    scale = {f"{TABLE}.weight_scale": torch.tensor([1 / 32], dtype=torch.bfloat16)}
    shard = hops.load(write_checkpoint(tmp_path / "fp8", config, tensors | codes | scale), backend="transformers")
    assert_like(twin, shard)
    assert shard.info.weight_bytes == sum(each.nbytes for each in oracle.text_tensors(str(twin)).values())


@pytest.mark.parametrize(
    ("shard", "tensor", "message"),
    [
        (3, None, "no tensor for shard 3 of .*ngram_embedding.weight"),
        (11, None, "has 473 rows, but config.json implies 512"),
        (3, torch.ones(43, 8).bfloat16(), r"shard_3.weight has shape \[43, 8\]"),
        (3, torch.ones(43, 16).to(torch.float8_e4m3fn), "shard_3.weight is torch.float8_e4m3fn without a scale"),
    ],
)
def test_a_wrong_shard_is_named(tmp_path, shard, tensor, message):
    config, tensors = shortened("qwen4_moe")
    tensors[f"{TABLE}.shard_{shard}.weight"] = tensor
    with pytest.raises(SetupError, match=message):
        hops.load(write_checkpoint(tmp_path, config, {key: each for key, each in tensors.items() if each is not None}))


def test_a_file_may_be_replaced_but_not_overwritten(tmp_path):
    folder = write_checkpoint(tmp_path / "kept", *shortened("qwen4_moe"))
    served = shutil.copytree(folder, tmp_path / "served")
    name = json.loads((folder / INDEX).read_text())["weight_map"][f"{TABLE}.shard_0.weight"]
    shard = hops.load(served, backend="transformers")
    with (served / name).open("r+b") as file:
        shutil.rmtree(served)
        assert_like(folder, shard)
        file.truncate(8)  # reading the mapping would now kill the process
    with pytest.raises(OSError, match="holds a mapped table, and was overwritten"):
        assert_like(folder, shard)


def test_plan_and_check_count_a_huge_table_as_disk_and_not_as_memory(tmp_path, capsys):
    config, tensors = shortened("qwen4_moe")
    config["text_config"]["ngram_vocab_size_base"] = 2**28  # four heads of 16 columns: 32 GiB
    folder = write_checkpoint(tmp_path / "model", config, tensors)
    output = str(tmp_path / "serve.yaml")
    assert main(["plan", str(folder), "--device", "cpu:4GiB", "--context", "256", "--output", output]) == 0
    assert "Layer 0 maps a table of 32" in capsys.readouterr().out
    assert main(["check", output, "--remote"]) == 0
    assert "0.00 GiB of weights, and a table of 32.00 GiB that stays on disk" in capsys.readouterr().out
