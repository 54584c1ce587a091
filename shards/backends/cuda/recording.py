"""Records the CUDA graphs of decode steps before the first request, on buffers that never have to grow."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.cuda.backend import CudaBackend
from shards.backends.cuda.graphs import MAX_GRAPH_TOKENS
from shards.backends.cuda.input_buffers import token_bucket
from shards.backends.drafts import NO_DRAFTS
from shards.model.layer_range import LayerRange
from shards.protocol.messages import BLOCK, Span, cdiv

log = logging.getLogger("lapstrake")
MAX_RECORDED_LAYERS = 3072  # summed over the graphs, since their time and memory follow that
DRAFTING_REQUESTS = 4  # the most in a step with drafts that is recorded
DRAFTING_TOKENS = 32


class Limits(NamedTuple):
    """Of one step."""

    tokens: int
    requests: int
    context: int


def record_graphs(backend: CudaBackend, spans: Sequence[Span], limits: Limits) -> int:
    """`spans` are the likeliest first. Returns the number of graphs. Overwrites state slot 0 of the cache."""
    _reserve(backend, limits)
    if not backend.graphs.enabled:
        return 0
    num_graphs = 0
    num_layers = 0
    for span, batch in _steps(backend, spans, limits):
        if num_layers >= MAX_RECORDED_LAYERS:
            log.info("The graphs of rarer steps, from layers %s on, are recorded when they first occur", span)
            break
        if "indices" in backend.model.config.carried_into(span.first):
            batch.carried["indices"] = _no_indices(backend.model, len(batch.positions))
        if backend.record(span.layers, batch):
            num_graphs += 1
            num_layers += len(span.layers)
    return num_graphs


def _no_indices(model: LayerRange, num_tokens: int) -> Tensor:
    """As wide as an earlier hop's indexer makes them. One that pools its keys adds the unfinished group."""
    config = model.config
    width = config.text.index_topk + (config.option("index_kpool") or 1) - 1
    return torch.full((num_tokens, width), -1, dtype=torch.int32, device=model.device)


def _reserve(backend: CudaBackend, limits: Limits) -> None:
    requests = min(limits.requests, limits.tokens)
    prefill = _batch([limits.tokens - requests + 1] + [1] * (requests - 1), limits.context)
    decode = _batch([1] * requests, limits.context)
    backend.graphs.entries.clear()  # those of the start-up check, which hold the old buffers
    backend.inputs.reserve([prefill, decode], len(backend.model.layers), backend.model.config.top_k)


def _steps(backend: CudaBackend, spans: Sequence[Span], limits: Limits) -> Iterator[tuple[Span, Batch]]:
    """Large steps come before small ones, whose graphs then reuse their memory."""
    most_requests = min(limits.requests, limits.tokens, MAX_GRAPH_TOKENS)
    counts = {token_bucket(count): count for count in range(1, most_requests + 1)}
    decodes = [[1] * count for count in reversed(counts.values())]
    contexts = _contexts(backend, limits)
    usual, *others = spans
    for context in contexts:
        yield from ((usual, _batch(chunks, context)) for chunks in decodes)
    for chunks in _drafting(limits):
        drafted = _batch(chunks, contexts[0], with_drafts=True)
        yield usual, drafted
        if backend.needs.drafts.row_bytes:  # a recurrent state takes in the accepted drafts with the next step
            replaying = _batch([1] * len(chunks), contexts[0])
            replaying.drafts = [each.followed_by(count=0, accepted=each.count) for each in drafted.drafts]
            yield usual, replaying
    for span in others:
        yield from ((span, _batch(chunks, contexts[0])) for chunks in decodes)


def _contexts(backend: CudaBackend, limits: Limits) -> list[int]:
    """Only the grids of sparse attention follow the context, by powers of two."""
    contexts = [min(limits.context, max(BLOCK, backend.inputs.min_context))]
    while backend.needs.sparse_rings and contexts[-1] < limits.context:
        contexts.append(min(limits.context, 2 * contexts[-1]))
    return contexts


def _drafting(limits: Limits) -> Iterator[list[int]]:
    """The chunk lengths of steps with drafts: all requests have some, or only one. Many share a graph."""
    most_tokens = min(limits.tokens, DRAFTING_TOKENS)
    for requests in range(1, min(limits.requests, DRAFTING_REQUESTS) + 1):
        for length in range(min(most_tokens, limits.context), 1, -1):
            candidates = [length] * requests, [length] + [1] * (requests - 1)
            yield from (chunks for chunks in candidates if sum(chunks) <= most_tokens)


def _batch(chunks: list[int], context: int, with_drafts: bool = False) -> Batch:
    """Chunks of these lengths, each of which ends at `context`. All are in block 0 and state slot 0."""
    positions = np.concatenate([np.arange(context - length, context).clip(min=0) for length in chunks])
    return Batch(
        positions=positions,
        starts=np.cumsum([0, *chunks]),
        blocks=np.broadcast_to(np.int64(0), (len(chunks), cdiv(context, BLOCK))),
        states=np.zeros(len(chunks), np.int64),
        tokens=np.zeros_like(positions),
        drafts=[NO_DRAFTS.followed_by(count=length - 1, accepted=0) for length in chunks] if with_drafts else [],
    )
