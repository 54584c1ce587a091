"""What the kernels need to know about a step, sent to the device in one copy.

Sizes are rounded up and the buffers are kept, so that steps of one shape can be replayed from one CUDA graph.
"""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cuda.split_kv import PROGRAMS, Geometry, divide
from shards.protocol.messages import BLOCK

ALIGN = 4  # int32s. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
NO_EXPERT = 1 << 30  # is forced on padding, which therefore reads no weights
FREE_ROWS = 128  # up to here a product's time is that of reading its matrix, and padding costs nothing


class Field(NamedTuple):
    """An array, the shape that it is padded to, and the padding, which tells the kernels to do nothing."""

    array: np.ndarray
    shape: tuple[int, ...]
    padding: int = 0


class Layout(NamedTuple):
    """Where a batch lies in the buffers. Batches with equal layouts launch the same kernels on the same memory."""

    tokens: int
    fields: tuple[tuple[Hashable, int, tuple[int, ...]], ...]  # name, start and shape
    blocks_at: int
    capacity: tuple[int, int]  # tells the buffers from those that they outgrew


class Launch(NamedTuple):
    """`tiling.Work` on the device."""

    rows: int
    parts: Tensor
    merges: Tensor


class DeviceBatch:
    """A shape of batch on the device. Integers are int32: kernels widen whatever they multiply into an offset."""

    batch: Batch  # the latest of this shape
    cos: Tensor  # float32 [T, pairs], of the rotary angles; they are worked out on the device
    sin: Tensor

    def __init__(self, x: Tensor, fields: dict[Hashable, Tensor], blocks: Tensor) -> None:
        self.x = x
        self.blocks = blocks
        self._fields = fields
        self.positions = fields["positions"]
        self.experts = fields["experts"]
        self.starts = fields["starts"]
        self.states = fields["states"]

    def places(self, ring: int) -> Tensor:
        """[T]: page * BLOCK + row; -1 for padding."""
        return self._fields["places", ring]

    def launches(self, geometry: Geometry) -> list[Launch]:
        fields = self._fields
        sizes = [rows for rows in geometry.tile_rows if ("parts", geometry, rows) in fields]
        return [Launch(rows, fields["parts", geometry, rows], fields["merges", geometry, rows]) for rows in sizes]


class InputBuffers:
    """Owns the buffers. Each step overwrites the last, which must have finished."""

    def __init__(self, geometries: Iterable[Geometry], like: Tensor, padded: bool = True) -> None:
        """like: an empty [0, hidden], of the activations' type and device."""
        self.geometries = sorted(geometries)
        self.padded = padded
        self.spare = PROGRAMS if like.is_cuda else 0  # attention's programs; idle ones cost a GPU next to nothing
        self._x = like
        self._sent = like.new_empty(0, dtype=torch.int32)
        self._host = torch.empty(0, dtype=torch.int32)

    def send(self, batch: Batch, experts: np.ndarray) -> Layout:
        fields = self._fields(batch, experts)
        tokens = fields["positions"].shape[0]
        sizes = [math.prod(field.shape) for field in fields.values()]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % ALIGN)
        end = starts[-1] + batch.blocks.size  # the block tables come last, since their size changes all the time
        self._reserve(tokens, end)
        host = self._host.numpy()
        for (array, shape, padding), start, size in zip(fields.values(), starts, sizes):
            target = host[start : start + size].reshape(shape)
            if array.shape != shape:
                target.fill(padding)
            target[tuple(map(slice, array.shape))] = array
        host[starts[-1] : end] = batch.blocks.ravel()
        self._sent[:end].copy_(self._host[:end], non_blocking=True)
        shapes = tuple((name, start, field.shape) for (name, field), start in zip(fields.items(), starts))
        return Layout(tokens, shapes, starts[-1], (len(self._x), len(self._sent)))

    def view(self, layout: Layout) -> DeviceBatch:
        fields = {name: self._sent[at : at + math.prod(shape)].view(shape) for name, at, shape in layout.fields}
        return DeviceBatch(self._x[: layout.tokens], fields, self._sent[layout.blocks_at :])

    def _fields(self, batch: Batch, experts: np.ndarray) -> dict[Hashable, Field]:
        count = len(batch.positions)
        requests = len(batch.states)
        tokens = _round_tokens(count) if self.padded else count
        fields: dict[Hashable, Field] = {
            "positions": Field(batch.positions, (tokens,)),
            "experts": Field(experts, (len(experts), tokens, experts.shape[2]), NO_EXPERT),
            "starts": Field(batch.starts, (_round(requests) + 1,), count),
            "states": Field(batch.states, (_round(requests),), -1),
        }
        for geometry in self.geometries:
            places = batch.pages(geometry.ring)[1] * BLOCK + batch.positions % BLOCK
            fields["places", geometry.ring] = Field(places, (tokens,), -1)
            for rows, parts, merges in divide(batch, geometry):
                sizes = len(parts), len(merges)
                if rows == geometry.tile_rows[0]:  # or decoding would need a new graph whenever its context doubled
                    sizes = (
                        max(len(parts), self.spare // geometry.key_heads),
                        len(merges) and max(len(merges), requests),
                    )
                for name, array, size in zip(("parts", "merges"), (parts, merges), sizes):
                    fields[name, geometry, rows] = Field(array, (_round(size), array.shape[1]))
        return fields

    def _reserve(self, tokens: int, integers: int) -> None:
        if tokens > len(self._x):
            self._x = self._x.new_zeros((_round(tokens), self._x.shape[1]))
        if integers > len(self._sent):
            self._sent = self._sent.new_empty(_round(4 * integers))
            self._host = torch.empty(len(self._sent), dtype=torch.int32, pin_memory=self._sent.is_cuda)


def _round(count: int) -> int:
    """Up to a power of two, or 0."""
    return count and 1 << (count - 1).bit_length()


def _round_tokens(count: int) -> int:
    return _round(count) if count <= FREE_ROWS else count + -count % (_round(count) // 8)
