"""Plans attention on the host: query tiles and, where they are too few to fill a GPU, split-KV (flash-decoding).

A row is one query head of one token, numbered token * group + head among the heads that share a KV head.
A tile is some rows of one request. A split is a tile with a range of its keys, and takes one program per KV head.
A tile with several splits leaves each partial result in a scratch slot, and a merge combines them.
"""

from typing import NamedTuple

import numpy as np

from shards.backends.batch import Batch
from shards.protocol.messages import cdiv

Array = np.ndarray
TARGET_PROGRAMS = 512  # a few for each multiprocessor. No tile has more splits.
KEYS_PER_ROW = 8  # a split has at least this many keys for each row, or merging costs more than it saves
KEY_MULTIPLE = 64
MIN_EXPANDED_TOKENS = 64  # fewer are not worth expanded MLA's further launches


class AttentionGeometry(NamedTuple):
    """All that a plan depends on besides the batch. Layers with the same geometry share their plans."""

    kv_heads: int
    group: int  # query heads for each KV head
    window: int
    ring: int
    tile_rows: tuple[int, ...]  # one or two sizes, ascending. A request that fits in one small tile gets that.
    expanded_tokens: int = 0  # in a tile of expanded MLA; 0: nothing is expanded
    pairs_per_expansion: int = 0  # of a query and a key, which save what it costs to expand one latent


class SplitPlan(NamedTuple):
    """One launch: the requests whose tiles have this many rows."""

    tile_rows: int
    # [n, 6]: first row, end row, first key, end key, start of the request's block table or ring, and scratch slot.
    # The slot is -1 for a tile's only split, which writes the output itself.
    splits: Array
    merges: Array  # [m, 4]: first row, end row, first slot, number of slots


def expanded_requests(batch: Batch, geometry: AttentionGeometry) -> Array | None:
    """bool [S]: the prompts for which expanded MLA is less arithmetic, and that get no splits. None for no request.

    Each pair of a query and a key gets cheaper. But every key must be expanded, where only each query was absorbed.
    """
    if not geometry.expanded_tokens or len(batch.positions) - len(batch.states) < MIN_EXPANDED_TOKENS - 1:
        return None
    counts = np.diff(batch.starts)
    earlier = batch.positions[batch.starts[:-1]]
    pairs = counts * (earlier + counts // 2)
    requests = (counts >= MIN_EXPANDED_TOKENS) & (pairs > geometry.pairs_per_expansion * earlier)
    return requests if requests.any() else None


def plan_splits(batch: Batch, geometry: AttentionGeometry) -> list[SplitPlan]:
    small = geometry.tile_rows[0]
    large = geometry.tile_rows[-1]
    request_rows = (batch.starts[1:] - batch.starts[:-1]) * geometry.group
    sizes = np.where(request_rows <= small, small, large)
    if (expanded := expanded_requests(batch, geometry)) is not None:
        sizes[expanded] = 0
    return [_plan(batch, geometry, size, (sizes == size).nonzero()[0]) for size in sorted(set(sizes.tolist()) - {0})]


def _plan(batch: Batch, geometry: AttentionGeometry, tile_rows: int, requests: Array) -> SplitPlan:
    kv_heads, group, window, ring, *_ = geometry

    # Each array has an element for each tile.
    bounds = batch.starts * group
    owner, tile_rank = expand(cdiv_each(bounds[requests + 1] - bounds[requests], tile_rows))
    request = requests[owner]
    first_row = bounds[request] + tile_rank * tile_rows
    end_row = np.minimum(first_row + tile_rows, bounds[request + 1])
    end_key = batch.positions[(end_row - 1) // group] + 1
    first_key = np.maximum(0, batch.positions[first_row // group] + 1 - window) if window else np.zeros_like(first_row)
    table_start = batch.states[request] * ring if ring else request * batch.blocks.shape[1]
    num_keys = end_key - first_key

    split_keys = max(KEYS_PER_ROW * tile_rows, cdiv(int(num_keys.sum()) * kv_heads, TARGET_PROGRAMS))
    is_prefill = tile_rows > geometry.tile_rows[0]
    if is_prefill and 2 * len(num_keys) * kv_heads >= TARGET_PROGRAMS:  # the tiles fill the GPU without splitting
        split_keys = max(split_keys, int(num_keys.max()))
    split_keys += -split_keys % KEY_MULTIPLE
    num_splits = cdiv_each(num_keys, split_keys)
    num_slots = np.where(num_splits > 1, num_splits, 0)
    first_slot = num_slots.cumsum() - num_slots
    merges = np.array([first_row, end_row, first_slot, num_slots]).T[num_slots > 0]

    # Each array has an element for each split.
    tile, split_rank = expand(num_splits)
    start = first_key[tile] + split_rank * split_keys
    end = np.minimum(start + split_keys, end_key[tile])
    slot = np.where(num_slots[tile] > 0, first_slot[tile] + split_rank, -1)
    splits = np.array([first_row[tile], end_row[tile], start, end, table_start[tile], slot]).T
    return SplitPlan(tile_rows, splits, merges)


def cdiv_each(counts: Array, size: int) -> Array:
    return (counts + (size - 1)) // size


def expand(counts: Array) -> tuple[Array, Array]:
    """[2, 1] -> each item's owner [0, 0, 1], and its rank within that owner [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
