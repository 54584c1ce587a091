"""The blocks whose state has a fixed size. Each adds to the float32 residual stream, in place."""

import itertools

import numpy as np
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cpu import recurrence, state_space
from shards.backends.cpu.matmul import linear
from shards.backends.cpu.metadata import AttentionMetadata
from shards.backends.cpu.pointwise import mul_sigmoid, rms_norm
from shards.backends.cpu.residual import Residual, add_residual, pre_norm
from shards.backends.cpu.weights import floats, matrix_of, norm_of, require_vectors
from shards.backends.fusion import fuse_alike
from shards.backends.ngrams import ngram_rows
from shards.backends.tuned import Caches, slots_of
from shards.model.cache import RecurrentCache
from shards.model.spec import ConvSpec, DeltaNetSpec, MambaSpec, NgramSpec, ShortConvSpec

Array = np.ndarray
contiguous = np.ascontiguousarray  # kernels are compiled for contiguous arrays only


def _softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def _sigmoid(x: Array) -> Array:
    return np.exp(-_softplus(-x))  # cannot overflow


def _slices(*sizes: int) -> list[slice]:
    return [slice(first, end) for first, end in itertools.pairwise(itertools.accumulate([0, *sizes]))]


def _requests(batch: Batch) -> tuple[Array, Array, Array]:
    """The kernels' `starts`, `slots` and `num_drafts`, for the rows of `batch.replay`."""
    return batch.replay.starts, batch.states, batch.replay.num_drafts


class Convolution:
    def __init__(self, spec: ConvSpec, state: Tensor) -> None:
        self.taps = floats(spec.weight[:, 0].T)
        self.bias = np.zeros(len(spec.weight), np.float32) if spec.bias is None else floats(spec.bias)
        self.silu = spec.silu
        self.state = state.numpy()
        self.key = state  # of the drafts' inputs. It outlives the block, which a weight update builds again.

    def __call__(self, x: Array, batch: Batch) -> Array:
        return batch.replay.trim(self.over_replay(batch.replay.extend(self.key, x), batch))

    def over_replay(self, x: Array, batch: Batch) -> Array:
        return recurrence.convolve(x, self.taps, self.bias, self.silu, self.state, *_requests(batch))


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, residual: Residual, cache: RecurrentCache, threads: int) -> None:
        self.spec = spec
        self.residual = residual
        # Checkpoints quantise the large projections, and leave the gates' small ones.
        self.projections = [matrix_of(each, threads) for each in fuse_alike(*spec.projections)]
        self.columns = _slices(*spec.sizes)[1:]  # of z, b and a
        self.gates_up = [matrix_of(projection, threads) for projection in spec.gates_up or ()]
        self.convolve = Convolution(spec.conv, cache.conv)
        self.rate = np.exp(floats(spec.a_log)).reshape(-1, 1)  # [heads, 1]
        self.dt_bias = floats(spec.dt_bias).reshape(len(self.rate), -1)
        self.norm = norm_of(spec.norm)
        self.out = matrix_of(spec.out, threads)
        self.state = cache.state.numpy()

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        batch = metadata.batch
        normed = pre_norm(self.residual, x)
        parts = [linear(projection, normed) for projection in self.projections]
        projected = np.concatenate(parts, 1) if len(parts) > 1 else parts[0]
        if self.spec.order is not None:
            projected = projected.take(self.spec.order, 1)
        projected = batch.replay.extend(self.convolve.key, projected)
        z, b, a = (contiguous(projected[:, columns]) for columns in self.columns)
        z = batch.replay.trim(z)
        if self.gates_up:
            z = linear(self.gates_up[0], z)
            a = linear(self.gates_up[1], a)
        a = a.reshape(len(a), *self.dt_bias.shape) + self.dt_bias
        if self.spec.lower_bound is None:
            decay = np.exp(-self.rate * _softplus(a))
        else:
            decay = np.exp(np.float32(self.spec.lower_bound) * _sigmoid(self.rate * a))
        qkv = self.convolve.over_replay(projected, batch)
        mixed = recurrence.delta_rule(qkv, decay, _sigmoid(b), self.state, *_requests(batch))
        mixed = rms_norm(self.norm, batch.replay.trim(mixed))
        if self.spec.silu_gate:
            mixed *= z
        mul_sigmoid(mixed, z)
        add_residual(self.residual, x, linear(self.out, mixed))


class Mamba:
    def __init__(self, spec: MambaSpec, residual: Residual, cache: RecurrentCache, threads: int) -> None:
        require_vectors(cache.state.shape[3])
        self.residual = residual
        self.project = matrix_of(spec.projection, threads)
        self.columns = _slices(len(spec.norm.weight), len(spec.conv.weight), len(spec.a_log))
        self.convolve = Convolution(spec.conv, cache.conv)
        self.rate = np.exp(floats(spec.a_log))
        self.dt_bias = floats(spec.dt_bias)
        self.skip = floats(spec.skip)
        self.norm = norm_of(spec.norm)
        self.out = matrix_of(spec.out, threads)
        self.state = cache.state.numpy()

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        batch = metadata.batch
        projected = linear(self.project, pre_norm(self.residual, x))
        projected = batch.replay.extend(self.convolve.key, projected)
        z, xbc, dt = (contiguous(projected[:, columns]) for columns in self.columns)
        dt = _softplus(dt + self.dt_bias)
        xbc = self.convolve.over_replay(xbc, batch)
        mixed = state_space.scan(xbc, dt, np.exp(-self.rate * dt), self.skip, self.state, *_requests(batch))
        mixed *= z
        mul_sigmoid(mixed, z)
        add_residual(self.residual, x, linear(self.out, rms_norm(self.norm, batch.replay.trim(mixed))))


class ShortConv:
    def __init__(self, spec: ShortConvSpec, residual: Residual, cache: RecurrentCache, threads: int) -> None:
        self.residual = residual
        self.project = matrix_of(spec.projection, threads)
        self.columns = _slices(*[len(spec.conv.weight)] * 3)
        self.convolve = Convolution(spec.conv, cache.conv)
        self.out = matrix_of(spec.out, threads)

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        projected = linear(self.project, pre_norm(self.residual, x))
        b, c, inputs = (projected[:, columns] for columns in self.columns)
        add_residual(self.residual, x, linear(self.out, c * self.convolve(b * inputs, metadata.batch)))


class Ngram:
    def __init__(self, spec: NgramSpec, caches: Caches, threads: int) -> None:
        self.spec = spec
        self.earlier_tokens = slots_of(caches, "ngram_tokens")
        self.key = matrix_of(spec.key, threads)
        self.value = matrix_of(spec.value, threads)
        self.key_norm = norm_of(spec.key_norm)
        self.query_norm = norm_of(spec.query_norm)
        self.conv_norm = norm_of(spec.conv_norm)
        self.convolve = Convolution(spec.conv, slots_of(caches, "ngram_conv"))

    def __call__(self, x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        rows = floats(ngram_rows(self.spec, self.earlier_tokens, metadata.batch))
        value = linear(self.value, rows)
        products = rms_norm(self.key_norm, linear(self.key, rows))
        products *= rms_norm(self.query_norm, x)
        hidden = value.shape[1]
        scores = products.reshape(len(x), -1, hidden).sum(2) / np.float32(hidden**0.5)  # [T, streams]
        gates = _sigmoid(np.sign(scores) * np.sqrt(np.maximum(np.abs(scores), 1e-6)))
        gated = (gates[:, :, None] * value[:, None]).reshape(x.shape)
        x += gated
        x += self.convolve(rms_norm(self.conv_norm, gated), metadata.batch)
