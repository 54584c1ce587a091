"""The formats of weights that stay quantised in memory, one class each.

A class knows its storage, where its codes come from, and what they mean. That is enough to serve it on the reference
backend. A tuned backend looks up its kernel by the class's `name`, and falls back if it has none.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from shards.checkpoint.finite import EXPONENTS, require_finite
from shards.checkpoint.tensors import Checkpoint, Shape
from shards.protocol.errors import SetupError
from shards.protocol.messages import cdiv


class QuantizedWeight(nn.Module, ABC):
    """A weight [..., rows, columns], held as `codes` with one of `scales` for each `group_size` columns of a row.

    Both start on the meta device, where they already give the weight's size.
    """

    name: ClassVar[str]
    codes_per_byte: ClassVar[int]
    code_dtype: ClassVar[torch.dtype]
    scale_dtype: ClassVar[torch.dtype]
    group_size: int
    codes: Tensor
    scales: Tensor

    def __init__(self, shape: Shape, block: tuple[int, int] | None = None) -> None:
        """`block` is the rows and columns that share a scale in the checkpoint, for formats that leave this open."""
        super().__init__()
        self.shape = shape
        self.block = block
        *rows, columns = shape
        codes = torch.empty(*rows, columns // self.codes_per_byte, dtype=self.code_dtype, device="meta")
        scales = torch.empty(*rows, cdiv(columns, self.group_size), dtype=self.scale_dtype, device="meta")
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    @abstractmethod
    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The float32 values of whole rows of codes."""

    def dequantize(self, index: int | slice) -> Tensor:
        """The float32 values of one expert, or of some rows."""
        return self.decode(self.codes[index], self.scales[index])

    def _apply_scales(self, values: Tensor, scales: Tensor) -> Tensor:
        return values * scales.repeat_interleave(self.group_size, -1)[..., : self.shape[-1]]


