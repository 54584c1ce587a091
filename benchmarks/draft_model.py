"""Trains a small byte-level model of GLM-4.5's design, and its multi-token-prediction head, on Python's help texts.

No published checkpoint with a head is small enough for a CPU benchmark. This one writes little more than word-like
text, so its acceptance says nothing about a real model's.
"""

import math
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.checkpoints import Tensors, write_checkpoint
from tests.disk_layouts import on_disk
from tests.tiny_configs import BASE, Config

LAYERS = 12
HIDDEN = 64
INNER = 32
WIDE_SHARED_EXPERTS = 4  # once widened, so routed experts are a third of what a token reads, as in Qwen3.5-35B-A3B
CONFIG: Config = BASE | {
    "model_type": "glm4_moe",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "head_dim": 16,
    "use_qk_norm": True,
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": INNER,
    "num_nextn_predict_layers": 1,
}
TEXT = " ".join(" ".join(topics.values()).split()).encode()
HELD_OUT = 20_000  # bytes at its end, for prompts
WINDOW = 128  # tokens in a training sequence
SEQUENCES = 6  # in a batch
LEARNING_RATE = 5e-3
BALANCING_RATE = 3e-3  # of the routers' biases, as in DeepSeek V3's balancing without a loss


def train(seconds: float) -> Tensors:
    """For so much CPU time. The head learns the model's own predictions, and its loss does not reach the model."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**CONFIG)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="grouped_mm")
    head = MtpModel(model, 1)
    both = torch.nn.ModuleList([model, head]).train()
    for layer in (*model.model.layers, head.layers[0].mtp_block):
        torch.nn.init.normal_(layer.mlp.gate.weight, std=0.02)
        for stack in layer.mlp.experts.parameters():
            torch.nn.init.normal_(stack, std=0.02)
        layer.mlp.gate.register_forward_hook(_balance)
    optimizer = torch.optim.AdamW(both.parameters(), betas=(0.9, 0.95), fused=True)
    data = torch.tensor(list(TEXT[:-HELD_OUT])).unfold(0, WINDOW + 1, 1)
    positions = torch.arange(1, WINDOW)[None]
    began = time.process_time()
    steps = 0
    while (progress := (time.process_time() - began) / seconds) < 1:
        ids = data[torch.randint(len(data), (SEQUENCES,))]
        states = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        logits = model.lm_head(states)
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        embedded = model.model.embed_tokens(ids[:, 1:-1]).detach()
        drafted = head.forward_layer(0, states[:, :-1].detach(), positions, None, inputs_embeds=embedded)
        draft_logits = F.linear(drafted, model.lm_head.weight.detach())
        draft_loss = F.cross_entropy(draft_logits.flatten(0, 1), logits[:, 1:].detach().softmax(-1).flatten(0, 1))
        (loss + draft_loss).backward()
        torch.nn.utils.clip_grad_norm_(both.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(progress * 20, 1 - progress)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    print(f"Trained for {steps} steps, to {loss.item() / math.log(2):.2f} bits a byte", flush=True)

    named = dict(model.state_dict())
    for key, tensor in head.layers[0].state_dict().items():
        name = key.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        named[f"model.layers.{LAYERS}.{name}"] = tensor
    tensors: Tensors = {}
    for name, tensor in named.items():
        tensors |= on_disk("glm4_moe", name, tensor if "correction_bias" in name else tensor.bfloat16(), CONFIG)
    return tensors


def _balance(router: torch.nn.Module, inputs: object, output: tuple[torch.Tensor, ...]) -> None:
    bias = router.get_buffer("e_score_correction_bias")
    load = output[2].flatten().bincount(minlength=len(bias)).float()
    bias += BALANCING_RATE * (load.mean() - load).sign()


def widened(tensors: Tensors, factor: int) -> Tensors:
    """The same function with `factor` times the widths, so that a step's time is that of reading weights.

    The residual stream and the MLPs' inner activations hold that many copies, of which each matrix reads the first.
    """
    wide = {}
    for key, tensor in tensors.items():
        if "eh_proj" in key:
            tensor = F.pad(tensor.view(HIDDEN, 2, HIDDEN), (0, (factor - 1) * HIDDEN)).flatten(1)
        elif "embed_tokens" in key:
            tensor = tensor.repeat(1, factor)
        elif tensor.ndim == 2 and "o_proj" not in key:
            tensor = F.pad(tensor, (0, (factor - 1) * tensor.shape[1]))
        if re.search(r"(gate|up|down|o|eh)_proj|(?<![qk]_)norm\.", key):
            tensor = torch.cat([tensor] * factor)
        if ".shared_experts.down_proj" in key:
            tensor = F.pad(tensor, (0, (WIDE_SHARED_EXPERTS - 1) * factor * INNER))
        elif ".shared_experts." in key:
            tensor = torch.cat([tensor] * WIDE_SHARED_EXPERTS)
        wide[key] = tensor
    return wide


def with_useless_head(tensors: Tensors) -> Tensors:
    """Its final norm is negated, so that it drafts the least likely tokens."""
    key = f"model.layers.{LAYERS}.shared_head.norm.weight"
    return tensors | {key: -tensors[key]}


def write(folder: Path, seconds: float, factor: int, useless: bool) -> Path:
    """Returns the checkpoint's folder. Trains unless `folder` has the trained weights."""
    trained = folder / "trained.safetensors"
    if not trained.exists():
        folder.mkdir(parents=True, exist_ok=True)
        save_file(train(seconds), trained)
    target = folder / f"{'useless' if useless else 'trained'}-{factor}"
    if not (target / "tokenizer.json").exists():
        tensors = widened(load_file(trained), factor)
        config = CONFIG | {"hidden_size": factor * HIDDEN, "moe_intermediate_size": factor * INNER}
        config["n_shared_experts"] = WIDE_SHARED_EXPERTS
        write_checkpoint(target, config, with_useless_head(tensors) if useless else tensors)
    return target
