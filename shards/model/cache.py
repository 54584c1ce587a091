"""The kinds of cache. A layer has any number of parts, each of one kind."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from shards.model.layer_range import zeros
from shards.model.state import KvState, LatentState, PooledState, RecurrentState, SlotState
from shards.protocol.messages import BLOCK, cdiv


@dataclass
class PagedCache:
    """Keys and values, [pages, heads, BLOCK, width]. For MLA the values are the leading columns of the keys.

    With a window, pages are not blocks: each state slot has a `ring` of pages, which it overwrites in turn.
    An int8 cache has `scales` [pages, heads, 2, BLOCK] in float32: one for each key, and then one for each value.
    """

    keys: Tensor
    values: Tensor
    window: int = 0
    ring: int = 0
    scales: Tensor | None = None
    decoded_dtype: torch.dtype | None = None  # what int8 keys and values stand for

    def transpose_key_pages(self) -> None:
        """Stores each page of keys as [width, BLOCK]. Only the strides change, so call it while the cache is empty."""
        if self.keys.is_contiguous():
            pages, heads, _, width = self.keys.shape
            self.keys = self.keys.view(pages, heads, width, BLOCK).mT


@dataclass
class RecurrentCache:
    conv: Tensor  # [slots, kernel - 1, channels]: the latest inputs of the convolution
    state: Tensor  # [slots, heads, key width, value width], or for Mamba2 [slots, heads, head width, state size]


@dataclass
class PooledCache:
    """The entry of the group that ends at position t lies in t's block, in row t % BLOCK // group."""

    entries: Tensor  # [blocks, cdiv(BLOCK, group), width]
    group: int


@dataclass
class SlotCache:
    values: Tensor  # [slots, rows, width]


LayerCache = PagedCache | RecurrentCache | PooledCache | SlotCache


class Layout(ABC):
    """A kind of cache. It sizes and allocates one part's tensors, and snapshots and restores a request's part."""

    kind: ClassVar[str]  # its name in the prefix store's keys
    slotted: ClassVar[bool] = False  # a request holds one state slot, and not a block for every BLOCK tokens

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Of one block, or of one state slot."""

    @abstractmethod
    def allocate(self, count: int, device: torch.device) -> LayerCache:
        """Zeroed tensors for `count` blocks or state slots."""

    @abstractmethod
    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        """All that it holds. Their first axis counts pages: blocks, a ring's pages, or state slots."""

    def snapshot_pages(self, slot: int, num_blocks: int) -> list[int]:
        """The pages that make up a slot's state after `num_blocks` blocks."""
        return [slot]

    def copy_slot(self, cache: LayerCache, source: int, target: int) -> None:  # noqa: B027
        """Takes or restores a snapshot. Blocks need none, since a full block never changes."""

    def reset_slot(self, cache: LayerCache, slot: int) -> None:  # noqa: B027
        """Gives a slot the state before the first token. Keys need no reset: none is read before it is written."""


@dataclass(frozen=True)
class FullLayout(Layout):
    """The keys and values of every position."""

    kind = "full"
    state: KvState
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.state.num_heads * BLOCK * (self.state.head_dim + self.state.value_dim) * self.dtype.itemsize

    def allocate(self, count: int, device: torch.device) -> PagedCache:
        pages = (count, self.state.num_heads, BLOCK)
        return PagedCache(
            keys=zeros((*pages, self.state.head_dim), self.dtype, device),
            values=zeros((*pages, self.state.value_dim), self.dtype, device),
        )

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, PagedCache)
        return cache.keys, cache.values


@dataclass(frozen=True)
class Int8Layout(FullLayout):
    """Each head's key and value is rounded to int8, with a scale that makes its largest magnitude 127."""

    kind = "full-int8"

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self.state.num_heads * 2 * BLOCK * torch.float32.itemsize

    @property
    def _codes(self) -> FullLayout:
        return FullLayout(self.state, torch.int8)

    def allocate(self, count: int, device: torch.device) -> PagedCache:
        scales = zeros((count, self.state.num_heads, 2, BLOCK), torch.float32, device)
        return replace(self._codes.allocate(count, device), scales=scales, decoded_dtype=self.dtype)

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, PagedCache) and cache.scales is not None
        return cache.keys, cache.values, cache.scales


