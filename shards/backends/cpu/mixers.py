"""The blocks that mix positions, by kind. Each adds to float32 [T, hidden], in place."""

import itertools
from typing import NamedTuple

import numpy as np

from shards.backends.batch import Batch
from shards.backends.cpu import attention, recurrence
from shards.backends.cpu.codegen import activation_layouts as layouts
from shards.backends.cpu.codegen.dispatch import microkernel_address
from shards.backends.cpu.codegen.emitter import FORMATS
from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import Matrix, linear
from shards.backends.cpu.pointwise import Norm, mul_sigmoid, rms_norm
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.struct_refs import StructRef, struct_ref
from shards.backends.cpu.weights import floats, matrix_of, norm_of, require_vectors, stored
from shards.backends.fusion import fuse
from shards.model.cache import PagedCache, RecurrentCache
from shards.model.spec import AttentionSpec, DeltaNetSpec, MlaSpec

Array = np.ndarray
Rope = tuple[Array, Array]  # cos and sin, [T, pairs]
NO_SINKS = np.empty(0, np.float32)
NO_NORM = Norm(np.empty(0, np.float32), 0.0)
contiguous = np.ascontiguousarray  # kernels are compiled for contiguous arrays only


class AttentionMetadata(dict[int, StructRef]):
    """A step's batch and rotary tables.

    Indexed by a cache's ring size, it gives that cache's page tables as a StructRef.
    Each StructRef is made on first use, and shared by all layers with that ring size.
    """

    def __init__(self, batch: Batch, rope: Rope) -> None:
        self.batch = batch
        self.rope = rope

    def __missing__(self, ring: int) -> StructRef:
        batch = self.batch
        self[ring] = struct_ref((self.rope, *batch.pages(ring), batch.starts, batch.positions))
        return self[ring]


class AttentionWeights(NamedTuple):
    """An `AttentionSpec` and its cache, for the kernel."""

    residual: Residual
    qkv: Matrix
    out: Matrix
    q_norm: Norm
    k_norm: Norm
    keys: Array
    values: Array
    sinks: Array
    num_heads: int
    gated: bool
    clip: float  # 0: none
    rotary: bool
    interleaved: bool
    window: int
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
    _, kv_heads, _, width = a.values.shape
    # Typed constants: for a literal argument, Numba would compile the callee again.
    zero = np.int64(0)
    no = np.bool_(False)
    yes = np.bool_(True)

    qkv = linear(a.qkv, pre_norm(a.residual, x))
    stride = width * (1 + a.gated)
    q = _copy_heads(qkv, zero, a.num_heads, width, stride)
    k = _copy_heads(qkv, a.num_heads * stride, kv_heads, width, width)
    v = _copy_heads(qkv, a.num_heads * stride + k.shape[1], kv_heads, width, width)
    if a.q_norm.weight.size:
        q = rms_norm(a.q_norm, q)
        k = rms_norm(a.k_norm, k)
    if a.clip:
        for part in (q, k, v):
            _clip(part, a.clip)
    if a.rotary:
        attention.rotate(q, width, zero, *rope, a.interleaved)
        attention.rotate(k, width, zero, *rope, a.interleaved)

    attention.store(a.keys, k, pages, positions, transposed=yes)
    attention.store(a.values, v, pages, positions, transposed=no)
    mixed = attention.attend(
        q=q,
        keys=a.keys,
        values=a.values,
        value_width=width,
        tables=tables,
        starts=starts,
        positions=positions,
        window=a.window,
        scale=a.scale,
        sinks=a.sinks,
        threads=a.qkv.threads,
        mla_kernel=zero,
    )
    if a.gated:
        mul_sigmoid(mixed, _copy_heads(qkv, width, a.num_heads, width, stride))
    add_residual(a.residual, x, linear(a.out, mixed))


class Attention:
    def __init__(self, spec: AttentionSpec, residual: Residual, cache: PagedCache, threads: int) -> None:
        require_vectors(spec.head_dim)
        qkv = matrix_of(fuse(spec.q, spec.k, spec.v), threads)
        out = matrix_of(spec.out, threads)
        cache.transpose_key_pages()  # one vector then scores a query against a whole page
        weights = AttentionWeights(
            residual=residual,
            qkv=qkv,
            out=out,
            q_norm=norm_of(spec.qk_norms[0]) if spec.qk_norms else NO_NORM,
            k_norm=norm_of(spec.qk_norms[1]) if spec.qk_norms else NO_NORM,
            keys=stored(cache.keys.mT).reshape(cache.keys.shape),
            values=stored(cache.values),
            sinks=NO_SINKS if spec.sinks is None else floats(spec.sinks),
            num_heads=spec.num_heads,
            gated=spec.gated,
            clip=float(spec.clip or 0),
            rotary=spec.rope != "none",
            interleaved=spec.rope == "interleaved",
            window=cache.window,
            scale=spec.scale,
        )
        self.ring = cache.ring
        self.weights = struct_ref(weights)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        _add_attention(self.weights, x, metadata[self.ring])


