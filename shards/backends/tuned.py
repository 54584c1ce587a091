"""What the tuned backends share: the layer loop, and the choice between a device's blocks and transformers' code.

A block that is undescribed, or that the device has no kernel for, runs transformers' own module. If the residual
connections are undescribed, or transformers cannot run that block alone, the whole layer does. In both cases the
routed experts stay on the device's kernels.
"""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Generic, Self, TypeVar

import numpy as np
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.reference import ReferenceBackend, RunExperts
from shards.model.cache import LayerCache, PooledCache, SlotCache
from shards.model.describe.claims import linear
from shards.model.describe.feed_forward import describe_experts
from shards.model.describe.layers import describe_head, describe_layer
from shards.model.hf import Module
from shards.model.spec import (
    BlockSpec,
    ExpertsSpec,
    FeedForwardSpec,
    HeadSpec,
    LinearSpec,
    MixerSpec,
    ResidualSpec,
    Undescribed,
)
from shards.protocol.errors import NoKernel

log = logging.getLogger("lapstrake")
Stream = TypeVar("Stream")  # the residual stream, which blocks advance in place
Metadata = TypeVar("Metadata")  # where the step's tokens lie in the cache, and their rotary tables
Ids = TypeVar("Ids")  # one layer's experts [T, top_k]
Spec = TypeVar("Spec", bound=BlockSpec)
Built = TypeVar("Built")

Block = Callable[[Stream, Metadata, Ids], None]
Caches = dict[str, LayerCache]  # a layer's, by name
Head = Callable[[Tensor], Tensor]  # as `Backend.logits`
TorchCode = Callable[[Tensor, Batch, np.ndarray], Tensor]  # transformers' code, on [T, hidden] and the experts' ids


