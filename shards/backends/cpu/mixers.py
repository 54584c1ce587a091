"""Attention and MLA, as blocks. Each adds to float32 [T, hidden], in place."""

from typing import NamedTuple

import numpy as np

from shards.backends.cpu import attention
from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.dispatch import microkernel_address
from shards.backends.cpu.codegen.emitter import FORMATS
from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import Matrix, linear
from shards.backends.cpu.metadata import AttentionMetadata
from shards.backends.cpu.paged_attention import KvPages, attend, kv_pages, latent_pages
from shards.backends.cpu.pointwise import Norm, mul_sigmoid, rms_norm
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.struct_refs import StructRef, struct_ref
from shards.backends.cpu.weights import NO_NORM, floats, matrix_of, norm_of, require_vectors, stored
from shards.backends.fusion import fuse
from shards.model.cache import PagedCache
from shards.model.spec import AttentionSpec, MlaSpec

Array = np.ndarray
NO_SINKS = np.empty(0, np.float32)
NO_CACHE_SCALES = np.empty((0, 0, 0, 0), np.float32)
contiguous = np.ascontiguousarray  # kernels are compiled for contiguous arrays only


class AttentionWeights(NamedTuple):
    """An `AttentionSpec` and its cache, for the kernel."""

    residual: Residual
    qkv: Matrix
    out: Matrix
    q_norm: Norm
    k_norm: Norm
    v_norm: Norm
    cache_format: int
    keys: Array  # as bytes, like the next
    values: Array
    scales: Array  # empty unless the cache is int8
    cache: KvPages  # those three, as attention reads them
    sinks: Array
    num_heads: int
    gated: bool
    clip: float  # 0: none
    rotary: bool
    interleaved: bool
    scale: float


@kernel()
def _copy_heads(x: Array, first: int, heads: int, width: int, stride: int) -> Array:
    """A contiguous copy of `heads` runs of `width` columns, which start at `first` and lie `stride` apart."""
    out = np.empty((len(x), heads * width), np.float32)
    for token in range(len(x)):
        for head in range(heads):
            source = x[token, first + head * stride :]
            target = out[token, head * width :]
            for i in range(width):
                target[i] = source[i]
    return out


@kernel()
def _clip(x: Array, limit: float) -> None:
    for token in range(len(x)):
        for i in range(x.shape[1]):
            x[token, i] = min(max(x[token, i], -limit), limit)


@kernel()
def _add_attention(weights: StructRef, x: Array, metadata: StructRef) -> None:
    """Norm, projections, attention and residual sum in one call."""
    a = weights.value
    rope, tables, pages, starts, positions = metadata.value
    kv_heads = a.cache.kv_heads
    width = a.cache.width
    # Typed constants: for a literal argument, Numba would compile the callee again.
    zero = np.int64(0)
    no = np.bool_(False)
    yes = np.bool_(True)

    qkv = linear(a.qkv, pre_norm(a.residual, x))
    stride = width * (1 + a.gated)
    q = _copy_heads(qkv, zero, a.num_heads, width, stride)
    k = _copy_heads(qkv, a.num_heads * stride, kv_heads, width, width)
    v = _copy_heads(qkv, qkv.shape[1] - k.shape[1], kv_heads, width, width)  # the keys, if it has no rows of its own
    if a.q_norm.width:
        q = rms_norm(a.q_norm, q)
        k = rms_norm(a.k_norm, k)
    if a.v_norm.width:
        v = rms_norm(a.v_norm, v)
    if a.clip:
        for part in (q, k, v):
            _clip(part, a.clip)
    if a.rotary:
        attention.rotate(q, width, zero, *rope, a.interleaved)
        attention.rotate(k, width, zero, *rope, a.interleaved)

    attention.store_as(a.cache_format, a.keys, a.scales, k, pages, positions, is_key=yes)
    attention.store_as(a.cache_format, a.values, a.scales, v, pages, positions, is_key=no)
    mixed = attend(q, a.cache, tables, starts, positions, a.scale, a.sinks, a.qkv.threads)
    if a.gated:
        mul_sigmoid(mixed, _copy_heads(qkv, width, a.num_heads, width, stride))
    add_residual(a.residual, x, linear(a.out, mixed))


