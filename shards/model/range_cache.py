"""The cache of a layer range. The router decides who owns a block or a state slot; this only stores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.model.cache import (
    FullLayout,
    Int8Layout,
    Int8WindowLayout,
    LatentLayout,
    Layout,
    OverwrittenLayout,
    PairedLatentLayout,
    PooledLayout,
    RecurrentLayout,
    SlotLayout,
    WindowLayout,
)
from shards.model.layer_range import LayerRange
from shards.model.parts import indexer_of, mixer_of, state_of, states_of
from shards.model.state import KvState, PooledState, RecurrentState, SlotState, State
from shards.protocol.errors import SetupError
from shards.protocol.messages import BLOCK, cdiv

STATE_SHARE = 0.5  # the most of a mixed cache that goes to state slots
STATES_PER_SEQUENCE = 3  # the live state, and snapshots of the prompt's end and of the answer's
UNBACKED_BLOCKS = 1 << 18  # of a range with no paged layer: they take no memory, but still index the prefix cache


@dataclass(frozen=True)
class LayerLayout:
    """All that one layer keeps, which may be nothing."""

    parts: dict[str, Layout]  # by the names of `parts.states_of`

    @property
    def kind(self) -> str:
        """Its name in the prefix store's keys."""
        return "+".join(part.kind for part in self.parts.values()) or "none"

    @property
    def block_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values() if not part.slotted)

    @property
    def slot_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values() if part.slotted)

    @property
    def is_overwritten(self) -> bool:
        return any(isinstance(part, OverwrittenLayout) for part in self.parts.values())


def can_round_cache(model: LayerRange, index: int) -> bool:
    """Whether `kv_cache_dtype` applies: to the keys and values of attention, unless that is MLA or sparse."""
    layer = model.layers[index]
    has_keys = isinstance(state_of(layer, model.config), KvState)
    return has_keys and not indexer_of(mixer_of(layer)) and not model.config.reuses_indices(index)


def layout_of(
    model: LayerRange, index: int, max_len: int, max_step_tokens: int, kv_cache_dtype: str = "auto"
) -> LayerLayout:
    window = model.config.window(index)
    rounded = kv_cache_dtype != "auto" and can_round_cache(model, index)
    full, windowed = (Int8Layout, Int8WindowLayout) if rounded else (FullLayout, WindowLayout)
    latent = PairedLatentLayout if model.config.family.keeps_pairs else LatentLayout

    def layout(state: State) -> Layout:
        if isinstance(state, RecurrentState):
            return RecurrentLayout(state)
        if isinstance(state, SlotState):
            return SlotLayout(state)
        if isinstance(state, PooledState):
            return PooledLayout(state, model.dtype)
        page = full(state, model.dtype) if isinstance(state, KvState) else latent(state, model.dtype)
        if 0 < window < max_len:
            # A step stores all its keys before it attends, so the ring holds a step more than the window.
            return windowed(page, window, ring=cdiv(window + max_step_tokens, BLOCK) + 1)
        return page

    return LayerLayout({name: layout(state) for name, state in states_of(model.layers[index], model.config).items()})


class CacheSize(NamedTuple):
    blocks: int
    states: int
    nbytes: int


def size_cache(layouts: list[LayerLayout], budget: int, seq_slots: int, max_len: int) -> CacheSize:
    """Divides `budget` bytes between blocks and state slots, and takes no more than the sequence slots could use."""
    block_bytes = sum(layout.block_bytes for layout in layouts)
    state_bytes = sum(layout.slot_bytes for layout in layouts)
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


class Pages(NamedTuple):
    """Some pages of one tensor. As bytes they are in row-major order, however a backend strides the tensor."""

    tensor: Tensor
    ids: list[int]

    @property
    def page_bytes(self) -> int:
        return self.tensor[0].nbytes


class Cache:
    def __init__(self, model: LayerRange, layouts: dict[int, LayerLayout], size: CacheSize) -> None:
        self.layouts = layouts
        self.parts = {
            index: {
                name: part.allocate(size.states if part.slotted else size.blocks, model.device)
                for name, part in layout.parts.items()
            }
            for index, layout in layouts.items()
        }
        self.layers = {index: parts.get("mixer") for index, parts in self.parts.items()}

    def copy_state(self, layers: range, source: int, target: int) -> None:
        """Copies a state slot. A source of -1 gives the state before the first token."""
        for index in layers:
            for name, part in self.layouts[index].parts.items():
                if source < 0:
                    part.reset_slot(self.parts[index][name], target)
                else:
                    part.copy_slot(self.parts[index][name], source, target)

    def block_pages(self, layer: int, blocks: list[int]) -> list[Pages]:
        """These blocks, in each tensor of the layer's paged parts."""
        return [
            Pages(tensor, blocks)
            for name, part in self.layouts[layer].parts.items()
            if not part.slotted
            for tensor in part.tensors(self.parts[layer][name])
        ]

    def snapshot_pages(self, layer: int, slot: int, num_blocks: int) -> list[list[Pages]]:
        """[part][tensor]: what makes up a slot's state after `num_blocks` blocks."""
        return [
            [Pages(tensor, part.snapshot_pages(slot, num_blocks)) for tensor in part.tensors(self.parts[layer][name])]
            for name, part in self.layouts[layer].parts.items()
            if part.slotted
        ]


@torch.inference_mode()
def read_pages(pages: list[Pages]) -> np.ndarray:
    """uint8 [pages, bytes], where a row holds that page of one tensor after another."""
    columns = [each.tensor[each.ids].flatten(1).contiguous().view(torch.uint8) for each in pages]
    return torch.cat(columns, 1).cpu().numpy()


@torch.inference_mode()
def write_pages(pages: list[Pages], data: np.ndarray) -> None:
    """The reverse of `read_pages`."""
    first = 0
    for each in pages:
        tensor = each.tensor
        values = torch.from_numpy(data[:, first : first + each.page_bytes].copy()).view(tensor.dtype)
        tensor[each.ids] = values.view(len(each.ids), *tensor.shape[1:]).to(tensor.device)
        first += each.page_bytes