@kernel()
def _project_down(down: StructRef, x: Array) -> tuple[Array, Array]:
    """MLA's fused first projection: the queries or their low-rank form, and the latent with its rotary key."""
    residual, matrix, q_width = down.value
    both = linear(matrix, pre_norm(residual, x))
    zero = np.int64(0)
    one = np.int64(1)
    q = _copy_heads(both, first=zero, heads=one, width=q_width, stride=zero)
    latent = _copy_heads(both, first=q_width, heads=one, width=both.shape[1] - q_width, stride=zero)
    return q, latent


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
        # `kv_up` has the latents' dtype, so one microkernel serves both.
        self.microkernel = microkernel_address(FORMATS[str(self.latents.dtype)], layouts.FLOAT32)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        spec = self.spec
        batch = metadata.batch
        by_head = (len(x), spec.num_heads, -1)
        q, latent = _project_down(self.down, x)
        if self.q_up:
            norm, up = self.q_up
            q = linear(up, rms_norm(norm, q))
        latent[:, : spec.rank] = rms_norm(self.kv_norm, contiguous(latent[:, : spec.rank]))

        attention.rotate(q, q.shape[1] // spec.num_heads, spec.nope_dim, *metadata.rope, spec.interleaved)
        attention.rotate(latent, latent.shape[1], spec.rank, *metadata.rope, spec.interleaved)
        if spec.interleaved:  # transformers caches the pairs' first halves, then their second halves
            for part, first in ((q.reshape(by_head), spec.nope_dim), (latent, spec.rank)):
                part[..., first:] = np.concatenate([part[..., first::2], part[..., first + 1 :: 2]], -1)

        tables, pages = batch.pages(0)
        attention.store(self.latents, latent, pages, batch.positions, False)
        q = attention.absorb(q.reshape(by_head), self.kv_up, spec.nope_dim)
        mixed = attention.attend(
            q=q,
            keys=self.latents,
            values=self.latents,
            value_width=spec.rank,
            tables=tables,
            starts=batch.starts,
            positions=batch.positions,
            window=0,
            scale=spec.scale,
            sinks=NO_SINKS,
            threads=self.threads,
            mla_kernel=self.microkernel,
        )
        values = attention.expand(mixed.reshape(by_head), self.kv_up, spec.nope_dim, self.microkernel)
        add_residual(self.residual, x, linear(self.out, values))


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, residual: Residual, cache: RecurrentCache, threads: int) -> None:
        self.residual = residual
        self.project = matrix_of(fuse(*spec.projections), threads)
        ends = itertools.accumulate([0, spec.qkv_dim, spec.value_dim, spec.num_value_heads, spec.num_value_heads])
        parts = [slice(first, end) for first, end in itertools.pairwise(ends)]
        self.columns = [part if spec.order is None else spec.order[part] for part in parts]  # of qkv, z, b and a
        self.taps = floats(spec.conv_weight[:, 0].T)
        self.rate = -np.exp(floats(spec.a_log))
        self.dt_bias = floats(spec.dt_bias)
        self.norm = norm_of(spec.norm)
        self.out = matrix_of(spec.out, threads)
        self.conv = cache.conv.numpy()
        self.state = cache.state.numpy()

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        batch = metadata.batch
        projected = linear(self.project, pre_norm(self.residual, x))
        qkv, z, b, a = (contiguous(projected[:, columns]) for columns in self.columns)
        decay = np.exp(self.rate * np.logaddexp(0, a + self.dt_bias))  # logaddexp(0, x) is softplus
        beta = np.exp(-np.logaddexp(0, -b))  # sigmoid
        qkv = recurrence.convolve(qkv, self.taps, self.conv, batch.starts, batch.states)
        mixed = recurrence.delta_rule(qkv, decay, beta, self.state, batch.starts, batch.states)
        mixed = rms_norm(self.norm, mixed) * z
        mul_sigmoid(mixed, z)
        add_residual(self.residual, x, linear(self.out, mixed))
