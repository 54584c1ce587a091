"""The CUDA backend. Activations keep the model's dtype between kernels, and are float32 inside them.

A step uploads its batch in one copy, launches every layer or replays their CUDA graph,
and queues a copy of the experts' ids.
"""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cuda.connections import Body, CudaBlock, ResidualStream, connected, merger_of
from shards.backends.cuda.feed_forward import Dense, Experts, ExpertsKernel, Moe, ParallelMoe
from shards.backends.cuda.graphs import GraphCache
from shards.backends.cuda.host_experts import Host, HostExperts
from shards.backends.cuda.input_buffers import DeviceBatch, InputBuffers, Needs
from shards.backends.cuda.mixers import Attention, CompressedAttention, LatentAttention
from shards.backends.cuda.norms import BlockOutput, rms_norm
from shards.backends.cuda.recurrent_mixers import DeltaNet, Mamba, Ngram, ShortConv
from shards.backends.cuda.weights import Linear, norm_of
from shards.backends.pinned import Downloads
from shards.backends.reference import ReferenceBackend
from shards.backends.tuned import Caches, Head, TorchCode, TunedBackend
from shards.model.cache import PagedCache, RecurrentCache
from shards.model.parts import rope_of
from shards.model.spec import (
    AttentionSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    FeedForwardSpec,
    HeadSpec,
    LinearSpec,
    MambaSpec,
    MixerSpec,
    MlaSpec,
    MoeSpec,
    NgramSpec,
    NormSpec,
    ParallelMoeSpec,
    ResidualSpec,
    RopeSpec,
    ShortConvSpec,
)


