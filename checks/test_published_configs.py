"""Published config files, and the tensor names of published checkpoints. Third-party data, so it lies outside."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

from shards.checkpoint.config import ModelConfig, count_layers
from shards.checkpoint.draft_heads import FORMS
from shards.checkpoint.families import ALIASES, FAMILIES
from shards.checkpoint.index import INDEX
from shards.checkpoint.source import Source
from shards.checkpoint.tensors import DTYPES, Checkpoint, StoredTensor
from shards.model.describe.layers import BLOCKS, describe_head, describe_layer
from shards.model.draft_head import DraftHead
from shards.model.layer_range import LayerRange
from shards.model.spec import Undescribed
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.protocol.options import ShardOptions
from shards.runtime.shard import plan_range
from tests.cases import sample

PUBLISHED = Path(__file__).parents[2] / "shared" / "data" / "published"
CONFIGS, SHAPES = (sorted(PUBLISHED.glob(f"{kind}/*.json")) for kind in ("configs", "shapes"))
FORMATS = {  # by the first of these that a repository's name holds; any other that states a format is FP8
    "MiniMax-M3-NVFP4": "mxfp8+nvfp4",
    "Qwen3.6-27B-NVFP4": "fp8+nvfp4",
    "Qwen3.6-35B-A3B-NVFP4": "fp8+nvfp4",
    "DeepSeek-V4-Flash-NVFP4": "fp8+nvfp4",
    "NVFP4": "nvfp4",
    "deepseek-ai--DeepSeek-V4": "fp8+mxfp4",
    "GPTQ": "gptq-int4",
    "Kimi-K2.5": "w4a16",
    "gpt-oss": "mxfp4",
}
pytestmark = pytest.mark.skipif(not CONFIGS, reason=f"no published configs in {PUBLISHED}")


def read(config, folder):
    shutil.copy(config, folder / "config.json")
    if config.with_suffix(".hf_quant").exists():
        shutil.copy(config.with_suffix(".hf_quant"), folder / "hf_quant_config.json")
    return ModelConfig.read(Source(str(folder)))


def states_a_format(config):
    """Some of NVIDIA's repositories state theirs only in a file that the data lacks."""
    return '"quantization_config"' in config.read_text() or config.with_suffix(".hf_quant").exists()


def true_cause(config):
    """Why the model cannot be served, from its repository's name and its own fields. None where it can."""
    fields = json.loads(config.read_text())
    if fields["model_type"] not in (*FAMILIES, *ALIASES):
        return f"family '{fields['model_type']}' is not served, since it would need"
    return None


def undescribed(model):
    """What would run transformers' code instead of the tuned kernels."""
    parts = [describe_head(model)]
    for index, layer in model.layers.items():
        spec = describe_layer(layer, index, model.config)
        parts += [spec] if isinstance(spec, Undescribed) else [block for _, block in spec.blocks]
    return {part for part in parts if isinstance(part, Undescribed)}


def true_format(config):
    if not states_a_format(config):
        return None
    known = (format for name, format in FORMATS.items() if name in config.stem)
    return next(known, "fp8")


# One for each family and format. Building a model of sixty layers takes a second, even without weights.
DISTINCT = {(json.loads(each.read_text())["model_type"], true_format(each)): each for each in CONFIGS}


@pytest.mark.parametrize("config", sample(CONFIGS, DISTINCT.values()), ids=lambda path: path.stem)
def test_a_config_is_accepted_or_refused_with_its_true_cause(config, tmp_path):
    if cause := true_cause(config):
        with pytest.raises(SetupError, match=cause):
            read(config, tmp_path)
        return
    fields, found = json.loads(config.read_text()), read(config, tmp_path)
    text = fields.get("text_config", fields)
    layers = text.get("num_hidden_layers") or len(text["layers_block_type"])
    assert found.num_layers == count_layers(found.source) == layers
    assert (found.quantization and found.quantization.format) == true_format(config)
    model = LayerRange(found, Span(0, layers - 1), found.dtype("auto"))
    assert model.weight_bytes > 0
    if found.family.plain or found.name in BLOCKS:
        by_groups = found.name == "deepseek_v2" and text["topk_method"] == "group_limited_greedy"
        assert [part.name for part in undescribed(model)] == (["DeepseekV2Moe"] if by_groups else [])
    if found.name in FORMS:
        head = DraftHead(model)
        head.module.lm_head = model.module.lm_head
        assert not undescribed(head)


def keys_of(entry):
    for layer in entry["layers"] or [None]:
        for expert in range(entry["experts"] or 1):
            yield entry["name"].format(L=layer, E=expert)


