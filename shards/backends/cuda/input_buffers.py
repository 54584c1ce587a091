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

from shards.backends import pinned
from shards.backends.batch import Batch
from shards.backends.cuda.draft_buffers import DraftBuffers
from shards.backends.cuda.piecewise import PiecewiseGraph
from shards.backends.cuda.prefill_plans import MIN_CHUNKED_TOKENS, plan_chunks, plan_expansion
from shards.backends.cuda.split_kv import MIN_EXPANDED_TOKENS, TARGET_PROGRAMS, AttentionGeometry, plan_splits
from shards.model.spec import RopeSpec
from shards.protocol.messages import BLOCK, cdiv

ALIGN = 4  # int32s. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
NO_EXPERT = 1 << 30  # is forced on padding tokens, which therefore read no expert's weights
MEMORY_BOUND_TOKENS = 128  # up to here a GEMM takes the time of reading its weights, and padding costs nothing
FIELDS_SLACK = 4  # other mixes of prompts and decodes may have more fields than those that size the buffer
MIN_GPU_CONTEXT = 4096  # shorter contexts are padded to this, so that they share their graphs


@dataclass
class Needs:
    """What the blocks of a shard read of a batch. Each adds its own as it is built."""

    geometries: set[AttentionGeometry] = field(default_factory=set)  # of dense attention
    sparse_rings: set[int] = field(default_factory=set)  # the ring sizes of the caches that sparse attention reads
    drafts: DraftBuffers = field(default_factory=DraftBuffers)
    chunk_rows: int = 0  # of the chunked delta rule; 0: no block has one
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
    sides: tuple[tuple[Hashable, int, int], ...]  # the name, padded width and capacity of each further [T, width]
    capacity: tuple[int, int]  # differs once a buffer has been reallocated, so that no graph is replayed on the old


class DeviceSplitPlan(NamedTuple):
    """A `SplitPlan` on the device, padded with rows of zeros."""

    tile_rows: int
    splits: Tensor
    merges: Tensor


class DeviceChunkPlan(NamedTuple):
    """A `ChunkPlan` on the device, padded with rows of zeros."""

    chunk_rows: int
    prompts: Tensor
    chunks: Tensor
    other_states: Tensor


class DeviceExpansionPlan(NamedTuple):
    """An `ExpansionPlan` on the device, padded with zeros."""

    tile_tokens: int
    pages: Tensor
    tiles: Tensor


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

    def chunk_plan(self, chunk_rows: int) -> DeviceChunkPlan | None:
        fields = self._fields
        if ("chunks", chunk_rows) not in fields:
            return None
        return DeviceChunkPlan(chunk_rows, fields["prompts"], fields["chunks", chunk_rows], fields["other_states"])

    def expansion_plan(self, geometry: AttentionGeometry) -> DeviceExpansionPlan | None:
        fields = self._fields
        if ("tiles", geometry) not in fields:
            return None
        return DeviceExpansionPlan(geometry.expanded_tokens, fields["pages", geometry], fields["tiles", geometry])

    def split_plans(self, geometry: AttentionGeometry) -> list[DeviceSplitPlan]:
        fields = self._fields
        return [
            DeviceSplitPlan(tile_rows, fields["splits", geometry, tile_rows], fields["merges", geometry, tile_rows])
            for tile_rows in geometry.tile_rows
            if ("splits", geometry, tile_rows) in fields
        ]


