"""Published config files, and the tensor names of published checkpoints. Third-party data, so it lies outside."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from shards.checkpoint.config import ModelConfig, count_layers
from shards.checkpoint.families import ALIASES, FAMILIES
from shards.checkpoint.index import INDEX
from shards.checkpoint.source import Source
from shards.model.describe.layers import BLOCKS, describe_head, describe_layer
from shards.model.layer_range import LayerRange
from shards.model.spec import Undescribed
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span
from shards.protocol.options import ShardOptions
from shards.runtime.shard import plan_range

PUBLISHED = Path(__file__).parents[2] / "shared" / "data" / "published"
CONFIGS, SHAPES = (sorted(PUBLISHED.glob(f"{kind}/*.json")) for kind in ("configs", "shapes"))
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
    if "NVFP4" in config.stem and states_a_format(config):
        return "quantisation '(NVFP4|MIXED_PRECISION)' is not served"
    if "GPTQ" in config.stem:
        return "quantisation 'gptq' is not served"
    if fields.get("expert_dtype") == "fp4":
        return "quantisation 'FP4 experts' is not served"
    if config.stem == "moonshotai--Kimi-K2.5":
        return "quantisation 'compressed-tensors int4 per group' is not served"
    return None


def undescribed(model):
    """What would run transformers' code instead of the tuned kernels."""
    parts = [describe_head(model)]
    for index, layer in model.layers.items():
        spec = describe_layer(layer, index, model.config)
        parts += [spec] if isinstance(spec, Undescribed) else [block for _, block in spec.blocks]
    return {part for part in parts if isinstance(part, Undescribed)}


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_config_is_accepted_or_refused_with_its_true_cause(config, tmp_path):
    if cause := true_cause(config):
        with pytest.raises(SetupError, match=cause):
            read(config, tmp_path)
        return
    fields, found = json.loads(config.read_text()), read(config, tmp_path)
    text = fields.get("text_config", fields)
    layers = text.get("num_hidden_layers") or len(text["layers_block_type"])
    assert found.num_layers == count_layers(found.source) == layers
    assert (found.quantization is not None) == states_a_format(config)
    model = LayerRange(found, Span(0, layers - 1), found.dtype("auto"))
    assert model.weight_bytes > 0
    if found.family.plain or found.name in BLOCKS:
        assert not undescribed(model)


def keys_of(entry):
    for layer in entry["layers"] or [None]:
        for expert in range(entry["experts"] or 1):
            yield entry["name"].format(L=layer, E=expert)


@pytest.mark.parametrize("listing", SHAPES, ids=lambda path: path.stem)
def test_published_tensors_fill_a_layer_and_none_in_float32_is_rounded(listing, tmp_path):
    published = json.loads(listing.read_text())
    dtypes = {key: entry["dtype"] for entry in published["tensors"] for key in keys_of(entry)}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(dtypes, "absent.safetensors")}))
    config = read(PUBLISHED / "configs" / f"{published['config']}.json", tmp_path)
    last = config.num_layers - 1
    plan = plan_range(config, ShardOptions(str(tmp_path), Span(last, last), dtype="bfloat16"))
    held = plan.model.tensors()
    for name, sources in plan.sources.items():
        if dtypes[sources[0].key] == "F32" or re.search(r"\.(gate|router)\.", name):
            assert held[name].dtype == torch.float32, name
