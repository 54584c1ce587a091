"""The blocks that mix positions, by kind. Each takes float32 [T, hidden] and the step's rotary angles."""

import itertools
from typing import Any

import numpy as np

from shards.batch import Batch
from shards.cache import PagedCache, RecurrentCache
from shards.cpu import attention, pointwise, recurrence
from shards.cpu.weights import Matrix, Norm, demand_vectors, floats, stored
from shards.errors import NoKernel
from shards.messages import BLOCK

Array = np.ndarray
Rope = tuple[Array, Array]  # cos and sin, [T, pairs]
NO_SINKS = np.empty(0, np.float32)
packed = np.ascontiguousarray  # kernels are compiled for contiguous arrays only


class Attention:
    """Grouped-query attention, with optional query and key norms, output gate, window and sinks."""

    def __init__(self, module: Any, cache: PagedCache, centred: bool, threads: int) -> None:
        demand_vectors(module.head_dim)
        self.width, self.scale, self.threads = module.head_dim, float(module.scaling), threads
        self.queries, self.kv = module.q_proj.out_features, module.k_proj.out_features
        self.gated = self.queries == 2 * module.o_proj.in_features  # each head's query is followed by its gate
        self.qkv = Matrix.of(module.q_proj, module.k_proj, module.v_proj, threads=threads)
        self.out = Matrix.of(module.o_proj, threads=threads)
        self.norms = [Norm(module.q_norm, centred), Norm(module.k_norm, centred)] if hasattr(module, "q_norm") else []
        self.clip = getattr(module.config, "clip_qkv", None)
        self.sinks = floats(module.sinks) if hasattr(module, "sinks") else NO_SINKS
        pages, heads = cache.keys.shape[:2]
        if cache.keys.is_contiguous():  # still empty: from now on every backend sees the keys turned
            cache.keys = cache.keys.view(pages, heads, self.width, BLOCK).mT
        self.cache, self.keys, self.values = (
            cache,
            stored(cache.keys.mT).reshape(cache.keys.shape),
            stored(cache.values),
        )

    def __call__(self, x: Array, batch: Batch, rope: Rope) -> Array:
        qkv = self.qkv(x)
        q, k, v = qkv[:, : self.queries], packed(qkv[:, self.queries : -self.kv]), packed(qkv[:, -self.kv :])
        if self.gated:
            q, gate = (packed(q.reshape(len(x), -1, 2, self.width)[:, :, i]).reshape(len(x), -1) for i in (0, 1))
        q = packed(q)
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        if self.clip is not None:
            q, k, v = (part.clip(-self.clip, self.clip) for part in (q, k, v))
        attention.rotate(q, self.width, 0, *rope, False)
        attention.rotate(k, self.width, 0, *rope, False)
        tables, pages = batch.pages(self.cache.ring)
        attention.store(self.keys, k, pages, batch.positions, True)
        attention.store(self.values, v, pages, batch.positions, False)
        mixed = attention.attend(
            q, self.keys, self.values, self.width, tables, batch.starts, batch.positions, self.cache.window,
            self.scale, self.sinks, self.threads,
        )  # fmt: skip
        if self.gated:
            pointwise.times_sigmoid(mixed, gate)
        return self.out(mixed)


