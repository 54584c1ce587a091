"""The typed description of a decoder layer, from which the tuned backends build their blocks.

A spec holds the model's own parameters, never copies, so a weight update reaches it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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
    """RMSNorm over each run of `width` columns. It multiplies by `offset + weight`, which repeats along a row."""

    weight: Tensor
    eps: float
    offset: float
    width: int


@dataclass(frozen=True)
class LayerNormSpec:
    weight: Tensor
    bias: Tensor
    eps: float


@dataclass(frozen=True)
class ConvSpec:
    """A causal depthwise convolution."""

    weight: Tensor  # [channels, 1, kernel]
    bias: Tensor | None
    dilation: int
    silu: bool  # follows it


@dataclass(frozen=True)
class GatedStreamsSpec:
    """Qwen4's hyper-connection: a block reads the mean of the normed streams, each column under a low-rank gate."""

    count: int
    norm: NormSpec
    down: LinearSpec
    up: LinearSpec
    inject: LinearSpec | None  # gives each stream's share of the block's output. The head has none.


@dataclass(frozen=True)
class SinkhornStreamsSpec:
    """Manifold-constrained hyper-connections (mHC).

    `mix` gives the streams' weights for reading, those for writing, and a matrix by which they are mixed once Sinkhorn
    iterations have made it doubly stochastic. The head has only the first part.
    """

    count: int
    norm: NormSpec
    mix: LinearSpec
    scales: Tensor  # one for each part
    bias: Tensor
    eps: float
    iterations: int


StreamsSpec = GatedStreamsSpec | SinkhornStreamsSpec


@dataclass(frozen=True)
class ResidualSpec:
    """A residual connection: x += scale * post_norm(block(norm(x))), and then x *= stream_scale.

    With `streams`, x is several streams side by side, and they say what the block reads and where its output goes.
    """

    norm: NormSpec | None
    scale: float = 1.0
    post_norm: NormSpec | None = None
    stream_scale: Tensor | None = None  # [1]
    streams: StreamsSpec | None = None


@dataclass(frozen=True)
class RopeSpec:
    inv_freq: Tensor  # [pairs]
    scale: float  # of cos and sin


class Rotary(NamedTuple):
    """How a block applies the model's rotary embedding. In a model that has none, no column is rotated."""

    name: str | None  # of the frequencies, where the model has several sets
    interleaved: bool = False  # a pair is two neighbours, and not a column of each half
    regrouped: bool = False  # interleaved pairs come out as two halves, as most of transformers' MLA caches them
    trailing: bool = False  # a head's last columns are rotated, and not its first


@dataclass(frozen=True)
class BlockSpec:
    name: str  # of transformers' class


@dataclass(frozen=True)
class Undescribed(BlockSpec):
    """Stands for a part that no spec fits. Only transformers' own code may run it."""

    reason: str


@dataclass(frozen=True)
class CompressorSpec:
    """Makes one cache entry of each `group` positions: keys are normalised, pooled, normalised and rotated.

    Where keys and gates are twice as wide as an entry, their first halves count towards the next group's entry.
    """

    projections: tuple[LinearSpec, ...]  # give the keys and then any gates; an indexer's queries may come first
    width: int  # of an entry
    group: int
    position_bias: Tensor | None = None  # [group, gates]: pools by a softmax of the gates plus this. None: by the mean.
    layer_norm: LayerNormSpec | None = None
    norm: NormSpec | None = None
    rotary: Rotary | None = None  # by the group's first position

    @property
    def input_width(self) -> int:
        """Of one position's keys and gates."""
        return self.width if self.position_bias is None else 2 * self.position_bias.shape[1]


@dataclass(frozen=True)
class IndexerSpec:
    """Chooses what each token attends to. An entry scores a weighted sum over the heads of ReLU(query . entry).

    With a `block`, each head chooses for one KV head instead, and a block scores the best of its plain products.
    """

    keys: CompressorSpec
    num_heads: int
    budget: int  # in entries, or in blocks
    q_up: LinearSpec | None = None  # from the attention's low-rank queries. None: `keys.projections` give them.
    q_norm: NormSpec | None = None
    head_weights: LinearSpec | None = None  # None: all are 1
    tail: bool = False  # the positions of the unfinished group are chosen too
    as_positions: bool = True  # a chosen entry stands for its group's positions, and not for itself
    block: int = 0
    local_blocks: int = 0  # the latest blocks are always chosen


@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    """Grouped-query attention. Queries and keys are normalised, then clipped, then rotated."""

    q: LinearSpec
    k: LinearSpec
    v: LinearSpec | None  # None: `k` gives the values too
    out: LinearSpec
    qk_norms: tuple[NormSpec, NormSpec] | None  # each over one head, or over all
    v_norm: NormSpec | None
    sinks: Tensor | None  # [num_heads]
    num_heads: int
    head_dim: int
    gated: bool  # in `q`, each head's query is followed by its output gate
    clip: float | None
    rotary: Rotary | None
    scale: float
    indexer: IndexerSpec | None

    @property
    def projections(self) -> tuple[LinearSpec, ...]:
        return (self.q, self.k, self.v) if self.v else (self.q, self.k)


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
    rotary: Rotary
    scale: float
    indexer: IndexerSpec | None
    reuses_indices: bool  # attends to what the latest indexer chose


