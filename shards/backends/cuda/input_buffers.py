"""A step's metadata, packed into one int32 buffer and sent to the device in one copy.

The buffers persist and sizes are padded to buckets, so that steps of one shape can replay one CUDA graph.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cuda.draft_buffers import DraftBuffers
from shards.backends.cuda.piecewise import PiecewiseGraph
from shards.backends.cuda.split_kv import TARGET_PROGRAMS, AttentionGeometry, plan_splits
from shards.model.spec import RopeSpec
from shards.protocol.messages import BLOCK

ALIGN = 4  # int32s. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
NO_EXPERT = 1 << 30  # is forced on padding tokens, which therefore read no expert's weights
MEMORY_BOUND_TOKENS = 128  # up to here a GEMM takes the time of reading its weights, and padding costs nothing
MIN_GPU_CONTEXT = 4096  # shorter contexts are padded to this, so that they share their graphs


@dataclass
class Needs:
    """What the blocks of a shard read of a batch. Each adds its own as it is built."""

    geometries: set[AttentionGeometry] = field(default_factory=set)  # of dense attention
    sparse_rings: set[int] = field(default_factory=set)  # the ring sizes of the caches that sparse attention reads
    drafts: DraftBuffers = field(default_factory=DraftBuffers)
    tokens: bool = False
    indices: bool = False  # those that an earlier hop chose
    # By layer: what the host computes for it before each step, [T, width].
    lookups: dict[int, Callable[[Batch], Tensor]] = field(default_factory=dict)


class PaddedArray(NamedTuple):
    array: np.ndarray
    shape: tuple[int, ...]  # with the padding
    fill: int = 0  # a value that tells the kernels to do nothing


class BufferLayout(NamedTuple):
    """Where a batch lies in the buffers. Batches with equal layouts launch the same kernels on the same memory."""

    num_tokens: int  # with the padding
    fields: tuple[tuple[Hashable, int, tuple[int, ...]], ...]  # each one's name, start and shape
    block_tables_start: int
    context: int  # at least that of every token, where attention is sparse; else 0
    sides: tuple[tuple[Hashable, int], ...]  # the name and padded width of each further input [T, width]
    capacity: tuple[int, ...]  # differs once a buffer has been reallocated, so that no graph is replayed on the old


class DeviceSplitPlan(NamedTuple):
    """A `SplitPlan` on the device, padded with rows of zeros."""

    tile_rows: int
    splits: Tensor
    merges: Tensor


class Splice(NamedTuple):
    """A `ReplayPlan` on the device, padded to T + capacity rows."""

    sources: Tensor
    targets: Tensor
    token_rows: Tensor  # [T]


class DeviceReplay(NamedTuple):
    """A `Replay` on the device."""

    starts: Tensor  # [S + 1]
    positions: Tensor  # [R]
    num_drafts: Tensor  # [S]
    splice: Splice | None  # None: its rows are the batch's, and none is a draft


class DeviceBatch:
    """Views of the buffers for one layout. Integers are int32: kernels widen whatever they multiply into an offset."""

    host: Batch  # the latest batch with this layout
    frequencies: Callable[[str | None], RopeSpec]  # the model's, by name

    def __init__(
        self,
        x: Tensor,
        fields: dict[Hashable, Tensor],
        block_tables: Tensor,
        context: int,
        sides: dict[Hashable, Tensor],
    ) -> None:
        self.x = x  # [T, hidden]: the residual stream
        self.block_tables = block_tables  # flattened
        self.context = context
        self.sides = sides
        self._fields = fields
        self.positions = fields["positions"]  # [T]
        self.experts = fields["experts"]  # [layers, T, top_k]
        self.starts = fields["starts"]  # [S + 1]
        self.states = fields["states"]  # [S]; -1 for padding
        self.indices: Tensor | None = None  # [T, k]: the positions that the latest indexer chose
        self.ropes: dict[tuple[str | None, int], tuple[Tensor, Tensor]] = {}  # memo of `rope`, for one launch
        self.capturing: PiecewiseGraph | None = None

    def on_host(self, work: Callable[[], None]) -> None:
        """Calls `work` at this point of the step: now, or in each replay of the graph that is being captured."""
        if self.capturing:
            self.capturing.break_for(work)
        else:
            work()

    @property
    def tokens(self) -> Tensor:
        """[T]: their ids."""
        return self._fields["tokens"]

    @property
    def owners(self) -> Tensor:
        """[T]: each token's request."""
        return self._fields["owners"]

    @cached_property
    def replay(self) -> DeviceReplay:
        fields = self._fields
        if "replay_starts" not in fields:
            return DeviceReplay(self.starts, self.positions, fields["num_drafts"], None)
        splice = Splice(fields["replay_sources"], fields["replay_targets"], fields["token_rows"])
        return DeviceReplay(fields["replay_starts"], fields["replay_positions"], fields["num_drafts"], splice)

    def rope(self, name: str | None, before: int = 0) -> tuple[Tensor, Tensor]:
        """cos and sin, float32 [T, pairs], at so many positions before each token."""
        if (name, before) not in self.ropes:
            rope = self.frequencies(name)
            angles = (self.positions - before if before else self.positions)[:, None] * rope.inv_freq.float()
            self.ropes[name, before] = angles.cos() * rope.scale, angles.sin() * rope.scale
        return self.ropes[name, before]

    def table_starts(self, ring: int) -> Tensor:
        """[T]: where each token's request starts in `block_tables`, or the first page of its ring."""
        return self._fields["table_starts", ring]

    def slot_mapping(self, ring: int) -> Tensor:
        """[T]: each token's page * BLOCK + row, in a cache with this ring size; -1 for padding."""
        return self._fields["slot_mapping", ring]

    def split_plans(self, geometry: AttentionGeometry) -> list[DeviceSplitPlan]:
        fields = self._fields
        return [
            DeviceSplitPlan(tile_rows, fields["splits", geometry, tile_rows], fields["merges", geometry, tile_rows])
            for tile_rows in geometry.tile_rows
            if ("splits", geometry, tile_rows) in fields
        ]


