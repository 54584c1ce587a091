"""The tuned CPU backend. Weights and cache keep the model's dtype; activations are float32 throughout."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from shards.batch import Batch
from shards.cache import RecurrentCache
from shards.cpu import pointwise
from shards.cpu.feed_forward import Dense, Experts
from shards.cpu.mixers import Attention, DeltaNet, LatentAttention, Rope
from shards.cpu.weights import Matrix, Norm, floats
from shards.errors import NoKernel
from shards.model import feed_forward_of, mixer_of, router_of
from shards.reference import ReferenceBackend

log = logging.getLogger("lapstrake")
Array = np.ndarray


class Layer(NamedTuple):
    mixer_norm: Norm
    mixer: Callable[[Array, Batch, Rope], Array]
    feed_forward_norm: Norm
    feed_forward: Callable[[Array, Array], Array]
    residual_scale: float


class CpuBackend:
    name = "cpu"

    def __init__(self, reference: ReferenceBackend, threads: int) -> None:
        self.reference, self.model = reference, reference.model
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        self.centred = self.model.config.family.centred_norm
        self.refresh()
        for what, layers in self.fallbacks.items():
            log.warning("Layers %s run transformers' own %s", ", ".join(map(str, layers)), what)

    def refresh(self) -> None:
        self.fallbacks: dict[str, list[int]] = defaultdict(list)  # what has no kernel, and in which layers
        self.layers: dict[int, Layer] = {}  # the old views go first, or a fused matrix would be held twice
        self.layers = {index: self._layer(index, module) for index, module in self.model.layers.items()}
        body, head = self.model.module.model, self.model.module.lm_head
        self.frequencies = floats(body.rotary_emb.inv_freq)
        self.rope_scale = np.float32(body.rotary_emb.attention_scaling)
        if head is not None:
            self.norm, self.head = Norm(body.norm, self.centred), Matrix.of(head, threads=self.threads)

    def _layer(self, index: int, module: Any) -> Layer:
        return Layer(
            Norm(module.input_layernorm, self.centred),
            self._mixer(index, mixer_of(module)),
            Norm(module.post_attention_layernorm, self.centred),
            self._feed_forward(index, feed_forward_of(module)),
            float(getattr(module, "residual_multiplier", 1)),
        )

    def _mixer(self, index: int, module: Any) -> Callable[[Array, Batch, Rope], Array]:
        cache = self.reference.cache.layers[index]
        try:
            if isinstance(cache, RecurrentCache):
                return DeltaNet(module, cache, self.threads)
            if hasattr(module, "kv_lora_rank"):
                return LatentAttention(module, cache, self.threads)
            return Attention(module, cache, self.centred, self.threads)
        except NoKernel as why:
            self.fallbacks[f"{type(module).__name__}: {why}"].append(index)
            return lambda x, batch, rope: floats(self.reference.mix(index, torch.from_numpy(x), batch))

    def _feed_forward(self, index: int, module: Any) -> Callable[[Array, Array], Array]:
        try:
            if router_of(module):
                return Experts(module, self.model.config.family, self.threads)
            return Dense(module, self.threads)
        except NoKernel as why:
            self.fallbacks[f"{type(module).__name__}: {why}"].append(index)
            return lambda x, ids: floats(self.reference.feed_forward(index, torch.from_numpy(x), ids))

    def embed(self, tokens: Array) -> Tensor:
        return self.model.module.model.embed_tokens(torch.from_numpy(tokens)).float() * self.model.embedding_scale

    def run(self, layers: range, hidden: Tensor, batch: Batch, experts: Array, progress: Callable[[], None]) -> Tensor:
        x = floats(hidden)
        angles = batch.positions.astype(np.float32)[:, None] * self.frequencies
        rope = np.cos(angles) * self.rope_scale, np.sin(angles) * self.rope_scale
        for index, ids in zip(layers, experts):
            mixer_norm, mixer, feed_forward_norm, feed_forward, scale = self.layers[index]
            pointwise.add_scaled(x, mixer(mixer_norm(x), batch, rope), scale)
            pointwise.add_scaled(x, feed_forward(feed_forward_norm(x), ids), scale)
            progress()
        return torch.from_numpy(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.from_numpy(self.head(self.norm(floats(hidden)) / np.float32(self.model.logit_divisor)))