@dataclass(frozen=True)
class CompressedAttentionSpec(BlockSpec):
    """DeepSeek V4's attention, over a window and compressed entries. Its one key head is its value too."""

    q: LinearSpec
    q_up: tuple[NormSpec, LinearSpec]
    head_norm: NormSpec
    kv: LinearSpec
    kv_norm: NormSpec
    out_groups: Tensor  # [num_groups * rank, num_heads / num_groups * head_dim]: a matrix for each group of heads
    num_groups: int
    out: LinearSpec
    sinks: Tensor  # [num_heads]
    num_heads: int
    head_dim: int
    window: int
    rotary: Rotary
    scale: float
    compressor: CompressorSpec | None
    indexer: IndexerSpec | None  # None: a token reads every finished entry


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    """GatedDeltaNet, or Kimi Delta Attention (KDA), whose state decays at another rate in each row.

    The projections give qkv, the output gate z, and the gates b and a. The decay is exp(-A * softplus(a + dt_bias)).
    """

    projections: tuple[LinearSpec, ...]
    order: np.ndarray | None  # the columns that bring their outputs into that order; None if they are in it
    sizes: tuple[int, int, int, int]  # of qkv, z, b and a
    gates_up: tuple[LinearSpec, LinearSpec] | None  # KDA: z and a are low-rank, and these expand them
    conv: ConvSpec
    a_log: Tensor  # one for each value head
    dt_bias: Tensor  # like a
    lower_bound: float | None  # if set, the decay is exp(lower_bound * sigmoid(A * (a + dt_bias)))
    norm: NormSpec
    silu_gate: bool  # or else z passes through a sigmoid
    out: LinearSpec


@dataclass(frozen=True)
class MambaSpec(BlockSpec):
    """Mamba2. The projection gives the output gate z, the convolution's input x, B and C, and the time steps."""

    projection: LinearSpec
    conv: ConvSpec
    a_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    skip: Tensor  # [heads]: D
    norm: NormSpec  # after the gate
    out: LinearSpec


@dataclass(frozen=True)
class ShortConvSpec(BlockSpec):
    """LFM2's gated convolution, C * conv(B * x). The projection gives B, C and x."""

    projection: LinearSpec
    conv: ConvSpec
    out: LinearSpec


@dataclass(frozen=True)
class NgramSpec(BlockSpec):
    """Qwen4's per-layer embedding (PLE) of hashed n-grams, which is gated by each stream and added to it."""

    layer: int
    table: Callable[[Tensor], Tensor]  # ids [...] -> rows [..., width], on the host
    multipliers: Tensor  # int64 [n]: of the token, and of each one before it
    sizes: Tensor  # int64 [heads], the heads of the shortest n-grams first
    offsets: Tensor  # int64 [heads]
    eos: int  # ends an n-gram, and pads it
    key: LinearSpec
    value: LinearSpec
    key_norm: NormSpec
    query_norm: NormSpec
    conv_norm: NormSpec
    conv: ConvSpec


class Activation(NamedTuple):
    """g * sigmoid(alpha * g + cubic * g^3) * (up + up_offset), which covers SwiGLU and GeGLU with GELU's tanh form."""

    alpha: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # g is clamped from above, and up on both sides
    up_offset: float = 0.0
    alternating: bool = False  # gate and up rows alternate; otherwise all gate rows come first
    gated: bool = True  # False: there is no gate, and the activation is ReLU(up)^2
    clamps_after: bool = False  # the gate is clamped after its sigmoid; only routed experts have this


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    gate_up: tuple[LinearSpec, ...]
    down: LinearSpec
    activation: Activation


@dataclass(frozen=True)
class ExpertsSpec(BlockSpec):
    """The routed experts, without their router."""

    gate_up: LinearSpec
    down: LinearSpec
    activation: Activation
    on_host: bool = False  # they are in host memory, though the rest of the layer may be on a GPU


@dataclass(frozen=True)
class MoeSpec(BlockSpec):
    router: LinearSpec
    routing: Routing
    experts: ExpertsSpec
    latent: tuple[LinearSpec, LinearSpec] | None  # into the experts' own width, and back
    shared: MlpSpec | None
    shared_gate: LinearSpec | None  # its sigmoid scales the shared experts' output


@dataclass(frozen=True)
class ParallelMoeSpec(BlockSpec):
    """Gemma 4's sum of a dense MLP and routed experts, each between two norms of its own."""

    dense: MlpSpec
    dense_norms: tuple[NormSpec, NormSpec]
    router_norm: NormSpec
    router: LinearSpec
    logit_scale: float
    routing: Routing
    experts: ExpertsSpec
    expert_norms: tuple[NormSpec, NormSpec]


@dataclass(frozen=True)
class HeadSpec(BlockSpec):
    streams: StreamsSpec | None  # merges several streams. None: their mean is taken.
    norm: NormSpec | None
    linear: LinearSpec


MixerSpec = AttentionSpec | MlaSpec | CompressedAttentionSpec | DeltaNetSpec | MambaSpec | ShortConvSpec | NgramSpec
FeedForwardSpec = MlpSpec | MoeSpec | ParallelMoeSpec


@dataclass(frozen=True)
class LayerSpec(BlockSpec):
    """A layer's blocks in order, each in its residual connection."""

    blocks: tuple[tuple[ResidualSpec, MixerSpec | FeedForwardSpec | Undescribed], ...]
    separable: bool  # transformers can run the mixer or the feed-forward block alone. These are then its two blocks.
