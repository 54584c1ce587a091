"""What tiny checkpoints do not reach: long contexts, real widths, every code of a format, and offsets past 2^31."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from transformers import MixtralConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from shards.backends.batch import Batch
from shards.backends.cuda import attention, moe_gemm, recurrence, rotary, routing, sparse_attention, split_kv
from shards.backends.cuda.input_buffers import InputBuffers, Needs
from shards.backends.cuda.norms import BlockOutput, rms_norm
from shards.model.cache import PagedCache
from shards.model.layer_range import zeros
from shards.model.routing import Routing
from shards.model.spec import Activation, RopeSpec
from shards.protocol.messages import BLOCK, cdiv
from tests import gpu
from tests.cases import sample

DEVICE = torch.device(gpu.DEVICE)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def kernels():
    torch.manual_seed(0)
    with gpu.kernels():
        yield


def batch_of(requests, first_block=0, first_state=0):
    """requests: [(tokens before, new tokens)], on shuffled blocks."""
    positions = np.concatenate([np.arange(at, at + count) for at, count in requests])
    blocks = np.random.default_rng(0).permutation(len(requests) * (positions.max() // BLOCK + 1)) + first_block
    starts, states = np.cumsum([0, *(count for _, count in requests)]), np.arange(len(requests))[::-1] + first_state
    return Batch(positions, starts, blocks.reshape(len(requests), -1), states)


def upload(batch, *geometries):
    inputs = InputBuffers(Needs(set(geometries), sparse_rings={0}), torch.empty(0, 1, device=DEVICE))
    device_batch = inputs.view(inputs.upload(batch, np.empty((0, len(batch.positions), 0)), range(0)))
    device_batch.frequencies = lambda name: RopeSpec(torch.zeros(1, device=DEVICE), 1.0)  # rotates nothing
    return device_batch


def assert_near(found, expected):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found.float().cpu(), expected.float(), atol=tolerance, rtol=tolerance)


def attention_by_transformers(q, k, v, scale, sinks, window):
    """q: [n, heads, width], the last of the positions of k and v: [length, key heads, width]."""
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = torch.where((age >= 0) & (age < (window or len(k))), 0, -torch.inf)[None, None]
    sinks = torch.full(q.shape[1:2], -torch.inf) if sinks is None else sinks.float()
    module = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], sinks=sinks, training=False)
    return eager_attention_forward(module, *(x.float().transpose(0, 1)[None] for x in (q, k, v)), mask, scale)[0][0]


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "width", "rope_width", "window", "sinks", "requests"),
    [
        (torch.float32, 6, 2, 24, 0, 0, False, [(254, 4), (0, 1), (300, 7)]),
        (torch.float32, 4, 1, 16, 0, 270, True, [(700, 1), (290, 6)]),
        (torch.bfloat16, 16, 2, 256, 0, 0, False, [(300, 1), (0, 11)]),
        (torch.bfloat16, 8, 1, 64, 0, 0, True, [(4500, 1), (1020, 10)]),
        (torch.float16, 8, 1, 64, 0, 128, True, [(900, 2), (120, 20)]),
        (torch.bfloat16, 40, 1, 512, 64, 0, False, [(530, 1), (3, 2)]),
        (torch.float32, 4, 1, 32, 16, 0, False, [(300, 1), (250, 9)]),
    ],
)
def test_attention_over_long_contexts(dtype, heads, kv_heads, width, rope_width, window, sinks, requests):
    batch = batch_of(requests)
    ring = cdiv(window + 32, BLOCK) + 1 if window else 0
    tables, _ = batch.pages(ring)
    key_width = width + rope_width
    pages = torch.full((2, tables.max() + 1, kv_heads, BLOCK, key_width), torch.nan, dtype=dtype)  # NaN is never read
    q = (3 * torch.randn(len(batch.positions), heads, key_width)).to(dtype)
    sinks = (5 + torch.randn(heads)).to(dtype) if sinks else None
    scale = key_width**-0.5
    expected = []
    for table, (rows, end) in zip(tables, batch.segments()):
        k, v = both = torch.randn(2, end, kv_heads, key_width).to(dtype)
        for position in range(end):
            pages[:, table[position // BLOCK], :, position % BLOCK] = both[:, position]
        v = k[..., :width] if rope_width else v
        expected.append(attention_by_transformers(q[rows], k, v, scale, sinks, window))

    keys, values = pages.to(DEVICE)
    q = q.to(DEVICE)
    cache = PagedCache(keys, keys[..., :width] if rope_width else values, window, ring)
    geometry = attention.geometry_of(cache, heads)
    device_batch = upload(batch, geometry)
    assert window == 128 or any(len(plan.merges) for plan in device_batch.split_plans(geometry)), "no context was split"
    q_rope = q[..., width:].contiguous() if rope_width else None
    sinks = None if sinks is None else sinks.to(DEVICE)
    found = attention.attend(q[..., :width], cache, geometry, device_batch, scale, sinks, q_rope)
    assert_near(found, torch.cat(expected))


@given(
    st.lists(st.tuples(st.integers(0, 300_000), st.integers(1, 40)), min_size=1, max_size=5),
    st.sampled_from([1, 3, 8, 128]),
    st.sampled_from([0, 128, 4096]),
)
def test_the_splits_give_each_row_each_of_its_keys_once(requests, group, window):
    batch = batch_of(requests)
    ends = np.repeat(batch.positions + 1, group)
    firsts, seen = np.maximum(0, ends - (window or ends)), np.zeros_like(ends)
    for plan in split_kv.plan_splits(batch, split_kv.AttentionGeometry(3, group, window, 0, (16, 64))):
        slots = plan.merges[:, 3].sum()
        assert (plan.merges[:, 3] <= split_kv.TARGET_PROGRAMS).all() and slots <= 2 * split_kv.TARGET_PROGRAMS / 3
        assert sorted(plan.splits[plan.splits[:, 5] >= 0, 5]) == list(range(slots))
        for first, end, first_key, end_key, *_ in plan.splits:
            assert end - first <= plan.tile_rows
            seen[first:end] += (np.minimum(end_key, ends[first:end]) - np.maximum(first_key, firsts[first:end])).clip(0)
    np.testing.assert_array_equal(seen, ends - firsts)


def random_matrices(format, shape, dtype):
    """Every code of the format, and the values that torch or transformers takes them for."""
    if format == "plain":
        values = (torch.randn(shape) / shape[2] ** 0.5).to(dtype)
        return moe_gemm.ExpertMatrices(format, shape, values.to(DEVICE), None, 0, None), values.float()
    if format == "e4m3":
        codes, scales, group = torch.randint(256, shape).byte(), torch.rand(*shape[:2], cdiv(shape[2], 128)) / 800, 128
        codes[codes % 128 == 127] = 0  # NaN
        values = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128, -1)[..., : shape[2]]
    else:
        blocks, group = torch.randint(256, (*shape[:2], shape[2] // 32, 16)).byte(), 32
        codes, scales = blocks.flatten(2), torch.randint(119, 123, blocks.shape[:3]).byte()
        values = convert_moe_packed_tensors(blocks, scales).float().mT
    return moe_gemm.ExpertMatrices(format, shape, codes.to(DEVICE), scales.to(DEVICE), group, None), values


@pytest.mark.parametrize("dtype", sample(TOLERANCE, [torch.bfloat16]))
@pytest.mark.parametrize("format", ["plain", "e4m3", "e2m1"])
@pytest.mark.parametrize("tokens", [2, 16, 19, 70], ids=["by choice", "by expert", "sorted", "crowded"])
def test_experts_in_each_format(format, dtype, tokens):
    count, hidden, inner = 5, 160, 96
    (gate_up, first), (down, second) = (
        random_matrices(format, shape, dtype) for shape in ((count, 2 * inner, hidden), (count, hidden, inner))
    )
    module = MixtralExperts(MixtralConfig(hidden_size=hidden, intermediate_size=inner, num_local_experts=count))
    module.gate_up_proj.data, module.down_proj.data = first, second
    x, weights = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, 2)
    ids = torch.stack([torch.full((tokens,), 3), torch.randint(2, (tokens,)) * 4], 1)  # one crowded, two idle
    chosen = routing.sort_by_expert(ids.int().to(DEVICE), count)
    outputs = moe_gemm.grouped_gemm(moe_gemm.grouped_gemm(x.to(DEVICE), gate_up, chosen, Activation()), down, chosen)
    found = torch.zeros(x.shape, dtype=dtype, device=DEVICE)
    rms_norm(found, None, BlockOutput(expert_outputs=outputs, expert_weights=weights.to(DEVICE)))
    assert_near(found, module(x.float(), ids, weights).detach())


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_fp8_code_is_decoded_exactly(dtype):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127]).byte()
    matrix = torch.nn.functional.pad(codes.view(1, -1, 1), (0, 15)).to(DEVICE)
    matrices = moe_gemm.ExpertMatrices("e4m3", (1, 254, 16), matrix, torch.ones(1, 254, 1, device=DEVICE), 0, None)
    chosen = routing.sort_by_expert(torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), 1)
    found = moe_gemm.grouped_gemm(torch.ones(1, 16, dtype=dtype, device=DEVICE), matrices, chosen)
    assert torch.equal(found[0].cpu(), codes.view(torch.float8_e4m3fn).to(dtype))


def test_gpt_oss_clamps_its_gate_from_above_and_its_up_on_both_sides():
    rows = torch.tensor([9.0, 9.0, -9.0, -9.0, 2.0, 3.0])  # gate and up alternate
    matrices = moe_gemm.ExpertMatrices(
        "plain", (1, 6, 16), (rows / 16).view(1, 6, 1).repeat(1, 1, 16).to(DEVICE), None, 0, None
    )
    chosen = routing.sort_by_expert(torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), 1)
    found = moe_gemm.grouped_gemm(
        torch.ones(1, 16, device=DEVICE), matrices, chosen, Activation(0.1, limit=7.0, up_offset=1.0, alternating=True)
    )
    gate, up = torch.tensor([[7.0, -9.0, 2.0], [7.0, -7.0, 3.0]])
    assert_near(found[0], gate * torch.sigmoid(0.1 * gate) * (up + 1))


def test_sorting_takes_more_choices_than_one_iteration():
    ids = torch.randint(5, (routing.SORT_BLOCK, 3), dtype=torch.int32)
    _, order, counts = routing.sort_by_expert(ids.to(DEVICE), 6)
    assert order.tolist() == ids.flatten().argsort(stable=True).tolist()
    assert counts.tolist() == ids.flatten().bincount(minlength=6).tolist()


@pytest.mark.parametrize("rule", [Routing(False, True, 1.0, 1, 1, None), Routing(True, True, 1.0, 3, 2, None)])
def test_ties_and_nans_choose_distinct_experts_that_exist(rule):
    logits = torch.tensor([torch.nan, -torch.inf, torch.inf, 0.0])[:, None].repeat(1, 12).to(DEVICE)
    ids = torch.full((4, 5), -1, dtype=torch.int32, device=DEVICE)
    routing.route(logits, ids, rule)
    assert all(len(set(row) & set(range(12))) == 5 for row in ids.tolist())


def huge(row_shape, dtype):
    """Its last rows start past element 2^31. On the CPU, untouched memory costs nothing."""
    shape = (2**31 // int(np.prod(row_shape)) + 2, *row_shape)
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 1.2 * np.prod(shape) * dtype.itemsize:
            pytest.skip("the GPU is too small")
    try:
        return zeros(shape, dtype, DEVICE)
    except MemoryError:
        pytest.skip("the machine does not lend that much address space")


def test_a_page_past_two_to_the_31():
    pages = huge((1, BLOCK, 16), torch.float16)
    cache, x = PagedCache(pages, pages), torch.randn(3, 1, 16).half()
    geometry = attention.geometry_of(cache, 1)
    device_batch = upload(batch_of([(0, 3)], first_block=len(pages) - 1), geometry)
    rotary.rotate_and_cache(x.to(DEVICE), x[:, 0].to(DEVICE), None, rotary.RopeOptions(), cache, device_batch)
    assert torch.equal(pages[-1, 0, :3].cpu(), x[:, 0])
    found = attention.attend(x.to(DEVICE), cache, geometry, device_batch, 0.1)
    assert_near(found, attention_by_transformers(x, x, x, 0.1, None, 0))
    chosen = torch.arange(3, dtype=torch.int32, device=DEVICE).repeat(3, 1, 1)
    entries = sparse_attention.Entries(pages, None)
    found = sparse_attention.attend_chosen(x.to(DEVICE), entries, chosen, device_batch, 0.1).out
    assert_near(found, attention_by_transformers(x, x, x, 0.1, None, 0))


def test_an_expert_past_two_to_the_31():
    weights, x = huge((64, 1 << 15), torch.float16), torch.randn(1, 1 << 15).half()
    weights[-1, :, -64:] = torch.eye(64)
    ids = torch.full((1, 1), len(weights) - 1, dtype=torch.int32, device=DEVICE)
    matrices = moe_gemm.ExpertMatrices("plain", tuple(weights.shape), weights, None, 0, None)
    found = moe_gemm.grouped_gemm(x.to(DEVICE), matrices, routing.ExpertChoices(ids))
    assert torch.equal(found.cpu(), x[:, -64:])


def test_a_state_past_two_to_the_31():
    states, qkv = huge((1, 16, 16), torch.float32), torch.randn(1, 48)
    device_batch, zero = upload(batch_of([(0, 1)], first_state=len(states) - 1)), torch.zeros(1, device=DEVICE)
    gates = recurrence.Gates(zero[None], zero[None], zero, zero, None)
    recurrence.delta_rule(qkv.to(DEVICE), gates, states, device_batch.states, device_batch)
    _, k, v = qkv.view(3, 16)
    assert_near(states[-1, 0], torch.outer(k / k.norm(), v / 2))  # from an empty state, with beta = 1/2
