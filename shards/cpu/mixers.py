"""The blocks that mix positions, by kind. Each adds to float32 [T, hidden], in place."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from shards.batch import Batch
from shards.cache import PagedCache, RecurrentCache
from shards.cpu import attention, forms, recurrence
from shards.cpu.boxes import Box, box
from shards.cpu.dots import tile_loop
from shards.cpu.emitter import FORMATS
from shards.cpu.jit import kernel
from shards.cpu.matmul import Matrix, linear
from shards.cpu.pointwise import Norm, rms_norm, times_sigmoid
from shards.cpu.residual import Residual, enter, leave
from shards.cpu.weights import demand_vectors, floats, joined, norm_of, stored
from shards.errors import NoKernel
from shards.messages import BLOCK

Array = np.ndarray
Rope = tuple[Array, Array]  # cos and sin, [T, pairs]
NO_SINKS = np.empty(0, np.float32)
NO_NORM = Norm(np.empty(0, np.float32), 0.0)
packed = np.ascontiguousarray  # kernels are compiled for contiguous arrays only


class Places(dict[int, Box]):
    """Where a step's tokens stand. By a cache's ring, it holds all of that in a box."""

    def __init__(self, batch: Batch, rope: Rope) -> None:
        self.batch, self.rope = batch, rope

    def __missing__(self, ring: int) -> Box:
        batch = self.batch
        self[ring] = box((self.rope, *batch.pages(ring), batch.starts, batch.positions))
        return self[ring]


class Heads(NamedTuple):
    """Grouped-query attention, with optional query and key norms, output gate, window and sinks."""

    residual: Residual
    qkv: Matrix
    out: Matrix
    q_norm: Norm
    k_norm: Norm
    keys: Array
    values: Array
    sinks: Array
    number: int  # of query heads
    gated: bool  # each head's query is followed by its gate
    clip: float  # 0: none
    window: int
    scale: float


@kernel()
def _pick(x: Array, first: int, heads: int, width: int, stride: int) -> Array:
    """Copies `heads` runs of `width` columns, which start `stride` apart."""
    out = np.empty((len(x), heads * width), np.float32)
    for token in range(len(x)):
        for head in range(heads):
            source, target = x[token, first + head * stride :], out[token, head * width :]
            for i in range(width):
                target[i] = source[i]
    return out


@kernel()
def _clip(x: Array, limit: float) -> None:
    for token in range(len(x)):
        for i in range(x.shape[1]):
            x[token, i] = min(max(x[token, i], -limit), limit)


@kernel()
def _add_attention(heads: Box, x: Array, places: Box) -> None:
    a, (rope, tables, pages, starts, positions) = heads.value, places.value
    qkv, (_, kv_heads, _, width) = linear(a.qkv, enter(a.residual, x)), a.values.shape
    zero, no, yes = np.int64(0), np.bool_(False), np.bool_(True)  # for a literal, Numba compiles the callee again
    stride = width * (1 + a.gated)
    q, k = _pick(qkv, zero, a.number, width, stride), _pick(qkv, a.number * stride, kv_heads, width, width)
    v = _pick(qkv, a.number * stride + k.shape[1], kv_heads, width, width)
    if a.q_norm.weight.size:
        q, k = rms_norm(a.q_norm, q), rms_norm(a.k_norm, k)
    if a.clip:
        for part in (q, k, v):
            _clip(part, a.clip)
    attention.rotate(q, width, zero, *rope, no)
    attention.rotate(k, width, zero, *rope, no)
    attention.store(a.keys, k, pages, positions, yes)
    attention.store(a.values, v, pages, positions, no)
    mixed = attention.attend(
        q, a.keys, a.values, width, tables, starts, positions, a.window, a.scale, a.sinks, a.qkv.threads, zero
    )
    if a.gated:
        times_sigmoid(mixed, _pick(qkv, width, a.number, width, stride))
    leave(a.residual, x, linear(a.out, mixed))


class Attention:
    def __init__(self, module: Any, residual: Residual, cache: PagedCache, centred: bool, threads: int) -> None:
        demand_vectors(module.head_dim)
        qkv = joined(module.q_proj, module.k_proj, module.v_proj, threads=threads)
        out, normed = joined(module.o_proj, threads=threads), hasattr(module, "q_norm")
        if cache.keys.is_contiguous():  # still empty: from now on every backend sees the keys turned
            cache.keys = cache.keys.view(*cache.keys.shape[:2], module.head_dim, BLOCK).mT
        heads = Heads(
            residual, qkv, out,
            q_norm=norm_of(module.q_norm, centred) if normed else NO_NORM,
            k_norm=norm_of(module.k_norm, centred) if normed else NO_NORM,
            keys=stored(cache.keys.mT).reshape(cache.keys.shape), values=stored(cache.values),
            sinks=floats(module.sinks) if hasattr(module, "sinks") else NO_SINKS,
            number=module.o_proj.in_features // module.head_dim,
            gated=module.q_proj.out_features == 2 * module.o_proj.in_features,
            clip=float(getattr(module.config, "clip_qkv", None) or 0), window=cache.window, scale=float(module.scaling),
        )  # fmt: skip
        self.ring, self.heads = cache.ring, box(heads)

    def __call__(self, x: Array, places: Places) -> None:
        _add_attention(self.heads, x, places[self.ring])


class LatentAttention:
    """MLA, absorbed: queries move into the latent's space, so keys and values are never expanded."""

    def __init__(self, module: Any, residual: Residual, cache: PagedCache, threads: int) -> None:
        self.residual = residual
        self.rank, self.nope, self.heads = module.kv_lora_rank, module.qk_nope_head_dim, module.num_heads
        demand_vectors(self.rank, module.qk_rope_head_dim)
        self.query = joined(module.q_proj or module.q_a_proj, threads=threads)
        self.query_up = None
        if module.q_proj is None:
            self.query_up = norm_of(module.q_a_layernorm), joined(module.q_b_proj, threads=threads)
        self.down, self.norm = joined(module.kv_a_proj_with_mqa, threads=threads), norm_of(module.kv_a_layernorm)
        self.up = stored(module.kv_b_proj.weight).reshape(self.heads, -1, self.rank)
        self.out = joined(module.o_proj, threads=threads)
        self.interleaved, self.scale = bool(module.config.rope_interleave), float(module.scaling)
        self.latents, self.threads = stored(cache.keys), threads
        self.loop = tile_loop(FORMATS[str(self.latents.dtype)], forms.FLOAT32)  # `up` has their dtype

    def __call__(self, x: Array, places: Places) -> None:
        normed, batch, rope = enter(self.residual, x), places.batch, places.rope
        q, latent = linear(self.query, normed), linear(self.down, normed)
        if self.query_up:
            q = linear(self.query_up[1], rms_norm(self.query_up[0], q))
        latent[:, : self.rank] = rms_norm(self.norm, packed(latent[:, : self.rank]))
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
            self.threads, self.loop,
        )  # fmt: skip
        values = attention.expand(mixed.reshape(len(x), self.heads, -1), self.up, self.nope, self.loop)
        leave(self.residual, x, linear(self.out, values))