class Attention:
    def __init__(self, spec: AttentionSpec, residual: Residual, cache: PagedCache, threads: int) -> None:
        require_vectors(spec.head_dim)
        qkv = matrix_of(fuse(*spec.projections), threads)
        out = matrix_of(spec.out, threads)
        cache.transpose_key_pages()  # one vector then scores a query against a whole page
        keys = stored(cache.keys.mT).reshape(cache.keys.shape)
        values = stored(cache.values)
        scales = NO_CACHE_SCALES if cache.scales is None else stored(cache.scales)
        weights = AttentionWeights(
            residual=residual,
            qkv=qkv,
            out=out,
            q_norm=norm_of(spec.qk_norms[0]) if spec.qk_norms else NO_NORM,
            k_norm=norm_of(spec.qk_norms[1]) if spec.qk_norms else NO_NORM,
            v_norm=norm_of(spec.v_norm),
            cache_format=attention.CACHE_DTYPES.index(keys.dtype.name),
            keys=keys.view(np.uint8),
            values=values.view(np.uint8),
            scales=scales,
            cache=kv_pages(keys, values, scales, cache.window),
            sinks=NO_SINKS if spec.sinks is None else floats(spec.sinks),
            num_heads=spec.num_heads,
            gated=spec.gated,
            clip=float(spec.clip or 0),
            rotary=spec.rotary is not None,
            interleaved=spec.rotary is not None and spec.rotary.interleaved,
            scale=spec.scale,
        )
        self.metadata_key = cache.ring, spec.rotary.name if spec.rotary else None
        self.weights = struct_ref(weights)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        _add_attention(self.weights, x, metadata[self.metadata_key])


@kernel()
def _project_down(down: StructRef, x: Array) -> tuple[Array, Array, Array]:
    """MLA's fused first projection: its input, the queries or their low-rank form, and the latent with its key."""
    residual, matrix, q_width = down.value
    normed = pre_norm(residual, x)
    both = linear(matrix, normed)
    zero = np.int64(0)
    one = np.int64(1)
    q = _copy_heads(both, first=zero, heads=one, width=q_width, stride=zero)
    latent = _copy_heads(both, first=q_width, heads=one, width=both.shape[1] - q_width, stride=zero)
    return normed, q, latent


class LatentAttention:
    """MLA with weight absorption: queries move into the latent's space, so keys and values are never expanded."""

    def __init__(self, spec: MlaSpec, residual: Residual, cache: PagedCache, threads: int) -> None:
        require_vectors(spec.rank, spec.rope_dim)
        self.spec = spec
        self.residual = residual
        self.threads = threads
        self.down = struct_ref((residual, matrix_of(fuse(spec.q, spec.kv_down), threads), spec.q.out_features))
        self.q_up = (norm_of(spec.q_up[0]), matrix_of(spec.q_up[1], threads)) if spec.q_up else None
        self.kv_norm = norm_of(spec.kv_norm)
        self.kv_up = stored(spec.kv_up).reshape(spec.num_heads, -1, spec.rank)
        self.out = matrix_of(spec.out, threads)
        self.latents = stored(cache.keys)
        self.pages = latent_pages(self.latents, spec.rank)
        self.microkernel = microkernel_address(FORMATS[str(self.kv_up.dtype)], layouts.FLOAT32)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        spec = self.spec
        batch = metadata.batch
        by_head = (len(x), spec.num_heads, -1)
        normed, q, latent = _project_down(self.down, x)
        low_rank = q
        if self.q_up:
            norm, up = self.q_up
            low_rank = rms_norm(norm, q)
            q = linear(up, low_rank)
        latent[:, : spec.rank] = rms_norm(self.kv_norm, contiguous(latent[:, : spec.rank]))
        metadata.rotate(q, spec.nope_dim + spec.rope_dim, spec.rotary)
        metadata.rotate(latent, latent.shape[1], spec.rotary)

        attention.store(self.latents, latent, batch.pages(0)[1], batch.positions, False)
        self.choose(normed, low_rank, metadata)
        mixed = self.attend(attention.absorb(q.reshape(by_head), self.kv_up, spec.nope_dim), metadata)
        values = attention.expand(mixed.reshape(by_head), self.kv_up, spec.nope_dim, self.microkernel)
        add_residual(self.residual, x, linear(self.out, values))

    def choose(self, normed: Array, low_rank: Array, metadata: AttentionMetadata) -> None:
        """Where sparse attention chooses its positions, from the block's input and the low-rank queries."""

    def attend(self, q: Array, metadata: AttentionMetadata) -> Array:
        """Absorbed queries [T, heads * (rank + rope)] -> [T, heads * rank]"""
        batch = metadata.batch
        scale = self.spec.scale
        return attend(q, self.pages, batch.blocks, batch.starts, batch.positions, scale, NO_SINKS, self.threads)