class TunedBackend(ABC, Generic[Stream, Metadata, Ids]):
    """A device implements the abstract methods. Any that takes a spec may raise `NoKernel` to fall back."""

    def __init__(self, reference: ReferenceBackend) -> None:
        self.reference = reference
        self.model = reference.model
        self.build()
        for fallback in self.fallbacks:
            log.warning("%s", fallback)

    @abstractmethod
    def mixer_block(self, spec: MixerSpec, residual: ResidualSpec, caches: Caches) -> Block[Stream, Metadata, Ids]:
        """A block that mixes positions, in its residual connection."""

    @abstractmethod
    def feed_forward_block(self, spec: FeedForwardSpec, residual: ResidualSpec) -> Block[Stream, Metadata, Ids]:
        """A dense MLP or a mixture of experts, in its residual connection."""

    @abstractmethod
    def torch_block(self, code: TorchCode, residual: ResidualSpec | None) -> Block[Stream, Metadata, Ids]:
        """`code` in this residual connection. Without one, `code` is a whole layer and returns the new stream."""

    @abstractmethod
    def experts_kernel(self, spec: ExpertsSpec) -> RunExperts:
        """The routed experts alone, to be called from transformers' code."""

    @abstractmethod
    def head_kernel(self, spec: HeadSpec) -> Head:
        """The final norm and the output projection."""

    @abstractmethod
    def linear_kernel(self, spec: LinearSpec) -> Callable[[Tensor], Tensor]:
        """As `Backend.linear`."""

    def linear(self, module: Module) -> Callable[[Tensor], Tensor]:
        try:
            return self.linear_kernel(linear(module))
        except NoKernel:
            return self.reference.linear(module)

    def mixers_only(self) -> Self:
        twin = copy(self)
        twin.layers = {index: blocks[:-1] or blocks for index, blocks in self.layers.items()}
        return twin

    def run_layers(
        self, layers: range, stream: Stream, metadata: Metadata, experts: Iterable[Ids], progress: Callable[[], None]
    ) -> None:
        for index, ids in zip(layers, experts):
            for block in self.layers[index]:
                block(stream, metadata, ids)
            progress()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def build(self) -> None:
        """Makes every block from the model's present weights."""
        model = self.model
        self._fallen_back: dict[str, list[int]] = defaultdict(list)  # layer indices, by module and reason
        # The old blocks go first, or each fused matrix would be held twice.
        self.layers: dict[int, tuple[Block[Stream, Metadata, Ids], ...]] = {}
        for index in model.layers:
            self.layers[index] = self._layer(index)
        fallbacks = [
            f"Layers {', '.join(map(str, layers))} run transformers' own {what}"
            for what, layers in self._fallen_back.items()
        ]
        self._head: Head = self.reference.logits
        if model.module.lm_head is not None:
            head = _build_or_explain(self.head_kernel, describe_head(model))
            if isinstance(head, Undescribed):
                fallbacks.append(f"The logits come from transformers' own {head.name}: {head.reason}")
            else:
                self._head = head
        self.fallbacks = tuple(fallbacks)

    def _layer(self, index: int) -> tuple[Block[Stream, Metadata, Ids], ...]:
        layer = self.model.layers[index]
        spec = describe_layer(layer, index, self.model.config)
        experts = describe_experts(layer)
        if isinstance(spec, Undescribed):
            return (self._whole_layer(index, spec, experts),)
        blocks = []
        for residual, block_spec in spec.blocks:
            block = _build_or_explain(partial(self._block, index, residual), block_spec)
            if not isinstance(block, Undescribed):
                blocks.append(block)
            elif not spec.separable:
                return (self._whole_layer(index, Undescribed(spec.name, block.reason), experts),)
            elif not blocks:
                blocks.append(self._mixer_alone(index, block, residual))
            else:
                blocks.append(self._feed_forward_alone(index, block, residual, experts))
        return tuple(blocks)

    def _block(
        self, index: int, residual: ResidualSpec, spec: MixerSpec | FeedForwardSpec
    ) -> Block[Stream, Metadata, Ids]:
        if isinstance(spec, FeedForwardSpec):
            return self.feed_forward_block(spec, residual)
        return self.mixer_block(spec, residual, self.reference.cache.parts[index])

    def _whole_layer(self, index: int, why: Undescribed, experts: ExpertsSpec | None) -> Block[Stream, Metadata, Ids]:
        kernel = self._fall_back(index, why, experts)
        return self.torch_block(partial(self.reference.run_layer, index, run_experts=kernel), None)

    def _mixer_alone(self, index: int, why: Undescribed, residual: ResidualSpec) -> Block[Stream, Metadata, Ids]:
        self._fall_back(index, why, None)
        reference = self.reference
        return self.torch_block(lambda x, batch, ids: reference.run_mixer(index, x, batch), residual)

    def _feed_forward_alone(
        self, index: int, why: Undescribed, residual: ResidualSpec, experts: ExpertsSpec | None
    ) -> Block[Stream, Metadata, Ids]:
        kernel = self._fall_back(index, why, experts)
        reference = self.reference
        return self.torch_block(lambda x, batch, ids: reference.run_feed_forward(index, x, ids, kernel), residual)

    def _fall_back(self, index: int, part: Undescribed, experts: ExpertsSpec | None) -> RunExperts | None:
        """Notes that transformers runs this part. Returns the kernel for the experts inside it, if there is one."""
        what = f"{part.name}: {part.reason}"
        kernel = None if experts is None else _build_or_explain(self.experts_kernel, experts)
        if kernel is None or isinstance(kernel, Undescribed):
            self._fallen_back[what].append(index)
            return None
        self._fallen_back[f"{what} (the experts stay on the tuned kernels)"].append(index)
        return kernel


def entries_of(caches: Caches, name: str) -> Tensor:
    cache = caches[name]
    assert isinstance(cache, PooledCache)
    return cache.entries


def slots_of(caches: Caches, name: str) -> Tensor:
    cache = caches[name]
    assert isinstance(cache, SlotCache)
    return cache.values


def _build_or_explain(build: Callable[[Spec], Built], spec: Spec | Undescribed) -> Built | Undescribed:
    if isinstance(spec, Undescribed):
        return spec
    try:
        return build(spec)
    except NoKernel as why:
        return Undescribed(spec.name, str(why))
