"""Loads a tile of quantised weights and decodes it in registers. `shards/checkpoint/formats.py` says how they lie.

`codes` and `scales` point to the starts of the tile's rows [n, 1]. The tile has BLOCK_K columns from `start` on.
"""

import triton
import triton.language as tl


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """For sm_80, which has no fp8 conversion. An e4m3's bits, moved into a float16, are exactly its value / 2^8."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)


@triton.jit
def _from_e2m1(codes: tl.tensor) -> tl.tensor:
    """An e2m1's bits, moved into a float16, are its value / 2^14."""
    bits = codes.to(tl.uint16)
    return ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def load_grouped(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,  # like `scales`; None where there are none
    start: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALES: tl.constexpr,  # "e4m3" or "e8m0" for bytes, and else "float"
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # columns of the tile that surely lie in one group
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A `GroupedWeight` as float32 [n, BLOCK_K], without its row scales."""
    if FORMAT == "e2m1" or FORMAT == "uint4":
        byte = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        pairs = tl.load(codes + byte, byte < K // 2, 0)
        stored = tl.interleave(pairs & 15, pairs >> 4)
    else:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        stored = tl.load(codes + k, k < K, 0)
    if FORMAT == "e2m1":
        values = _from_e2m1(stored)
    elif FORMAT == "e4m3":
        values = from_e4m3(stored).to(tl.float32) * 256.0
    else:
        values = stored.to(tl.float32)
    runs = tl.reshape(values, (values.shape[0], BLOCK_K // RUN, RUN))

    column = start + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
    factors = tl.load(scales + column // GROUP, column < K, 0)
    if SCALES == "e8m0":
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif SCALES == "e4m3":
        factors = from_e4m3(factors).to(tl.float32) * 256.0
    if zero_points is not None:
        runs -= tl.load(zero_points + column // GROUP, column < K, 0).to(tl.float32)[:, :, None]
    elif FORMAT == "uint4":
        runs -= 8.0
    elif FORMAT == "uint8":
        runs -= 128.0
    return tl.reshape(runs * factors.to(tl.float32)[:, :, None], values.shape)


@triton.jit
def load_int4(codes: tl.tensor, scales: tl.tensor, start: tl.tensor) -> tl.tensor:
    """An `Int4Weight` as float32 [n, 128]. `codes` points to its 16-bit words."""
    word = tl.arange(0, 32)[None, :]
    words = tl.load(codes + start // 4 + word).to(tl.int32)
    pairs = tl.load(scales + start // 32 + word // 8)
    offsets = (pairs << 16).to(tl.float32, bitcast=True)
    factors = (pairs >> 16 << 16).to(tl.float32, bitcast=True)
    nibbles = (words[:, None, :] >> 4 * tl.arange(0, 4)[None, :, None]) & 15  # [n, 4, 32]
    values = offsets[:, None, :] + factors[:, None, :] * nibbles.to(tl.float32)
    return tl.reshape(values, (words.shape[0], 128))
