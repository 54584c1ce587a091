"""Kernels that treat each token alone: norms, rotary positions, and the way into the cache. Maths is float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shards.messages import BLOCK

TILE = 2048  # elements that one program takes, unless a single row is wider


class Norm(NamedTuple):
    """RMSNorm, which multiplies by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float


class Rotation(NamedTuple):
    """Turns 2 * pairs columns of each head, from `first` on. They come out as first halves, then second halves."""

    cos: Tensor  # float32 [T, pairs]
    sin: Tensor
    first: int = 0
    interleaved: bool = False  # a pair goes in as neighbours


def _tile(heads: int, width: int) -> tuple[int, int]:
    columns = triton.next_power_of_2(width)
    return min(triton.next_power_of_2(heads), max(1, TILE // columns)), columns


@triton.jit
def _rms_norm(
    x: tl.tensor, out: tl.tensor, weight: tl.tensor, addend: tl.tensor, gate: tl.tensor, eps: tl.tensor,
    offset: tl.tensor, scale: tl.tensor, STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, live = head * WIDTH + column, (head < HEADS) & (column < WIDTH)
    value = tl.load(x + token * STRIDE + at, live, 0.0).to(tl.float32)
    if addend is not None:
        value += scale * tl.load(addend + token * (HEADS * WIDTH) + at, live, 0.0).to(tl.float32)
        tl.debug_barrier()  # threads may share an element: all read it before one overwrites it
        tl.store(x + token * STRIDE + at, value, live)
    value *= tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
    value *= offset + tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if gate is not None:
        z = tl.load(gate + token * GATE_STRIDE + at, live, 0.0).to(tl.float32)
        value *= z * tl.sigmoid(z)
    tl.store(out + token * (HEADS * WIDTH) + at, value, live)


def rms_norm(
    x: Tensor, norm: Norm, addend: Tensor | None = None, scale: float = 1.0, gate: Tensor | None = None
) -> Tensor:
    """Normalises each run of len(weight) columns of [T, n]: a whole row, or each of its heads.

    Before that, `scale * addend` is added to x in place. After it, the result is multiplied by SiLU of `gate`.
    """
    out, width = x.new_empty(x.shape), len(norm.weight)
    heads = x.shape[1] // width
    rows, columns = _tile(heads, width)
    _rms_norm[len(x), triton.cdiv(heads, rows)](
        x, out, norm.weight, addend, gate, norm.eps, norm.offset, scale, x.stride(0),
        0 if gate is None else gate.stride(0), heads, width, rows, columns, num_warps=4 if columns <= TILE else 8,
    )  # fmt: skip
    return out


@triton.jit
def _rotate(
    x: tl.tensor, out: tl.tensor, places: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    values: tl.tensor, value_pages: tl.tensor, eps: tl.tensor, offset: tl.tensor, STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    NORMED: tl.constexpr, FIRST: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    live, turns = (head < HEADS) & (column < WIDTH), (column >= FIRST) & (column < FIRST + 2 * PAIRS)
    second = column >= FIRST + PAIRS
    pair = column - FIRST - tl.where(second, PAIRS, 0)
    if INTERLEAVED:
        own_at = tl.where(turns, FIRST + 2 * pair + second.to(tl.int32), column)
        other_at = own_at + tl.where(second, -1, 1)
    else:
        own_at = column
        other_at = column + tl.where(second, -PAIRS, PAIRS)
    source = x + token * STRIDE + head * HEAD_STRIDE
    own = tl.load(source + own_at, live, 0.0).to(tl.float32)
    other = tl.load(source + other_at, live & turns, 0.0).to(tl.float32)
    if weight is not None:  # over the first NORMED columns, which hold all of the turned ones or none
        normed = column < NORMED
        factor = tl.rsqrt(tl.sum(tl.where(normed, own * own, 0.0), 1) / NORMED + eps)[:, None]
        own *= tl.where(normed, factor * (offset + tl.load(weight + own_at, normed, 0.0).to(tl.float32)), 1.0)
        other_weight = tl.load(weight + other_at, normed & turns, 0.0).to(tl.float32)
        other *= tl.where(normed, factor * (offset + other_weight), 1.0)
    own *= tl.load(cos + token * PAIRS + pair, turns, 1.0)
    own += tl.where(second, other, -other) * tl.load(sin + token * PAIRS + pair, turns, 0.0)
    if places is None:
        target = (token * HEADS + head) * WIDTH + column
    else:
        place = tl.load(places + token).to(tl.int64)
        target = ((place // PAGE * HEADS + head) * PAGE + place % PAGE) * WIDTH + column
    tl.store(out + target, own, live)
    if values is not None:
        tl.store(value_pages + target, tl.load(values + token * VALUE_STRIDE + head * WIDTH + column, live), live)


def _launch_rotate(
    x: Tensor, norm: Norm | None, rotation: Rotation, out: Tensor, places: Tensor | None, values: Tensor | None,
    value_pages: Tensor | None,
) -> None:  # fmt: skip
    tokens, heads, width = x.shape
    rows, columns = _tile(heads, width)
    weight, eps, offset = norm or (None, 0.0, 0.0)
    _rotate[tokens, triton.cdiv(heads, rows)](
        x, out, places, weight, rotation.cos, rotation.sin, values, value_pages, eps, offset, x.stride(0), x.stride(1),
        0 if values is None else values.stride(0), heads, width, 0 if weight is None else len(weight), rotation.first,
        rotation.cos.shape[1], rotation.interleaved, BLOCK, rows, columns,
    )  # fmt: skip


def rotate(x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
    """Normalises the leading columns of each head of [T, heads, width], and turns it."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _launch_rotate(x, norm, rotation, out, None, None, None)
    return out


def store(
    keys: Tensor, norm: Norm | None, rotation: Rotation, places: Tensor, key_pages: Tensor,
    values: Tensor | None = None, value_pages: Tensor | None = None,
) -> None:  # fmt: skip
    """Like `rotate`, but into the cache, with the values [T, heads * width]. A place is page * BLOCK + row."""
    _launch_rotate(keys, norm, rotation, key_pages, places, values, value_pages)
