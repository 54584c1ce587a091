"""The tuned CPU backend. Weights and cache keep the model's dtype; activations are float32 throughout."""

from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cpu.feed_forward import Dense, ExpertsKernel, Moe
from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import linear
from shards.backends.cpu.mixers import Attention, AttentionMetadata, DeltaNet, LatentAttention
from shards.backends.cpu.pointwise import rms_norm
from shards.backends.cpu.residual import add_residual, pre_norm
from shards.backends.cpu.struct_refs import StructRef, struct_ref
from shards.backends.cpu.weights import floats, matrix_of, norm_of, residual_of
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

Array = np.ndarray
CpuBlock = Block[Array, AttentionMetadata, Array]  # adds to the float32 [T, hidden] residual stream, in place


@kernel()
def _logits(head: StructRef, x: Array) -> Array:
    norm, matrix, divisor = head.value
    return linear(matrix, rms_norm(norm, x) / np.float32(divisor))


class CpuBackend(TunedBackend[Array, AttentionMetadata, Array]):
    name = "cpu"

    def __init__(self, reference: ReferenceBackend, threads: int) -> None:
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        self.embed_tokens = reference.model.embedding
        rope = rope_of(reference.model.module) or RopeSpec(torch.zeros(1), 1.0)
        self.inv_freq = floats(rope.inv_freq)
        self.rope_scale = np.float32(rope.scale)
        super().__init__(reference)

    def refresh(self) -> None:
        """Norms and biases are float32 copies, so the blocks are built again."""
        self.build()

    def embed(self, tokens: Array) -> Tensor:
        embedded = self.embed_tokens(torch.from_numpy(tokens)).float() * self.model.embedding_scale
        return embedded if self.model.streams == 1 else embedded.repeat(1, self.model.streams)

    def run(self, layers: range, hidden: Tensor, batch: Batch, experts: Array, progress: Callable[[], None]) -> Tensor:
        x = floats(hidden)
        angles = batch.positions.astype(np.float32)[:, None] * self.inv_freq
        rope = np.cos(angles) * self.rope_scale, np.sin(angles) * self.rope_scale
        self.run_layers(layers, x, AttentionMetadata(batch, rope), experts, progress)
        return torch.from_numpy(x)

    def mixer_block(self, spec: MixerSpec, residual: ResidualSpec, cache: LayerCache) -> CpuBlock:
        if isinstance(spec, DeltaNetSpec):
            assert isinstance(cache, RecurrentCache)
            return DeltaNet(spec, residual_of(residual), cache, self.threads)
        assert isinstance(cache, PagedCache)
        if isinstance(spec, MlaSpec):
            return LatentAttention(spec, residual_of(residual), cache, self.threads)
        return Attention(spec, residual_of(residual), cache, self.threads)

    def feed_forward_block(self, spec: FeedForwardSpec, residual: ResidualSpec) -> CpuBlock:
        if isinstance(spec, MoeSpec):
            return Moe(spec, residual_of(residual), self.threads)
        return Dense(spec, residual_of(residual), self.threads)

    def torch_block(self, code: TorchCode, residual: ResidualSpec | None) -> CpuBlock:
        def whole_layer(x: Array, metadata: AttentionMetadata, ids: Array) -> None:
            x[:] = floats(code(torch.from_numpy(x), metadata.batch, ids))

        if residual is None:
            return whole_layer
        connection = residual_of(residual)

        def block(x: Array, metadata: AttentionMetadata, ids: Array) -> None:
            normed = torch.from_numpy(pre_norm(connection, x))
            add_residual(connection, x, floats(code(normed, metadata.batch, ids)))

        return block

    def experts_kernel(self, spec: ExpertsSpec) -> RunExperts:
        return ExpertsKernel(spec, self.threads)

    def head_kernel(self, spec: HeadSpec) -> Head:
        head = struct_ref((norm_of(spec.norm), matrix_of(spec.linear, self.threads), float(self.model.logit_divisor)))
        return lambda hidden: torch.from_numpy(_logits(head, floats(hidden)))
