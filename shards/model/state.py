"""What a mixer keeps between steps. Every layer has one of these, whether or not its blocks are described."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KvState:
    num_heads: int
    head_dim: int


@dataclass(frozen=True)
class LatentState:
    rank: int
    rope_dim: int


@dataclass(frozen=True)
class RecurrentState:
    conv_shape: tuple[int, int]  # kernel - 1, channels
    state_shape: tuple[int, int, int]  # heads, key width, value width
