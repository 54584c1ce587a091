"""The messages that move cache blocks between a shard and its prefix store."""

from typing import NamedTuple

import numpy as np

from shards.protocol.messages import Span

TAG_BYTES = 16


class Scope(NamedTuple):
    """Whose cache a transfer is about."""

    attachment: int  # `ShardInfo.attachment`: a worker that was attached again meanwhile refuses the transfer
    namespace: bytes  # a digest of the weights, their version and the precision
    span: Span


class BlockRun(NamedTuple):
    """Consecutive full blocks of one request."""

    digests: list[bytes]  # each names the salt and all tokens up to its block's end
    blocks: list[int]  # the shard's block numbers


class Snapshot(NamedTuple):
    """The windows and recurrent states at the end of a block."""

    digest: bytes
    tag: bytes
    num_blocks: int  # up to there
    slot: int


class SaveJob(NamedTuple):
    scope: Scope
    run: BlockRun
    # For each block, a digest of its routed experts in all layers. Layers are stored apart, and two runs may route
    # differently, so only entries of one tag may be combined.
    tags: list[bytes]
    experts: np.ndarray | None  # [blocks, BLOCK, span, top_k]; None for a dense model
    snapshot: Snapshot | None = None


class LoadedRun(NamedTuple):
    """The leading blocks of a run that the store had for every layer of the span. They are now in the cache."""

    tags: list[bytes]
    experts: np.ndarray | None  # as in `SaveJob`
    has_snapshot: list[bool]  # for each block
