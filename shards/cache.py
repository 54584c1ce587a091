"""Each layer's cache, by kind. The router decides who owns a block or a state slot; this only stores."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shards.errors import SetupError
from shards.messages import BLOCK
from shards.model import LayerRange, mixer_of, zeros

STATE_SHARE = 0.5  # the most of a mixed cache that goes to state slots
SLOTS_PER_SEAT = 3  # the live state, and snapshots of the prompt's end and of the answer's


@dataclass
class PagedCache:
    """Keys and values, [pages, heads, BLOCK, width]. For MLA the values are the leading columns of the keys.

    With a window, pages are not blocks: each state slot has a `ring` of pages, which it overwrites in turn.
    """

    keys: Tensor
    values: Tensor
    window: int = 0
    ring: int = 0


@dataclass
class RecurrentCache:
    conv: Tensor  # [slots, kernel - 1, channels]: the latest inputs of the convolution
    state: Tensor  # [slots, heads, key width, value width]


class Layout(NamedTuple):
    """The shapes that one block, or one state slot, takes in one layer."""

    kind: str  # "full", "latent", "window" or "recurrent"
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    window: int = 0

    @property
    def slotted(self) -> bool:
        return self.kind in ("window", "recurrent")

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize


def layout_of(model: LayerRange, index: int, max_len: int, max_step_tokens: int) -> Layout:
    mixer = mixer_of(model.layers[index])
    if hasattr(mixer, "conv1d"):
        conv = (mixer.conv_kernel_size - 1, mixer.conv_dim)
        return Layout("recurrent", [conv, (mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)], torch.float32)
    if hasattr(mixer, "kv_lora_rank"):
        return Layout("latent", [(1, 1, BLOCK, mixer.kv_lora_rank + mixer.qk_rope_head_dim)], model.dtype)
    page = (model.config.text.num_key_value_heads, BLOCK, mixer.head_dim)
    if 0 < (window := model.config.window(index)) < max_len:
        # A step stores all its keys before it attends, so the ring holds a step more than the window.
        ring = -(-(window + max_step_tokens) // BLOCK) + 1
        return Layout("window", [(ring, *page)] * 2, model.dtype, window)
    return Layout("full", [(1, *page)] * 2, model.dtype)


class CacheSize(NamedTuple):
    blocks: int
    states: int
    nbytes: int


def size_cache(layouts: list[Layout], budget: int, seats: int, max_len: int) -> CacheSize:
    """Divides `budget` bytes between blocks and state slots, and takes no more than the seats could use."""
    block_bytes = sum(layout.nbytes for layout in layouts if not layout.slotted)
    state_bytes = sum(layout.nbytes for layout in layouts if layout.slotted)
    states = 0
    if state_bytes:
        states = min(SLOTS_PER_SEAT * seats, max(1, int(budget * (STATE_SHARE if block_bytes else 1)) // state_bytes))
    spare = budget - states * state_bytes
    if spare < block_bytes:
        need = (block_bytes + state_bytes) / 2**30
        raise SetupError(f"The cache cannot hold a single request: raise `cache_gib` well above {need:.2g}.")
    # Blocks also index the prefix cache, so a range with no paged layer still has some.
    blocks = min(seats * -(-max_len // BLOCK), spare // block_bytes if block_bytes else 1 << 18)
    return CacheSize(blocks, states, blocks * block_bytes + states * state_bytes)


class Cache:
    def __init__(self, model: LayerRange, layouts: dict[int, Layout], size: CacheSize) -> None:
        self.layers: dict[int, PagedCache | RecurrentCache] = {}
        self._slots: dict[int, list[Tensor]] = {}  # per slotted layer, its tensors as [slots, ...]
        for index, layout in layouts.items():
            count = size.states if layout.slotted else size.blocks
            tensors = [zeros((count, *shape), layout.dtype, model.device) for shape in layout.shapes]
            if layout.slotted:
                self._slots[index] = tensors
            if layout.kind == "recurrent":
                self.layers[index] = RecurrentCache(*tensors)
                continue
            keys, values = tensors[0].flatten(0, 1), tensors[-1].flatten(0, 1)
            if layout.kind == "latent":
                values = keys[..., : mixer_of(model.layers[index]).kv_lora_rank]
            self.layers[index] = PagedCache(keys, values, layout.window, layout.shapes[0][0] if layout.window else 0)

    def copy_state(self, layers: range, source: int, target: int) -> None:
        """Copies a slot. A source of -1 gives the state before the first token."""
        for index in layers:
            for tensor in self._slots.get(index, ()):
                if source >= 0:
                    tensor[target] = tensor[source]
                elif isinstance(self.layers[index], RecurrentCache):  # a ring is never read before it is written
                    tensor[target] = 0
