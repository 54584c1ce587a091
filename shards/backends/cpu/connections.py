"""The residual connections that a block cannot apply itself: those with a norm after it, and hyper-connections.

Each hands the block a copy of its input, which the block replaces with its output.
"""

from collections.abc import Callable

import numpy as np
from numba import prange

from shards.backends.cpu.codegen.intrinsics import exp
from shards.backends.cpu.jit import kernel
from shards.backends.cpu.matmul import linear
from shards.backends.cpu.metadata import AttentionMetadata
from shards.backends.cpu.pointwise import mul_sigmoid, rms_norm, sigmoid
from shards.backends.cpu.residual import Residual
from shards.backends.cpu.weights import floats, matrix_of, norm_of, residual_of
from shards.backends.fusion import fuse
from shards.backends.tuned import Block
from shards.model.spec import GatedStreamsSpec, ResidualSpec, SinkhornStreamsSpec, StreamsSpec

Array = np.ndarray
f32 = np.float32
CpuBlock = Block[Array, AttentionMetadata, Array]  # adds to the float32 residual stream, in place
NO_MIXING = np.empty((0, 0, 0), f32)


def connected(make_block: Callable[[Residual], CpuBlock], spec: ResidualSpec, threads: int) -> CpuBlock:
    if spec.streams:
        return _in_streams(make_block(residual_of(spec, replaces=True)), _streams_of(spec.streams, threads))
    if spec.post_norm:
        return _with_post_norm(make_block(residual_of(spec, replaces=True)), spec)
    return make_block(residual_of(spec))


def merger_of(spec: StreamsSpec | None, count: int, threads: int) -> Callable[[Array], Array]:
    """For the head: [T, count * hidden] -> [T, hidden]."""
    if spec:
        streams = _streams_of(spec, threads)
        return lambda x: streams.read(x)[0]
    return lambda x: x.reshape(len(x), count, -1).mean(1) if count > 1 else x


def _with_post_norm(block: CpuBlock, spec: ResidualSpec) -> CpuBlock:
    norm = norm_of(spec.post_norm)
    stream_scale = None if spec.stream_scale is None else floats(spec.stream_scale)

    def run(x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        output = x.copy()
        block(output, metadata, ids)
        x += rms_norm(norm, output)
        if stream_scale is not None:
            x *= stream_scale

    return run


@kernel(parallel=True)
def _gated_mean(streams: Array, gates: Array, count: int) -> Array:
    """The mean over the streams of streams * sigmoid(gates). Both are [T, count * hidden]."""
    hidden = streams.shape[1] // count
    out = np.empty((len(streams), hidden), f32)
    share = f32(1 / count)
    for token in prange(len(out)):
        target = out[token]
        for i in range(hidden):
            target[i] = 0
        for stream in range(count):
            source = streams[token, stream * hidden :]
            gate = gates[token, stream * hidden :]
            for i in range(hidden):
                target[i] += source[i] * sigmoid(gate[i]) * share
    return out


@kernel()
def _sinkhorn(logits: Array, eps: np.float32, iterations: int) -> None:
    """In place on [T, count, count]: a softmax of each row, and then columns and rows are normalised in turn."""
    count = logits.shape[1]
    for matrix in logits:
        for iteration in range(iterations):
            for row in matrix:
                if iteration == 0:
                    highest = row[0]
                    for j in range(count):
                        highest = max(highest, row[j])
                    for j in range(count):
                        row[j] = exp(row[j] - highest)
                total = eps if iteration else f32(0)
                for j in range(count):
                    total += row[j]
                for j in range(count):
                    row[j] = row[j] / total + (f32(0) if iteration else eps)
            for j in range(count):
                total = eps
                for i in range(count):
                    total += matrix[i, j]
                for i in range(count):
                    matrix[i, j] /= total


@kernel(parallel=True)
def _write_streams(x: Array, output: Array, shares: Array, mixing: Array) -> None:
    """Stream j becomes shares[j] * output, plus itself or else the sum of mixing[i, j] * stream i."""
    count = shares.shape[1]
    hidden = output.shape[1]
    for token in prange(len(x)):
        row = x[token]
        before = np.empty(len(row) if len(mixing) else 0, f32)
        added = output[token]
        for i in range(len(before)):
            before[i] = row[i]
            row[i] = 0
        for stream in range(count):
            target = row[stream * hidden :]
            share = shares[token, stream]
            for i in range(hidden):
                target[i] += share * added[i]
            for other in range(mixing.shape[1]):
                source = before[other * hidden :]
                weight = mixing[token, other, stream]
                for i in range(hidden):
                    target[i] += weight * source[i]


def _sigmoid(x: Array) -> Array:
    out = np.ones(x.shape, f32)
    mul_sigmoid(out, np.ascontiguousarray(x))
    return out


class GatedStreams:
    def __init__(self, spec: GatedStreamsSpec, threads: int) -> None:
        self.count = spec.count
        self.norm = norm_of(spec.norm)
        self.rank = spec.down.out_features
        projections = [spec.down, spec.inject] if spec.inject else [spec.down]
        self.down = matrix_of(fuse(*projections), threads)
        self.up = matrix_of(spec.up, threads)

    def read(self, x: Array) -> tuple[Array, Array, Array]:
        """The block's input, and the last two arguments of `_write_streams`."""
        normed = rms_norm(self.norm, x)
        projected = linear(self.down, normed) / self.count
        gates = _sigmoid(projected)
        low_rank = projected[:, : self.rank] * gates[:, : self.rank]
        inputs = _gated_mean(normed, linear(self.up, low_rank), self.count)
        return inputs, 2 * gates[:, self.rank : self.rank + self.count], NO_MIXING


class SinkhornStreams:
    def __init__(self, spec: SinkhornStreamsSpec, threads: int) -> None:
        count = spec.count
        self.spec = spec
        self.norm = norm_of(spec.norm)
        self.mix = matrix_of(spec.mix, threads, exact=True)
        self.scales = floats(spec.scales).repeat([count, count, count * count][: len(spec.scales)])
        self.bias = floats(spec.bias)

    def read(self, x: Array) -> tuple[Array, Array, Array]:
        count = self.spec.count
        eps = f32(self.spec.eps)
        logits = linear(self.mix, rms_norm(self.norm, x)) * self.scales + self.bias
        gates = _sigmoid(logits[:, : 2 * count])
        inputs = np.einsum("ts,tsh->th", gates[:, :count] + eps, x.reshape(len(x), count, -1))
        mixing = logits[:, 2 * count :].copy().reshape(len(x), count, -1)
        _sinkhorn(mixing, eps, self.spec.iterations)
        return inputs, 2 * gates[:, count:], mixing


def _streams_of(spec: StreamsSpec, threads: int) -> GatedStreams | SinkhornStreams:
    return GatedStreams(spec, threads) if isinstance(spec, GatedStreamsSpec) else SinkhornStreams(spec, threads)


def _in_streams(block: CpuBlock, streams: GatedStreams | SinkhornStreams) -> CpuBlock:
    def run(x: Array, metadata: AttentionMetadata, ids: Array) -> None:
        output, shares, mixing = streams.read(x)
        block(output, metadata, ids)
        _write_streams(x, output, shares, mixing)

    return run
