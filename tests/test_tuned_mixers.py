"""Sparse attention, Mamba2, KDA and hyper-connections on both tuned backends, against transformers."""

from contextlib import nullcontext
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

from shards.backends.cpu import indexer
from shards.protocol.messages import BLOCK, Weights
from tests import checkpoints, hops, oracle, poison
from tests.cases import TUNED, sample

DEVICES = ["cpu", "cuda"]


def on_devices(families, always, with_cuda=None):
    """Unless others are named, the CUDA cases of the families in `always` run where that backend has changed."""
    cuda = product(always if with_cuda is None else with_cuda, ["cuda"])
    return sample(product(families, DEVICES), [*product(always, ["cpu"])], [*cuda])


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    @cache
    def write(family, **changes):
        return checkpoints.write_checkpoint(tmp_path_factory.mktemp(family), *checkpoints.shortened(family, **changes))

    return write


@pytest.fixture
def load(device):
    """Loads a shard on this device's kernels. CUDA's are interpreted where there is no GPU."""
    gpu = pytest.importorskip("tests.gpu") if device == "cuda" else None

    def tuned(folder, layers=None, **options):
        shard = (gpu or hops).load(folder, layers, **options)
        assert (shard.runner.backend.name, shard.runner.backend.fallbacks) == (device, ())
        return shard

    with gpu.kernels() if gpu else nullcontext():
        yield tuned


# Values that differ from those of the tiny configs, for the options that the kernels must follow.
OPTIONS = {
    "qwen4_moe": dict(
        hc_count=2,
        ngram_size=4,
        ple_embed_dim=96,
        ple_conv_kernel_size=2,
        indexer_compress_ratio=6,
        attention_bias=True,
        norm_topk_prob=False,
    ),
    "gemma4": dict(attention_k_eq_v=False, attention_bias=True, hidden_activation="silu", final_logit_softcapping=None),
    "gemma4_small": dict(hidden_size_per_layer_input=0),
    "deepseek_v32": dict(attention_bias=True, norm_topk_prob=False, n_shared_experts=2, rope_scaling=None),
    "glm_moe_dsa": dict(attention_bias=True, n_group=2, topk_group=1, v_head_dim=32, index_head_dim=16),
    "nemotron_h_latent": dict(
        mlp_bias=True,
        use_bias=True,
        use_conv_bias=False,
        conv_kernel=2,
        n_group=2,
        topk_group=1,
        norm_topk_prob=False,
    ),
    "granitemoehybrid": dict(position_embedding_type="rope", mamba_n_groups=2, mamba_proj_bias=True),
    "lfm2_moe": dict(conv_bias=True, conv_L_cache=5, use_expert_bias=False, routed_scaling_factor=2.0),
    "kimi_linear": dict(q_lora_rank=48, attention_bias=True, moe_renormalize=False),
    "glm5_next": dict(hc_mult=3, hc_sinkhorn_iters=2, hc_eps=0.01, index_kpool=4, index_topk=12, attention_bias=True),
    "deepseek_v4": dict(hc_mult=2, hc_sinkhorn_iters=1, o_groups=1, mlp_bias=True, sliding_window=300),
    "minimax_m3_vl": dict(swiglu_alpha=1.2, routed_scaling_factor=3.0, partial_rotary_factor=0.25),
}


@pytest.mark.parametrize(("family", "device"), on_devices(OPTIONS, ["nemotron_h_latent"], []))
def test_options_reach_the_kernels(tmp_path, load, family):
    folder = checkpoints.write_checkpoint(tmp_path, *checkpoints.shortened(family, **OPTIONS[family]))
    hops.assert_like_transformers(folder, [(load(folder), (0, 1))], [oracle.prompt(35)], count=2, chunk=17)


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("family", sample(TUNED, [], with_cuda=TUNED))
def test_graphs_with_padding_equal_transformers_past_every_budget(short, load, monkeypatch, family):
    """Three requests are padded to four. The longest finishes a group of 4, and of 16, while its graph is replayed."""
    from tests import gpu

    shard = load(short(family))
    gpu.enable_graphs(shard, monkeypatch)
    prompts = [oracle.prompt(length) for length in (2, 5, 61 if family == "glm5_next" else 45)]
    hops.assert_like_transformers(short(family), hops.at_every_cut(shard), prompts, count=4, chunk=61)
    assert any(entry.graph and entry.runs > 2 for entry in shard.runner.backend.graphs.entries.values())


