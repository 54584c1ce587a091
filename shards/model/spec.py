"""The typed description of a decoder layer, from which the tuned backends build their blocks.

A spec holds the model's own parameters, never copies, so a weight update reaches it.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from shards.checkpoint.formats import QuantizedWeight
from shards.model.routing import Routing


@dataclass(frozen=True)
class LinearSpec:
    """One matrix [out, in], or one for each expert [experts, out, in]."""

    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None
    transposed: bool = False  # `weight` is indexed [..., in, out]

    @property
    def matrix(self) -> Tensor | QuantizedWeight:
        """The weight as [..., out, in]."""
        return self.weight.mT if self.transposed and isinstance(self.weight, Tensor) else self.weight

    @property
    def out_features(self) -> int:
        return self.matrix.shape[-2]


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm over each run of len(weight) columns. It multiplies by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float


@dataclass(frozen=True)
class ResidualSpec:
    """A pre-norm residual connection: x += scale * block(norm(x))."""

    norm: NormSpec
    scale: float


@dataclass(frozen=True)
class RopeSpec:
    inv_freq: Tensor  # [pairs]
    scale: float  # of cos and sin


@dataclass(frozen=True)
class BlockSpec:
    name: str  # of transformers' class


@dataclass(frozen=True)
class Undescribed(BlockSpec):
    """Stands for a part that no spec fits. Only transformers' own code may run it."""

    reason: str


@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    """Grouped-query attention. Queries and keys are normalised, then clipped, then rotated."""

    q: LinearSpec
    k: LinearSpec
    v: LinearSpec
    out: LinearSpec
    qk_norms: tuple[NormSpec, NormSpec] | None  # each over one head, or over all
    sinks: Tensor | None  # [num_heads]
    num_heads: int
    head_dim: int
    gated: bool  # in `q`, each head's query is followed by its output gate
    clip: float | None
    rope: Literal["halves", "interleaved", "none"]  # which columns of a head form a rotary pair
    scale: float


@dataclass(frozen=True)
class MlaSpec(BlockSpec):
    """Multi-head latent attention."""

    q: LinearSpec  # gives the queries, or their low-rank form if there is a `q_up`
    q_up: tuple[NormSpec, LinearSpec] | None
    kv_down: LinearSpec  # gives the latent, followed by the rotary key
    kv_norm: NormSpec
    kv_up: Tensor  # [num_heads * (nope_dim + value_dim), rank]
    out: LinearSpec
    num_heads: int
    rank: int
    nope_dim: int
    rope_dim: int
    interleaved: bool  # rotary pairs are neighbours
    scale: float


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    """GatedDeltaNet. The projections give qkv, the output gate z, and the gates b and a."""

    projections: tuple[LinearSpec, ...]
    order: np.ndarray | None  # the columns that bring their outputs into that order; None if they are in it
    qkv_dim: int
    value_dim: int
    num_value_heads: int
    conv_weight: Tensor  # [qkv_dim, 1, kernel]
    a_log: Tensor  # [num_value_heads]
    dt_bias: Tensor  # [num_value_heads]
    norm: NormSpec
    out: LinearSpec


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    """SwiGLU."""

    gate: LinearSpec
    up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class ClampedSwiGlu:
    """gpt-oss's activation: gate and up rows alternate, both are clamped to `limit`, and up gains 1."""

    alpha: float  # multiplies the gate inside its sigmoid
    limit: float  # positive


@dataclass(frozen=True)
class ExpertsSpec(BlockSpec):
    """The routed experts, without their router."""

    gate_up: LinearSpec
    down: LinearSpec
    clamped: ClampedSwiGlu | None  # None: plain SwiGLU, with all gate rows before the up rows

    @property
    def gating(self) -> tuple[float, float]:
        """The activation as the kernels take it: alpha and limit, where a limit of 0 selects plain SwiGLU."""
        return (self.clamped.alpha, self.clamped.limit) if self.clamped else (1.0, 0.0)


@dataclass(frozen=True)
class MoeSpec(BlockSpec):
    router: LinearSpec
    routing: Routing
    experts: ExpertsSpec
    shared: MlpSpec | None
    shared_gate: LinearSpec | None  # its sigmoid scales the shared experts' output


@dataclass(frozen=True)
class HeadSpec(BlockSpec):
    norm: NormSpec
    linear: LinearSpec


MixerSpec = AttentionSpec | MlaSpec | DeltaNetSpec
FeedForwardSpec = MlpSpec | MoeSpec


@dataclass(frozen=True)
class LayerSpec:
    """A mixer and then a feed-forward block, each in its residual connection."""

    residuals: tuple[ResidualSpec, ResidualSpec] | Undescribed
    mixer: MixerSpec | Undescribed
    feed_forward: FeedForwardSpec | Undescribed
    experts: ExpertsSpec | None  # given even where the block or layer around them is undescribed