class DeltaNet:
    """GatedDeltaNet, with its projections apart (Qwen3.5) or grouped per key head (Qwen3-Next)."""

    def __init__(self, module: Any, residual: Residual, cache: RecurrentCache, threads: int) -> None:
        if module.activation != "silu":
            raise NoKernel(f"its activation is {module.activation}")
        keys, values, heads = module.key_dim, module.value_dim, module.num_v_heads
        if hasattr(module, "in_proj_qkvz"):
            self.project = joined(module.in_proj_qkvz, module.in_proj_ba, threads=threads)
            q, k, v, z = _ungroup(module.num_k_heads, 0, keys, keys, values, values)
            b, a = _ungroup(module.num_k_heads, 2 * keys + 2 * values, heads, heads)
            self.columns: list[Any] = [np.concatenate([q, k, v]), z, b, a]
        else:
            parts = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
            self.project = joined(*parts, threads=threads)
            ends = np.cumsum([0, *(part.out_features for part in parts)]).tolist()
            self.columns = [slice(first, end) for first, end in itertools.pairwise(ends)]
        self.taps = floats(module.conv1d.weight[:, 0].T)
        self.rate, self.dt_bias = -np.exp(floats(module.A_log)), floats(module.dt_bias)
        self.norm, self.out = norm_of(module.norm), joined(module.out_proj, threads=threads)
        self.residual, self.conv, self.state = residual, cache.conv.numpy(), cache.state.numpy()

    def __call__(self, x: Array, places: Places) -> None:
        projected, batch = linear(self.project, enter(self.residual, x)), places.batch
        qkv, z, b, a = (packed(projected[:, columns]) for columns in self.columns)
        decay, beta = np.exp(self.rate * np.logaddexp(0, a + self.dt_bias)), np.exp(-np.logaddexp(0, -b))
        qkv = recurrence.convolve(qkv, self.taps, self.conv, batch.starts, batch.states)
        mixed = rms_norm(self.norm, recurrence.delta_rule(qkv, decay, beta, self.state, batch.starts, batch.states)) * z
        times_sigmoid(mixed, z)
        leave(self.residual, x, linear(self.out, mixed))


def _ungroup(groups: int, first: int, *sizes: int) -> list[Array]:
    """The columns of each part, where the parts take turns within each group."""
    columns = first + np.arange(sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.split(columns, np.cumsum(sizes)[:-1] // groups, axis=1)]
