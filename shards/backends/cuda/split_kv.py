"""Divides a batch's attention into even pieces of work, on the host.

A row is one query head of one token, numbered token * group + head within the heads that share a key head.
A tile is some rows of one request. Where tiles are too few to fill a GPU, their keys are split into parts.
"""

from typing import NamedTuple

import numpy as np

from shards.backends.batch import Batch

Array = np.ndarray
PROGRAMS = 512  # to aim for: a few for each multiprocessor. No tile has more parts.
KEYS_PER_ROW = 8  # a part has at least this many keys for each row, or merging costs more than it saves
KEY_MULTIPLE = 64


class Geometry(NamedTuple):
    """All that the division depends on. Layers with the same geometry share it."""

    key_heads: int
    group: int
    window: int
    ring: int
    tile_rows: tuple[int, ...]  # one or two sizes; a request that fits in the first gets that


class Work(NamedTuple):
    rows: int  # of each tile
    parts: Array  # [n, 6]: first row, end row, first key, end key, where its pages start, slot (-1: the whole tile)
    merges: Array  # [m, 4]: first row, end row, first slot, number of slots


def divide(batch: Batch, geometry: Geometry) -> list[Work]:
    least = geometry.tile_rows[0]
    most = geometry.tile_rows[-1]
    sizes = np.where((batch.starts[1:] - batch.starts[:-1]) * geometry.group <= least, least, most)
    return [_work(batch, geometry, rows, (sizes == rows).nonzero()[0]) for rows in sorted(set(sizes.tolist()))]


def _work(batch: Batch, geometry: Geometry, rows: int, requests: Array) -> Work:
    key_heads, group, window, ring, _ = geometry
    bounds = batch.starts * group
    owner, nth = _spread(-((bounds[requests] - bounds[requests + 1]) // rows))
    request = requests[owner]
    first = bounds[request] + nth * rows
    end = np.minimum(first + rows, bounds[request + 1])
    end_key = batch.positions[(end - 1) // group] + 1
    first_key = np.maximum(0, batch.positions[first // group] + 1 - window) if window else np.zeros_like(first)
    pages = batch.states[request] * ring if ring else request * batch.blocks.shape[1]

    keys = end_key - first_key
    share = max(KEYS_PER_ROW * rows, -(-int(keys.sum()) * key_heads // PROGRAMS))
    if rows > geometry.tile_rows[0] and 2 * len(keys) * key_heads >= PROGRAMS:  # a prompt that fills the GPU as it is
        share = max(share, int(keys.max()))
    share += -share % KEY_MULTIPLE
    counts = -(-keys // share)
    slots = np.where(counts > 1, counts, 0)
    first_slot = slots.cumsum() - slots
    tile, nth = _spread(counts)
    start = first_key[tile] + nth * share
    slot = np.where(slots[tile] > 0, first_slot[tile] + nth, -1)
    parts = np.array([first[tile], end[tile], start, np.minimum(start + share, end_key[tile]), pages[tile], slot]).T
    return Work(rows, parts, np.array([first, end, first_slot, slots]).T[slots > 0])


def _spread(counts: Array) -> tuple[Array, Array]:
    """[2, 1] -> owners [0, 0, 1], and each one's rank within its owner [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
