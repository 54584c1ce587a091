"""The blocks in which a token reads only the keys that were chosen for it. Each adds to float32 [T, hidden]."""

import numpy as np
import torch

from shards.backends.cpu import attention
from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.indexer import Compressor, Indexer, product_of
from shards.backends.cpu.matmul import grouped_gemm, linear
from shards.backends.cpu.metadata import AttentionMetadata
from shards.backends.cpu.mixers import LatentAttention
from shards.backends.cpu.pointwise import mul_sigmoid, rms_norm
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.sparse_attention import MASKED, Product, attend_chosen
from shards.backends.cpu.weights import floats, matrix_of, norm_of, stored
from shards.backends.fusion import fuse
from shards.backends.tuned import Caches
from shards.model.cache import PagedCache
from shards.model.spec import AttentionSpec, CompressedAttentionSpec, LinearSpec, MlaSpec

Array = np.ndarray
f32 = np.float32
contiguous = np.ascontiguousarray  # kernels are compiled for contiguous arrays only


class Softmax:
    """One step's attention, which may go over several caches in turn. q: [T, heads, width]."""

    def __init__(self, q: Array, scale: float, value_width: int, product: Product, sinks: Array | None = None) -> None:
        tokens, heads, width = q.shape
        self.scale = f32(scale)
        self.queries = layouts.pack(q.reshape(-1, width), product.layout)
        self.out = np.zeros((tokens, heads, value_width), f32)
        # A sink is a first score that has no value.
        self.log_sums = np.full((tokens, heads), MASKED if sinks is None else sinks, f32)

    def extend(
        self, product: Product, keys: Array, values: Array, tables: Array, owners: Array, chosen: Array
    ) -> Array:
        """Returns the output so far, [T, heads * value_width]."""
        attend_chosen(product, self.queries, self.scale, keys, values, tables, owners, chosen, self.out, self.log_sums)
        return self.out.reshape(len(self.out), -1)


class SparseAttention:
    """Keys stay in rows here, since each is read on its own."""

    def __init__(
        self, spec: AttentionSpec, residual: Residual, cache: PagedCache, caches: Caches, threads: int
    ) -> None:
        assert spec.indexer and spec.qk_norms
        self.spec = spec
        self.residual = residual
        self.qkv = matrix_of(fuse(*spec.projections), threads)
        self.q_norm, self.k_norm = map(norm_of, spec.qk_norms)
        self.out = matrix_of(spec.out, threads)
        self.keys = stored(cache.keys)
        self.values = stored(cache.values)
        self.product = product_of(self.keys, 1, threads)
        self.indexer = Indexer(spec.indexer, caches, threads)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        spec = self.spec
        batch = metadata.batch
        width = spec.head_dim
        normed = pre_norm(self.residual, x)
        q, k, v = np.split(linear(self.qkv, normed), [spec.q.out_features, -spec.k.out_features], 1)
        heads = q.reshape(len(x), spec.num_heads, -1)
        q = rms_norm(self.q_norm, contiguous(heads[..., :width]).reshape(len(x), -1))
        k = rms_norm(self.k_norm, contiguous(k))
        metadata.rotate(q, width, spec.rotary)
        metadata.rotate(k, width, spec.rotary)
        tables, pages = batch.pages(0)
        attention.store(self.keys, k, pages, batch.positions, False)
        attention.store(self.values, contiguous(v), pages, batch.positions, False)

        chosen = self.indexer(normed, normed, metadata)
        softmax = Softmax(q.reshape(len(x), -1, width), spec.scale, width, self.product)
        mixed = softmax.extend(self.product, self.keys, self.values, tables, metadata.owners, chosen)
        if spec.gated:
            mul_sigmoid(mixed, contiguous(heads[..., width:]).reshape(len(x), -1))
        add_residual(self.residual, x, linear(self.out, mixed))


