"""Pools the keys of each group of positions into a cache entry.

A request's tail [ROWS, COLUMNS] holds the inputs of its unfinished group. With twice GROUP rows, the previous group
comes first, and counts towards the next entry with the first halves of its keys and gates.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.pdl import pdl_enabled, pdl_wait
from shards.model.spec import CompressorSpec
from shards.protocol.messages import BLOCK

TILE_COLUMNS = 128


@triton.jit
def _load_input(
    x: tl.tensor,  # at the chunk's first token
    tail: tl.tensor,
    position: tl.tensor,
    first: tl.tensor,  # the chunk's first position
    column: tl.tensor,
    mask: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    tail_row = position - (first // GROUP + 1) * GROUP + ROWS
    new = tl.load(x + (position - first).to(tl.int64) * COLUMNS + column, mask & (position >= first), 0.0)
    return new.to(tl.float32) + tl.load(tail + tail_row * COLUMNS + column, mask & (position < first), 0.0)


@triton.jit
def _pool(
    x: tl.tensor,  # [R, COLUMNS]: the rows of the replay
    tails: tl.tensor,
    position_bias: tl.tensor,  # [GROUP, GATES], or None for the mean
    out: tl.tensor,  # [T, WIDTH]
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    owners: tl.tensor,
    row_positions: tl.tensor,  # [R]
    starts: tl.tensor,  # in x
    slots: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,  # their number, and the column at which they start
    BLOCK_C: tl.constexpr,
) -> None:
    """An online softmax of each column's gates. Grid: (token, tile of columns). Only a group's last token has work."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    end = tl.load(positions + token) + 1
    if (end % GROUP != 0) | (tl.load(slot_mapping + token) < 0):
        return
    owner = tl.load(owners + token)
    start = tl.load(starts + owner)
    first = tl.load(row_positions + start)
    chunk = x + start.to(tl.int64) * COLUMNS
    tail = tails + tl.load(slots + owner).to(tl.int64) * (ROWS * COLUMNS)
    column = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask = column < WIDTH
    highest = tl.full((BLOCK_C,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_C,), tl.float32)
    acc = tl.zeros((BLOCK_C,), tl.float32)
    for row in range(tl.maximum(0, ROWS - end), ROWS):
        position = end - ROWS + row
        own = row // GROUP * WIDTH + column
        logit = tl.zeros((BLOCK_C,), tl.float32)
        if position_bias is not None:
            logit = _load_input(chunk, tail, position, first, GATES + own, mask, GROUP, ROWS, COLUMNS)
            logit += tl.load(position_bias + position % GROUP * GATES + own, mask, 0.0).to(tl.float32)
        key = _load_input(chunk, tail, position, first, own, mask, GROUP, ROWS, COLUMNS)
        new_highest = tl.maximum(highest, logit)
        rescale = tl.exp(highest - new_highest)
        weight = tl.exp(logit - new_highest)
        acc = acc * rescale + weight * key
        total = total * rescale + weight
        highest = new_highest
    tl.store(out + token * WIDTH + column, acc / total, mask)


@triton.jit
def _advance_tails(
    x: tl.tensor,
    tails: tl.tensor,
    row_positions: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    num_drafts: tl.tensor,  # each request's last rows, which stay out of its tail
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Grid: (request, tile of columns). A row only ever moves towards the front."""
    pdl_wait()
    request = tl.program_id(0)
    start = tl.load(starts + request)
    count = tl.load(starts + request + 1) - start
    if count == 0:  # a padding request
        return
    first = tl.load(row_positions + start)
    end = first + count - tl.load(num_drafts + request)
    chunk = x + start.to(tl.int64) * COLUMNS
    tail = tails + tl.load(slots + request).to(tl.int64) * (ROWS * COLUMNS)
    column = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask = column < COLUMNS
    base = (end // GROUP + 1) * GROUP - ROWS  # the position of the new tail's first row
    unmoved = end // GROUP == first // GROUP
    for row in range(tl.where(unmoved, first, tl.maximum(0, base)) - base, end - base):
        value = _load_input(chunk, tail, base + row, first, column, mask, GROUP, ROWS, COLUMNS)
        tl.debug_barrier()
        tl.store(tail + row * COLUMNS + column, value, mask)


def pool(x: Tensor, tails: Tensor, spec: CompressorSpec, batch: DeviceBatch) -> Tensor:
    """float32 [T, width]: the entry that each token finishes, or zeros.

    x has the rows of `batch.replay`. It is contiguous, and as wide as a tail.
    """
    replay = batch.replay
    out = x.new_zeros((len(batch.positions), spec.width), dtype=torch.float32)
    _, rows, columns = tails.shape
    _pool[len(out), triton.cdiv(spec.width, TILE_COLUMNS)](
        x=x,
        tails=tails,
        position_bias=spec.position_bias,
        out=out,
        positions=batch.positions,
        slot_mapping=batch.slot_mapping(0),
        owners=batch.owners,
        row_positions=replay.positions,
        starts=replay.starts,
        slots=batch.states,
        GROUP=spec.group,
        ROWS=rows,
        COLUMNS=columns,
        WIDTH=spec.width,
        GATES=columns // 2,
        BLOCK_C=TILE_COLUMNS,
        launch_pdl=pdl_enabled(),
    )
    _advance_tails[len(batch.states), triton.cdiv(columns, TILE_COLUMNS)](
        x=x,
        tails=tails,
        row_positions=replay.positions,
        starts=replay.starts,
        slots=batch.states,
        num_drafts=replay.num_drafts,
        GROUP=spec.group,
        ROWS=rows,
        COLUMNS=columns,
        BLOCK_C=TILE_COLUMNS,
        launch_pdl=pdl_enabled(),
    )
    return out


@triton.jit
def _store_entries(
    x: tl.tensor,  # [T, WIDTH]
    entries: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: (token,)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slot_mapping + token).to(tl.int64)
    column = tl.arange(0, BLOCK_D)
    mask = (column < WIDTH) & (slot >= 0) & ((tl.load(positions + token) + 1) % GROUP == 0)
    row = slot // PAGE * ((PAGE + GROUP - 1) // GROUP) + slot % PAGE // GROUP
    tl.store(entries + row * WIDTH + column, tl.load(x + token * WIDTH + column, mask), mask)


def store_entries(x: Tensor, entries: Tensor, group: int, batch: DeviceBatch) -> None:
    """Writes the rows of x whose tokens finish a group."""
    _store_entries[(len(x),)](
        x=x.contiguous(),
        entries=entries,
        positions=batch.positions,
        slot_mapping=batch.slot_mapping(0),
        GROUP=group,
        WIDTH=x.shape[1],
        PAGE=BLOCK,
        BLOCK_D=triton.next_power_of_2(x.shape[1]),
        launch_pdl=pdl_enabled(),
    )
