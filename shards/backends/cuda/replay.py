"""Puts the inputs of accepted drafts ahead of each request's own, and keeps those of the step's drafts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch, Needs
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait

TILE_COLUMNS = 1024


@triton.jit
def _splice(
    x: tl.tensor,  # [T, WIDTH], strided
    accepted: tl.tensor,  # [capacity, WIDTH], strided
    drafted: tl.tensor,  # likewise
    out: tl.tensor,  # [R, WIDTH]
    sources: tl.tensor,  # see `ReplayPlan`
    targets: tl.tensor,
    STRIDE: tl.constexpr,
    DRAFT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Grid: (row of the replay, tile of columns)."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask = column < WIDTH
    source = tl.load(sources + row).to(tl.int64)
    target = tl.load(targets + row).to(tl.int64)
    if source < 0:
        values = tl.load(accepted + (-1 - source) * DRAFT_STRIDE + column, mask).to(tl.float32)
    else:
        values = tl.load(x + source * STRIDE + column, mask).to(tl.float32)
    tl.store(out + row * WIDTH + column, values, mask)
    tl.store(drafted + target * DRAFT_STRIDE + column, values, mask & (target >= 0))


class StateInputs:
    """The inputs of one state. `dtype` must hold them exactly."""

    def __init__(self, width: int, dtype: torch.dtype, needs: Needs) -> None:
        self.buffers = needs.drafts
        self.columns = self.buffers.reserve(width, dtype)

    def extend(self, x: Tensor, batch: DeviceBatch) -> Tensor:
        """[T, width] -> [R, width], the rows of `batch.replay`."""
        splice = batch.replay.splice
        if splice is None:
            return x
        rows, width = len(splice.sources), x.shape[1]
        accepted, drafted = self.buffers.views(self.columns, capacity=rows - len(x))
        assert accepted.shape[1] == width  # the kernel does not check bounds
        out = x.new_empty((rows, width))
        _splice[rows, triton.cdiv(width, TILE_COLUMNS)](
            x=x,
            accepted=accepted,
            drafted=drafted,
            out=out,
            sources=splice.sources,
            targets=splice.targets,
            STRIDE=x.stride(0),
            DRAFT_STRIDE=accepted.stride(0),
            WIDTH=width,
            BLOCK_C=TILE_COLUMNS,
            launch_pdl=pdl_enabled(),
        )
        return out


def trim(y: Tensor, batch: DeviceBatch) -> Tensor:
    """[R, width] -> [T, width]"""
    splice = batch.replay.splice
    return y if splice is None else y.index_select(0, splice.token_rows)
