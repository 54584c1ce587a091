"""`kv_cache_dtype: int8`, on the CPU and reference backends, in the prefix store and in the commands."""

import hashlib
from functools import cache
from itertools import product

import numpy as np
import pytest

from lapstrake.commands.check import check
from lapstrake.settings import Settings
from shards.protocol.errors import SetupError
from tests import checkpoints, hops, oracle, poison, rounded_cache
from tests.cases import sample
from tests.local_cluster import until
from tests.rounded_cache import INT8
from tests.test_engine import reason, simulated
from tests.test_generation import assert_true, greedy
from tests.test_prefix_store import PROMPT, Service

PROMPTS = [oracle.prompt(45), oracle.prompt(3)]
# Full attention; windows and sinks; beside a recurrent state; heads of two sizes; beside sparse attention.
FAMILIES = ["qwen3_moe", "gpt_oss", "qwen3_5_moe", "gemma4", "minimax_m3_vl", "hunyuan_v1_moe"]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Two layers, since each further one makes a tie in the rounding likelier."""
    return cache(lambda name: checkpoints.write_checkpoint(tmp_path_factory.mktemp(name), *checkpoints.shortened(name)))


@pytest.mark.parametrize(
    ("family", "backend"),
    sample(product(FAMILIES, ["auto", "transformers"]), [("gpt_oss", "auto"), ("gpt_oss", "transformers")]),
)
def test_it_equals_transformers_with_rounded_keys_and_values(short, family, backend):
    shard = hops.load(short(family), backend=backend, max_step_tokens=16, **INT8)  # so that a window's ring wraps
    rounded_cache.assert_like_transformers(short(family), [(shard, (0, 1))], PROMPTS, count=10, chunk=8)


def test_in_bfloat16_a_token_gets_the_same_bits_in_any_batch(short):
    route = [(hops.load(short("gpt_oss"), dtype="bfloat16", **INT8), (0, 1))]
    alone, batched = hops.generate(route, PROMPTS[:1], 8)[0], hops.generate(route, PROMPTS, 8, chunk=7)[0]
    assert (alone.output_tokens, alone.logprobs) == (batched.output_tokens, batched.logprobs)


@pytest.mark.parametrize(
    ("backend", "value"), sample(product(["auto", "transformers"], [np.nan, np.inf]), [("auto", np.nan)])
)
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other_request(short, backend, value):
    poison.assert_contained(short("qwen3_moe"), hops.load(short("qwen3_moe"), backend=backend, **INT8), value, 0.2)


@pytest.mark.parametrize("family", sample(FAMILIES[:3], ["gpt_oss"]))
@simulated
async def test_snapshots_and_the_store_bring_back_codes_and_scales_and_never_the_other_type(
    checkpoint, tmp_path, family
):
    async def cached_unrounded():
        async with Service(folder, tmp_path) as service:
            request = await service.run(greedy(PROMPT, 4))
        assert_true(folder, request)
        return request.cached_tokens

    folder, cached = checkpoint(family), []
    assert await cached_unrounded() == 0
    for backend in ("auto", "transformers"):
        async with Service(folder, tmp_path, backend=backend, **INT8) as service:
            for _ in range(2):
                request = await service.run(greedy(PROMPT, 10))
                found = [token.logprob for token in request.output_tokens]
                rounded_cache.assert_rounded_alike(folder, PROMPT, [token.id for token in request.output_tokens], found)
                cached.append(request.cached_tokens)
    assert cached == [0, 64, 64, 64]
    assert await cached_unrounded() == 64


@simulated
async def test_a_shard_with_another_type_of_cache_is_refused(checkpoint, tmp_path):
    ours, other = (Service(checkpoint("gpt_oss"), tmp_path, ((0, 7),), **options) for options in (INT8, {}))
    (joining,) = other.workers
    joining.heartbeat = joining.heartbeat._replace(name="other", settings_digest="theirs")
    async with ours:
        ours.workers.append(joining)
        await until(lambda: "precision is float32/None, but" in reason(ours.engine, "other"))
        (serving,) = (shard for shard in ours.engine.status.shards() if shard["state"] == "ready")
    assert serving["kv_cache_dtype"] == "int8_per_token_head"


def test_the_default_keeps_the_names_that_stores_and_running_services_know(short):
    shard = hops.load(short("gpt_oss"), backend="transformers")
    assert shard.info.model_identity["precision"] == "float32/None"
    assert {layout.kind for layout in shard.runner.cache.layouts.values()} == {"full", "window"}
    released = hashlib.sha256(b"('m', None, 'auto', None)").hexdigest()
    assert Settings(model="m").settings_digest == released != Settings(model="m", **INT8).settings_digest


def config_of(folder, **settings):
    args = {"model": str(folder), "kv_cache_dtype": "int8"} | settings
    return {"applications": [{"name": "a", "import_path": "lapstrake:build", "args": args}]}


def test_check_gives_its_size_and_a_range_may_have_nothing_to_round(checkpoint):
    shards = [{"layers": "0-2"}, {"layers": "3-7"}]  # layers 3 and 7 attend, with 2 KV heads of 32
    headline, recurrent, attending, *_ = check(config_of(checkpoint("qwen3_5_moe"), shards=shards), local=False)
    assert headline.endswith("in bfloat16, with an int8 KV cache")
    assert recurrent.endswith("; 0 KiB of cache a token")
    assert attending.endswith(f"; {2 * 2 * 2 * (32 + 4) / 1024:.3g} KiB of cache a token")


@pytest.mark.parametrize(
    ("family", "value", "cause"),
    [
        ("deepseek_v3", "int8", "would change nothing, since this model has only the caches of MLA"),
        ("qwen3_moe", "fp8_e4m3", "`kv_cache_dtype` is wrong: the 8-bit cache holds integers here"),
        ("qwen3_moe", "int4", "`kv_cache_dtype` is wrong: it should be 'auto' or 'int8_per_token_head'"),
    ],
)
def test_what_it_cannot_do_is_refused(checkpoint, family, value, cause):
    with pytest.raises(SetupError, match=cause):
        check(config_of(checkpoint(family), kv_cache_dtype=value), local=False)
