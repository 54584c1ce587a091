"""The CUDA backend as a whole, against transformers: on a GPU if there is one, else interpreted."""

import logging
from functools import cache
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from shards.backends import selfcheck
from shards.backends.cuda import attention, graphs, routing
from shards.checkpoint.encodings import Encoding
from shards.checkpoint.formats import GroupedWeight, QuantizedWeight
from shards.protocol.errors import SetupError
from shards.protocol.messages import Weights
from tests import checkpoints, gpu, hops, oracle, poison, quantised, routers
from tests.cases import MODELS, assert_fallbacks, sample

PROMPTS = [oracle.prompt(length) for length in (19, 1)]
KINDS = ["qwen3_5_moe", "deepseek_v3", "gpt_oss"]  # between them, every kernel
needs_gpu = pytest.mark.skipif(gpu.DEVICE != "cuda", reason="needs a GPU")


@pytest.fixture(autouse=True)
def kernels():
    with gpu.kernels():
        yield


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Checkpoints of two layers, one of each kind that the family has."""

    @cache
    def write(family, **changes):
        return checkpoints.write_checkpoint(tmp_path_factory.mktemp(family), *checkpoints.shortened(family, **changes))

    return write


# Other tests run the families of KINDS. These have what those lack.
CHANGED = pytest.mark.kernels("cuda")
DISTINCT = ["granitemoe", "minimax_m2", "ernie4_5_moe", "exaone_moe", "hunyuan_v1_moe", "phimoe"]


@pytest.mark.parametrize("family", sample(MODELS, ["granitemoe", "phimoe"], with_cuda=DISTINCT))
def test_every_family_equals_transformers(short, family):
    shard = gpu.load(short(family))
    assert_fallbacks(shard.runner.backend, family)
    hops.assert_like_transformers(short(family), [(shard, (0, 1))], PROMPTS, count=2, chunk=17)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("olmoe", dict(clip_qkv=0.8), marks=CHANGED),
        ("deepseek_v3", dict(rope_interleave=False, kv_lora_rank=40, n_routed_experts=12, n_group=3, topk_group=2)),
        pytest.param("kimi_k2", dict(attention_bias=True), marks=CHANGED),  # of two fused projections, one has a bias
        pytest.param(
            "qwen3_next",
            dict(head_dim=24, linear_key_head_dim=12, linear_value_head_dim=20, num_experts_per_tok=3),
            marks=CHANGED,
        ),
    ],
)
@CHANGED
def test_unusual_settings_and_widths_over_a_hand_over(short, family, changes):
    folder = short(family, **changes)
    route = [(gpu.load(folder, (0, 0)), (0, 0)), (gpu.load(folder), (1, 1))]
    assert not any(shard.runner.backend.fallbacks for shard, _ in route)
    hops.assert_like_transformers(folder, route, PROMPTS[:1], count=2)


@pytest.mark.parametrize(
    "name", sample(quantised.NAMES, ["deepseek_v3-fp8", "gpt_oss-mxfp4"], ["glm4_moe-fp8-channel"])
)
@CHANGED
def test_compressed_experts_equal_transformers_on_what_they_stand_for(checkpoint, name):
    head, tail = hops.load(checkpoint(name), (0, 6), backend="transformers"), gpu.load(checkpoint(name), (7, 7))
    assert_fallbacks(tail.runner.backend, name.split("-")[0])
    assert {isinstance(experts.matrix, QuantizedWeight) for _, experts in tail.model.expert_matrices()} == {True}
    route = [(head, (0, 6)), (tail, (7, 7))]
    hops.assert_like_transformers(checkpoint(name + quantised.PLAIN), route, PROMPTS[:1], count=2)


@pytest.mark.parametrize("family", sample(KINDS, ["qwen3_5_moe"], with_cuda=KINDS))
@CHANGED
def test_padding_touches_no_request_and_steps_of_one_shape_replay_one_graph(short, monkeypatch, family):
    shard = gpu.load(short(family))
    gpu.enable_graphs(shard, monkeypatch)
    prompts = [oracle.prompt(length) for length in (5, 2, 14)]  # the last enters a new page during the replays
    hops.assert_like_transformers(short(family), [(shard, (0, 1))], prompts, count=graphs.CAPTURE_AT_RUN + 3)
    prefill, decode = shard.runner.backend.graphs.entries.values()
    assert (len(decode.batch.x), decode.runs) == (4, graphs.CAPTURE_AT_RUN + 2)
    assert prefill.graph is None and decode.graph is not None


def test_a_graph_is_not_replayed_on_buffers_that_were_outgrown(short, monkeypatch):
    shard = gpu.load(short("llama"))
    gpu.enable_graphs(shard, monkeypatch)
    monkeypatch.setattr(graphs, "MAX_SHAPES", 3)
    route = [(shard, (0, 1))]
    hops.assert_like_transformers(short("llama"), route, [oracle.prompt(2)], count=graphs.CAPTURE_AT_RUN + 1)
    shard.runner.backend.inputs._reserve(num_tokens=64, num_integers=1 << 16)  # as a large step would
    hops.assert_like_transformers(short("llama"), route, [oracle.prompt(2)], count=graphs.CAPTURE_AT_RUN + 1)
    old_decode, _, new_decode = shard.runner.backend.graphs.entries.values()  # the first prefill was evicted
    assert old_decode.graph is not None and new_decode.graph is not None


@needs_gpu
@pytest.mark.parametrize("family", KINDS)
def test_graphs_outlast_other_spans_larger_buffers_and_eviction(checkpoint, monkeypatch, family):
    monkeypatch.setattr(graphs, "MAX_SHAPES", 3)
    shard, other = gpu.load(checkpoint(family), max_step_tokens=512), gpu.load(checkpoint(family))
    for route, lengths in [
        ([(shard, (0, 7))], [3]),
        ([(shard, (0, 4)), (other, (5, 7))], [3]),
        ([(shard, (0, 7))], [230, 100, 9]),
        ([(other, (0, 2)), (shard, (3, 7))], [200]),
        ([(shard, (0, 7))], [3]),
    ]:
        hops.assert_like_transformers(checkpoint(family), route, [oracle.prompt(n) for n in lengths], 12, chunk=40)
        assert next(reversed(shard.runner.backend.graphs.entries.values())).graph


@CHANGED
def test_a_window_wraps_around_its_ring(short):
    shard = gpu.load(short("gpt_oss"), max_step_tokens=16)
    assert shard.runner.cache.layers[0].ring * 16 < 55
    hops.assert_like_transformers(short("gpt_oss"), [(shard, (0, 1))], [[7], oracle.prompt(55)], count=1, chunk=15)


@pytest.mark.parametrize(
    ("family", "dtype"),
    sample(
        product(KINDS, ["bfloat16", "float16"]),
        [("deepseek_v3", "bfloat16"), ("gpt_oss", "float16")],
        with_cuda=[*product(KINDS, ["bfloat16"])],
    ),
)
@CHANGED
def test_half_precision_stays_near_transformers(short, family, dtype):
    truth = oracle.greedy(short(family), PROMPTS[0], 1)
    (run,) = hops.generate([(gpu.load(short(family), dtype=dtype), (0, 1))], PROMPTS[:1], 1, 18, forced=truth.experts)
    tolerance = 0.1 if dtype == "bfloat16" else 0.01
    assert run.logprobs[0] == pytest.approx(truth.logprobs[-1, run.output_tokens[0]], abs=tolerance)
    assert run.logprobs[0] == pytest.approx(truth.chosen()[0], abs=tolerance)


@pytest.mark.parametrize("family", sample(routers.ROUTED, ["minimax_m2", "gpt_oss"]))
def test_bfloat16_chooses_the_experts_that_float32_does_also_after_an_update(tmp_path, family):
    first, second = (routers.write_probe(tmp_path / str(seed), family, seed) for seed in (0, 1))
    shard = gpu.load(first, dtype="bfloat16")
    shard.load_weights(Weights(1, "new", str(second)))
    routers.assert_routes_like_float32(second, shard, tokens=8)


@pytest.mark.parametrize("family", sample(KINDS, ["deepseek_v3"], with_cuda=KINDS))
def test_a_row_that_is_not_finite_reaches_no_other_request(short, family):
    poison.assert_contained(short(family), gpu.load(short(family)), torch.nan)


@pytest.mark.parametrize("family", [pytest.param("qwen2_moe", marks=CHANGED), "deepseek_v3"])
def test_some_rows_are_forced_and_the_rest_routed(short, family):
    folder = short(family)
    forced = (oracle.greedy(folder, PROMPTS[0], 1).experts[:11] + 3) % 8
    shards = gpu.load(folder), hops.load(folder, backend="transformers")
    (found,), (expected,) = (hops.generate([(shard, (0, 1))], PROMPTS[:1], 1, forced=forced) for shard in shards)
    np.testing.assert_array_equal(found.experts[:11, 1], forced[:, 1])
    np.testing.assert_array_equal(np.sort(found.experts), np.sort(expected.experts))
    assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@CHANGED
def test_new_weights_reach_the_kernels(short, tmp_path):
    config, tensors = checkpoints.build("glm4_moe", num_hidden_layers=2)
    other = checkpoints.write_checkpoint(tmp_path, config, {key: value.flip(0) for key, value in tensors.items()})
    shard = gpu.load(short("glm4_moe"))
    shard.load_weights(Weights(1, "other", str(other)))
    hops.assert_like_transformers(other, [(shard, (0, 1))], PROMPTS[:1], count=1)


def test_blocks_without_a_kernel_fall_back_and_say_so(short, caplog):
    folder = short("qwen3_5_moe", hidden_act="gelu")
    shard = gpu.load(folder)
    assert [each.split(" run ")[0] for each in shard.runner.backend.fallbacks] == ["Layers 0", "Layers 0, 1"]
    assert "Layers 0, 1 run transformers' own" in caplog.text
    hops.assert_like_transformers(folder, [(shard, (0, 1))], PROMPTS, count=2)


def test_an_unknown_packed_format_falls_back(short):
    shard = hops.load(short("qwen3_moe"), backend="transformers")
    experts = shard.model.layers[1].mlp.experts
    packed = GroupedWeight(tuple(experts.down_proj.shape), torch.float32, Encoding("e4m3", torch.float32, 16))
    packed.name = "int3"
    del experts.down_proj
    experts.down_proj = packed
    (fallback,) = gpu.CudaBackend(shard.reference).fallbacks
    assert fallback == "Layers 1 run transformers' own Qwen3MoeSparseMoeBlock: its weights are int3"


def test_a_model_on_a_gpu_is_served_by_the_triton_kernels(short, monkeypatch):
    shard = gpu.load(short("llama"))
    with monkeypatch.context() as patch:
        patch.setattr(shard.model, "device", torch.device("cuda"))
        shard.runner.backend = selfcheck.tuned_backend(shard.reference, 1)
    with mock.patch.object(attention, "attend", wraps=attention.attend) as attend:
        hops.assert_like_transformers(short("llama"), [(shard, (0, 1))], PROMPTS[1:], count=1)
    assert attend.call_count == 2  # once for each layer


@CHANGED
def test_the_start_up_check_fits_itself_to_a_small_cache(short):
    shard = gpu.load(short("gpt_oss"), max_step_tokens=16)
    selfcheck.check(shard.runner.backend, shard.reference, selfcheck.GPU_TOKENS, selfcheck.GPU_STEPS)
    assert shard.runner.cache.layers[1].keys.flatten(1).any(1).nonzero().flatten().tolist() == [0, 1, 2]
    assert max(entry.runs for entry in shard.runner.backend.graphs.entries.values()) > graphs.CAPTURE_AT_RUN


@CHANGED
def test_the_start_up_check_notices_wrong_experts_with_right_weights(short, monkeypatch):
    def misroute(logits, ids, rule, route=routing.route):
        ids.copy_((-logits).topk(ids.shape[1]).indices)
        return route(logits, ids, rule)

    monkeypatch.setattr(routing, "route", misroute)
    shard = gpu.load(short("qwen3_moe"))
    with pytest.raises(ArithmeticError, match="of the reference's experts"):
        selfcheck.check_routing(shard.runner.backend, shard.reference)


@pytest.mark.parametrize("fault", [lambda q, *_: q, lambda *_: 1 / 0], ids=["differs", "raises"])
def test_a_faulty_kernel_falls_back_loudly(short, monkeypatch, caplog, fault):
    shard = gpu.load(short("llama"))
    monkeypatch.setattr(selfcheck, "tuned_backend", lambda *_: shard.runner.backend)
    assert selfcheck.choose_backend(shard.reference, "auto", 1).name == "cuda"
    monkeypatch.setattr(attention, "attend", fault)
    with caplog.at_level(logging.ERROR):
        assert selfcheck.choose_backend(shard.reference, "auto", 1) is shard.reference
    assert "FAILED THEIR CHECK" in caplog.text


def test_a_kernel_that_breaks_the_device_stops_the_shard(short, monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    reference = hops.load(short("llama"), backend="transformers").reference
    reference.model.device = torch.device("cuda")
    monkeypatch.setattr(selfcheck, "check", broken)
    monkeypatch.setattr(torch.cuda, "synchronize", broken)
    with pytest.raises(SetupError, match="backend: transformers"):
        selfcheck.choose_backend(reference, "auto", 1)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", KINDS)
def test_a_shard_on_a_gpu_passes_its_own_check(checkpoint, family, dtype):
    options = dict(device="cuda", dtype=dtype, cache_gib=0.1, max_model_len=1024, max_step_tokens=1024)
    assert hops.load(checkpoint(family), **options).info.backend == "cuda"
