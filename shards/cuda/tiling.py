"""Divides a batch's attention into even pieces of work, on the host.

A row is one query head of one token, numbered token * group + head within the heads that share a key head.
A tile is some rows of one request. Where tiles are too few to fill a GPU, their keys are split into parts.
"""

from typing import NamedTuple

import numpy as np

from shards.batch import Batch

Array = np.ndarray
FEW_ROWS = 16  # the smallest matrix product; requests with no more rows than this get tiles of this size
PROGRAMS = 512  # to aim for: a few for each multiprocessor. No tile has more parts.
KEYS_PER_ROW = 16  # a part has at least this many keys for each row, or merging costs more than it saves
KEY_MULTIPLE = 64


class Geometry(NamedTuple):
    """All that the division depends on. Layers with the same geometry share it."""

    key_heads: int
    group: int
    window: int
    ring: int
    many_rows: int  # of the tiles of the other requests


class Work(NamedTuple):
    rows: int  # of each tile
    parts: Array  # [n, 6]: first row, end row, first key, end key, where its pages start, slot (-1: the whole tile)
    merges: Array  # [m, 4]: first row, end row, first slot, number of slots
    slots: int


def divide(batch: Batch, geometry: Geometry) -> list[Work]:
    few = np.diff(batch.starts) * geometry.group <= FEW_ROWS
    sizes = (FEW_ROWS, few), (geometry.many_rows, ~few)
    return [_work(batch, geometry, rows, np.flatnonzero(chosen)) for rows, chosen in sizes if chosen.any()]


def _work(batch: Batch, geometry: Geometry, rows: int, requests: Array) -> Work:
    key_heads, group, window, ring, _ = geometry
    bounds = batch.starts * group
    owner, nth = _spread(-(-np.diff(bounds)[requests] // rows))
    request = requests[owner]
    first = bounds[request] + nth * rows
    end = np.minimum(first + rows, bounds[request + 1])
    end_key = batch.positions[(end - 1) // group] + 1
    first_key = np.maximum(0, batch.positions[first // group] + 1 - window) if window else np.zeros_like(first)
    pages = batch.states[request] * ring if ring else request * batch.blocks.shape[1]

    keys = end_key - first_key
    share = max(KEYS_PER_ROW * rows, -(-int(keys.sum()) * key_heads // PROGRAMS))
    share += -share % KEY_MULTIPLE
    counts = -(-keys // share)
    slots = np.where(counts > 1, counts, 0)
    first_slot = np.cumsum(slots) - slots
    tile, nth = _spread(counts)
    start = first_key[tile] + nth * share
    slot = np.where(slots[tile] > 0, first_slot[tile] + nth, -1)
    parts = np.stack([first[tile], end[tile], start, np.minimum(start + share, end_key[tile]), pages[tile], slot], 1)
    return Work(rows, parts, np.stack([first, end, first_slot, slots], 1)[slots > 0], int(slots.sum()))


def _spread(counts: Array) -> tuple[Array, Array]:
    """[2, 1] -> owners [0, 0, 1], and each one's rank within its owner [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