class PrequantizedWeight(QuantizedWeight):
    """A format whose codes and scales come from the checkpoint."""

    codes_suffix: ClassVar[str]  # a weight's name plus this is the key of its codes
    scale_suffixes: ClassVar[tuple[str, ...]]  # its name plus one of these is the key of its scales
    transposed_experts: ClassVar[bool]  # published for the families that index their experts [experts, in, out]

    @classmethod
    def find_scales(cls, key: str, keys: Container[str]) -> str | None:
        """The key of the scales that belong to `key`, if the checkpoint holds the two as this format does."""
        if not key.endswith(cls.codes_suffix):
            return None
        name = key.removesuffix(cls.codes_suffix)
        return next((name + suffix for suffix in cls.scale_suffixes if name + suffix in keys), None)

    @abstractmethod
    def check(self, checkpoint: Checkpoint, key: str, scale_key: str) -> None:
        """Refuses stored tensors whose dtypes or shapes do not fit this weight. It reads only headers."""

    @abstractmethod
    def read(self, checkpoint: Checkpoint, key: str, scale_key: str) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Slices of the first axis, with their codes and scales as this class holds them. Refuses NaN and infinity."""

    def _check_dtypes(self, checkpoint: Checkpoint, key: str, scale_key: str, float_scales: bool) -> None:
        """Scales may be e8m0 exponents, and also floats if `float_scales`."""
        dtype = checkpoint.locate(key).dtype
        if dtype != self.code_dtype:
            raise SetupError(f"The tensor {key} is {dtype}, which is not served: convert it.")
        scale_dtype = checkpoint.locate(scale_key).dtype
        served = scale_dtype in EXPONENTS or (float_scales and scale_dtype.is_floating_point)
        if len(self.shape) < 2 or not served:
            raise SetupError(
                f"The tensor {scale_key} holds {scale_dtype} scales of a kind that is not served: convert it."
            )


class Fp8Weight(PrequantizedWeight):
    """e4m3 codes with float32 scales. A checkpoint has a scale for each block, each row or the whole tensor."""

    name = "fp8"
    codes_per_byte = 1
    code_dtype = torch.float8_e4m3fn
    scale_dtype = torch.float32
    codes_suffix = ""
    scale_suffixes = ("_scale_inv", "_scale")  # both multiply, whatever the first one's name says
    transposed_experts = False

    def __init__(self, shape: Shape, block: tuple[int, int] | None = None) -> None:
        self.group_size = block[1] if block else shape[-1]
        super().__init__(shape, block)

    @classmethod
    def find_scales(cls, key: str, keys: Container[str]) -> str | None:
        beside = key.removesuffix("weight") + "scale"  # DeepSeek V4's name
        return beside if key.endswith(".weight") and beside in keys else super().find_scales(key, keys)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return self._apply_scales(codes.float(), scales)

    def check(self, checkpoint: Checkpoint, key: str, scale_key: str) -> None:
        self._check_dtypes(checkpoint, key, scale_key, float_scales=True)
        checkpoint.require_shape(key, self.shape)
        *experts, rows, columns = self.shape
        if self.block:
            grids: list[Shape] = [(*experts, cdiv(rows, self.block[0]), cdiv(columns, self.block[1]))]
        else:
            per_row = [(*experts, rows, 1)] if experts else [(rows, 1), (rows,)]
            per_tensor = [(), (1,), (1, 1)]
            grids = [*per_row, *per_tensor]
        if checkpoint.locate(scale_key).shape not in grids:
            checkpoint.require_shape(scale_key, grids[0])

    def read(self, checkpoint: Checkpoint, key: str, scale_key: str) -> Iterator[tuple[slice, Tensor, Tensor]]:
        scales = self._row_scales(checkpoint, scale_key)
        for rows, codes in checkpoint.slices(key):
            require_finite(key, codes)
            yield rows, codes, scales[rows]

    def _row_scales(self, checkpoint: Checkpoint, scale_key: str) -> Tensor:
        """[..., rows, groups]. The block comes from the config: a grid of scales cannot tell a ragged last block."""
        stored = checkpoint.read(scale_key)
        require_finite(scale_key, stored)
        scales = _from_exponents(stored) if stored.dtype in EXPONENTS else stored.float()
        if self.block:
            return scales.repeat_interleave(self.block[0], -2)[..., : self.shape[-2], :]
        if scales.ndim < 2:
            scales = scales.view(-1, 1)
        return scales.expand(*self.shape[:-1], 1)


class Mxfp4Weight(PrequantizedWeight):
    """Two e2m1 codes a byte, low nibble first, with e8m0 scales. A checkpoint stores [..., rows, groups, 16] bytes."""

    name = "mxfp4"
    codes_per_byte = 2
    code_dtype = torch.uint8
    scale_dtype = torch.uint8
    group_size = 32
    codes_suffix = "_blocks"
    scale_suffixes = ("_scales",)
    transposed_experts = True
    E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        values = torch.tensor(self.E2M1, device=codes.device)[nibbles.int()]
        return self._apply_scales(values, _from_exponents(scales))

    def check(self, checkpoint: Checkpoint, key: str, scale_key: str) -> None:
        self._check_dtypes(checkpoint, key, scale_key, float_scales=False)
        *rows, columns = self.shape
        checkpoint.require_shape(key, (*rows, columns // self.group_size, self.group_size // self.codes_per_byte))
        checkpoint.require_shape(scale_key, tuple(self.scales.shape))

    def read(self, checkpoint: Checkpoint, key: str, scale_key: str) -> Iterator[tuple[slice, Tensor, Tensor]]:
        scales = checkpoint.read(scale_key).view(torch.uint8)
        require_finite(scale_key, scales)  # the codes need no check: e2m1 has neither NaN nor infinity
        for rows, codes in checkpoint.slices(key):
            yield rows, codes.flatten(-2), scales[rows]


class OnlineQuantizedWeight(QuantizedWeight):
    """A format that a kernel makes from an unquantised checkpoint while it loads."""

    COLUMN_MULTIPLE = 128


class Int8Weight(OnlineQuantizedWeight):
    """Symmetric int8 codes with float32 scales."""

    name = "int8"
    codes_per_byte = 1
    code_dtype = torch.int8
    scale_dtype = torch.float32
    group_size = 128

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return self._apply_scales(codes.float(), scales)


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

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        words = codes.view(torch.int16).unflatten(-1, (-1, 1, 4, 8))  # [..., columns / 128, 1, groups, words]
        shifts = torch.arange(0, 16, 4, device=codes.device).view(4, 1, 1)
        nibbles = (words >> shifts) & 15
        offset, scale = scales.view(torch.bfloat16).float().unflatten(-1, (-1, 1, 4, 1, 2)).unbind(-1)
        return (offset + scale * nibbles).flatten(-4)


PREQUANTIZED: dict[str, type[PrequantizedWeight]] = {Fp8Weight.name: Fp8Weight, Mxfp4Weight.name: Mxfp4Weight}
ONLINE_QUANTIZED: dict[str, type[OnlineQuantizedWeight]] = {Int8Weight.name: Int8Weight, Int4Weight.name: Int4Weight}


def weight_name(key: str) -> str:
    """The key that a tensor would have if it were not quantised."""
    for format in PREQUANTIZED.values():
        key = key.removesuffix(format.codes_suffix)
    return key


def _from_exponents(scales: Tensor) -> Tensor:
    """e8m0: a byte s means 2^(s-127)."""
    return torch.exp2(scales.view(torch.uint8).float() - 127)
