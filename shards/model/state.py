"""What a layer keeps between steps, whether or not its blocks are described."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class KvState:
    num_heads: int
    head_dim: int
    value_dim: int


@dataclass(frozen=True)
class LatentState:
    """One vector for each position, whose first `rank` columns are also the value."""

    rank: int
    rope_dim: int


@dataclass(frozen=True)
class RecurrentState:
    conv_shape: tuple[int, int]  # kernel - 1, channels
    state_shape: tuple[int, int, int]  # heads and each one's matrix; zeros for a convolution alone


@dataclass(frozen=True)
class PooledState:
    """One vector for each `group` positions: an indexer's keys, or compressed keys and values."""

    group: int
    width: int


@dataclass(frozen=True)
class SlotState:
    """A few rows for each request: the inputs that a later step needs again."""

    rows: int
    width: int
    dtype: torch.dtype = torch.float32


MixerState = KvState | LatentState | RecurrentState
State = MixerState | PooledState | SlotState