class InputBuffers:
    """Owns the buffers. Each step overwrites those of the previous step, in the order of the device's stream."""

    def __init__(self, needs: Needs, like: Tensor, padded: bool = True) -> None:
        """like: an empty [0, hidden], of the activations' type and device."""
        self.needs = needs
        self.padded = padded
        # Attention's grid in decode has room for this many splits of keys. Idle ones cost a GPU next to nothing.
        self.min_decode_programs = TARGET_PROGRAMS if like.is_cuda else 0
        self.min_context = MIN_GPU_CONTEXT if like.is_cuda else 0
        self._x = like
        self._sides: dict[Hashable, Tensor] = {}  # flat
        self._device = like.new_empty(0, dtype=torch.int32)

    def reserve(self, largest: list[Batch], num_layers: int, top_k: int) -> None:
        """Makes the buffers as large as they will be. `largest` have the most tokens, requests and pages."""
        all_fields = [self._fields(each, np.empty((num_layers, len(each.positions), top_k))) for each in largest]
        num_tokens = max(fields["positions"].shape[0] for fields in all_fields)
        num_integers = sum(math.prod(each.shape) + ALIGN for fields in all_fields for each in fields.values())
        self._x = self._x.new_zeros((num_tokens, self._x.shape[1]))
        self._device = self._device.new_empty(FIELDS_SLACK * num_integers + max(each.blocks.size for each in largest))
        self._sides.clear()  # each is sized by `_x` when it is next used

    def upload(self, batch: Batch, experts: np.ndarray, layers: range, as_padding: bool = False) -> BufferLayout:
        """With `as_padding` the layout is the batch's, but the kernels find nothing to do."""
        fields = self._fields(batch, experts)
        num_tokens = fields["positions"].shape[0]
        sizes = [math.prod(each.shape) for each in fields.values()]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % ALIGN)
        tables_start = starts[-1]  # the block tables come last, since their size changes all the time
        end = tables_start + batch.blocks.size
        self._reserve(num_tokens, end)

        staged = pinned.empty([end], torch.int32, self._device.device)  # a new one: the last may still be in use
        host = staged.numpy()
        for (array, shape, fill), start, size in zip(fields.values(), starts, sizes):
            target = host[start : start + size].reshape(shape)
            if as_padding or array.shape != shape:
                target.fill(fill)
            if not as_padding:
                target[tuple(map(slice, array.shape))] = array
        host[tables_start:end] = batch.blocks.ravel()
        self._device[:end].copy_(staged, non_blocking=True)
        sides: dict[Hashable, Tensor]
        sides = {layer: look_up(batch) for layer, look_up in self.needs.lookups.items() if layer in layers}
        if self.needs.indices and "indices" in batch.carried:
            sides["indices"] = batch.carried["indices"]
        widths = tuple((name, *self._upload_side(name, values, num_tokens)) for name, values in sides.items())
        context = max(self.min_context, _bucket(int(batch.positions.max()) + 1)) if self.needs.sparse_rings else 0
        return BufferLayout(
            num_tokens=num_tokens,
            fields=tuple((name, start, each.shape) for (name, each), start in zip(fields.items(), starts)),
            block_tables_start=tables_start,
            context=context,
            sides=widths,
            capacity=(len(self._x), len(self._device)),
        )

    def _upload_side(self, name: Hashable, values: Tensor, num_tokens: int) -> tuple[int, int]:
        """Pads with -1, which as an index stands for none. Returns the padded width, and the buffer's capacity."""
        width = _bucket(values.shape[1])
        if name not in self._sides or len(self._sides[name]) < num_tokens * width:
            self._sides[name] = self._x.new_empty(len(self._x) * width, dtype=values.dtype)
        padded = self._sides[name][: num_tokens * width].view(num_tokens, width).fill_(-1)
        padded[: len(values), : values.shape[1]] = values
        return width, len(self._sides[name])

    def view(self, layout: BufferLayout) -> DeviceBatch:
        buffer = self._device
        fields = {name: buffer[start : start + math.prod(shape)].view(shape) for name, start, shape in layout.fields}
        tokens = layout.num_tokens
        sides = {name: self._sides[name][: tokens * width].view(tokens, width) for name, width, _ in layout.sides}
        return DeviceBatch(self._x[:tokens], fields, buffer[layout.block_tables_start :], layout.context, sides)

    def _fields(self, batch: Batch, experts: np.ndarray) -> dict[Hashable, PaddedArray]:
        num_tokens = len(batch.positions)
        num_requests = len(batch.states)
        padded_tokens = token_bucket(num_tokens) if self.padded else num_tokens
        padded_requests = _bucket(num_requests)
        fields: dict[Hashable, PaddedArray] = {
            "positions": PaddedArray(batch.positions, (padded_tokens,)),
            "experts": PaddedArray(experts, (len(experts), padded_tokens, experts.shape[2]), fill=NO_EXPERT),
            "starts": PaddedArray(batch.starts, (padded_requests + 1,), fill=num_tokens),
            "states": PaddedArray(batch.states, (padded_requests,), fill=-1),
        }
        fields |= self._replay_fields(batch, padded_tokens, padded_requests)
        fields |= self._prompt_fields(batch, padded_tokens, padded_requests)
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
        is_prefill = num_tokens > max(num_requests, MEMORY_BOUND_TOKENS)
        for geometry in sorted(needs.geometries):
            for tile_rows, splits, merges in plan_splits(batch, geometry):
                is_largest = tile_rows == geometry.tile_rows[-1]
                most_splits = most_merges = 0
                if self.min_decode_programs and not (is_prefill and is_largest):
                    # The most that any contexts need, so that a step's layout does not depend on them.
                    tiles = padded_requests + (padded_tokens * geometry.group // tile_rows if is_largest else 0)
                    further_splits = cdiv(self.min_decode_programs, geometry.kv_heads)
                    most_splits = tiles + further_splits
                    most_merges = min(tiles, further_splits)
                fields["splits", geometry, tile_rows] = _padded_rows(splits, most_splits)
                fields["merges", geometry, tile_rows] = _padded_rows(merges, most_merges)
        return fields

    def _prompt_fields(self, batch: Batch, padded_tokens: int, padded_requests: int) -> dict[Hashable, PaddedArray]:
        """Each has room for any division of the step's tokens among prompts, so that such steps share a graph."""
        fields: dict[Hashable, PaddedArray] = {}
        chunk_rows = self.needs.chunk_rows
        if chunk_rows and (chunked := plan_chunks(batch, chunk_rows)):
            most_prompts = min(padded_requests, padded_tokens // MIN_CHUNKED_TOKENS)
            most_chunks = max(len(chunked.chunks), padded_tokens // chunk_rows + most_prompts)
            fields["prompts"] = PaddedArray(chunked.prompts, (most_prompts, 4))
            fields["chunks", chunk_rows] = PaddedArray(chunked.chunks, (most_chunks, 2))
            fields["other_states"] = PaddedArray(chunked.other_states, (padded_requests,), fill=-1)
        for geometry in sorted(self.needs.geometries):
            if expansion := plan_expansion(batch, geometry):
                most_prompts = min(padded_requests, padded_tokens // MIN_EXPANDED_TOKENS)
                most_tiles = padded_tokens // geometry.expanded_tokens + most_prompts
                padded_keys = token_bucket(len(expansion.pages) * BLOCK)
                fields["tiles", geometry] = PaddedArray(expansion.tiles, (most_tiles, 3))
                fields["pages", geometry] = PaddedArray(expansion.pages, (padded_keys // BLOCK,))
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


def _padded_rows(plan: np.ndarray, usual: int) -> PaddedArray:
    return PaddedArray(plan, (usual if len(plan) <= usual else _bucket(len(plan)), plan.shape[1]))


def _bucket(count: int) -> int:
    """Rounds up to a power of two. 0 stays 0."""
    return 1 << (count - 1).bit_length() if count else 0


def token_bucket(count: int) -> int:
    """Powers of two while padding is free, and then four sizes for each doubling."""
    if count <= MEMORY_BOUND_TOKENS:
        return _bucket(count)
    multiple = _bucket(count) // 8
    return count + -count % multiple
