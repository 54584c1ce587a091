"""The forms in which weights stay quantised in memory.

A class knows its storage and what it means, which is enough to serve it on the reference backend. A tuned backend
looks up its kernel by the weight's `name`, and falls back if it has none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from shards.checkpoint.encodings import Encoding, Packed
from shards.checkpoint.tensors import Shape
from shards.protocol.messages import cdiv


class QuantizedWeight(nn.Module, ABC):
    """A weight [..., rows, columns], held as `codes` with one of `scales` for each `group_size` columns of a row.

    Its buffers start on the meta device, where they already give the weight's size.
    """

    name: str
    group_size: int
    codes: Tensor
    scales: Tensor

    def __init__(self, shape: Shape, dtype: torch.dtype, part_rows: Sequence[int] = ()) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = dtype  # of the parameter for which this stands
        self.part_rows = tuple(part_rows or [shape[-2]])  # of each stored tensor in one matrix, such as gate and up

    def _add_buffer(self, name: str, width: int, dtype: torch.dtype) -> None:
        self.register_buffer(name, torch.empty(*self.shape[:-1], width, dtype=dtype, device="meta"))

    @property
    def format(self) -> Hashable:
        """Equal for the weights that can be fused."""
        return self.name

    @abstractmethod
    def with_rows(self, part_rows: Sequence[int]) -> "QuantizedWeight":
        """An empty matrix of this format, into which matrices of these many rows can be fused."""

    @abstractmethod
    def dequantize(self, index: int | slice) -> Tensor:
        """The float32 values of one expert, or of some rows."""


class GroupedWeight(QuantizedWeight):
    """The codes and scales of a checkpoint, in any `Encoding`.

    A row of `scales` also holds what else the encoding has, so that a kernel needs one pointer to all of it:
    the groups' scales, a byte for each zero point, padding to four bytes, and the row's scale in float32.
    """

    order: Tensor | None  # int32 [..., parts, columns]: see `Packed.order`

    def __init__(self, shape: Shape, dtype: torch.dtype, encoding: Encoding, part_rows: Sequence[int] = ()) -> None:
        super().__init__(shape, dtype, part_rows)
        *experts, _, columns = shape
        self.name = encoding.codes
        self.encoding = encoding
        self.group_size = encoding.group
        self.num_groups = cdiv(columns, encoding.group)

        code_dtype = torch.float8_e4m3fn if encoding.codes == "e4m3" else torch.uint8
        self._add_buffer("codes", cdiv(columns * encoding.bits, 8), code_dtype)
        scale_bytes = self.num_groups * (encoding.scales.itemsize + encoding.zero_points)
        if encoding.zero_points or encoding.row_scales:
            scale_bytes = 4 * (cdiv(scale_bytes, 4) + encoding.row_scales)
        self._add_buffer("scales", scale_bytes // encoding.scales.itemsize, encoding.scales)
        order = torch.empty(*experts, len(self.part_rows), columns, dtype=torch.int32, device="meta")
        self.register_buffer("order", order if encoding.reordered else None)

    @property
    def format(self) -> Hashable:
        return self.encoding

    def with_rows(self, part_rows: Sequence[int]) -> "GroupedWeight":
        return GroupedWeight((sum(part_rows), self.shape[1]), self.dtype, self.encoding, part_rows)

    def view(self, select: Callable[[Tensor], Tensor] = lambda buffer: buffer) -> Packed:
        """The rows that `select` takes from a buffer, with its fields apart and without `order`."""
        scales = select(self.scales)
        rest = scales.view(torch.uint8)[..., self.num_groups * scales.itemsize :]
        return Packed(
            codes=select(self.codes),
            scales=scales[..., : self.num_groups],
            zero_points=rest[..., : self.num_groups] if self.encoding.zero_points else None,
            row_scales=scales.view(torch.float32)[..., -1:] if self.encoding.row_scales else None,
        )

    def store(self, part: Callable[[Tensor], Tensor], rows: slice, packed: Packed) -> None:
        """`part` takes one stored tensor's place from a buffer, and `rows` is a slice of that place's first axis."""
        for target, values in zip(self.view(lambda buffer: part(buffer)[rows]), packed):
            if target is not None and values is not None:
                target.copy_(values)
        if self.order is not None and packed.order is not None:
            part(self.order).copy_(packed.order)

    def dequantize(self, index: int | slice) -> Tensor:
        packed = self.view(lambda buffer: buffer[index])
        if self.order is not None:
            part_of_row = torch.repeat_interleave(torch.tensor(self.part_rows))
            is_stack = len(self.shape) == 3
            order = self.order[index][..., part_of_row, :] if is_stack else self.order[part_of_row[index]]
            packed = packed._replace(order=order)
        return self.encoding.decode(packed)


class OnlineQuantizedWeight(QuantizedWeight):
    """A format that a kernel makes from an unquantised checkpoint while it loads."""

    COLUMN_MULTIPLE = 128
    codes_per_byte: ClassVar[int]
    code_dtype: ClassVar[torch.dtype]
    scale_dtype: ClassVar[torch.dtype]

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self._add_buffer("codes", shape[-1] // self.codes_per_byte, self.code_dtype)
        self._add_buffer("scales", shape[-1] // self.group_size, self.scale_dtype)

    def with_rows(self, part_rows: Sequence[int]) -> "OnlineQuantizedWeight":
        return type(self)((sum(part_rows), self.shape[1]), self.dtype)


class Int8Weight(OnlineQuantizedWeight):
    """Symmetric int8 codes with float32 scales."""

    name = "int8"
    codes_per_byte = 1
    code_dtype = torch.int8
    scale_dtype = torch.float32
    group_size = 128

    def dequantize(self, index: int | slice) -> Tensor:
        return self.codes[index].float() * self.scales[index].repeat_interleave(self.group_size, -1)


class Int4Weight(OnlineQuantizedWeight):
    """Asymmetric 4-bit codes: a code q means offset + scale * q.

    Each 128 columns are interleaved into 32 16-bit words, where nibble n of word i is column 32n + i.
    A group is 8 words. Its entry in `scales` holds two bfloat16: the offset, then the scale.
    """

    name = "int4"
    codes_per_byte = 2
    code_dtype = torch.uint8
    scale_dtype = torch.int32
    group_size = 32

    def dequantize(self, index: int | slice) -> Tensor:
        words = self.codes[index].view(torch.int16).unflatten(-1, (-1, 1, 4, 8))  # [..., blocks, 1, groups, words]
        shifts = torch.arange(0, 16, 4, device=words.device).view(4, 1, 1)
        nibbles = (words >> shifts) & 15
        offset, scale = self.scales[index].view(torch.bfloat16).float().unflatten(-1, (-1, 1, 4, 1, 2)).unbind(-1)
        return (offset + scale * nibbles).flatten(-4)


ONLINE_QUANTIZED: dict[str, type[OnlineQuantizedWeight]] = {Int8Weight.name: Int8Weight, Int4Weight.name: Int4Weight}