class CudaBackend(TunedBackend[ResidualStream, DeviceBatch, Tensor]):
    name = "cuda"

    def __init__(self, reference: ReferenceBackend, threads: int = 1) -> None:
        """`threads` are for experts in host memory."""
        self.host = Host(reference.model, threads)
        self.needs = Needs()
        self.capturable = True  # transformers' code synchronises with the host, and knows nothing of padding
        super().__init__(reference)
        torch.cuda.empty_cache()  # fusing matrices freed their parts, and cuBLAS and Triton allocate outside torch
        model = self.model
        width = model.streams * model.config.text.hidden_size
        on_device = (tensor for key, tensor in model.module.named_parameters() if ".experts." not in key)
        like = next(on_device).new_empty((0, width), dtype=model.dtype)
        self.no_rope = RopeSpec(like.new_empty(0, dtype=torch.float32), 1.0)
        self.inputs = InputBuffers(self.needs, like, padded=self.capturable)
        self.graphs = GraphCache(enabled=like.is_cuda and self.capturable)

    def refresh(self) -> None:
        """The GPU's kernels read the weights themselves, and nothing derived from them."""
        self.host.refresh()

    def embed(self, tokens: np.ndarray) -> Tensor:
        return self.reference.embed(tokens)

    def run(
        self,
        layers: range,
        hidden: Tensor,
        batch: Batch,
        experts: np.ndarray,
        progress: Callable[[], None],
        downloads: Downloads | None = None,
    ) -> Tensor:
        num_tokens = len(hidden)
        layout = self.inputs.upload(batch, experts, layers)
        entry = self.graphs.entry((layers, layout), partial(self.inputs.view, layout))
        device_batch = entry.batch
        device_batch.host = batch
        self.host.progress = progress
        x = device_batch.x[:num_tokens].copy_(hidden)
        with torch.cuda.device_of(x):  # Triton launches on the current device, wherever its tensors are
            self.graphs.run(entry, partial(self.launch_layers, layers, device_batch, progress))
        self.needs.drafts.keep(batch)
        x = x.clone()
        if device_batch.indices is not None:
            batch.carried["indices"] = device_batch.indices[:num_tokens].clone()
        pending = downloads or Downloads(x.device)
        pending.fill(experts, device_batch.experts[:, :num_tokens])
        if downloads is None:
            pending.wait()
        return x

    def record(self, layers: range, batch: Batch) -> bool:
        """Records the graph for steps of this batch's shape, unless it exists. Returns whether it was new.

        Every row runs as padding, which reads no experts and writes no cache.
        """
        experts = np.full((len(layers), len(batch.positions), self.model.config.top_k), -1)
        layout = self.inputs.upload(batch, experts, layers, as_padding=True)
        self.needs.drafts.keep(batch)  # for a next batch that accepts them
        entry = self.graphs.entry((layers, layout), partial(self.inputs.view, layout))
        if entry.graph:
            return False
        entry.batch.host = batch
        with torch.cuda.device_of(entry.batch.x):
            self.graphs.record(entry, partial(self.launch_layers, layers, entry.batch, lambda: None))
        return True

    def launch_layers(self, layers: range, batch: DeviceBatch, progress: Callable[[], None]) -> None:
        """Advances batch.x in place. Only experts on the host and blocks that fell back wait for the device."""
        batch.frequencies = lambda name: rope_of(self.model.module, name) or self.no_rope
        batch.indices = batch.sides.get("indices")
        stream = ResidualStream(batch.x)
        self.run_layers(layers, stream, batch, batch.experts, progress)
        stream.flush()
        batch.ropes.clear()
        if "indices" not in self.model.config.carried_into(layers.stop):  # or each graph would hold its own
            batch.indices = None

    def mixer_block(self, spec: MixerSpec, residual: ResidualSpec, caches: Caches) -> CudaBlock:
        return connected(self._mixer(spec, caches), residual)

    def _mixer(self, spec: MixerSpec, caches: Caches) -> Body:
        match spec, caches["mixer"]:
            case AttentionSpec() as attention, PagedCache() as cache:
                return Attention(attention, cache, caches, self.needs)
            case MlaSpec() as mla, PagedCache() as cache:
                return LatentAttention(mla, cache, caches, self.needs)
            case CompressedAttentionSpec() as compressed, PagedCache() as cache:
                return CompressedAttention(compressed, cache, caches, self.needs)
            case DeltaNetSpec() as delta_net, RecurrentCache() as state:
                return DeltaNet(delta_net, state, self.needs)
            case MambaSpec() as mamba, RecurrentCache() as state:
                return Mamba(mamba, state, self.needs)
            case ShortConvSpec() as conv, RecurrentCache() as state:
                return ShortConv(conv, state, self.needs)
        assert isinstance(spec, NgramSpec)
        return Ngram(spec, caches, self.needs)

    def feed_forward_block(self, spec: FeedForwardSpec, residual: ResidualSpec) -> CudaBlock:
        if isinstance(spec, MoeSpec):
            return connected(Moe(spec, self.experts_kernel(spec.experts), self.needs), residual)
        if isinstance(spec, ParallelMoeSpec):
            return connected(ParallelMoe(spec, self.experts_kernel(spec.experts)), residual)
        return connected(Dense(spec), residual)

    def torch_block(self, code: TorchCode, residual: ResidualSpec | None) -> CudaBlock:
        self.capturable = False

        def run(x: Tensor, batch: DeviceBatch, ids: Tensor) -> Tensor:
            on_host = ids.cpu().long()
            if batch.indices is not None:
                batch.host.carried["indices"] = batch.indices
            output = code(x, batch.host, on_host.numpy())
            batch.indices = batch.host.carried.get("indices")
            ids.copy_(on_host)
            return output

        def whole_layer(stream: ResidualStream, batch: DeviceBatch, ids: Tensor) -> None:
            stream.flush()
            stream.x.copy_(run(stream.x, batch, ids))

        if residual is None:
            return whole_layer
        return connected(lambda x, batch, ids: BlockOutput(run(x, batch, ids).contiguous()), residual)

    def experts_kernel(self, spec: ExpertsSpec) -> Experts:
        return HostExperts(spec, self.host) if spec.on_host else ExpertsKernel(spec)

    def mixers_only(self) -> Self:
        return self._mixers_only

    @cached_property
    def _mixers_only(self) -> Self:
        """Made once, since its graphs outlast a `refresh`."""
        twin = super().mixers_only()
        twin.inputs = copy(self.inputs)  # so that each can reallocate its buffers under its own graphs only
        twin.graphs = GraphCache(enabled=self.graphs.enabled)
        return twin

    def norm(self, spec: NormSpec) -> Callable[[Tensor], Tensor]:
        norm = norm_of(spec)

        def run(x: Tensor) -> Tensor:
            with torch.cuda.device_of(x):
                return rms_norm(x.contiguous(), norm)

        return run

    def linear_kernel(self, spec: LinearSpec) -> Callable[[Tensor], Tensor]:
        project = Linear(spec)

        def run(x: Tensor) -> Tensor:
            with torch.cuda.device_of(x):
                return project(x)

        return run

    def head_kernel(self, spec: HeadSpec) -> Head:
        merge = merger_of(spec.streams, self.model.streams)
        norm = norm_of(spec.norm) if spec.norm else None
        project = Linear(spec.linear)
        dtype = self.model.dtype
        divisor = self.model.logit_divisor
        cap = self.model.logit_cap

        def head(hidden: Tensor) -> Tensor:
            with torch.cuda.device_of(hidden):
                merged = merge(hidden.to(dtype))
                logits = project(rms_norm(merged, norm) if norm else merged).float()
            if divisor != 1:
                logits /= divisor
            return logits.div_(cap).tanh_().mul_(cap) if cap else logits

        return head
