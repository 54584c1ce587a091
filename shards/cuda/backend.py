"""The CUDA backend. Activations keep the model's dtype between kernels, and are float32 inside them.

A step copies its batch to the device once, queues every layer or replays their graph, and copies the experts back.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shards.batch import Batch
from shards.cache import RecurrentCache
from shards.cuda.feed_forward import Dense, Experts
from shards.cuda.graphs import Graphs
from shards.cuda.mixers import Attention, DeltaNet, LatentAttention
from shards.cuda.norms import Norm, Update, rms_norm
from shards.cuda.staging import Stage, Staged
from shards.cuda.weights import norm_of
from shards.errors import NoKernel
from shards.model import feed_forward_of, mixer_of, router_of
from shards.reference import ReferenceBackend

log = logging.getLogger("lapstrake")


class Layer(NamedTuple):
    norms: tuple[Norm, Norm]  # before the mixer, and before the feed-forward block
    mixer: Callable[[Tensor, Staged], Tensor]
    feed_forward: Callable[[Tensor, Tensor], Update]
    residual_scale: float


class CudaBackend:
    name = "cuda"

    def __init__(self, reference: ReferenceBackend) -> None:
        self.reference, self.model = reference, reference.model
        self.fallbacks: dict[str, list[int]] = defaultdict(list)  # what has no kernel, and in which layers
        self.layers = {index: self._layer(index, module) for index, module in self.model.layers.items()}
        torch.cuda.empty_cache()  # joining matrices freed their parts, and cuBLAS and Triton allocate outside torch
        mixers = [layer.mixer for layer in self.layers.values()]
        geometries = {mixer.geometry for mixer in mixers if isinstance(mixer, Attention | LatentAttention)}
        model, weight = self.model, self.layers[self.model.span.first].norms[0].weight
        like = weight.new_empty((0, len(weight)), dtype=model.dtype)
        # A block that fell back waits for the device, and knows nothing of padding.
        self.stage = Stage(geometries, like, padded=not self.fallbacks)
        self.graphs = Graphs(enabled=like.is_cuda and not self.fallbacks)
        self.norm = model.module.model.norm and norm_of(model.module.model.norm, model.config.family.centred_norm)
        for what, layers in self.fallbacks.items():
            log.warning("Layers %s run transformers' own %s", ", ".join(map(str, layers)), what)

    def _layer(self, index: int, module: Any) -> Layer:
        family, cache = self.model.config.family, self.reference.cache.layers[index]
        centred, mixer, block = family.centred_norm, mixer_of(module), feed_forward_of(module)
        if isinstance(cache, RecurrentCache):
            mix: Callable = partial(DeltaNet, mixer, cache)
        elif hasattr(mixer, "kv_lora_rank"):
            mix = partial(LatentAttention, mixer, cache)
        else:
            mix = partial(Attention, mixer, cache, centred)
        feed: Callable = partial(Experts, block, family) if router_of(block) else partial(Dense, block)
        return Layer(
            (norm_of(module.input_layernorm, centred), norm_of(module.post_attention_layernorm, centred)),
            self._build(index, mixer, mix) or partial(self._mix_by_reference, index),
            self._build(index, block, feed) or partial(self._feed_by_reference, index),
            float(getattr(module, "residual_multiplier", 1)),
        )

    def _build(self, index: int, module: Any, make: Callable[[], Callable]) -> Callable | None:
        try:
            return make()
        except NoKernel as why:
            self.fallbacks[f"{type(module).__name__}: {why}"].append(index)
            return None

    def _mix_by_reference(self, index: int, x: Tensor, step: Staged) -> Tensor:
        return self.reference.mix(index, x, step.batch).contiguous()

    def _feed_by_reference(self, index: int, x: Tensor, ids: Tensor) -> Update:
        on_host = ids.cpu().long()
        out = self.reference.feed_forward(index, x, on_host.numpy())
        ids.copy_(on_host)
        return Update(out.contiguous())

    def refresh(self) -> None:
        """The kernels read the weights themselves, and nothing derived from them."""

    def embed(self, tokens: np.ndarray) -> Tensor:
        return self.reference.embed(tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        head, divisor = self.model.module.lm_head, self.model.logit_divisor
        with torch.cuda.device_of(hidden):
            logits = F.linear(rms_norm(hidden.to(self.model.dtype), self.norm), head.weight, head.bias).float()
        return logits if divisor == 1 else logits.div_(divisor)

    def run(
        self, layers: range, hidden: Tensor, batch: Batch, experts: np.ndarray, progress: Callable[[], None]
    ) -> Tensor:
        layout, count = self.stage.send(batch, experts), len(hidden)
        known = self.graphs.find((layers, layout), partial(self.stage.view, layout))
        step, step.batch = known.step, batch
        x = step.x[:count].copy_(hidden)
        with torch.cuda.device_of(x):  # Triton launches on the current device, wherever its tensors are
            self.graphs.run(known, partial(self.queue, layers, step, progress))
        x = x.clone()
        experts[:] = step.experts.cpu().numpy()[:, :count]
        if x.is_cuda and not experts.size:  # nothing came back, but the step's time and faults belong to this call
            torch.cuda.synchronize(x.device)
        return x

    def queue(self, layers: range, step: Staged, progress: Callable[[], None]) -> None:
        """Advances step.x in place. Only a block that fell back waits for the device."""
        rotary, x = self.model.module.model.rotary_emb, step.x
        angles = step.positions[:, None] * rotary.inv_freq.float()
        step.cos, step.sin = angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling
        update, scale = None, 1.0  # each block's output joins x in the kernel of the norm after it
        for index, ids in zip(layers, step.experts):
            norms, mixer, feed_forward, own_scale = self.layers[index]
            mixed = Update(mixer(rms_norm(x, norms[0], update, scale), step))
            update, scale = feed_forward(rms_norm(x, norms[1], mixed, own_scale), ids), own_scale
            progress()
        rms_norm(x, norms[0], update, scale)  # only for adding the last update to x
        del step.cos, step.sin