@dataclass(frozen=True)
class LatentLayout(Layout):
    """MLA's compressed latent and rotary key of every position."""

    kind = "latent"
    state: LatentState
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return BLOCK * (self.state.rank + self.state.rope_dim) * self.dtype.itemsize

    def allocate(self, count: int, device: torch.device) -> PagedCache:
        latents = zeros((count, 1, BLOCK, self.state.rank + self.state.rope_dim), self.dtype, device)
        return PagedCache(keys=latents, values=latents[..., : self.state.rank])

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, PagedCache)
        return (cache.keys,)


class PairedLatentLayout(LatentLayout):
    """The rotary key's pairs are neighbours, and not a column of each half."""

    kind = "latent-pairs"


@dataclass(frozen=True)
class WindowLayout(Layout):
    """The keys and values of a sliding window, in a ring buffer of pages."""

    kind = "window"
    slotted = True
    page: FullLayout | LatentLayout
    window: int
    ring: int  # pages in a slot

    @property
    def nbytes(self) -> int:
        return self.ring * self.page.nbytes

    def allocate(self, count: int, device: torch.device) -> PagedCache:
        return replace(self.page.allocate(count * self.ring, device), window=self.window, ring=self.ring)

    def copy_slot(self, cache: LayerCache, source: int, target: int) -> None:
        for pages in self.tensors(cache):
            slots = pages.unflatten(0, (-1, self.ring))
            slots[target] = slots[source]

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        return self.page.tensors(cache)

    def snapshot_pages(self, slot: int, num_blocks: int) -> list[int]:
        """Those of the window alone, oldest first, so that rings of any length agree."""
        first = max(0, num_blocks - cdiv(self.window, BLOCK))
        return [slot * self.ring + block % self.ring for block in range(first, num_blocks)]


class Int8WindowLayout(WindowLayout):
    """A window whose pages are an `Int8Layout`'s."""

    kind = "window-int8"


class OverwrittenLayout(Layout):
    """A state that every token overwrites, and that starts as zeros. Drafts stay out of it: see `backends.drafts`."""

    slotted = True

    def copy_slot(self, cache: LayerCache, source: int, target: int) -> None:
        for tensor in self.tensors(cache):
            tensor[target] = tensor[source]

    def reset_slot(self, cache: LayerCache, slot: int) -> None:
        for tensor in self.tensors(cache):
            tensor[slot] = 0


@dataclass(frozen=True)
class RecurrentLayout(OverwrittenLayout):
    """A recurrent mixer's convolution inputs and state, in float32."""

    kind = "recurrent"
    state: RecurrentState

    @property
    def nbytes(self) -> int:
        return (math.prod(self.state.conv_shape) + math.prod(self.state.state_shape)) * torch.float32.itemsize

    def allocate(self, count: int, device: torch.device) -> RecurrentCache:
        return RecurrentCache(
            conv=zeros((count, *self.state.conv_shape), torch.float32, device),
            state=zeros((count, *self.state.state_shape), torch.float32, device),
        )

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, RecurrentCache)
        return (cache.conv, cache.state) if cache.state.numel() else (cache.conv,)


@dataclass(frozen=True)
class PooledLayout(Layout):
    """A vector for each group of positions."""

    kind = "pooled"
    state: PooledState
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return cdiv(BLOCK, self.state.group) * self.state.width * self.dtype.itemsize

    def allocate(self, count: int, device: torch.device) -> PooledCache:
        shape = (count, cdiv(BLOCK, self.state.group), self.state.width)
        return PooledCache(zeros(shape, self.dtype, device), self.state.group)

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, PooledCache)
        return (cache.entries,)


@dataclass(frozen=True)
class SlotLayout(OverwrittenLayout):
    """The latest inputs of a pooling, of a dilated convolution or of an n-gram hash."""

    kind = "inputs"
    state: SlotState

    @property
    def nbytes(self) -> int:
        return self.state.rows * self.state.width * self.state.dtype.itemsize

    def allocate(self, count: int, device: torch.device) -> SlotCache:
        return SlotCache(zeros((count, self.state.rows, self.state.width), self.state.dtype, device))

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, SlotCache)
        return (cache.values,)
