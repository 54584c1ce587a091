"""Runs steps on a loaded range: keeps each sequence's state, packs the batch, and samples after the last layer."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shards.backends.base import Backend
from shards.backends.batch import Batch
from shards.model.cache import Cache
from shards.model.layer_range import LayerRange, feed_forward_of, router_of
from shards.protocol.errors import StaleStep
from shards.protocol.messages import BLOCK, NOT_FINITE, Chunk, HopReport, Output, SequenceInit, Span, Step, Token
from shards.runtime.history import History
from shards.runtime.sampling import SampleRequest, sample, score

LOGIT_ROWS = 64  # of a prompt at a time, to bound memory


@dataclass
class SequenceState:
    """What the shard remembers of a request, so that a step's size does not grow with its context."""

    init: SequenceInit
    span: Span
    length: int  # positions computed
    settled: int  # of those, the ones that were not drafts
    history: History
    blocks: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))


class Runner:
    def __init__(self, model: LayerRange, cache: Cache, backend: Backend) -> None:
        self.model = model
        self.cache = cache
        self.backend = backend
        self.sequences: dict[int, SequenceState] = {}
        self.progress_at: float | None = None  # when the running step last finished a layer
        self.top_k = model.config.top_k
        self.last_layer = model.config.num_layers - 1
        self.id_type = np.uint8 if model.config.num_experts <= 256 else np.uint16
        self.dense = [index for index, layer in model.layers.items() if not router_of(feed_forward_of(layer))]

    @torch.inference_mode()
    def step(self, step: Step, previous: Output | None = None) -> Output:
        self._progress()
        try:
            return self._step(step, previous)
        finally:
            self.progress_at = None

    def _progress(self) -> None:
        self.progress_at = time.monotonic()

    def _step(self, step: Step, previous: Output | None) -> Output:
        began = time.perf_counter()
        span = Span(max(step.span.first, self.model.span.first), step.span.last)
        chunks = step.chunks
        if not span.first <= span.last <= self.model.span.last or (previous is None) != (span.first == 0):
            raise ValueError(f"A shard with layers {self.model.span} cannot run {step.span} at this point of a route")
        batch = self._pack(span, chunks)
        experts = np.full((len(span.layers), len(batch.positions), self.top_k), -1, np.int64)
        for chunk, start in zip(chunks, batch.starts):
            if chunk.experts is not None:
                experts[:, start : start + len(chunk.experts)] = chunk.experts.transpose(1, 0, 2)
        if previous is None:
            hidden = self.backend.embed(np.array([token for chunk in chunks for token in chunk.tokens]))
        else:
            assert previous.hidden is not None
            hidden = _from_wire(previous.hidden)
        hidden = self.backend.run(span.layers, hidden, batch, experts, self._progress)
        for chunk in chunks:
            if chunk.save >= 0:
                self.cache.copy_state(span.layers, self.sequences[chunk.seq_slot].init.state, chunk.save)
        rows = self._rows(span, experts)
        hops = previous.hops if previous else []
        if span.last < self.last_layer:
            wire = _to_wire(hidden)
            return Output(wire, [*hops, HopReport(span, rows, time.perf_counter() - began, 0.0, wire.nbytes)], [], [])
        layers_done = time.perf_counter()
        prompt_logprobs = [self._score(chunk, hidden, start) for chunk, start in zip(chunks, batch.starts.tolist())]
        sampled = self._sample(chunks, hidden, batch)
        for index in _not_finite(chunks, hidden, batch):
            sampled[index] = [Token(NOT_FINITE)]
        report = HopReport(span, rows, layers_done - began, time.perf_counter() - layers_done, 0)
        return Output(None, [*hops, report], sampled, prompt_logprobs)

    def _pack(self, span: Span, chunks: list[Chunk]) -> Batch:
        for chunk in chunks:
            sequence = self.sequences.get(chunk.seq_slot)
            if not chunk.init and not (
                sequence and sequence.span == span and sequence.settled <= chunk.position <= sequence.length
            ):
                raise StaleStep(f"Position {chunk.position} does not continue the request in slot {chunk.seq_slot}")
        sequences = [self._advance(span, chunk) for chunk in chunks]
        counts = [len(chunk.tokens) for chunk in chunks]
        starts = np.cumsum([0, *counts])
        positions = np.arange(starts[-1]) + np.repeat([chunk.position for chunk in chunks] - starts[:-1], counts)
        blocks = np.zeros((len(sequences), max(len(sequence.blocks) for sequence in sequences)), np.int64)
        for table, sequence in zip(blocks, sequences):
            assert len(sequence.blocks) * BLOCK >= sequence.length  # kernels do not check bounds
            table[: len(sequence.blocks)] = sequence.blocks
        return Batch(positions, starts, blocks, np.array([sequence.init.state for sequence in sequences]))

    def _advance(self, span: Span, chunk: Chunk) -> SequenceState:
        if init := chunk.init:
            self.sequences[chunk.seq_slot] = SequenceState(init, span, 0, 0, History(init.history, init.prompt_len))
            if init.state >= 0:
                self.cache.copy_state(span.layers, init.restore, init.state)
        sequence = self.sequences[chunk.seq_slot]
        if chunk.blocks:
            sequence.blocks = np.concatenate([sequence.blocks, chunk.blocks])
        if sequence.init.sampling.penalised:
            sequence.history.write(chunk.position, chunk.tokens)
        sequence.length = chunk.position + len(chunk.tokens)
        sequence.settled = sequence.length - max(0, chunk.num_samples - 1)
        return sequence

    def _rows(self, span: Span, experts: np.ndarray) -> np.ndarray | None:
        if not self.top_k:
            return None
        experts[[index - span.first for index in self.dense if index in span.layers]] = 0
        if experts.min() < 0:
            raise RuntimeError(f"A layer of {span} did not record its experts")
        return experts.transpose(1, 0, 2).astype(self.id_type, order="C")

    def _score(self, chunk: Chunk, hidden: Tensor, start: int) -> list[Token]:
        if chunk.targets is None:
            return []
        first, targets = chunk.targets
        alternatives = self.sequences[chunk.seq_slot].init.sampling.logprobs or 0
        tokens = []
        for at in range(0, len(targets), LOGIT_ROWS):
            ids = targets[at : at + LOGIT_ROWS]
            row = start + first + at
            tokens += score(self.backend.logits(hidden[row : row + len(ids)]), ids, [alternatives] * len(ids))
            self._progress()
        return tokens

    def _sample(self, chunks: list[Chunk], hidden: Tensor, batch: Batch) -> list[list[Token]]:
        """Draws after every draft too. A draft stands as long as it is what was sampled anyway."""
        rows = []
        requests = []
        for chunk, end in zip(chunks, batch.starts[1:].tolist()):
            sequence = self.sequences[chunk.seq_slot]
            for back in range(chunk.num_samples - 1, -1, -1):
                rows.append(end - 1 - back)
                sampling, prompt_len = sequence.init[:2]
                requests.append(
                    SampleRequest(sampling, sequence.length - back, prompt_len, sequence.history, chunk.allowed)
                )
        if not rows:
            return [[] for _ in chunks]
        tokens = iter(sample(self.backend.logits(hidden if len(rows) == len(hidden) else hidden[rows]), requests))
        sampled = []
        for chunk in chunks:
            own = [next(tokens) for _ in range(chunk.num_samples)]
            drafts = chunk.tokens[len(chunk.tokens) - chunk.num_samples + 1 :]
            wrong = next((i for i, draft in enumerate(drafts) if draft != own[i].id), len(drafts))
            sampled.append(own[: wrong + 1])
        return sampled


def _not_finite(chunks: list[Chunk], hidden: Tensor, batch: Batch) -> list[int]:
    """The prompt chunks with NaN or infinity in a row. Their blocks must not reach the prefix cache.

    Rows that draw need no check, since the sampler sees their logits.
    """
    if all(chunk.num_samples == len(chunk.tokens) for chunk in chunks):
        return []
    finite_rows = hidden.isfinite().all(1).cpu().numpy()
    return np.flatnonzero(~np.logical_and.reduceat(finite_rows, batch.starts[:-1])).tolist()


def _to_wire(hidden: Tensor) -> np.ndarray:
    hidden = hidden.cpu()
    return (hidden.view(torch.uint16) if hidden.dtype == torch.bfloat16 else hidden).numpy()


def _from_wire(wire: np.ndarray) -> Tensor:
    hidden = torch.from_numpy(wire.copy())  # a backend may work in place
    return hidden.view(torch.bfloat16) if hidden.dtype == torch.uint16 else hidden
