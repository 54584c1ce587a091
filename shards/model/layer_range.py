"""A layer range of the text-only model: transformers' modules, with everything outside the range dropped."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shards.checkpoint.config import ModelConfig
from shards.model import hf
from shards.model.describe import (
    EXPERT_MATRICES,
    SHARED_EXPERTS,
    correction_bias_of,
    experts_of,
    feed_forward_of,
    router_of,
)
from shards.protocol.errors import SetupError
from shards.protocol.messages import Span


class NoSharedExperts(nn.ModuleDict):
    """Replaces a shared MLP of width 0, and keeps its empty tensors. It is false, so that kernels skip it."""

    def __bool__(self) -> bool:
        return False

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


class LayerRange:
    """Starts on the meta device; `allocate` gives it memory, and a load plan fills it."""

    def __init__(self, config: ModelConfig, span: Span, dtype: str) -> None:
        if span.last >= config.num_layers:
            raise SetupError(f"The range {span} ends past the last layer: end it at {config.num_layers - 1}.")
        self.config = config
        self.span = span
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.device = torch.device("meta")
        try:
            self.module = hf.empty_model(config.text, self.dtype)
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise SetupError(f"No model can be built from config.json ({cause}): repair it.") from error
        body = self.module.model
        self.layers: dict[int, Any] = {index: body.layers[index] for index in span.layers}
        for index in range(config.num_layers):
            if index not in self.layers:
                body.layers[index] = nn.Identity()
        for block in map(feed_forward_of, self.layers.values()):
            for name, child in list(block.named_children()):
                if name in SHARED_EXPERTS and not child.down_proj.in_features:
                    setattr(block, name, NoSharedExperts(dict(child.named_children())))
        if span.first > 0:
            body.embed_tokens = None
        if span.last < config.num_layers - 1:
            body.norm = self.module.lm_head = None
        self._keep_precision()
        self.scanned_files: set[tuple] = set()  # the latest update's, whose values were found finite
        self.tied = False  # whether the head and the embeddings are one tensor
        self.embedding_scale: float = getattr(config.text, "embedding_multiplier", 1.0)
        self.logit_divisor: float = getattr(config.text, "logits_scaling", 1.0)

    def _keep_precision(self) -> None:
        """Routers are float32 in every family: experts' scores differ by less than half precision's rounding.

        That holds whatever a checkpoint or a later update stores, and costs little, since routers are small.
        """
        wide = hf.kept_in_float32(self.module, self.dtype)
        tensors = self.module.state_dict(keep_vars=True)
        for key in wide:
            tensors[key].data = tensors[key].data.float()
        for block in map(feed_forward_of, self.layers.values()):
            if router := router_of(block):
                router.float().register_forward_pre_hook(_widen_input)
                if (bias := correction_bias_of(block)) is not None:
                    bias.data = bias.data.float()

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint must fill, by `state_dict` key."""
        tensors = self.module.state_dict()
        if self.tied:
            del tensors["lm_head.weight"]
        return tensors

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def experts(self) -> Iterator[tuple[str, Any]]:
        """Each layer's routed experts, with their name in the `state_dict`."""
        found = {experts_of(feed_forward_of(layer)) for layer in self.layers.values()}
        return ((name, module) for name, module in self.module.named_modules() if module in found)

    def allocate(self, device: torch.device) -> None:
        self.device = device
        transposed = tuple(
            f"{name}.{leaf}" for name, module in self.experts() for leaf in EXPERT_MATRICES if module.is_transposed
        )
        tensors = {}
        for key, meta in self.tensors().items():
            # Kernels read [experts, out, in]. A family that indexes them the other way round gets a view.
            shape = meta.mT.shape if key in transposed else meta.shape
            tensor = zeros(tuple(shape), meta.dtype, device)
            tensors[key] = tensor.mT if key in transposed else tensor
        if self.tied:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        self.module.load_state_dict(tensors, assign=True)
        self.module.model.rotary_emb.to(device)


def _widen_input(router: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].float(), *inputs[1:]


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the CPU, memory comes from numpy, which asks for huge pages and touches nothing until it is used."""
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=device)
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    skip = -memory.ctypes.data % 64  # vector loads should not straddle cache lines
    return torch.from_numpy(memory[skip : skip + size]).view(dtype).view(shape)
