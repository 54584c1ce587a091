"""`kv_cache_dtype: int8` on the CUDA backend: on a GPU if there is one, else interpreted."""

import numpy as np
import pytest

pytest.importorskip("triton")

from shards.backends import selfcheck
from tests import gpu, hops, oracle, poison, rounded_cache
from tests.cases import sample
from tests.checkpoints import shortened, write_checkpoint
from tests.rounded_cache import INT8

CHANGED = pytest.mark.kernels("cuda")


@pytest.fixture(autouse=True)
def kernels():
    with gpu.kernels():
        yield


@pytest.mark.parametrize(
    ("family", "on_gpu"),
    sample([("gpt_oss", 0), ("gpt_oss", 1), ("qwen3_moe", 0)], [], [("gpt_oss", 0), ("gpt_oss", 1)]),
)
def test_a_route_over_a_gpu_and_a_cpu_equals_transformers_with_rounded_keys_and_values(tmp_path, family, on_gpu):
    folder = write_checkpoint(tmp_path, *shortened(family))
    route = [
        ((gpu if layer == on_gpu else hops).load(folder, (layer, layer), **INT8), (layer, layer)) for layer in (0, 1)
    ]
    assert not route[on_gpu][0].runner.backend.fallbacks
    rounded_cache.assert_like_transformers(folder, route, [oracle.prompt(35)], count=5, chunk=20)


@pytest.mark.parametrize("dtype", sample(["bfloat16", "float16"], ["bfloat16"]))
def test_it_passes_the_start_up_check_in_half_precision_with_heads_that_fill_no_tile(tmp_path, dtype):
    folder = write_checkpoint(
        tmp_path, *shortened("qwen3_moe", head_dim=24, num_attention_heads=6, num_key_value_heads=3)
    )
    shard = gpu.load(folder, (0, 0), dtype=dtype, **INT8)
    selfcheck.check(shard.runner.backend, shard.reference)


@CHANGED
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other_request(tmp_path):
    folder = write_checkpoint(tmp_path, *shortened("qwen3_moe"))
    poison.assert_contained(folder, gpu.load(folder, **INT8), np.nan, 0.2)
