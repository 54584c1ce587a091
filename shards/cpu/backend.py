"""The tuned CPU backend. Weights and cache keep the model's dtype; activations are float32 throughout."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from shards.batch import Batch
from shards.cache import RecurrentCache
from shards.cpu.feed_forward import Dense, Experts
from shards.cpu.matmul import linear
from shards.cpu.mixers import Attention, DeltaNet, LatentAttention, Places
from shards.cpu.pointwise import rms_norm
from shards.cpu.residual import Residual, enter, leave
from shards.cpu.weights import floats, joined, norm_of
from shards.errors import NoKernel
from shards.model import feed_forward_of, mixer_of, router_of
from shards.reference import ReferenceBackend

log = logging.getLogger("lapstrake")
Array = np.ndarray
Block = Callable[[Array, Any], None]  # adds to the residual stream; a mixer takes `Places`, the others the experts' ids


def _fallback(residual: Residual, block: Callable[[Tensor, Any], Tensor]) -> Block:
    return lambda x, given: leave(residual, x, floats(block(torch.from_numpy(enter(residual, x)), given)))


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
        # The old views go first, or a fused matrix would be held twice.
        self.layers: dict[int, tuple[Block, Block]] = {}
        self.layers = {index: self._layer(index, module) for index, module in self.model.layers.items()}
        body, head = self.model.module.model, self.model.module.lm_head
        self.frequencies = floats(body.rotary_emb.inv_freq)
        self.rope_scale = np.float32(body.rotary_emb.attention_scaling)
        if head is not None:
            self.norm, self.head = norm_of(body.norm, self.centred), joined(head, threads=self.threads)

    def _layer(self, index: int, module: Any) -> tuple[Block, Block]:
        scale = float(getattr(module, "residual_multiplier", 1))
        first = Residual(norm_of(module.input_layernorm, self.centred), scale)
        second = Residual(norm_of(module.post_attention_layernorm, self.centred), scale)
        return self._mixer(index, mixer_of(module), first), self._feed_forward(index, feed_forward_of(module), second)

    def _mixer(self, index: int, module: Any, residual: Residual) -> Block:
        cache = self.reference.cache.layers[index]
        try:
            if isinstance(cache, RecurrentCache):
                return DeltaNet(module, residual, cache, self.threads)
            if hasattr(module, "kv_lora_rank"):
                return LatentAttention(module, residual, cache, self.threads)
            return Attention(module, residual, cache, self.centred, self.threads)
        except NoKernel as why:
            self.fallbacks[f"{type(module).__name__}: {why}"].append(index)
            return _fallback(residual, lambda x, places: self.reference.mix(index, x, places.batch))

    def _feed_forward(self, index: int, module: Any, residual: Residual) -> Block:
        try:
            if router_of(module):
                return Experts(module, residual, self.model.config.family, self.threads)
            return Dense(module, residual, self.threads)
        except NoKernel as why:
            self.fallbacks[f"{type(module).__name__}: {why}"].append(index)
            return _fallback(residual, lambda x, ids: self.reference.feed_forward(index, x, ids))

    def embed(self, tokens: Array) -> Tensor:
        return self.model.module.model.embed_tokens(torch.from_numpy(tokens)).float() * self.model.embedding_scale

    def run(self, layers: range, hidden: Tensor, batch: Batch, experts: Array, progress: Callable[[], None]) -> Tensor:
        x = floats(hidden)
        angles = batch.positions.astype(np.float32)[:, None] * self.frequencies
        places = Places(batch, (np.cos(angles) * self.rope_scale, np.sin(angles) * self.rope_scale))
        for index, ids in zip(layers, experts):
            mixer, feed_forward = self.layers[index]
            mixer(x, places)
            feed_forward(x, ids)
            progress()
        return torch.from_numpy(x)

    def logits(self, hidden: Tensor) -> Tensor:
        normed = rms_norm(self.norm, floats(hidden)) / np.float32(self.model.logit_divisor)
        return torch.from_numpy(linear(self.head, normed))