def tensors_of(published):
    """Dtype and shape, by key. Of routed experts, only those of the last layers."""
    tensors = {}
    for entry in published["tensors"]:
        kept = dict(entry, layers=entry["layers"][-2:]) if entry["experts"] and entry["layers"] else entry
        tensors |= dict.fromkeys(keys_of(kept), (entry["dtype"], tuple(entry["shape"])))
    return tensors


def validated(config, tensors, folder, monkeypatch, **options):
    """The plan of the last layer, checked against these tensors as if they were the files' headers."""
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "absent.safetensors")}))
    header = {key: StoredTensor(folder, 0, DTYPES[dtype], shape) for key, (dtype, shape) in tensors.items()}
    monkeypatch.setattr(Checkpoint, "_header", lambda *_: header)
    model = read(PUBLISHED / "configs" / f"{config}.json", folder)
    last = model.num_layers - 1
    plan = plan_range(model, ShardOptions(str(folder), Span(last, last), dtype="bfloat16", **options))
    plan.validate()
    return plan


@pytest.mark.parametrize("listing", SHAPES, ids=lambda path: path.stem)
def test_published_tensors_fill_a_layer_and_none_in_float32_is_rounded(listing, tmp_path, monkeypatch):
    published = json.loads(listing.read_text())
    tensors = tensors_of(published)
    plan = validated(published["config"], tensors, tmp_path, monkeypatch)
    held = plan.model.tensors()
    for name, sources in plan.sources.items():
        if tensors[sources[0].key][0] == "F32" or re.search(r"\.(gate|router)\.", name):
            assert held[name].dtype == torch.float32, name


@pytest.mark.parametrize("listing", SHAPES, ids=lambda path: path.stem)
def test_published_tensors_fill_a_draft_head(listing, tmp_path, monkeypatch):
    published = json.loads(listing.read_text())
    tensors = tensors_of(published)
    if not any(key.endswith(("eh_proj.weight", "mtp.fc.weight")) for key in tensors):
        with pytest.raises(SetupError, match="`speculation: true`"):
            validated(published["config"], tensors, tmp_path, monkeypatch, draft_head=True)
        return
    plan = validated(published["config"], tensors, tmp_path, monkeypatch, draft_head=True)
    used = {key for sources in plan.draft_plan.sources.values() for source in sources for key in source.keys}
    own = {key for key in tensors if key.startswith(("mtp.", f"model.layers.{plan.model.config.num_layers}."))}
    assert used == {key for key in own if not re.search("embed_tokens|shared_head.head", key)}


def as_nvfp4(rows, columns):
    scales = {"weight_scale": ("F8_E4M3", (rows, columns // 16)), "weight_scale_2": ("F32", ())}
    return scales | {"weight": ("U8", (rows, columns // 2)), "input_scale": ("F32", ())}


def as_w4a16(rows, columns):
    scales = {"weight_scale": ("BF16", (rows, columns // 32))}
    return scales | {"weight_packed": ("I32", (rows, columns // 8)), "weight_shape": ("I32", (2,))}


@pytest.mark.parametrize(
    ("listing", "config", "prefix", "layout"),
    [
        ("MiniMax-M2.7", "nvidia--MiniMax-M2.7-NVFP4", "", as_nvfp4),
        ("DeepSeek-V3.1", "nvidia--DeepSeek-V3.1-NVFP4", "", as_nvfp4),
        ("Kimi-K2-Instruct", "moonshotai--Kimi-K2.5", "language_model.", as_w4a16),
    ],
)
def test_published_experts_take_four_and_a_half_bits(listing, config, prefix, layout, tmp_path, monkeypatch):
    """No 4-bit checkpoint is listed. So these are the tensors of its source, with the experts in its tool's layout."""
    tensors = {}
    for key, (dtype, shape) in tensors_of(json.loads((PUBLISHED / "shapes" / f"{listing}.json").read_text())).items():
        if ".experts." in key and key.endswith(".weight"):
            tensors |= {prefix + key.removesuffix("weight") + name: each for name, each in layout(*shape).items()}
        elif not key.endswith("_scale_inv"):
            tensors[prefix + key] = "BF16" if dtype == "F8_E4M3" else dtype, shape
    plan = validated(config, tensors, tmp_path, monkeypatch)
    for _, experts in plan.model.expert_matrices():
        bits = 8 * sum(buffer.nbytes for buffer in experts.weight.buffers()) / math.prod(experts.weight.shape)
        assert 4.5 <= bits < 4.53
