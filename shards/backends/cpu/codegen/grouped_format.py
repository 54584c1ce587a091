"""The quantised formats that a microkernel is compiled for, and how their scales decode.

`GroupedWeight`, `Int8Weight` and `Int4Weight` describe how the weights lie.
"""

import math
from typing import NamedTuple

from llvmlite import ir

from shards.backends.cpu.codegen.emitter import F16, F32, I8, I16, I32, I64, Emitter, constant
from shards.backends.cpu.jit import USE_BFLOAT16_DOT

CODE_BITS = {"e4m3": 8, "e2m1": 4, "uint8": 8, "uint4": 4, "int8": 8, "int4": 4}
# The scales of `int4` are pairs of bfloat16: an offset and a scale.
SCALE_TYPES = {"float32": I32, "bfloat16": I16, "float16": I16, "e4m3": I8, "e8m0": I8, "pairs": I32}
# Small floats are decoded by shifting their bits into a float16, whose larger exponent bias makes them so much smaller.
SHIFTED = {"e4m3": 2.0**8, "e2m1": 2.0**14}
MAX_SPAN = 128  # products of 8-bit codes with int16 that an int32 can sum
MAX_FP8_SPAN = 32  # a sum of floats keeps its order, so only separate spans overlap their latencies
QUAD_BITS = 128  # a row's codes are unpacked four 32-bit words at a time


class GroupedFormat(NamedTuple):
    """All that a microkernel is compiled for."""

    codes: str
    scales: str
    zero_points: bool = False
    row_scales: bool = False
    span: int = 0  # columns whose products are summed before they are scaled; 0 to multiply in float32
    group: int = 0  # only with a span, where 0 means a whole row

    @property
    def name(self) -> str:
        return "_".join([self.codes, self.scales, *(str(int(number)) for number in self[2:])])

    @classmethod
    def named(cls, name: str) -> "GroupedFormat":
        codes, scales, zero_points, row_scales, span, group = name.split("_")
        return cls(codes, scales, zero_points == "1", row_scales == "1", int(span), int(group))

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def scale_bytes(self) -> int:
        return SCALE_TYPES[self.scales].width // 8

    @property
    def has_offsets(self) -> bool:
        """Whether a code q means offset + scale * q, and not just scale * q."""
        return self.codes in ("uint8", "uint4", "int4")

    @property
    def quad_columns(self) -> int:
        return QUAD_BITS // self.bits

    def in_spans(self, group: int, columns: int) -> "GroupedFormat":
        """For `panel_tile`, if this CPU has a dot product for the codes and a row has whole quads."""
        is_fp8 = self.codes == "e4m3"
        if (is_fp8 and not USE_BFLOAT16_DOT) or columns % self.quad_columns:
            return self
        group = 0 if group >= columns else group
        return self._replace(span=math.gcd(group, columns, MAX_FP8_SPAN if is_fp8 else MAX_SPAN), group=group)

    def row_scale_offset(self, e: Emitter, num_groups: ir.Value) -> ir.Value:
        """Bytes from a row's first scale to the scale of the whole row."""
        return e.b.mul(e.cdiv(e.b.mul(num_groups, I64(self.scale_bytes)), 4), I64(4))


def decode_e4m3(e: Emitter, codes: ir.Value) -> ir.Value:
    """A vector of bytes as float32. See SHIFTED."""
    b = e.b
    count = codes.type.count
    shorts = ir.VectorType(I16, count)
    shifted = b.shl(b.sext(codes, shorts), constant(shorts, 7))
    half = b.and_(shifted, constant(shorts, -0x4001))  # clears the sign's copy
    return b.fpext(b.bitcast(half, ir.VectorType(F16, count)), ir.VectorType(F32, count))


def decode_scales(e: Emitter, format: str, stored: ir.Value) -> ir.Value:
    """A vector of SCALE_TYPES[format] as float32. See SHIFTED. Pairs keep their bits."""
    b = e.b
    count = stored.type.count
    floats = ir.VectorType(F32, count)
    words = ir.VectorType(I32, count)
    if format == "e4m3":
        return decode_e4m3(e, stored)
    if format == "float16":
        return b.fpext(b.bitcast(stored, ir.VectorType(F16, count)), floats)
    if format in ("bfloat16", "e8m0"):
        stored = b.shl(b.zext(stored, words), constant(words, 16 if format == "bfloat16" else 23))
    return b.bitcast(stored, floats)
