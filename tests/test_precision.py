"""Half precision: what stays in float32, and every family in bfloat16 against transformers."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

from shards.checkpoint.config import ModelConfig
from shards.checkpoint.families import FAMILIES
from shards.checkpoint.source import Source
from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights
from shards.protocol.options import ShardOptions
from shards.runtime.shard import plan_range
from tests import checkpoints, hops, oracle, routers
from tests.cases import FALLBACKS, KINDS, MODELS, sample
from tests.checkpoints import shortened, with_float32_routers, write_checkpoint
from tests.oracle import divergence
from tests.test_families import BACKENDS

# One for each way in which transformers names or stores a router.
ROUTERS = ["qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoe", "minimax_m2", "hy_v3", "hunyuan_v1_moe"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Two layers, with routers of the published size and dtype: float32 biases, and MiniMax's float32 gates."""

    @cache
    def write(family):
        config, tensors = shortened(family)
        for key, tensor in with_float32_routers(tensors).items():
            if family == "minimax_m2" or key.endswith(checkpoints.ROUTER_BIASES):
                tensors[key] = tensor
        return write_checkpoint(tmp_path_factory.mktemp(family), config, tensors)

    return write


def planned(folder, **options):
    return plan_range(ModelConfig.read(Source(str(folder))), ShardOptions(str(folder), **options))


@pytest.mark.parametrize(
    ("family", "dtype"),
    sample(
        [case for case in product(FAMILIES, ["bfloat16", "float16"]) if case != ("deepseek_v4", "float16")],
        always=[*product([*ROUTERS, "qwen3_5_moe"], ["bfloat16"]), ("gpt_oss", "float16")],
    ),
)
def test_routers_are_float32_and_the_rest_is_as_transformers_loads_it(published, family, dtype):
    theirs = oracle.text_tensors(str(published(family)), getattr(torch, dtype))
    expected = {key: tensor.dtype for key, tensor in theirs.items()}
    expected |= dict.fromkeys(filter(checkpoints.is_router, expected), torch.float32)
    shard = hops.load(published(family), dtype=dtype, backend="transformers")
    assert {key: tensor.dtype for key, tensor in shard.model.module.state_dict().items()} == expected
    assert planned(published(family), dtype=dtype).model.weight_bytes == shard.info.weight_bytes


@pytest.mark.parametrize(
    ("family", "backend"),
    sample(
        product(MODELS, BACKENDS),
        always=[*product([*ROUTERS, "qwen3_5_moe", "gemma4", *FALLBACKS], ["auto"]), *product(KINDS, ["transformers"])],
    ),
)
def test_bfloat16_stays_near_transformers(published, family, backend):
    folder = published(family)
    prompt = oracle.prompt(64)
    logprobs, experts = oracle.forward(oracle.load(str(folder)), prompt)
    route = [(hops.load(folder, dtype="bfloat16", backend=backend), (0, 1))]
    (run,) = hops.generate(route, [prompt], 1, forced=experts)  # rounded activations may flip near-ties
    assert run.logprobs[0] == pytest.approx(logprobs[-1, run.output_tokens[0]], abs=0.1)
    assert run.logprobs[0] == pytest.approx(logprobs[-1].max(), abs=0.2)
    if experts is not None:
        (free,) = hops.generate(route, [prompt], 1)
        assert (np.sort(free.experts) == experts).all(-1).mean() > 0.9


@pytest.mark.parametrize("family", sample(MODELS, []))  # tests/test_tuned_mixers.py asks it of a long context
def test_bfloat16_diverges_no_more_than_in_transformers(published, family):
    folder = published(family)
    prompts = [oracle.prompt(128, seed) for seed in range(32)]
    true, theirs = (
        np.concatenate([oracle.forward(oracle.load(str(folder), dtype), prompt)[0] for prompt in prompts])
        for dtype in (torch.float32, torch.bfloat16)
    )
    for backend in BACKENDS:
        shard = hops.load(folder, dtype="bfloat16", backend=backend)
        ours = np.concatenate([hops.distributions(shard, prompt) for prompt in prompts])
        assert divergence(true, ours) < 1.25 * divergence(true, theirs)


@pytest.mark.parametrize("family", sample([name for name in MODELS if name != "deepseek_v4"], []))
def test_float16_stays_near_transformers(published, family):
    prompt = oracle.prompt(64)
    true, _ = oracle.forward(oracle.load(str(published(family))), prompt)
    for backend in BACKENDS:
        shard = hops.load(published(family), dtype="float16", backend=backend)
        assert divergence(true, hops.distributions(shard, prompt)) < 0.01


def test_a_dtype_that_a_family_cannot_run_is_refused(published):
    with pytest.raises(SetupError, match="float16 is not served for deepseek_v4: set `dtype` to bfloat16 or float32"):
        planned(published("deepseek_v4"), dtype="float16")


@pytest.mark.parametrize("family", sample(routers.ROUTED, ROUTERS))
def test_a_float32_router_chooses_the_same_experts_in_bfloat16(tmp_path, family):
    folder = routers.write_probe(tmp_path, family)
    for backend in BACKENDS:
        routers.assert_routes_like_float32(folder, hops.load(folder, dtype="bfloat16", backend=backend))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("minimax_m2", dict(dtype="bfloat16"), marks=pytest.mark.exhaustive),
        ("minimax_m2", dict(dtype="bfloat16", quantization="int4")),
        ("mixtral", dict(dtype="bfloat16", quantization="int8")),
        ("gpt_oss", dict(dtype="float16")),
    ],
)
def test_routers_keep_their_precision_through_quantization_and_updates(tmp_path, family, options, backend):
    sizes = dict(hidden_size=128, intermediate_size=128)
    first, second = (routers.write_probe(tmp_path / str(seed), family, seed, **sizes) for seed in (0, 1))
    shard = hops.load(first, backend=backend, **options)
    routers.assert_routes_like_float32(first, shard)
    shard.load_weights(Weights(1, "new", str(second)))
    routers.assert_routes_like_float32(second, shard)