@pytest.mark.parametrize(("family", "device"), on_devices(["qwen4_moe", "glm_moe_dsa"], ["qwen4_moe", "glm_moe_dsa"]))
def test_a_token_reads_only_the_keys_that_transformers_chooses(short, load, family):
    """All others become NaN, which a mask over the scores would not keep out of the sum of the values."""
    model = oracle.load(str(short(family)))
    prompt = oracle.prompt(2 * BLOCK - 1)
    (chooser,) = (module for name, module in model.named_modules() if name.endswith(".indexer"))
    chosen = []
    with chooser.register_forward_hook(lambda module, inputs, indices: chosen.extend(indices[0, -1].tolist())):
        expected, _ = oracle.forward(model, prompt)
    others = sorted(set(range(len(prompt))) - set(chosen))
    assert len(others) >= len(prompt) // 2

    shard = load(short(family))
    poison.run(shard, [prompt[:-1]], [0])
    with torch.inference_mode():
        for cache_ in shard.runner.cache.layers.values():
            for name, position in product({"keys", "values"} & set(vars(cache_)), others):
                getattr(cache_, name)[position // BLOCK, :, position % BLOCK] = torch.nan
    (logits,), _ = poison.run(shard, [prompt[-1:]], [len(prompt) - 1])
    np.testing.assert_allclose(logits.log_softmax(-1)[0], expected[-1], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "device"),
    on_devices([*TUNED, "deepseek_v2", "deepseek_v3"], ["qwen4_moe", "glm5_next", "deepseek_v4", "deepseek_v2"]),
)
def test_the_kernels_and_transformers_continue_from_each_others_cache(short, load, family):
    """As after a load from the prefix store. They take turns, with chunks that end inside the groups."""
    shard = load(short(family))
    backends = [shard.runner.backend, shard.reference]
    step = shard.runner.step

    def alternate(*args):
        backends.reverse()
        shard.runner.backend = backends[0]
        return step(*args)

    shard.runner.step = alternate
    hops.assert_like_transformers(short(family), [(shard, (0, 1))], [oracle.prompt(66)], count=3, chunk=13)


@pytest.mark.parametrize(("family", "device"), on_devices(TUNED, ["qwen4_moe", "deepseek_v4"], []))
def test_a_row_that_is_not_finite_reaches_no_other_request(short, load, family):
    folder = short(family, tie_word_embeddings=False)
    poison.assert_contained(folder, load(folder), torch.nan)


@pytest.mark.parametrize(("family", "device"), on_devices(TUNED, ["qwen4_moe"], []))
def test_new_weights_reach_every_kernel(short, load, tmp_path, family):
    config, tensors = checkpoints.shortened(family)
    flipped = {key: value.flip(0) if value.is_floating_point() else value for key, value in tensors.items()}
    other = checkpoints.write_checkpoint(tmp_path, config, flipped)
    shard = load(short(family))
    shard.load_weights(Weights(1, "other", str(other)))
    hops.assert_like_transformers(other, [(shard, (0, 1))], [oracle.prompt(35)], count=1)


@pytest.mark.parametrize(("family", "device"), on_devices(["qwen4_moe"], ["qwen4_moe"], []))
def test_no_n_gram_reaches_across_the_end_of_a_text(short, load, family):
    eos = checkpoints.IDS["eos_token_id"]
    prompts = [[5, 6, eos, 7, 8, 9, eos, eos, 3, eos, 4], [eos, 1, 2]]
    shard = load(short(family))
    for chunk in (1, 4):
        hops.assert_like_transformers(short(family), [(shard, (0, 1))], prompts, count=1, chunk=chunk)


# More heads, chosen keys and scored entries than one tile holds.
WIDE = {
    "glm_moe_dsa": dict(
        num_attention_heads=40,
        num_key_value_heads=40,
        kv_lora_rank=96,
        qk_nope_head_dim=32,
        qk_rope_head_dim=32,
        v_head_dim=32,
        index_head_dim=64,
        index_n_heads=24,
        index_topk=150,
    ),
    "qwen4_moe": dict(head_dim=96, indexer_head_dim=32, indexer_budget=152, linear_value_head_dim=80),
}
LONG = 600


def long_distributions(shard, prompt):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hops, "BLOCKS_PER_SEQUENCE", LONG // BLOCK + 1)
        return hops.distributions(shard, prompt)


@pytest.mark.parametrize("family", sample(WIDE, ["glm_moe_dsa"]))
def test_long_contexts_in_tiles(short, monkeypatch, family):
    monkeypatch.setattr(indexer, "MAX_SCORES", 100 * LONG)
    folder = short(family, **WIDE[family])
    prompt = oracle.prompt(LONG)
    true, theirs = (
        oracle.forward(oracle.load(str(folder), dtype), prompt)[0] for dtype in (torch.float32, torch.bfloat16)
    )
    options = dict(max_model_len=1024, max_step_tokens=1024)
    np.testing.assert_allclose(long_distributions(hops.load(folder, **options), prompt), true, atol=1e-4)
    rounded = long_distributions(hops.load(folder, dtype="bfloat16", **options), prompt)
    assert oracle.divergence(true, rounded) < 1.25 * oracle.divergence(true, theirs)


@pytest.mark.parametrize("family", sample(TUNED, ["glm5_next"]))
def test_quantised_weights_stay_on_the_kernels(short, family):
    folder = short(family, hidden_size=128, **dict(mamba_n_heads=16) if family == "granitemoehybrid" else {})
    prompt = oracle.prompt(9)
    logprobs, experts = oracle.forward(oracle.load(str(folder)), prompt)
    shard = hops.load(folder, quantization="int8")
    assert not shard.runner.backend.fallbacks
    (run,) = hops.generate([(shard, (0, 1))], [prompt], 1, forced=experts)  # rounding may flip near-ties
    assert run.logprobs[0] == pytest.approx(logprobs[-1, run.output_tokens[0]], abs=0.1)
