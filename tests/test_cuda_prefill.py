"""The CUDA kernels for prompts, against transformers: the chunked delta rule, and expanded MLA."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

from shards.backends.cuda import chunked_delta, expanded_mla, recurrence, split_kv
from shards.backends.cuda.input_buffers import InputBuffers, Needs
from tests import checkpoints, gpu, hops, oracle
from tests.cases import sample
from tests.test_cuda_kernels import batch_of

DEVICE = gpu.DEVICE
ERROR = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # relative to the norm
CHANGED = pytest.mark.kernels("cuda")


@pytest.fixture(autouse=True)
def kernels():
    torch.manual_seed(0)
    with gpu.kernels():
        yield


def assert_close_in_norm(found, expected, dtype):
    assert (found.float().cpu() - expected).norm() <= ERROR[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "key_width", "value_width", "by_row", "lower_bound"),
    [
        (torch.bfloat16, 128, 40, False, None),
        (torch.float16, 24, 16, True, -5.0),
        pytest.param(torch.bfloat16, 128, 128, True, None, marks=CHANGED),
        pytest.param(torch.float32, 12, 20, False, None, marks=CHANGED),
        pytest.param(torch.float32, 16, 16, True, None, marks=CHANGED),
    ],
)
def test_the_chunked_delta_rule(dtype, key_width, value_width, by_row, lower_bound):
    """One head forgets all within a few tokens, and the other next to nothing. Keys repeat, as in repeated text."""
    heads = 2
    batch = batch_of([(5, 130), (9, 1), (0, 64)])
    rows = len(batch.positions)
    q = torch.randn(rows, 1, key_width)
    k = torch.randn(3, 1, key_width)[torch.randint(3, (rows,))] + 0.05 * torch.randn(rows, 1, key_width)
    v = torch.randn(rows, heads, value_width)
    b = (2 + torch.randn(rows, heads)).to(dtype)
    a = torch.randn(rows, heads, key_width if by_row else 1).to(dtype)
    a_log, dt_bias = torch.tensor([2.0, 0.0]), torch.tensor([[0.0], [-7.0]]).expand(a.shape[1:])
    rate, biased = a_log.exp()[:, None], a.float() + dt_bias
    g = -rate * F.softplus(biased) if lower_bound is None else lower_bound * torch.sigmoid(rate * biased)
    before = torch.randn(3, heads, key_width, value_width)

    chunk_rows = chunked_delta.chunk_rows(before, dtype)
    inputs = InputBuffers(Needs(chunk_rows=chunk_rows), torch.empty(0, 1, device=DEVICE))
    plan = inputs.view(inputs.upload(batch, np.empty((0, rows, 0)), range(0))).chunk_plan(chunk_rows)
    assert plan.other_states.tolist() == [-1, batch.states[1], -1, -1]
    gates = [each.to(DEVICE) for each in (b, a.flatten(1), a_log, dt_bias.flatten())]
    qkv = torch.cat([each.flatten(1) for each in (q, k, v)], 1).to(DEVICE)
    states = before.to(DEVICE, copy=True)
    out = torch.zeros(rows, heads, value_width, dtype=dtype, device=DEVICE)
    chunked_delta.advance_prompts(qkv, recurrence.Gates(*gates, lower_bound), states, plan, out)

    for (own, _), slot in zip(batch.segments()[::2], batch.states[::2]):
        wide = [each[None, own].expand(-1, -1, heads, key_width) for each in (q, k, g)]
        expected, state = recurrent_kimi_delta_attention(
            *wide[:2], v[None, own], wide[2], b[None, own].float().sigmoid(), before[None, slot], True, True
        )
        for head in range(heads):
            assert_close_in_norm(out[own, head], expected[0, :, head], dtype)
            assert_close_in_norm(states[slot, head], state[0, head], dtype)
    assert not out[130].any() and torch.equal(states[batch.states[1]].cpu(), before[batch.states[1]])


def short(folder, family, **changes):
    return checkpoints.write_checkpoint(folder, *checkpoints.shortened(family, **changes))


@pytest.mark.parametrize(
    "family", sample(["qwen3_5_moe", "qwen3_next", "kimi_linear"], [], ["qwen3_5_moe", "kimi_linear"])
)
def test_long_prompts_in_chunks_beside_a_decode(tmp_path, monkeypatch, family):
    """The second step has the first one's shape, so it is captured and replayed. Kimi Linear also has MLA."""
    shard = gpu.load(short(tmp_path, family))
    gpu.enable_graphs(shard, monkeypatch)
    monkeypatch.setattr(recurrence, "CONV_PART_TOKENS", 16)
    with mock.patch.object(chunked_delta, "advance_prompts", wraps=chunked_delta.advance_prompts) as advance:
        hops.assert_like_transformers(tmp_path, [(shard, (0, 1))], [[7], oracle.prompt(133)], count=2, chunk=68)
    assert advance.call_count == 2


@pytest.mark.parametrize(
    ("changes", "lengths"),
    [
        pytest.param({}, [66], id="alone", marks=CHANGED),
        pytest.param(dict(kv_lora_rank=40, v_head_dim=24), [70, 1, 134], id="beside others", marks=CHANGED),
    ],
)
def test_expanded_mla_over_segments(tmp_path, monkeypatch, changes, lengths):
    """Segments end inside the prompts. Rows of a page that no token has written hold NaN."""
    shard = gpu.load(short(tmp_path, "deepseek_v3", num_attention_heads=2, num_key_value_heads=2, **changes), (0, 0))
    shard.runner.cache.layers[0].keys.fill_(torch.nan)
    monkeypatch.setattr(expanded_mla, "SEGMENT_BYTES", 16 << 10)
    route = [(shard, (0, 0)), (hops.load(tmp_path, (1, 1), backend="transformers"), (1, 1))]
    with mock.patch.object(expanded_mla, "attend_prompts", wraps=expanded_mla.attend_prompts) as attend:
        hops.assert_like_transformers(tmp_path, route, [oracle.prompt(each) for each in lengths], count=2, chunk=70)
    assert attend.call_count == 1 + (max(lengths) > 70)


@CHANGED
def test_expanded_mla_with_real_widths_in_bfloat16(tmp_path):
    widths = dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    short(tmp_path, "deepseek_v3", num_attention_heads=2, num_key_value_heads=2, **widths)
    prompt = oracle.prompt(150)
    logprobs, experts = oracle.forward(oracle.load(str(tmp_path)), prompt)
    shards = gpu.load(tmp_path, (0, 0), dtype="bfloat16"), hops.load(tmp_path, (1, 1), backend="transformers")
    with mock.patch.object(expanded_mla, "attend_prompts", wraps=expanded_mla.attend_prompts) as attend:
        (run,) = hops.generate([*zip(shards, [(0, 0), (1, 1)])], [prompt], 1, chunk=150, forced=experts)
    assert attend.called and run.logprobs[0] == pytest.approx(logprobs[-1, run.output_tokens[0]], abs=0.05)


def test_a_few_tokens_after_a_long_context_stay_absorbed():
    """With DeepSeek V3's widths, expanding a latent costs what 170 pairs of a query and a key save."""
    geometry = split_kv.AttentionGeometry(1, 128, 0, 0, (16, 32), expanded_tokens=128, pairs_per_expansion=170)
    batch = batch_of([(0, 64), (0, 63), (30_000, 160), (30_000, 180), (100, 100)])
    assert split_kv.expanded_requests(batch, geometry).tolist() == [True, False, False, True, False]
