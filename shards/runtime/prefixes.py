"""Copies blocks and snapshots between a shard's cache and the prefix store. Each layer has entries of its own."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shards.model.range_cache import Cache, Pages, read_pages, write_pages
from shards.protocol.messages import BLOCK
from shards.protocol.transfers import BlockRun, LoadedRun, SaveJob, Scope, Snapshot
from shards.store.client import StoreClient
from shards.store.entries import Entry, key_of

MAX_READ_BYTES = 128 << 20  # held in memory at once
STORED_EXPERT = np.dtype("<u2")

# Runs work on the cache, between two steps. It raises if the router has handed the blocks out again.
OnCache = Callable[[Callable[[], None]], None]


class StoredLayer(NamedTuple):
    cache: Cache
    layer: int  # in that cache
    kind: str  # in its keys
    experts_bytes: int  # at the start of a block's body

    @property
    def body_bytes(self) -> int:
        return self.experts_bytes + self.cache.layouts[self.layer].block_bytes

    def block_pages(self, blocks: list[int]) -> list[Pages]:
        return self.cache.block_pages(self.layer, blocks)


class PrefixTransfers:
    """The body of a block's entry is its experts [BLOCK, top_k], and then the layer's paged parts."""

    def __init__(self, cache: Cache, client: StoreClient, top_k: int, expert_type: type[np.integer]) -> None:
        self.client = client
        self._top_k = top_k
        self._expert_type = expert_type
        self._experts_bytes = BLOCK * top_k * STORED_EXPERT.itemsize
        self._layers = {
            index: StoredLayer(cache, index, layout.kind, self._experts_bytes)
            for index, layout in cache.layouts.items()
        }
        self._draft_layer: int | None = None

    def add_draft_head(self, layer: int, cache: Cache, digest: str) -> None:
        """Its cache goes with the model's last layer, as one more that has no experts on record."""
        self._draft_layer = layer
        self._layers[layer] = StoredLayer(cache, 0, f"draft-{digest}-{cache.layouts[0].kind}", experts_bytes=0)

    def _layers_of(self, scope: Scope) -> range:
        span = scope.span
        return range(span.first, span.last + 1 + (span.last + 1 == self._draft_layer))

    def save(self, job: SaveJob) -> None:
        """Between two steps. Only the copy out of the cache is done before it returns."""
        entries = {}
        for offset, layer in enumerate(self._layers_of(job.scope) if job.tags else ()):
            columns = [np.empty((len(job.tags), 0), np.uint8)]
            if job.experts is not None and layer != self._draft_layer:
                experts = job.experts[:, :, offset].astype(STORED_EXPERT, order="C")
                columns.append(experts.reshape(len(job.tags), -1).view(np.uint8))
            if pages := self._layers[layer].block_pages(job.run.blocks):
                columns.append(read_pages(pages))
            for digest, tag, body in zip(job.run.digests, job.tags, np.concatenate(columns, axis=1)):
                entries[self._key(job.scope, digest, layer, "block")] = Entry(tag, body.data)
        if snapshot := job.snapshot:
            for layer, parts in self._snapshot_pages(job.scope, snapshot).items():
                body = np.concatenate([read_pages(part).reshape(-1) for part in parts])
                entries[self._key(job.scope, snapshot.digest, layer, "snapshot")] = Entry(snapshot.tag, body.data)
        self.client.write(entries)

    def load_blocks(self, scope: Scope, run: BlockRun, on_cache: OnCache) -> LoadedRun:
        """Fills the run's blocks, up to the first that the store lacks."""
        block_bytes = sum(self._layers[layer].body_bytes for layer in self._layers_of(scope))
        blocks_per_read = max(1, MAX_READ_BYTES // max(1, block_bytes))
        # The first block is read alone, since most misses show there.
        edges = [0, *range(1, len(run.blocks), blocks_per_read), len(run.blocks)]
        tags: list[bytes] = []
        experts = []
        for first, end in pairwise(edges):
            found = self._read_blocks(scope, run.digests[first:end])
            if found:
                bodies = {
                    layer: np.stack([np.frombuffer(block[offset].body, np.uint8) for block in found])
                    for offset, layer in enumerate(self._layers_of(scope))
                }
                on_cache(partial(self._write_blocks, run.blocks[first : first + len(found)], bodies))
                tags += [block[0].tag for block in found]
                experts.append(np.stack([self._experts_in(bodies[layer]) for layer in scope.span.layers], axis=2))
            if len(tags) < end:
                break
        return LoadedRun(
            tags=tags,
            experts=np.concatenate(experts) if experts and self._top_k else None,
            has_snapshot=self._has_snapshots(scope, run.digests[: len(tags)]),
        )

    def _read_blocks(self, scope: Scope, digests: list[bytes]) -> list[list[Entry]]:
        """[block][layer], for the leading blocks that have all their layers, and those from one routing."""
        layers = self._layers_of(scope)
        keys = [[self._key(scope, digest, layer, "block") for layer in layers] for digest in digests]
        sizes = [self._layers[layer].body_bytes for layer in layers]
        entries = self.client.read({key: size for row in keys for key, size in zip(row, sizes)})
        found = []
        for row in keys:
            block = [entries[key] for key in row if key in entries]
            if len(block) < len(row) or len({entry.tag for entry in block}) > 1:
                break
            found.append(block)
        return found

    def _write_blocks(self, blocks: list[int], bodies: dict[int, np.ndarray]) -> None:
        for layer, body in bodies.items():
            stored = self._layers[layer]
            write_pages(stored.block_pages(blocks), body[:, stored.experts_bytes :])

    def _experts_in(self, bodies: np.ndarray) -> np.ndarray:
        """[blocks, body bytes] -> [blocks, BLOCK, top_k]"""
        stored = np.frombuffer(bodies[:, : self._experts_bytes].tobytes(), STORED_EXPERT)
        return stored.reshape(len(bodies), BLOCK, self._top_k).astype(self._expert_type)

    def _has_snapshots(self, scope: Scope, digests: list[bytes]) -> list[bool]:
        """A hint, from one layer alone: `load_snapshot` decides."""
        slotted = self._slotted_layers(scope)
        if not slotted or not digests:
            return [True] * len(digests)
        return self.client.has([self._key(scope, digest, max(slotted), "snapshot") for digest in digests])

    def load_snapshot(self, scope: Scope, snapshot: Snapshot, on_cache: OnCache) -> bool:
        """Fills the snapshot's slot in all layers, or else returns False and changes nothing."""
        pages = self._snapshot_pages(scope, snapshot)
        keys = {layer: self._key(scope, snapshot.digest, layer, "snapshot") for layer in pages}
        sizes = {key: sum(map(_nbytes, pages[layer])) for layer, key in keys.items()}
        entries = self.client.read(sizes)
        if len(entries) < len(keys) or any(entry.tag != snapshot.tag for entry in entries.values()):
            return False

        def write() -> None:
            for layer, key in keys.items():
                body = np.frombuffer(entries[key].body, np.uint8)
                for part in pages[layer]:
                    data, body = np.split(body, [_nbytes(part)])
                    write_pages(part, data.reshape(len(part[0].ids), -1))

        on_cache(write)
        return True

    def _snapshot_pages(self, scope: Scope, snapshot: Snapshot) -> dict[int, list[list[Pages]]]:
        return {
            layer: stored.cache.snapshot_pages(stored.layer, snapshot.slot, snapshot.num_blocks)
            for layer, stored in self._slotted_layers(scope).items()
        }

    def _slotted_layers(self, scope: Scope) -> dict[int, StoredLayer]:
        layers = {layer: self._layers[layer] for layer in self._layers_of(scope)}
        return {layer: stored for layer, stored in layers.items() if stored.cache.layouts[stored.layer].slot_bytes}

    def _key(self, scope: Scope, digest: bytes, layer: int, part: str) -> str:
        return key_of(scope.namespace, digest, layer, self._layers[layer].kind, part)


def _nbytes(part: list[Pages]) -> int:
    return sum(len(pages.ids) * pages.page_bytes for pages in part)
