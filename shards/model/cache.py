"""Each layer's cache, by kind. The router decides who owns a block or a state slot; this only stores."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.model.layer_range import LayerRange, zeros
from shards.model.parts import state_of
from shards.model.state import KvState, LatentState, RecurrentState
from shards.protocol.errors import SetupError
from shards.protocol.messages import BLOCK, cdiv

STATE_SHARE = 0.5  # the most of a mixed cache that goes to state slots
STATES_PER_SEQUENCE = 3  # the live state, and snapshots of the prompt's end and of the answer's
UNBACKED_BLOCKS = 1 << 18  # of a range with no paged layer: they take no memory, but still index the prefix cache


@dataclass
class PagedCache:
    """Keys and values, [pages, heads, BLOCK, width]. For MLA the values are the leading columns of the keys.

    With a window, pages are not blocks: each state slot has a `ring` of pages, which it overwrites in turn.
    """

    keys: Tensor
    values: Tensor
    window: int = 0
    ring: int = 0

    def transpose_key_pages(self) -> None:
        """Stores each page of keys as [width, BLOCK]. Only the strides change, so call it while the cache is empty."""
        if self.keys.is_contiguous():
            pages, heads, _, width = self.keys.shape
            self.keys = self.keys.view(pages, heads, width, BLOCK).mT


@dataclass
class RecurrentCache:
    conv: Tensor  # [slots, kernel - 1, channels]: the latest inputs of the convolution
    state: Tensor  # [slots, heads, key width, value width]


LayerCache = PagedCache | RecurrentCache


class Layout(ABC):
    """A kind of cache. It sizes and allocates one layer's tensors, and snapshots and restores a request's part."""

    kind: ClassVar[str]  # its name in the prefix store's keys
    slotted: ClassVar[bool] = False  # a request holds one state slot, and not a block for every BLOCK tokens
    supports_rollback: ClassVar[bool] = True  # rejected draft tokens can be taken back

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Of one block, or of one state slot."""

    @abstractmethod
    def allocate(self, count: int, device: torch.device) -> LayerCache:
        """Zeroed tensors for `count` blocks or state slots."""

    @abstractmethod
    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        """All that it holds. Their first axis counts pages: blocks, a ring's pages, or recurrent slots."""

    @property
    def page_bytes(self) -> int:
        return self.nbytes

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
        return 2 * self.state.num_heads * BLOCK * self.state.head_dim * self.dtype.itemsize

    def allocate(self, count: int, device: torch.device) -> PagedCache:
        shape = (count, self.state.num_heads, BLOCK, self.state.head_dim)
        return PagedCache(zeros(shape, self.dtype, device), zeros(shape, self.dtype, device))

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, PagedCache)
        return cache.keys, cache.values


@dataclass(frozen=True)
class WindowLayout(Layout):
    """The keys and values of a sliding window, in a ring buffer of pages."""

    kind = "window"
    slotted = True
    page: FullLayout
    window: int
    ring: int  # pages in a slot

    @property
    def nbytes(self) -> int:
        return self.ring * self.page.nbytes

    def allocate(self, count: int, device: torch.device) -> PagedCache:
        pages = self.page.allocate(count * self.ring, device)
        return PagedCache(pages.keys, pages.values, self.window, self.ring)

    def copy_slot(self, cache: LayerCache, source: int, target: int) -> None:
        assert isinstance(cache, PagedCache)
        for pages in (cache.keys, cache.values):
            slots = pages.unflatten(0, (-1, self.ring))
            slots[target] = slots[source]

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        return self.page.tensors(cache)

    @property
    def page_bytes(self) -> int:
        return self.page.nbytes

    def snapshot_pages(self, slot: int, num_blocks: int) -> list[int]:
        """Those of the window alone, oldest first, so that rings of any length agree."""
        first = max(0, num_blocks - cdiv(self.window, BLOCK))
        return [slot * self.ring + block % self.ring for block in range(first, num_blocks)]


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