class LatentAttention:
    """MLA, absorbed: queries move into the latent's space, so keys and values are never expanded."""

    def __init__(self, module: Any, cache: PagedCache, threads: int) -> None:
        self.rank, self.nope, self.heads = module.kv_lora_rank, module.qk_nope_head_dim, module.num_heads
        demand_vectors(self.rank, module.qk_rope_head_dim)
        if module.q_proj is not None:
            self.query: list[Any] = [Matrix.of(module.q_proj, threads=threads)]
        else:
            down, up = Matrix.of(module.q_a_proj, threads=threads), Matrix.of(module.q_b_proj, threads=threads)
            self.query = [down, Norm(module.q_a_layernorm, False), up]
        self.down, self.norm = Matrix.of(module.kv_a_proj_with_mqa, threads=threads), Norm(module.kv_a_layernorm, False)
        self.up = stored(module.kv_b_proj.weight).reshape(self.heads, -1, self.rank)
        self.out = Matrix.of(module.o_proj, threads=threads)
        self.interleaved, self.scale = bool(module.config.rope_interleave), float(module.scaling)
        self.latents, self.threads = stored(cache.keys), threads

    def __call__(self, x: Array, batch: Batch, rope: Rope) -> Array:
        q, latent = x, self.down(x)
        for stage in self.query:
            q = stage(q)
        latent[:, : self.rank] = self.norm(packed(latent[:, : self.rank]))
        attention.rotate(q, q.shape[1] // self.heads, self.nope, *rope, self.interleaved)
        attention.rotate(latent, latent.shape[1], self.rank, *rope, self.interleaved)
        if self.interleaved:  # transformers caches the pairs' first halves, then their second halves
            for part, first in ((q.reshape(len(x), self.heads, -1), self.nope), (latent, self.rank)):
                part[..., first:] = np.concatenate([part[..., first::2], part[..., first + 1 :: 2]], -1)
        tables, pages = batch.pages(0)
        attention.store(self.latents, latent, pages, batch.positions, False)
        q = attention.absorb(q.reshape(len(x), self.heads, -1), self.up, self.nope)
        mixed = attention.attend(
            q, self.latents, self.latents, self.rank, tables, batch.starts, batch.positions, 0, self.scale, NO_SINKS,
            self.threads,
        )  # fmt: skip
        return self.out(attention.expand(mixed.reshape(len(x), self.heads, -1), self.up, self.nope))


class DeltaNet:
    """GatedDeltaNet, with its projections apart (Qwen3.5) or grouped per key head (Qwen3-Next)."""

    def __init__(self, module: Any, cache: RecurrentCache, threads: int) -> None:
        if module.activation != "silu":
            raise NoKernel(f"its activation is {module.activation}")
        keys, values, heads = module.key_dim, module.value_dim, module.num_v_heads
        if hasattr(module, "in_proj_qkvz"):
            self.project = Matrix.of(module.in_proj_qkvz, module.in_proj_ba, threads=threads)
            q, k, v, z = _ungroup(module.num_k_heads, 0, keys, keys, values, values)
            b, a = _ungroup(module.num_k_heads, 2 * keys + 2 * values, heads, heads)
            self.columns: list[Any] = [np.concatenate([q, k, v]), z, b, a]
        else:
            parts = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
            self.project = Matrix.of(*parts, threads=threads)
            ends = np.cumsum([0, *(part.out_features for part in parts)]).tolist()
            self.columns = [slice(first, end) for first, end in itertools.pairwise(ends)]
        self.taps = floats(module.conv1d.weight[:, 0].T)
        self.rate, self.dt_bias = -np.exp(floats(module.A_log)), floats(module.dt_bias)
        self.norm, self.out = Norm(module.norm, False), Matrix.of(module.out_proj, threads=threads)
        self.conv, self.state = cache.conv.numpy(), cache.state.numpy()

    def __call__(self, x: Array, batch: Batch, rope: Rope) -> Array:
        projected = self.project(x)
        qkv, z, b, a = (packed(projected[:, columns]) for columns in self.columns)
        decay, beta = np.exp(self.rate * np.logaddexp(0, a + self.dt_bias)), np.exp(-np.logaddexp(0, -b))
        qkv = recurrence.convolve(qkv, self.taps, self.conv, batch.starts, batch.states)
        mixed = self.norm(recurrence.delta_rule(qkv, decay, beta, self.state, batch.starts, batch.states)) * z
        pointwise.times_sigmoid(mixed, z)
        return self.out(mixed)


def _ungroup(groups: int, first: int, *sizes: int) -> list[Array]:
    """The columns of each part, where the parts take turns within each group."""
    columns = first + np.arange(sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.split(columns, np.cumsum(sizes)[:-1] // groups, axis=1)]
