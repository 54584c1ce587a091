"""`lapstrake.replay`, against transformers' own routing and against a shard that is given the same experts."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from transformers import GradientCheckpointingLayer

from lapstrake import replay
from tests import hops, oracle
from tests.cases import MODELS, sample

DENSE = {"llama", "granite", "mistral", "ministral", "qwen2", "qwen3", "qwen3_5", "qwen4", "gemma4_small"}
SPARSE = [name for name in MODELS if name not in DENSE]
LONG, SHORT = oracle.prompt(11), oracle.prompt(7)
TOKENS = torch.tensor([LONG, SHORT + [0] * 4])
MASK = torch.tensor([[1] * 11, [1] * 7 + [0] * 4])


@cache
def own_rows(folder):
    """What the model chooses by itself. As in a rollout, the last token has no row."""
    return [oracle.forward(oracle.load(str(folder)), tokens)[1][:-1] for tokens in (LONG, SHORT)]


def other_rows(folder):
    return [(rows + 3) % 8 for rows in own_rows(folder)]


def trainable(folder):
    return copy.deepcopy(oracle.load(str(folder)))


def logprobs_of(model):
    return model(TOKENS, attention_mask=MASK, use_cache=False).logits.log_softmax(-1)


def gradients(model, logprobs):
    model.zero_grad()
    (logprobs[:, :-1].gather(-1, TOKENS[:, 1:, None])[..., 0] * MASK[:, 1:]).sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("name", sample(SPARSE, ["qwen3_moe"]))
def test_the_models_own_choices_give_its_own_logprobs_and_gradients(checkpoint, name):
    model = trainable(checkpoint(name))
    plain = logprobs_of(model)
    with replay(model, own_rows(checkpoint(name)), MASK):
        replayed = logprobs_of(model)
    torch.testing.assert_close(replayed, plain, atol=1e-4, rtol=0)
    expected = gradients(model, plain)
    assert any(grad.any() for key, grad in expected.items() if ".gate." in key or ".router." in key)
    torch.testing.assert_close(gradients(model, replayed), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", sample(SPARSE, ["deepseek_v3"]))
def test_other_experts_give_a_shards_logprobs_also_under_checkpointing(checkpoint, name):
    folder = checkpoint(name)
    model, rows = trainable(folder), other_rows(folder)
    with replay(model, rows, MASK):
        replayed = logprobs_of(model)
    shard = hops.load(folder, backend="transformers")
    (run,) = hops.generate([(shard, shard.info.layers)], [SHORT[:-1]], 1, forced=rows[1].astype(np.uint8))
    assert replayed[1, 5, run.tokens[-1]].item() == pytest.approx(run.logprobs[0], abs=1e-4)
    assert (replayed - logprobs_of(model)).abs().max() > 0.01  # and the block has left nothing behind

    expected, plain = gradients(model, replayed), gradients(model, logprobs_of(model))
    model.activation_checkpointing_enable()
    for layer in model.modules():  # no dropout or jitter, which `train` would bring
        layer.training = isinstance(layer, GradientCheckpointingLayer)
    if name == "mistral_large4":  # with no replay at all, a layer that runs again finds a later layer's shared keys
        with pytest.raises(AssertionError):
            torch.testing.assert_close(gradients(model, logprobs_of(model)), plain)
        pytest.xfail("transformers' own checkpointing gives wrong gradients")
    with replay(model, rows, MASK):
        checkpointed = logprobs_of(model)
    with replay(model, own_rows(folder), MASK):  # the next micro-batch must not reach into this one
        torch.testing.assert_close(gradients(model, checkpointed), expected)


def test_reentrant_checkpointing_replays_after_the_block(checkpoint):
    folder = checkpoint("qwen3_moe")
    model = trainable(folder).train()
    with replay(model, other_rows(folder), MASK):
        expected = gradients(model, logprobs_of(model))
    model.activation_checkpointing_enable({"use_reentrant": True})
    calls = []
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[1]))
    with replay(model, other_rows(folder), MASK):
        logprobs = logprobs_of(model)
    torch.testing.assert_close(gradients(model, logprobs), expected)
    assert [ids[:10].tolist() for ids in calls] == [other_rows(folder)[0][:, 0].tolist()] * 2


ROWS = np.zeros((10, 8, 2), np.int32)


@pytest.mark.parametrize(
    ("experts", "mask", "cause"),
    [
        ([ROWS, ROWS[:4]], MASK, "Sequence 1 has 7 tokens, but 4 rows"),
        (ROWS, MASK, r"must be \[1, length\]"),
        (ROWS, None, "is for 1 x 11 tokens"),
        ([ROWS[:, :7]] * 2, None, "has 7 layers"),
        ([ROWS + 8] * 2, None, "beyond the model's 8"),
        ([ROWS - 100] * 2, None, "pad it with -1"),
        ([ROWS / 1] * 2, None, "must hold integers"),
        (None, None, "return_routed_experts"),
    ],
)
def test_experts_that_do_not_fit_are_refused(checkpoint, experts, mask, cause):
    model = oracle.load(str(checkpoint("qwen3_moe")))
    with pytest.raises(ValueError, match=cause), replay(model, experts, mask):
        logprobs_of(model)
    assert not any("forward" in vars(module) for module in model.modules())