class SparseLatentAttention(LatentAttention):
    def __init__(self, spec: MlaSpec, residual: Residual, cache: PagedCache, caches: Caches, threads: int) -> None:
        super().__init__(spec, residual, cache, threads)
        self.product = product_of(self.latents, 1, threads)
        self.indexer = Indexer(spec.indexer, caches, threads) if spec.indexer else None

    def choose(self, normed: Array, low_rank: Array, metadata: AttentionMetadata) -> None:
        if self.indexer:
            metadata.batch.carried["indices"] = torch.from_numpy(self.indexer(normed, low_rank, metadata)[:, 0])

    def attend(self, q: Array, metadata: AttentionMetadata) -> Array:
        spec = self.spec
        batch = metadata.batch
        chosen = contiguous(batch.carried["indices"].numpy()[:, None])
        softmax = Softmax(q.reshape(len(q), spec.num_heads, -1), spec.scale, spec.rank, self.product)
        return softmax.extend(self.product, self.latents, self.latents, batch.blocks, metadata.owners, chosen)


class CompressedAttention:
    def __init__(
        self, spec: CompressedAttentionSpec, residual: Residual, cache: PagedCache, caches: Caches, threads: int
    ) -> None:
        self.spec = spec
        self.residual = residual
        self.down = matrix_of(fuse(spec.q, spec.kv), threads)
        self.q_norm = norm_of(spec.q_up[0])
        self.q_up = matrix_of(spec.q_up[1], threads)
        self.head_norm = norm_of(spec.head_norm)
        self.kv_norm = norm_of(spec.kv_norm)
        self.out_groups = matrix_of(LinearSpec(spec.out_groups.unflatten(0, (spec.num_groups, -1))), threads)
        self.out = matrix_of(spec.out, threads)
        self.sinks = floats(spec.sinks)
        self.ring = cache.ring
        self.keys = stored(cache.keys)
        self.product = product_of(self.keys, 1, threads)
        self.compressor = Compressor(spec.compressor, caches, "compressed", threads) if spec.compressor else None
        self.indexer = Indexer(spec.indexer, caches, threads) if spec.indexer else None

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        spec = self.spec
        positions = metadata.batch.positions
        width = spec.head_dim
        normed = pre_norm(self.residual, x)
        both = linear(self.down, normed)
        low_rank = rms_norm(self.q_norm, contiguous(both[:, :-width]))
        q = rms_norm(self.head_norm, linear(self.q_up, low_rank))
        kv = rms_norm(self.kv_norm, contiguous(both[:, -width:]))
        metadata.rotate(q, width, spec.rotary)
        metadata.rotate(kv, width, spec.rotary)
        tables, pages = metadata.batch.pages(self.ring)
        attention.store(self.keys, kv, pages, positions, False)

        softmax = Softmax(q.reshape(len(x), -1, width), spec.scale, width, self.product, self.sinks)
        window = (positions[:, None, None] - np.arange(spec.window)).astype(np.int32)
        mixed = softmax.extend(self.product, self.keys, self.keys, tables, metadata.owners, window)
        if compressor := self.compressor:
            compressor.store(normed, metadata)
            if self.indexer:
                chosen = self.indexer(normed, low_rank, metadata)
            else:
                counts = (positions + 1) // compressor.spec.group
                chosen = (counts[:, None, None] - 1 - np.arange(max(1, counts.max()))).astype(np.int32)
            entries = compressor.cache
            mixed = softmax.extend(compressor.product, entries, entries, metadata.batch.blocks, metadata.owners, chosen)
        metadata.rotate(mixed, width, spec.rotary, -positions)  # the values were rotated as keys
        add_residual(self.residual, x, linear(self.out, self._by_groups(mixed)))

    def _by_groups(self, mixed: Array) -> Array:
        """Each group of heads through its own matrix, as a grouped GEMM."""
        tokens = len(mixed)
        groups = self.spec.num_groups
        index = np.arange(tokens * groups).reshape(tokens, groups).T.ravel()
        out = grouped_gemm(self.out_groups, mixed.reshape(tokens * groups, -1), index, np.arange(groups + 1) * tokens)
        return contiguous(out.reshape(groups, tokens, -1).swapaxes(0, 1)).reshape(tokens, -1)
