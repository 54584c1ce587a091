"""Each kind of cache and weight format in a whole model, with and without graphs. It is meant for a real GPU.

tests/test_cuda_formats.py has the formats that need their own libraries.
"""

import pytest

pytest.importorskip("triton")

from shards.checkpoint.formats import QuantizedWeight
from tests import gpu, hops, oracle, quantised, whole_models
from tests.cases import DESIGNS, KINDS, TUNED
from tests.checkpoints import shortened, write_checkpoint

pytestmark = [pytest.mark.exhaustive, pytest.mark.parametrize("dtype", whole_models.DTYPES)]
FAMILIES = [*KINDS, *(family for family in DESIGNS if family in TUNED), "lfm2_moe"]


@pytest.fixture(autouse=True)
def kernels():
    with gpu.kernels():
        yield


@pytest.fixture
def whole(checkpoint, tmp_path):
    """The interpreter has time for only two layers."""
    return checkpoint if gpu.DEVICE == "cuda" else lambda family: write_checkpoint(tmp_path, *shortened(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_kind_of_cache(whole, monkeypatch, family, dtype):
    folder = whole(family)
    whole_models.assert_like_transformers(gpu.load(folder, dtype=dtype), folder, monkeypatch)


@pytest.mark.skipif(gpu.DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("family", KINDS)
def test_a_shard_as_it_starts(whole, family, dtype):
    """With its start-up check, and the graphs that it records then."""
    folder = whole(family)
    shard = hops.load(folder, device="cuda", dtype=dtype, cache_gib=0.1)
    whole_models.compare(shard, folder)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_format_made_at_load(tmp_path, monkeypatch, format, dtype):
    config, tensors = shortened("qwen3_moe", hidden_size=128, moe_intermediate_size=128)
    folder = write_checkpoint(tmp_path, config, tensors)
    shard = gpu.load(folder, dtype=dtype, quantization=format)
    model = oracle.load(str(folder))  # which is cached, so it now stands for the folder
    for name, each in shard.model.module.named_modules():
        if isinstance(each, QuantizedWeight):
            model.get_parameter(name).data = each.dequantize(slice(None)).cpu()
    whole_models.assert_like_transformers(shard, folder, monkeypatch)


@pytest.mark.parametrize("name", [name for name in quantised.NAMES if not name.startswith("step3p7")])  # it falls back
def test_a_format_of_fp8_or_mxfp4(checkpoint, monkeypatch, name, dtype):
    shard = gpu.load(checkpoint(name), dtype=dtype)
    whole_models.assert_like_transformers(shard, checkpoint(name + quantised.PLAIN), monkeypatch)
