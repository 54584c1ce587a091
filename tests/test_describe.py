"""A spec claims all of a module's tensors, and what it cannot claim runs transformers' code around tuned experts."""

import pytest
import torch
from torch import nn
from transformers.models.phimoe.modeling_phimoe import sparsemixer

from shards.backends.cpu.backend import CpuBackend
from shards.model.describe.feed_forward import describe_experts
from shards.model.describe.layers import describe_layer
from shards.model.parts import experts_of, feed_forward_of
from shards.model.routing import Routing
from shards.model.spec import Undescribed
from tests import hops, oracle
from tests.cases import FALLBACKS, KINDS, MODELS, TUNED, assert_fallbacks, sample
from tests.checkpoints import shortened, write_checkpoint


@pytest.mark.parametrize("family", sample([*KINDS, "qwen3_next", *TUNED], [*KINDS, "qwen3_next", "qwen4_moe"]))
def test_a_tensor_that_no_spec_claims_is_noticed_in_every_module(checkpoint, family):
    model = hops.load(checkpoint(family), (1, 3), backend="transformers").model

    def undescribed(index):
        spec = describe_layer(model.layers[index], index, model.config)
        parts = [spec] if isinstance(spec, Undescribed) else [block for _, block in spec.blocks]
        return [part.reason for part in parts if isinstance(part, Undescribed)]

    for index, layer in model.layers.items():
        assert not undescribed(index)
        for name, module in layer.named_modules():
            if name.endswith(("rotary_emb", "ngram_embedding")):  # claimed whole
                continue
            for tensor in (nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1), persistent=False)):
                module.novel = tensor
                (reason,) = undescribed(index)
                assert reason.endswith("novel")
                del module.novel


@pytest.mark.parametrize("family", sample(MODELS, []))
def test_in_half_precision_too_the_experts_of_every_family_have_a_kernel(checkpoint, family):
    shard = hops.load(checkpoint(family), dtype="bfloat16")
    assert_fallbacks(shard.runner.backend, family)
    for index, layer in shard.model.layers.items():
        if experts_of(feed_forward_of(layer)) is not None:
            assert describe_experts(layer), f"the experts of layer {index} run transformers' loop"


def test_a_block_without_a_kernel_takes_its_whole_layer_along_where_it_cannot_run_alone(tmp_path):
    """Granite's shared MLP lies outside its block of experts, so that block alone would leave it out."""
    folder = write_checkpoint(tmp_path, *shortened("granitemoehybrid", shared_intermediate_size=24))
    shard = hops.load(folder)
    (fallback,) = shard.runner.backend.fallbacks
    assert "DecoderLayer: a width of 24 is not a multiple of 16 (the experts stay" in fallback
    hops.assert_like_transformers(folder, [(shard, (0, 1))], [oracle.prompt(9)], count=2)


@pytest.mark.parametrize("family", FALLBACKS)
def test_the_experts_of_a_layer_that_fell_back_never_run_transformers_loop(checkpoint, monkeypatch, family):
    folder = checkpoint(family)
    prompt = oracle.prompt(37)
    truth = oracle.greedy(folder, prompt, 3)
    shard = hops.load(folder)
    monkeypatch.delattr(type(experts_of(feed_forward_of(shard.model.layers[7]))), "forward")
    (run,) = hops.generate([(shard, (0, 7))], [prompt], 3)
    oracle.assert_matches(truth, run.output_tokens, run.logprobs, run.experts)


@pytest.mark.parametrize("family", sample(FALLBACKS, ["granitemoeshared"]))
def test_a_part_that_fell_back_runs_on_quantised_weights(tmp_path, family):
    sizes = dict(hidden_size=128, intermediate_size=128, moe_intermediate_size=128, shared_intermediate_size=128)
    if family == "phimoe":
        sizes["num_attention_heads"] = 8  # keeps the head width that its rope factors are given for
    folder = write_checkpoint(tmp_path, *shortened(family, **sizes))
    prompt = oracle.prompt(37)
    logprobs, experts = oracle.forward(oracle.load(str(folder)), prompt)
    shard = hops.load(folder, quantization="int8")
    assert len(shard.runner.backend.fallbacks) == len(FALLBACKS[family])
    (run,) = hops.generate([(shard, (0, 1))], [prompt], 1, forced=experts)  # rounding may flip near-ties
    assert run.logprobs[0] == pytest.approx(logprobs[-1, run.output_tokens[0]], abs=0.1)


def test_a_correction_bias_under_softmax_routing_reaches_no_kernel(checkpoint):
    reference = hops.load(checkpoint("mixtral"), (1, 1), backend="transformers").reference
    reference.model.layers[1].mlp.gate.e_score_correction_bias = nn.Buffer(torch.ones(8))
    (fallback,) = CpuBackend(reference, threads=2).fallbacks
    assert "no kernel uses its gate.e_score_correction_bias" in fallback


@pytest.mark.parametrize("eps", [0.01, 0.1])
def test_forced_sparsemixer_weights_equal_transformers_in_either_order(eps):
    logits = torch.randn(500, 16, generator=torch.Generator().manual_seed(0))
    logits[250:] -= 5  # the threshold is relative, so the sign matters
    weights, ids = sparsemixer(logits, eps, training=False)
    assert (weights < 1).any(0).all()
    routing = Routing(
        sigmoid=False, renormalise=True, scale=1.0, groups=1, kept_groups=1, correction=None, sparsemixer_eps=eps
    )
    torch.testing.assert_close(routing.weights(logits, ids), weights)
    torch.testing.assert_close(routing.weights(logits, ids.flip(1)), weights.flip(1))