@dataclass(frozen=True)
class RecurrentLayout(Layout):
    """GatedDeltaNet's convolution inputs and state, in float32."""

    kind = "recurrent"
    slotted = True
    supports_rollback = False
    state: RecurrentState

    @property
    def nbytes(self) -> int:
        return (math.prod(self.state.conv_shape) + math.prod(self.state.state_shape)) * torch.float32.itemsize

    def allocate(self, count: int, device: torch.device) -> RecurrentCache:
        return RecurrentCache(
            conv=zeros((count, *self.state.conv_shape), torch.float32, device),
            state=zeros((count, *self.state.state_shape), torch.float32, device),
        )

    def copy_slot(self, cache: LayerCache, source: int, target: int) -> None:
        assert isinstance(cache, RecurrentCache)
        cache.conv[target] = cache.conv[source]
        cache.state[target] = cache.state[source]

    def reset_slot(self, cache: LayerCache, slot: int) -> None:
        assert isinstance(cache, RecurrentCache)
        cache.conv[slot] = 0
        cache.state[slot] = 0

    def tensors(self, cache: LayerCache) -> tuple[Tensor, ...]:
        assert isinstance(cache, RecurrentCache)
        return cache.conv, cache.state


def layout_of(model: LayerRange, index: int, max_len: int, max_step_tokens: int) -> Layout:
    state = state_of(model.layers[index], model.config)
    if isinstance(state, RecurrentState):
        return RecurrentLayout(state)
    if isinstance(state, LatentState):
        return LatentLayout(state, model.dtype)
    full = FullLayout(state, model.dtype)
    window = model.config.window(index)
    if 0 < window < max_len:
        # A step stores all its keys before it attends, so the ring holds a step more than the window.
        return WindowLayout(full, window, ring=cdiv(window + max_step_tokens, BLOCK) + 1)
    return full


class CacheSize(NamedTuple):
    blocks: int
    states: int
    nbytes: int


def size_cache(layouts: list[Layout], budget: int, seq_slots: int, max_len: int) -> CacheSize:
    """Divides `budget` bytes between blocks and state slots, and takes no more than the sequence slots could use."""
    block_bytes = sum(layout.nbytes for layout in layouts if not layout.slotted)
    state_bytes = sum(layout.nbytes for layout in layouts if layout.slotted)
    states = 0
    if state_bytes:
        state_budget = int(budget * STATE_SHARE) if block_bytes else budget
        states = min(STATES_PER_SEQUENCE * seq_slots, max(1, state_budget // state_bytes))
    spare = budget - states * state_bytes
    if spare < block_bytes:
        need = (block_bytes + state_bytes) / 2**30
        raise SetupError(f"The cache cannot hold a single request: raise `cache_gib` well above {need:.2g}.")
    affordable = spare // block_bytes if block_bytes else UNBACKED_BLOCKS
    blocks = min(seq_slots * cdiv(max_len, BLOCK), affordable)
    return CacheSize(blocks, states, blocks * block_bytes + states * state_bytes)


class Cache:
    """The cache of a layer range."""

    def __init__(self, model: LayerRange, layouts: dict[int, Layout], size: CacheSize) -> None:
        self.layouts = layouts
        self.layers = {
            index: layout.allocate(size.states if layout.slotted else size.blocks, model.device)
            for index, layout in layouts.items()
        }

    def copy_state(self, layers: range, source: int, target: int) -> None:
        """Copies a state slot. A source of -1 gives the state before the first token."""
        for index in layers:
            if source < 0:
                self.layouts[index].reset_slot(self.layers[index], target)
            else:
                self.layouts[index].copy_slot(self.layers[index], source, target)

    @torch.inference_mode()
    def read_pages(self, layer: int, pages: list[int]) -> np.ndarray:
        """uint8 [pages, page_bytes]: each tensor in row-major order, however a backend strides it."""
        tensors = self.layouts[layer].tensors(self.layers[layer])
        return torch.cat([each[pages].flatten(1).contiguous().view(torch.uint8) for each in tensors], 1).cpu().numpy()

    @torch.inference_mode()
    def write_pages(self, layer: int, pages: list[int], data: np.ndarray) -> None:
        """The reverse of `read_pages`."""
        first = 0
        for tensor in self.layouts[layer].tensors(self.layers[layer]):
            end = first + tensor[0].nbytes
            values = torch.from_numpy(data[:, first:end].copy()).view(tensor.dtype)
            tensor[pages] = values.view(len(pages), *tensor.shape[1:]).to(tensor.device)
            first = end
