"""What transformers says, which is what the tests expect."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DeepseekV3Config,
    PretrainedConfig,
    Qwen3OmniMoeThinkerForConditionalGeneration,
)


class Truth(NamedTuple):
    tokens: list  # generated
    logprobs: np.ndarray  # [P + C - 1, vocabulary]: row i predicts token i + 1
    experts: np.ndarray | None  # [P + C - 1, layers, top_k], sorted within a row

    def chosen(self):
        rows = self.logprobs[len(self.logprobs) - len(self.tokens) :]
        return rows[np.arange(len(rows)), self.tokens]


# Missing from a fixture: all of a vision tower, and what follows from the config.
NOT_NEEDED = re.compile(r"vis(ion|ual)|audio|projector|\.ngram_heads_")
# The wrappers whose tensors transformers cannot load into the text model alone.
WHOLE = ("gemma4", "glm4v_moe", "glm5_next", "kimi_k25", "minimax_m3_vl", "mistral_large4", "qwen3_vl_moe")
WHOLE += ("aria", "hy_v4_vl", "mistral3", "step3p7")


@cache
def load(folder, dtype=torch.float32):
    fields = PretrainedConfig.get_config_dict(folder)[0]
    if fields["model_type"] == "kimi_k2":
        config = DeepseekV3Config(**{key: value for key, value in fields.items() if key != "model_type"})
    else:
        config = AutoConfig.from_pretrained(folder)
    auto_model = AutoModelForImageTextToText
    if config.model_type == "qwen3_omni_moe":
        auto_model = Qwen3OmniMoeThinkerForConditionalGeneration
        config = config.thinker_config
    elif config.model_type not in WHOLE:
        auto_model = AutoModelForCausalLM
        config = config.get_text_config()
    model, report = auto_model.from_pretrained(
        folder, config=config, dtype=dtype, output_loading_info=True, use_kernels=False
    )
    missing = [key for key in report["missing_keys"] if not NOT_NEEDED.search(key)]
    assert not missing, missing
    return model.eval()


def text_tensors(folder, dtype=torch.float32):
    """What a shard with the whole model holds in memory, under the keys of the text model."""
    return {
        key.replace("language_model.", ""): tensor
        for key, tensor in load(folder, dtype).state_dict().items()
        if not re.search("vis(ion|ual)|audio|projector|ngram_embedding", key)
    }


def divergences(true, found):
    """The KL divergence of each row of logprobs."""
    return (np.exp(true) * (true - found)).sum(-1)


def divergence(true, found):
    return float(divergences(true, found).mean())


@torch.inference_mode()
def forward(model, tokens):
    """Logprobs [T, vocabulary], and the experts that each layer was called with."""
    seen = {}
    hooks = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layer = int(re.search(r"layers\.(\d+)", name)[1])
            hooks.append(module.register_forward_pre_hook(lambda _, args, at=layer: seen.update({at: args[1]})))
    logprobs = model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1).numpy()
    for hook in hooks:
        hook.remove()
    if not seen:
        return logprobs, None
    num_layers = model.config.get_text_config().num_hidden_layers
    experts = np.zeros((len(tokens), num_layers, next(iter(seen.values())).shape[-1]), int)
    for layer, ids in seen.items():
        experts[:, layer] = ids.sort(-1).values
    return logprobs, experts


def greedy(folder, prompt, count):
    return _greedy(str(folder), tuple(prompt), count)


@cache
def _greedy(folder, prompt, count):
    model = load(folder)
    ids = torch.tensor([prompt])
    options = dict(max_new_tokens=count, do_sample=False, eos_token_id=None)
    if model.config.model_type == "nemotron_h":  # transformers' cache needs a layer of attention, which it may lack
        options["use_cache"] = False
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return Truth(tokens[len(prompt) :], *forward(model, tokens[:-1]))


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, 256, length).tolist()


def assert_matches(truth, tokens, logprobs=None, experts=None, start=0):
    assert list(tokens) == truth.tokens
    if logprobs is not None:
        np.testing.assert_allclose(logprobs, truth.chosen(), atol=1e-4, rtol=0)
    if experts is not None:
        np.testing.assert_array_equal(np.sort(experts, -1), truth.experts[start:])
