"""Residual connections around a block's body: pre-norm, with a norm after it too, and hyper-connections."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.norms import BlockOutput, Norm, rms_norm
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.backends.cuda.weights import Linear, norm_of
from shards.backends.tuned import Block
from shards.model.spec import GatedStreamsSpec, ResidualSpec, SinkhornStreamsSpec, StreamsSpec


class ResidualStream:
    """x, and the latest block's output. The next norm adds that output to x: a fused add and RMSNorm."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.pending: BlockOutput | None = None
        self.scale = 1.0  # of `pending`

    def normed(self, norm: Norm | None) -> Tensor:
        """Without a norm, x itself."""
        pending, self.pending = self.pending, None
        return rms_norm(self.x, norm, pending, self.scale) if norm or pending else self.x

    def flush(self) -> Tensor:
        return self.normed(None)


CudaBlock = Block[ResidualStream, DeviceBatch, Tensor]
# Takes the normed [T, hidden], the batch and the experts' ids.
Body = Callable[[Tensor, DeviceBatch, Tensor], BlockOutput]


def connected(body: Body, spec: ResidualSpec) -> CudaBlock:
    norm = norm_of(spec.norm) if spec.norm else None
    if spec.streams:
        return _in_streams(body, norm, _streams_of(spec.streams))
    post_norm = norm_of(spec.post_norm) if spec.post_norm else None

    def block(stream: ResidualStream, batch: DeviceBatch, ids: Tensor) -> None:
        output = body(stream.normed(norm), batch, ids)
        stream.pending = BlockOutput(rms_norm(_summed(output, stream.x), post_norm)) if post_norm else output
        stream.scale = spec.scale
        if spec.stream_scale is not None:
            stream.flush().mul_(spec.stream_scale)

    return block


def merger_of(spec: StreamsSpec | None, count: int) -> Callable[[Tensor], Tensor]:
    """For the head: [T, count * hidden] -> [T, hidden]."""
    if spec:
        streams = _streams_of(spec)
        return lambda x: streams.read(x)[0]
    return lambda x: x.unflatten(1, (count, -1)).mean(1) if count > 1 else x


def _summed(output: BlockOutput, like: Tensor) -> Tensor:
    if output.dense is not None and output.expert_outputs is None:
        return output.dense
    return rms_norm(torch.zeros_like(like), None, output)


@triton.jit
def _sinkhorn(
    logits: tl.tensor,  # [T, COUNT * COUNT], strided
    out: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    ITERATIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A softmax of each row, and then columns and rows are normalised in turn. Grid: (token,)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < COUNT) & (column < COUNT)
    matrix = tl.load(logits + token * STRIDE + row * COUNT + column, mask, -1e30)
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = tl.where(mask, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    tl.store(out + (token * COUNT + row) * COUNT + column, matrix, mask)


class GatedStreams:
    def __init__(self, spec: GatedStreamsSpec) -> None:
        self.count = spec.count
        self.norm = norm_of(spec.norm)
        self.down = Linear(spec.down, spec.inject) if spec.inject else Linear(spec.down)
        self.up = Linear(spec.up)

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The block's input, and the logits that `write` takes."""
        normed = rms_norm(x, self.norm)
        rank = self.down.sizes[0]
        projected = self.down(normed).div_(self.count)
        gates = self.up(F.silu(projected[:, :rank])).sigmoid_()
        return gates.mul_(normed).unflatten(1, (self.count, -1)).mean(1), projected[:, rank:]

    def write(self, streams: Tensor, output: Tensor, logits: Tensor) -> None:
        """streams: [T, count, hidden]."""
        streams.addcmul_(logits.sigmoid()[..., None], output[:, None], value=2)


class SinkhornStreams:
    def __init__(self, spec: SinkhornStreamsSpec) -> None:
        self.spec = spec
        self.count = count = spec.count
        self.norm = norm_of(spec.norm)
        sizes = [count, count, count * count][: len(spec.scales)]
        self.parts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(spec.scales.device)

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        assert isinstance(spec.mix.weight, Tensor)
        wide = x.float()
        mixed = F.linear(rms_norm(wide, self.norm), spec.mix.weight.float())
        logits = torch.addcmul(spec.bias.float(), mixed, spec.scales.index_select(0, self.parts))
        shares = logits[:, None, : self.count].sigmoid() + spec.eps
        return torch.bmm(shares, wide.unflatten(1, (self.count, -1)))[:, 0].to(x.dtype), logits

    def write(self, streams: Tensor, output: Tensor, logits: Tensor) -> None:
        count = self.count
        mixing = logits.new_empty((len(logits), count, count))
        _sinkhorn[(len(logits),)](
            logits=logits[:, 2 * count :],
            out=mixing,
            eps=self.spec.eps,
            STRIDE=logits.stride(0),
            COUNT=count,
            ITERATIONS=self.spec.iterations,
            BLOCK=triton.next_power_of_2(count),
            num_warps=1,
            launch_pdl=pdl_enabled(),
        )
        shares = logits[:, count : 2 * count, None].sigmoid()
        streams.copy_(torch.bmm(mixing.mT, streams.float()).addcmul_(shares, output[:, None], value=2))


def _streams_of(spec: StreamsSpec) -> GatedStreams | SinkhornStreams:
    return GatedStreams(spec) if isinstance(spec, GatedStreamsSpec) else SinkhornStreams(spec)


def _in_streams(body: Body, norm: Norm | None, streams: GatedStreams | SinkhornStreams) -> CudaBlock:
    def block(stream: ResidualStream, batch: DeviceBatch, ids: Tensor) -> None:
        x = stream.flush()
        inputs, logits = streams.read(x)
        output = body(rms_norm(inputs, norm) if norm else inputs, batch, ids)
        streams.write(x.unflatten(1, (streams.count, -1)), _summed(output, inputs), logits)

    return block
