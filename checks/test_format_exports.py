"""Whole checkpoints as llm-compressor, ModelOpt, GPTQModel and AutoRound export them, with their own names and configs.

LAPSTRAKE_EXPORT_PYTHON names a Python that has the tools: see docs/quantization.md.
"""

import os

import numpy as np
import pytest

from checks.programs import ROOT, missing, run
from shards.protocol.errors import SetupError
from tests import hops, oracle
from tests.checkpoints import FAMILIES, shortened, write_checkpoint

pytestmark = pytest.mark.exhaustive

# The tools need whole groups of 128, and several of them show how a grid of scales lies.
SIZES = dict(hidden_size=256, intermediate_size=384, moe_intermediate_size=384)
SIZES_IF_PRESENT = dict(shared_expert_intermediate_size=128, q_lora_rank=128, kv_lora_rank=128)
SIZES_IF_PRESENT |= dict(head_dim=32, v_head_dim=32, linear_value_head_dim=32)
# The tool, its recipe, the family, and what the shard reports.
EXPORTS = [
    ("llm_compressor", "W4A16", "granitemoe", "w4a16"),
    ("llm_compressor", "W4A16_ASYM", "deepseek_v3", "w4a16"),
    ("llm_compressor", "W8A8", "minimax_m2", "w8a16"),
    ("llm_compressor", "mixed", "mixtral", "w4a16+w8a16"),
    ("llm_compressor", "NVFP4", "qwen3_5_moe", "nvfp4"),
    ("llm_compressor", "MXFP4", "qwen3_vl_moe", "mxfp4"),
    ("llm_compressor", "MXFP8", "glm4_moe", "mxfp8"),
    ("llm_compressor", "FP8_BLOCK", "qwen3_next", "fp8"),
    ("modelopt", "NVFP4_DEFAULT", "deepseek_v3", "nvfp4"),
    ("modelopt", "W4A8_NVFP4_FP8", "granitemoe", "nvfp4"),
    ("modelopt", "MXFP4_MLP_WEIGHT_ONLY", "qwen3_moe", "mxfp4"),
    ("modelopt", "MXFP8_DEFAULT", "mixtral", "mxfp8"),
    ("modelopt", "FP8_DEFAULT", "qwen3_5_moe", "fp8"),
    ("modelopt", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "qwen3_moe", "fp8"),
    ("modelopt", "INT8_WEIGHT_ONLY", "qwen3_moe", "w8a16"),
    ("gptqmodel", "default", "mixtral", "gptq-int4"),
    ("gptqmodel", "act-order", "qwen3_moe", "gptq-int4"),
    ("gptqmodel", "dynamic", "qwen3_moe", "gptq-int4+gptq-int8"),
    ("auto_round", "W4A16", "qwen3_5_moe", "gptq-int4"),
    ("auto_round", "mixed", "mixtral", "gptq-int4+gptq-int8"),
    ("auto_round", "mixed auto_gptq", "deepseek_v3", "gptq-int4+gptq-int8"),
    ("auto_round", "W4A16 auto_awq", "qwen3_moe", "awq-int4"),
    ("auto_round", "asymmetric", "qwen3_moe", "awq-int4"),
    ("auto_round", "asymmetric auto_round:gptqmodel", "qwen3_moe", "gptq-int4"),
    ("auto_round", "asymmetric auto_round:auto_gptq", "qwen3_moe", "gptq-int4"),
    ("auto_round", "MXFP4", "qwen3_moe", "mxfp4"),
    ("auto_round", "MXFP8", "qwen3_moe", "mxfp8"),
    ("auto_round", "NVFP4", "qwen3_moe", "nvfp4"),
]


def export(folder, tool, recipe, family):
    """The folders of the unquantised checkpoint and of the export, and the tool's `truth.npz`."""
    python = os.environ.get("LAPSTRAKE_EXPORT_PYTHON") or missing("LAPSTRAKE_EXPORT_PYTHON is not set")
    sizes = SIZES | {name: size for name, size in SIZES_IF_PRESENT.items() if name in FAMILIES[family]}
    source = write_checkpoint(folder / "source", *shortened(family, **sizes))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GPTQMODEL_CPU_WORKERS": "2", "PYTHONPATH": ""}
    run(python, "-P", ROOT / "checks/exports.py", source, folder / "export", tool, recipe, env=environment, cwd=folder)
    (config,) = (folder / "export").rglob("config.json")  # AutoRound adds a folder
    return source, config.parent, np.load(folder / "export/truth.npz")


@pytest.mark.parametrize(("tool", "recipe", "family", "format"), EXPORTS)
def test_an_export_is_served_as_its_tool_computes_it(tmp_path, tool, recipe, family, format):
    """The tools compute in bfloat16, whose KL here is about 0.0001. Four bits cost 0.01 to 0.08."""
    source, exported, truth = export(tmp_path, tool, recipe, family)
    shard = hops.load(exported)
    assert (shard.info.quantization, shard.info.fallbacks) == (format, ())
    prompt = truth["prompt"].tolist()
    if "logprobs" in truth:
        expected, limit = truth["logprobs"], 0.0005
    else:  # test_format_libraries.py has these formats' values; here a misplaced tensor would show
        expected, limit = oracle.forward(oracle.load(str(source)), prompt)[0], 0.005 if format == "mxfp8" else 0.1
    assert np.median(oracle.divergences(expected, hops.distributions(shard, prompt))) < limit


@pytest.mark.parametrize(
    ("tool", "recipe"), [("llm_compressor", "W4A16"), ("modelopt", "NVFP4_DEFAULT"), ("auto_round", "W4A16")]
)
def test_gpt_oss_in_another_layout_is_refused_by_name(tmp_path, tool, recipe):
    _, exported, _ = export(tmp_path, tool, recipe, "gpt_oss")
    with pytest.raises(SetupError, match="experts are not served for gpt_oss"):
        hops.load(exported)
