"""The tuned CPU backend. Weights and cache keep the model's dtype; activations are float32 throughout."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cpu.connections import CpuBlock, connected
from shards.backends.cpu.feed_forward import Dense, ExpertsKernel, Moe, ParallelMoe
from shards.backends.cpu.head import OutputHead
from shards.backends.cpu.jit import use_threads
from shards.backends.cpu.matmul import linear
from shards.backends.cpu.metadata import AttentionMetadata, Frequencies
from shards.backends.cpu.mixers import Attention, LatentAttention
from shards.backends.cpu.pointwise import rms_norm
from shards.backends.cpu.recurrent_mixers import DeltaNet, Mamba, Ngram, ShortConv
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.sparse_mixers import CompressedAttention, SparseAttention, SparseLatentAttention
from shards.backends.cpu.weights import floats, matrix_of, norm_of, residual_of
from shards.backends.pinned import Downloads
from shards.backends.reference import ReferenceBackend, RunExperts
from shards.backends.tuned import Caches, Head, TorchCode, TunedBackend
from shards.model.cache import PagedCache, RecurrentCache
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
    MlpSpec,
    MoeSpec,
    NgramSpec,
    NormSpec,
    ParallelMoeSpec,
    ResidualSpec,
    ShortConvSpec,
)

Array = np.ndarray


class CpuBackend(TunedBackend[Array, AttentionMetadata, Array]):
    name = "cpu"

    def __init__(self, reference: ReferenceBackend, threads: int) -> None:
        self.threads = use_threads(threads)
        self.frequencies = Frequencies(reference.model.module)
        super().__init__(reference)

    def refresh(self) -> None:
        """Norms and biases are float32 copies, so the blocks are built again."""
        self.build()

    def embed(self, tokens: Array) -> Tensor:
        model = self.model
        embedded = model.embedding(torch.from_numpy(tokens)).float() * model.embedding_scale
        return embedded.repeat(1, model.streams) if model.streams > 1 else embedded

    def run(
        self,
        layers: range,
        hidden: Tensor,
        batch: Batch,
        experts: Array,
        progress: Callable[[], None],
        downloads: Downloads | None = None,
    ) -> Tensor:
        x = floats(hidden)
        self.run_layers(layers, x, AttentionMetadata(batch, self.frequencies), experts, progress)
        return torch.from_numpy(x)

    def mixer_block(self, spec: MixerSpec, residual: ResidualSpec, caches: Caches) -> CpuBlock:
        return connected(partial(self._mixer, spec, caches), residual, self.threads)

    def _mixer(self, spec: MixerSpec, caches: Caches, residual: Residual) -> CpuBlock:
        threads = self.threads
        match spec, caches["mixer"]:
            case AttentionSpec(indexer=None) as dense, PagedCache() as cache:
                return Attention(dense, residual, cache, threads)
            case AttentionSpec() as sparse, PagedCache() as cache:
                return SparseAttention(sparse, residual, cache, caches, threads)
            case MlaSpec(indexer=None, reuses_indices=False) as mla, PagedCache() as cache:
                return LatentAttention(mla, residual, cache, threads)
            case MlaSpec() as mla, PagedCache() as cache:
                return SparseLatentAttention(mla, residual, cache, caches, threads)
            case CompressedAttentionSpec() as compressed, PagedCache() as cache:
                return CompressedAttention(compressed, residual, cache, caches, threads)
            case DeltaNetSpec() as delta_net, RecurrentCache() as state:
                return DeltaNet(delta_net, residual, state, threads)
            case MambaSpec() as mamba, RecurrentCache() as state:
                return Mamba(mamba, residual, state, threads)
            case ShortConvSpec() as conv, RecurrentCache() as state:
                return ShortConv(conv, residual, state, threads)
        assert isinstance(spec, NgramSpec)
        return Ngram(spec, caches, threads)

    def feed_forward_block(self, spec: FeedForwardSpec, residual: ResidualSpec) -> CpuBlock:
        block = {MlpSpec: Dense, MoeSpec: Moe, ParallelMoeSpec: ParallelMoe}[type(spec)]
        return connected(partial(block, spec, threads=self.threads), residual, self.threads)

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

    def norm(self, spec: NormSpec) -> Callable[[Tensor], Tensor]:
        norm = norm_of(spec)
        return lambda x: torch.from_numpy(rms_norm(norm, floats(x)))

    def linear_kernel(self, spec: LinearSpec) -> Callable[[Tensor], Tensor]:
        matrix = matrix_of(spec, self.threads)
        return lambda x: torch.from_numpy(linear(matrix, floats(x)))

    def head_kernel(self, spec: HeadSpec) -> Head:
        return OutputHead(spec, self.model, self.threads)
