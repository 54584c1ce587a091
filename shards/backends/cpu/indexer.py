"""Compressors, which fill a cache with pooled entries, and the indexers that choose among those."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.cpu import selection
from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.dispatch import microkernel_address
from shards.backends.cpu.codegen.emitter import FORMATS
from shards.backends.cpu.matmul import layout_for, linear
from shards.backends.cpu.metadata import AttentionMetadata
from shards.backends.cpu.pointwise import rms_norm
from shards.backends.cpu.sparse_attention import QUERY_ROWS, Product, score_entries
from shards.backends.cpu.weights import NO_BIAS, floats, matrix_of, norm_of, require_vectors, stored
from shards.backends.tuned import Caches, entries_of, slots_of
from shards.model.spec import CompressorSpec, IndexerSpec
from shards.protocol.messages import BLOCK, cdiv

Array = np.ndarray
f32 = np.float32
contiguous = np.ascontiguousarray  # kernels are compiled for contiguous arrays only
MAX_SCORES = 1 << 22  # that are held at a time


def product_of(cache: Array, group: int, threads: int) -> Product:
    require_vectors(cache.shape[-1])
    layout = layout_for(cache, exact=True)
    return Product(microkernel_address(FORMATS[str(cache.dtype)], layout), layout, group, threads)


class Compressor:
    def __init__(self, spec: CompressorSpec, caches: Caches, name: str, threads: int) -> None:
        self.spec = spec
        self.projections = [matrix_of(each, threads) for each in spec.projections]  # apart: some are never quantised
        self.entries = entries_of(caches, name)
        self.cache = stored(self.entries)[:, None]  # as the kernels take it, with one head
        self.product = product_of(self.cache, spec.group, threads)
        self.tails = slots_of(caches, f"{name}_tail") if spec.group > 1 else None
        self.position_bias = NO_BIAS if spec.position_bias is None else floats(spec.position_bias)
        self.norm = norm_of(spec.norm)

    def store(self, normed: Array, metadata: AttentionMetadata) -> Array:
        """Writes the entries that this step finishes. Returns the projection's columns that come before the keys."""
        spec = self.spec
        batch = metadata.batch
        projected = np.concatenate([linear(projection, normed) for projection in self.projections], 1)
        first = projected.shape[1] - spec.input_width
        keys = projected[:, first:].copy()
        if norm := spec.layer_norm:
            raw = torch.from_numpy(keys[:, : spec.width])
            raw[:] = F.layer_norm(raw, [spec.width], norm.weight.float(), norm.bias.float(), norm.eps)
        (finishing,) = np.nonzero((batch.positions + 1) % spec.group == 0)
        if self.tails is not None:
            keys = self._pool(keys, self.tails, metadata)
        if spec.norm:
            keys = rms_norm(self.norm, keys)
        lasts = batch.positions[finishing]
        metadata.rotate(keys, spec.width, spec.rotary, lasts + 1 - spec.group)
        pages = batch.pages(0)[1][finishing]
        self.entries[pages, lasts % BLOCK // spec.group] = torch.from_numpy(keys).to(self.entries.dtype)
        return projected[:, :first]

    def _pool(self, keys: Array, tails: Tensor, metadata: AttentionMetadata) -> Array:
        """A row for each group that one of the step's tokens finishes."""
        spec = self.spec
        batch = metadata.batch
        if spec.rotary and tails.shape[2] > keys.shape[1]:  # transformers keeps each key's rotary tables beside it
            cos, sin = metadata.rope(spec.rotary.name)
            keys = np.concatenate([keys, cos, cos, sin, sin], 1)
        replay = batch.replay
        finishes = (replay.positions + 1) % spec.group == 0
        pooled = np.zeros((finishes.sum(), spec.width), f32)
        selection.pool(
            x=replay.extend(tails, keys),
            tails=tails.numpy(),
            starts=replay.starts,
            slots=batch.states,
            num_drafts=replay.num_drafts,
            positions=replay.positions,
            position_bias=self.position_bias,
            group=spec.group,
            out=pooled,
        )
        if not replay.drafts:
            return pooled
        return pooled[replay.trim(finishes.cumsum() - 1)[replay.trim(finishes)]]


class Indexer:
    def __init__(self, spec: IndexerSpec, caches: Caches, threads: int) -> None:
        self.spec = spec
        self.keys = Compressor(spec.keys, caches, "index", threads)
        self.q_up = matrix_of(spec.q_up, threads) if spec.q_up else None
        self.q_norm = norm_of(spec.q_norm)
        self.head_weights = matrix_of(spec.head_weights, threads, exact=True) if spec.head_weights else None

    def __call__(self, normed: Array, low_rank: Array, metadata: AttentionMetadata) -> Array:
        """int32 [T, 1 or KV heads, k]: what each token attends to, or -1."""
        spec = self.spec
        positions = metadata.batch.positions
        q = self.keys.store(normed, metadata)
        counts = (positions + 1) // spec.keys.group
        block = spec.block or 1
        competing = counts > spec.budget * block  # the other tokens take all that they see, whatever its score
        q = linear(self.q_up, low_rank) if self.q_up else contiguous(q)
        if spec.q_norm:
            q = rms_norm(self.q_norm, q)
        metadata.rotate(q, spec.keys.width, spec.keys.rotary)
        packed = layouts.pack(q.reshape(-1, spec.keys.width), self.keys.product.layout)
        weights = self._weights(normed)

        most = int(counts.max())
        lists = spec.num_heads if spec.block else 1
        span = block * spec.keys.group if spec.as_positions else 1
        ends = positions + 1 if spec.tail or spec.block else counts * span
        k = min(spec.budget, cdiv(most, block)) * span + spec.tail * (span - 1)
        chosen = np.full((len(q), lists, max(1, k)), -1, np.int32)
        step = max(1, MAX_SCORES // (lists * max(1, most)))
        for first in range(0, len(q), step):
            rows = slice(first, first + step)
            owners = metadata.owners[rows]
            scores = np.zeros((len(owners), lists, most), f32)
            score_entries(
                product=self.keys.product,
                queries=packed[first * spec.num_heads : (first + step) * spec.num_heads],
                weights=weights[rows],
                cache=self.keys.cache,
                tables=metadata.batch.blocks,
                owners=owners,
                counts=counts[rows],
                tiles=self._tiles(owners, competing[rows]),
                out=scores,
            )
            selection.choose(
                scores, counts[rows], block, spec.local_blocks, spec.budget, span, ends[rows], chosen[rows]
            )
        return chosen

    def _weights(self, normed: Array) -> Array:
        """Without transformers' positive factors, which change no choice."""
        if self.head_weights:
            return linear(self.head_weights, normed)
        return NO_BIAS if self.spec.block else np.ones((len(normed), self.spec.num_heads), f32)

    def _tiles(self, owners: Array, competing: Array) -> Array:
        """[n, 2]: runs of one request's tokens, of which at least the last has to choose."""
        size = max(1, QUERY_ROWS // self.spec.num_heads)
        (firsts,) = np.nonzero((np.arange(len(owners)) - owners.searchsorted(owners)) % size == 0)
        ends = np.append(firsts[1:], len(owners))
        return np.stack([firsts, ends], 1)[competing[ends - 1]]
