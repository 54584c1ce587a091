"""What the codes and scales of a published format mean, whichever way its files lay them out."""

import math
from collections.abc import Collection
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

CODE_BITS = {"e4m3": 8, "e2m1": 4, "uint8": 8, "uint4": 4}
INTEGERS = {"uint8", "uint4"}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
E8M0 = torch.uint8  # as the dtype of scales: a byte s means 2^(s-127)


class Packed(NamedTuple):
    """Whole rows of a weight. The fields after `scales` are None unless the `Encoding` has them."""

    codes: Tensor  # [..., rows, bytes]; of two codes in a byte, the low nibble is the first
    scales: Tensor  # [..., rows, groups]
    zero_points: Tensor | None = None  # uint8 [..., rows, groups]
    row_scales: Tensor | None = None  # float32 [..., rows, 1]
    order: Tensor | None = None  # the column for which each code stands; it broadcasts to [..., rows, columns]


class Encoding(NamedTuple):
    """A weight is (code - zero point) * scale * row scale. Float codes have no zero point."""

    codes: str  # a name in CODE_BITS
    scales: torch.dtype
    group: int  # columns that share a scale; a row's last group may be short
    zero_points: bool = False  # one for each group. Without, an integer code's is `midpoint`.
    row_scales: bool = False  # NVFP4's scale of a tensor, held for each row so that tensors can be fused
    reordered: bool = False  # GPTQ's act-order: the codes are sorted so that each group's lie together

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def midpoint(self) -> int:
        return 1 << (self.bits - 1)

    def decode(self, packed: Packed) -> Tensor:
        """float32 [..., rows, columns]"""
        if self.codes == "e4m3":
            values = packed.codes.float()
        elif self.codes == "e2m1":
            values = torch.tensor(E2M1, device=packed.codes.device)[unpack(packed.codes, 4).int()]
        else:
            values = unpack(packed.codes, self.bits).float()

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, -1)[..., : values.shape[-1]]

        if self.codes in INTEGERS:
            values -= self.midpoint if packed.zero_points is None else by_column(packed.zero_points)
        scales = as_floats(packed.scales)
        values *= by_column(scales if packed.row_scales is None else scales * packed.row_scales)
        if packed.order is None:
            return values
        return torch.empty_like(values).scatter_(-1, packed.order.long().expand_as(values), values)

    def widen(self, packed: Packed, own: "Encoding") -> Packed:
        """The same weights in this encoding, which is a `common_encoding` of their `own`."""
        if own == self:
            return packed
        codes = unpack(packed.codes, own.bits)
        columns = codes.shape[-1]

        def regrouped(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(own.group // self.group, -1)[..., : math.ceil(columns / self.group)]

        zero_points = packed.zero_points
        if zero_points is None:
            zero_points = torch.full(packed.scales.shape, own.midpoint, dtype=torch.uint8)
        order = torch.arange(columns) if packed.order is None else packed.order
        return Packed(
            codes=pack(codes, self.bits),
            scales=regrouped(packed.scales).to(self.scales),
            zero_points=regrouped(zero_points) if self.zero_points else None,
            order=order if self.reordered else None,
        )


def common_encoding(encodings: Collection[Encoding]) -> Encoding | None:
    """The narrowest that holds the weights of all of these without loss. Only integers can differ and have one."""
    if len(set(encodings)) == 1:
        return next(iter(encodings))
    codes = {each.codes for each in encodings}
    if not codes <= INTEGERS:
        return None
    return Encoding(
        codes="uint8" if "uint8" in codes else "uint4",
        scales=reduce(torch.promote_types, (each.scales for each in encodings)),
        group=math.gcd(*(each.group for each in encodings)),
        zero_points=len(codes) > 1 or any(each.zero_points for each in encodings),
        reordered=any(each.reordered for each in encodings),
    )


def as_floats(scales: Tensor) -> Tensor:
    if scales.dtype in (E8M0, torch.float8_e8m0fnu):
        return torch.exp2(scales.view(torch.uint8).float() - 127)
    return scales.float()


def unpack(data: Tensor, bits: int) -> Tensor:
    """Bytes, as one byte for each code."""
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4
