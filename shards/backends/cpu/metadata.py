"""What the blocks of one step share: its batch, its page tables and its rotary tables."""

from functools import cached_property

import numpy as np

from shards.backends.batch import Batch
from shards.backends.cpu.attention import rotate
from shards.backends.cpu.struct_refs import StructRef, struct_ref
from shards.backends.cpu.weights import floats
from shards.model.hf import Module
from shards.model.parts import rope_of
from shards.model.spec import Rotary

Array = np.ndarray
Rope = tuple[Array, Array]  # cos and sin, [T, pairs]


class Frequencies(dict[str | None, tuple[Array, np.float32]]):
    """A model's rotary frequencies and their scale, by name. Without a rotary embedding it has no pairs."""

    def __init__(self, model: Module) -> None:
        self.model = model

    def __missing__(self, name: str | None) -> tuple[Array, np.float32]:
        rope = rope_of(self.model, name)
        self[name] = (floats(rope.inv_freq), np.float32(rope.scale)) if rope else (np.empty(0, "f"), np.float32(1))
        return self[name]

    def at(self, name: str | None, positions: Array) -> Rope:
        inv_freq, scale = self[name]
        angles = positions.astype(np.float32)[:, None] * inv_freq
        return np.cos(angles) * scale, np.sin(angles) * scale


class AttentionMetadata(dict[tuple[int, str | None], StructRef]):
    """Indexed by a cache's ring size and the name of a rope, it gives their tables as a StructRef.

    Each table is made on first use, and shared by all layers.
    """

    def __init__(self, batch: Batch, frequencies: Frequencies) -> None:
        self.batch = batch
        self.frequencies = frequencies
        self._ropes: dict[str | None, Rope] = {}

    def __missing__(self, key: tuple[int, str | None]) -> StructRef:
        ring, name = key
        batch = self.batch
        self[key] = struct_ref((self.rope(name), *batch.pages(ring), batch.starts, batch.positions))
        return self[key]

    @cached_property
    def owners(self) -> Array:
        """[T]: each token's request."""
        return self.batch.owners()

    def rope(self, name: str | None) -> Rope:
        if name not in self._ropes:
            self._ropes[name] = self.frequencies.at(name, self.batch.positions)
        return self._ropes[name]

    def rotate(self, x: Array, width: int, rotary: Rotary | None, positions: Array | None = None) -> None:
        """Rotates each head of x [n, heads * width] in place, by default by the positions of the step's tokens."""
        if rotary is None:
            return
        cos, sin = self.rope(rotary.name) if positions is None else self.frequencies.at(rotary.name, positions)
        columns = 2 * cos.shape[1]
        assert columns <= width  # kernels do not check bounds
        first = width - columns if rotary.trailing else 0
        rotate(x, width, first, cos, sin, rotary.interleaved)
        if rotary.regrouped:
            pairs = x.reshape(-1, width)[:, first : first + columns]
            pairs[:] = np.concatenate([pairs[:, ::2], pairs[:, 1::2]], 1)