class InputBuffers:
    """Owns the buffers. Each step overwrites those of the previous step, which must have finished."""

    def __init__(self, needs: Needs, like: Tensor, padded: bool = True) -> None:
        """like: an empty [0, hidden], of the activations' type and device."""
        self.needs = needs
        self.padded = padded
        # Attention's grid is padded to this size in decode. Idle programs cost a GPU next to nothing.
        self.min_decode_programs = TARGET_PROGRAMS if like.is_cuda else 0
        self.min_context = MIN_GPU_CONTEXT if like.is_cuda else 0
        self._x = like
        self._sides: dict[Hashable, Tensor] = {}  # flat
        self._device = like.new_empty(0, dtype=torch.int32)
        self._host = torch.empty(0, dtype=torch.int32)

    def upload(self, batch: Batch, experts: np.ndarray, layers: range) -> BufferLayout:
        fields = self._fields(batch, experts)
        num_tokens = fields["positions"].shape[0]
        sizes = [math.prod(each.shape) for each in fields.values()]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % ALIGN)
        tables_start = starts[-1]  # the block tables come last, since their size changes all the time
        end = tables_start + batch.blocks.size
        self._reserve(num_tokens, end)

        host = self._host.numpy()
        for (array, shape, fill), start, size in zip(fields.values(), starts, sizes):
            target = host[start : start + size].reshape(shape)
            if array.shape != shape:
                target.fill(fill)
            target[tuple(map(slice, array.shape))] = array
        host[tables_start:end] = batch.blocks.ravel()
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        sides: dict[Hashable, Tensor]
        sides = {layer: look_up(batch) for layer, look_up in self.needs.lookups.items() if layer in layers}
        if self.needs.indices and "indices" in batch.carried:
            sides["indices"] = batch.carried["indices"]
        widths = tuple((name, self._upload_side(name, values, num_tokens)) for name, values in sides.items())
        context = max(self.min_context, _bucket(int(batch.positions.max()) + 1)) if self.needs.sparse_rings else 0
        return BufferLayout(
            num_tokens=num_tokens,
            fields=tuple((name, start, each.shape) for (name, each), start in zip(fields.items(), starts)),
            block_tables_start=tables_start,
            context=context,
            sides=widths,
            capacity=tuple(map(len, (self._x, self._device, *self._sides.values()))),
        )

    def _upload_side(self, name: Hashable, values: Tensor, num_tokens: int) -> int:
        """Pads with -1, which as an index stands for none. Returns the padded width."""
        width = _bucket(values.shape[1])
        if name not in self._sides or len(self._sides[name]) < num_tokens * width:
            self._sides[name] = self._x.new_empty(len(self._x) * width, dtype=values.dtype)
        padded = self._sides[name][: num_tokens * width].view(num_tokens, width).fill_(-1)
        padded[: len(values), : values.shape[1]] = values
        return width

    def view(self, layout: BufferLayout) -> DeviceBatch:
        buffer = self._device
        fields = {name: buffer[start : start + math.prod(shape)].view(shape) for name, start, shape in layout.fields}
        tokens = layout.num_tokens
        sides = {name: self._sides[name][: tokens * width].view(tokens, width) for name, width in layout.sides}
        return DeviceBatch(self._x[:tokens], fields, buffer[layout.block_tables_start :], layout.context, sides)

    def _fields(self, batch: Batch, experts: np.ndarray) -> dict[Hashable, PaddedArray]:
        num_tokens = len(batch.positions)
        num_requests = len(batch.states)
        padded_tokens = _token_bucket(num_tokens) if self.padded else num_tokens
        padded_requests = _bucket(num_requests)
        fields: dict[Hashable, PaddedArray] = {
            "positions": PaddedArray(batch.positions, (padded_tokens,)),
            "experts": PaddedArray(experts, (len(experts), padded_tokens, experts.shape[2]), fill=NO_EXPERT),
            "starts": PaddedArray(batch.starts, (padded_requests + 1,), fill=num_tokens),
            "states": PaddedArray(batch.states, (padded_requests,), fill=-1),
        }
        fields |= self._replay_fields(batch, padded_tokens, padded_requests)
        needs = self.needs
        if needs.tokens:
            fields["tokens"] = PaddedArray(batch.tokens, (padded_tokens,))
        for ring in sorted(needs.sparse_rings):
            owners = batch.owners()
            table_starts = batch.states[owners] * ring if ring else owners * batch.blocks.shape[1]
            fields["owners"] = PaddedArray(owners, (padded_tokens,))
            fields["table_starts", ring] = PaddedArray(table_starts, (padded_tokens,))
        for ring in sorted(needs.sparse_rings | {geometry.ring for geometry in needs.geometries}):
            slot_mapping = batch.pages(ring)[1] * BLOCK + batch.positions % BLOCK
            fields["slot_mapping", ring] = PaddedArray(slot_mapping, (padded_tokens,), fill=-1)
        for geometry in sorted(needs.geometries):
            for tile_rows, splits, merges in plan_splits(batch, geometry):
                num_splits = len(splits)
                num_merges = len(merges)
                if tile_rows == geometry.tile_rows[0]:  # or decode would need a new graph whenever its context doubled
                    num_splits = max(num_splits, self.min_decode_programs // geometry.kv_heads)
                    num_merges = max(num_merges, num_requests) if num_merges else 0
                fields["splits", geometry, tile_rows] = PaddedArray(splits, (_bucket(num_splits), splits.shape[1]))
                fields["merges", geometry, tile_rows] = PaddedArray(merges, (_bucket(num_merges), merges.shape[1]))
        return fields

    def _replay_fields(self, batch: Batch, padded_tokens: int, padded_requests: int) -> dict[Hashable, PaddedArray]:
        replay = batch.replay
        fields: dict[Hashable, PaddedArray] = {"num_drafts": PaddedArray(replay.num_drafts, (padded_requests,))}
        if plan := self.needs.drafts.load(batch, self._x.device):
            rows = (padded_tokens + plan.capacity,)
            fields["replay_starts"] = PaddedArray(replay.starts, (padded_requests + 1,), fill=len(replay.positions))
            fields["replay_positions"] = PaddedArray(replay.positions, rows)
            fields["replay_sources"] = PaddedArray(plan.sources, rows)
            fields["replay_targets"] = PaddedArray(plan.targets, rows, fill=-1)
            fields["token_rows"] = PaddedArray(np.flatnonzero(plan.sources >= 0), (padded_tokens,))
        return fields

    def _reserve(self, num_tokens: int, num_integers: int) -> None:
        if num_tokens > len(self._x):
            self._x = self._x.new_zeros((_bucket(num_tokens), self._x.shape[1]))
        if num_integers > len(self._device):
            self._device = self._device.new_empty(_bucket(4 * num_integers))
            self._host = torch.empty(len(self._device), dtype=torch.int32, pin_memory=self._device.is_cuda)


def _bucket(count: int) -> int:
    """Rounds up to a power of two. 0 stays 0."""
    return 1 << (count - 1).bit_length() if count else 0


def _token_bucket(count: int) -> int:
    """Powers of two while padding is free, and then four sizes for each doubling."""
    if count <= MEMORY_BOUND_TOKENS:
        return _bucket(count)
    multiple = _bucket(count) // 8
    return count + -count % multiple
