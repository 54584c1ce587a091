"""The CUDA backend. Activations keep the model's dtype between kernels, and are float32 inside them.

A step uploads its batch in one copy, launches every layer or replays their CUDA graph,
and copies the experts' ids back.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cuda.feed_forward import Dense, ExpertsKernel, Moe
from shards.backends.cuda.graphs import GraphCache
from shards.backends.cuda.input_buffers import DeviceBatch, InputBuffers
from shards.backends.cuda.mixers import Attention, DeltaNet, LatentAttention
from shards.backends.cuda.norms import BlockOutput, Norm, rms_norm
from shards.backends.cuda.split_kv import AttentionGeometry
from shards.backends.cuda.weights import Linear, norm_of
from shards.backends.reference import ReferenceBackend, RunExperts
from shards.backends.tuned import Block, Head, TorchCode, TunedBackend
from shards.model.cache import LayerCache, PagedCache, RecurrentCache
from shards.model.parts import rope_of
from shards.model.spec import (
    DeltaNetSpec,
    ExpertsSpec,
    FeedForwardSpec,
    HeadSpec,
    MixerSpec,
    MlaSpec,
    MoeSpec,
    ResidualSpec,
    RopeSpec,
)


class ResidualStream:
    """x, and the latest block's output. The next norm adds that output to x: a fused add and RMSNorm."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.pending: BlockOutput | None = None
        self.scale = 1.0  # of `pending`
        self.norm: Norm | None = None  # of the block that left `pending`

    def flush(self) -> None:
        """Adds the pending output where no norm follows. The norm's own result is dropped."""
        if self.pending is not None and self.norm is not None:
            rms_norm(self.x, self.norm, self.pending, self.scale)
            self.pending = None


CudaBlock = Block[ResidualStream, DeviceBatch, Tensor]
# Takes the normed [T, hidden], the batch and the experts' ids.
Body = Callable[[Tensor, DeviceBatch, Tensor], BlockOutput]


def _in_residual(body: Body, residual: ResidualSpec) -> CudaBlock:
    norm = norm_of(residual.norm)

    def block(stream: ResidualStream, batch: DeviceBatch, ids: Tensor) -> None:
        stream.pending = body(rms_norm(stream.x, norm, stream.pending, stream.scale), batch, ids)
        stream.scale = residual.scale
        stream.norm = norm

    return block


class CudaBackend(TunedBackend[ResidualStream, DeviceBatch, Tensor]):
    name = "cuda"

    def __init__(self, reference: ReferenceBackend) -> None:
        self.geometries: set[AttentionGeometry] = set()  # of the attention blocks
        self.capturable = True  # transformers' code synchronises with the host, and knows nothing of padding
        super().__init__(reference)
        torch.cuda.empty_cache()  # fusing matrices freed their parts, and cuBLAS and Triton allocate outside torch
        self.rope = rope_of(self.model.module) or RopeSpec(torch.zeros(1, device=self.model.device), 1.0)
        width = self.model.streams * self.model.config.text.hidden_size
        like = self.rope.inv_freq.new_empty((0, width), dtype=self.model.dtype)
        self.inputs = InputBuffers(self.geometries, like, padded=self.capturable)
        self.graphs = GraphCache(enabled=like.is_cuda and self.capturable)

    def refresh(self) -> None:
        """The kernels read the weights themselves, and nothing derived from them."""

    def embed(self, tokens: np.ndarray) -> Tensor:
        return self.reference.embed(tokens)

    def run(
        self, layers: range, hidden: Tensor, batch: Batch, experts: np.ndarray, progress: Callable[[], None]
    ) -> Tensor:
        num_tokens = len(hidden)
        layout = self.inputs.upload(batch, experts)
        entry = self.graphs.entry((layers, layout), partial(self.inputs.view, layout))
        device_batch = entry.batch
        device_batch.host = batch
        x = device_batch.x[:num_tokens].copy_(hidden)
        with torch.cuda.device_of(x):  # Triton launches on the current device, wherever its tensors are
            self.graphs.run(entry, partial(self.launch_layers, layers, device_batch, progress))
        x = x.clone()
        experts[:] = device_batch.experts.cpu().numpy()[:, :num_tokens]
        if x.is_cuda and not experts.size:  # no copy synchronised, but the step's time and faults belong to this call
            torch.cuda.synchronize(x.device)
        return x

    def launch_layers(self, layers: range, batch: DeviceBatch, progress: Callable[[], None]) -> None:
        """Advances batch.x in place. Only a block that fell back waits for the device."""
        angles = batch.positions[:, None] * self.rope.inv_freq.float()
        batch.cos = angles.cos() * self.rope.scale
        batch.sin = angles.sin() * self.rope.scale
        stream = ResidualStream(batch.x)
        self.run_layers(layers, stream, batch, batch.experts, progress)
        stream.flush()
        del batch.cos, batch.sin

    def mixer_block(self, spec: MixerSpec, residual: ResidualSpec, cache: LayerCache) -> CudaBlock:
        if isinstance(spec, DeltaNetSpec):
            assert isinstance(cache, RecurrentCache)
            return _in_residual(DeltaNet(spec, cache), residual)
        assert isinstance(cache, PagedCache)
        attention = LatentAttention(spec, cache) if isinstance(spec, MlaSpec) else Attention(spec, cache)
        self.geometries.add(attention.geometry)
        return _in_residual(attention, residual)

    def feed_forward_block(self, spec: FeedForwardSpec, residual: ResidualSpec) -> CudaBlock:
        return _in_residual(Moe(spec) if isinstance(spec, MoeSpec) else Dense(spec), residual)

    def torch_block(self, code: TorchCode, residual: ResidualSpec | None) -> CudaBlock:
        self.capturable = False

        def run(x: Tensor, batch: DeviceBatch, ids: Tensor) -> Tensor:
            on_host = ids.cpu().long()
            output = code(x, batch.host, on_host.numpy())
            ids.copy_(on_host)
            return output

        def whole_layer(stream: ResidualStream, batch: DeviceBatch, ids: Tensor) -> None:
            stream.flush()
            stream.x.copy_(run(stream.x, batch, ids))

        if residual is None:
            return whole_layer
        return _in_residual(lambda x, batch, ids: BlockOutput(run(x, batch, ids).contiguous()), residual)

    def experts_kernel(self, spec: ExpertsSpec) -> RunExperts:
        return ExpertsKernel(spec)

    def head_kernel(self, spec: HeadSpec) -> Head:
        norm = norm_of(spec.norm)
        project = Linear(spec.linear)
        dtype = self.model.dtype
        divisor = self.model.logit_divisor

        def head(hidden: Tensor) -> Tensor:
            with torch.cuda.device_of(hidden):
                logits = project(rms_norm(hidden.to(dtype), norm)).float()
            return logits if divisor == 1 else logits.div_(divisor)

        return head
