"""Runs steps on a loaded range: keeps each sequence's state, packs the batch, and samples after the last layer.

A step first queues all its work and the copies of its results, and then waits for the device once.
"""

import time
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shards.backends.base import Backend
from shards.backends.batch import Batch, block_table
from shards.backends.drafts import NO_DRAFTS, Drafts
from shards.backends.pinned import Downloads, Stopwatch, to_device, upload
from shards.model.layer_range import LayerRange
from shards.model.parts import feed_forward_of, router_of
from shards.model.range_cache import Cache
from shards.protocol.errors import StaleStep
from shards.protocol.messages import BLOCK, NOT_FINITE, Chunk, HopReport, Output, SequenceInit, Span, Step, Token
from shards.runtime.drafting import Drafter
from shards.runtime.history import History
from shards.runtime.logit_processors import SampleRequest
from shards.runtime.logprobs import ReadTokens, queue_prompt_scores
from shards.runtime.sampling import queue_samples

LOGIT_ROWS = 64  # prompt positions whose logits are computed at a time, to bound memory


@dataclass
class SequenceState:
    """What the shard remembers of a request, so that a step's size does not grow with its context."""

    init: SequenceInit
    span: Span
    length: int  # positions computed
    num_committed: int  # of those, the positions that were not drafts: no chunk may start earlier
    history: History
    blocks: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    drafts: Drafts = NO_DRAFTS  # of its latest chunk


class Runner:
    def __init__(self, model: LayerRange, cache: Cache, backend: Backend) -> None:
        self.model = model
        self.cache = cache
        self.backend = backend
        self.drafter: Drafter | None = None  # with the checkpoint's own head
        self.sequences: dict[int, SequenceState] = {}
        self.progress_at: float | None = None  # when the running step last finished a layer
        self.top_k = model.config.top_k
        self.last_layer = model.config.num_layers - 1
        self.expert_dtype = np.uint8 if model.config.num_experts <= 256 else np.uint16
        self.joined = model.config.cuts.joined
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
        holds_span = span.first <= span.last <= self.model.span.last
        has_its_input = (previous is None) == (span.first == 0)
        is_legal = span.first not in self.joined and span.last + 1 not in self.joined
        if not (holds_span and has_its_input and is_legal):
            raise ValueError(f"A shard with layers {self.model.span} cannot run {step.span} at this point of a route")

        device = self.model.device
        received = _receive(previous, device) if previous else {}  # first, so that they move while the host packs
        batch = self._pack(span, chunks)
        experts = self._forced_experts(span, chunks, batch)
        hidden = received.pop("hidden") if previous else self.backend.embed(batch.tokens)
        batch.carried |= received
        downloads = Downloads(device)
        hidden = self.backend.run(span.layers, hidden, batch, experts, self._progress, downloads)
        for chunk in chunks:
            if chunk.save >= 0:
                self.cache.copy_state(span.layers, self.sequences[chunk.seq_slot].init.state, chunk.save)
        hops = previous.hops if previous else []

        if span.last < self.last_layer:
            wire = _to_wire(hidden, downloads)
            names = self.model.config.carried_into(span.last + 1)
            carried = {name: _to_wire(batch.carried[name], downloads) for name in names}
            downloads.wait()
            routed = self._routed_experts(span, experts)
            sent = wire.nbytes + sum(each.nbytes for each in carried.values())
            seconds = time.perf_counter() - began
            report = HopReport(span, routed, layer_seconds=seconds, head_seconds=0.0, sent_bytes=sent)
            return Output(wire, [*hops, report], sampled=[], prompt_logprobs=[], carried=carried)

        head = Stopwatch(device)
        starts = batch.starts.tolist()
        scores = [self._queue_scores(chunk, hidden, start, downloads) for chunk, start in zip(chunks, starts)]
        read_samples = self._queue_samples(chunks, hidden, batch, downloads)
        finite_rows = _queue_finite_rows(chunks, hidden, downloads)
        head.stop()
        downloads.wait()
        layers_done = time.perf_counter() - head.seconds
        prompt_logprobs = [[token for read in parts for token in read()] for parts in scores]
        sampled = _verified(chunks, read_samples())
        for index in _not_finite(finite_rows, batch):
            sampled[index] = [Token(NOT_FINITE)]
        sampling_done = time.perf_counter()
        drafts = self.drafter.step(chunks, self.sequences, hidden, sampled) if self.drafter else None
        draft_seconds = time.perf_counter() - sampling_done
        routed = self._routed_experts(span, experts)
        head_seconds = time.perf_counter() - layers_done
        report = HopReport(span, routed, layer_seconds=layers_done - began, head_seconds=head_seconds, sent_bytes=0)
        return Output(None, [*hops, report], sampled, prompt_logprobs, drafts=drafts, draft_seconds=draft_seconds)

    def _pack(self, span: Span, chunks: list[Chunk]) -> Batch:
        for chunk in chunks:  # all are checked before any sequence changes
            if not chunk.init and not self._continues(span, chunk):
                raise StaleStep(f"Position {chunk.position} does not continue the request in slot {chunk.seq_slot}")
        sequences = [self._advance(span, chunk) for chunk in chunks]
        assert all(len(each.blocks) * BLOCK >= each.length for each in sequences)  # kernels do not check bounds
        starts = np.array([0, *accumulate(len(chunk.tokens) for chunk in chunks)])
        positions = np.array([chunk.position + row for chunk in chunks for row in range(len(chunk.tokens))], np.int64)
        blocks = block_table([sequence.blocks for sequence in sequences])
        states = np.array([sequence.init.state for sequence in sequences])
        tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.int64)
        return Batch(positions, starts, blocks, states, tokens, drafts=[sequence.drafts for sequence in sequences])

    def _continues(self, span: Span, chunk: Chunk) -> bool:
        sequence = self.sequences.get(chunk.seq_slot)
        if sequence is None or sequence.span != span:
            return False
        return sequence.num_committed <= chunk.position <= sequence.length

    def _advance(self, span: Span, chunk: Chunk) -> SequenceState:
        if init := chunk.init:
            history = History(init.history, init.prompt_len)
            self.sequences[chunk.seq_slot] = SequenceState(init, span, length=0, num_committed=0, history=history)
            if init.state >= 0:
                self.cache.copy_state(span.layers, init.restore, init.state)
        sequence = self.sequences[chunk.seq_slot]
        if chunk.blocks:
            sequence.blocks = np.concatenate([sequence.blocks, chunk.blocks])
        if sequence.init.sampling.needs_history:
            sequence.history.write(chunk.position, chunk.tokens)
        num_accepted = 0 if chunk.init else chunk.position - sequence.num_committed
        sequence.drafts = sequence.drafts.followed_by(max(0, chunk.num_samples - 1), num_accepted)
        sequence.length = chunk.position + len(chunk.tokens)
        sequence.num_committed = sequence.length - sequence.drafts.count
        return sequence

    def _forced_experts(self, span: Span, chunks: list[Chunk], batch: Batch) -> np.ndarray:
        """[layers, T, top_k], with -1 where the backend is to route."""
        experts = np.full((len(span.layers), len(batch.positions), self.top_k), -1, np.int64)
        for chunk, start in zip(chunks, batch.starts):
            if chunk.experts is not None:
                experts[:, start : start + len(chunk.experts)] = chunk.experts.transpose(1, 0, 2)
        return experts

    def _routed_experts(self, span: Span, experts: np.ndarray) -> np.ndarray | None:
        """The backend's [layers, T, top_k] as the router takes them: [T, layers, top_k], with 0 for dense layers."""
        if not self.top_k:
            return None
        for index in self.dense:
            if index in span.layers:
                experts[index - span.first] = 0
        if experts.min() < 0:
            raise RuntimeError(f"A layer of {span} did not record its experts")
        return experts.transpose(1, 0, 2).astype(self.expert_dtype, order="C")

    def _queue_scores(self, chunk: Chunk, hidden: Tensor, start: int, downloads: Downloads) -> list[ReadTokens]:
        """The logprobs of a chunk's prompt tokens."""
        if chunk.targets is None:
            return []
        first, targets = chunk.targets
        sampling = self.sequences[chunk.seq_slot].init.sampling
        parts = []
        for offset in range(0, len(targets), LOGIT_ROWS):
            ids = targets[offset : offset + LOGIT_ROWS]
            row = start + first + offset
            logits = self.backend.logits(hidden[row : row + len(ids)])
            parts.append(queue_prompt_scores(logits, ids, sampling, downloads))
            self._progress()
        return parts

    def _queue_samples(self, chunks: list[Chunk], hidden: Tensor, batch: Batch, downloads: Downloads) -> ReadTokens:
        """A token after each chunk that samples, and one after each of its drafts."""
        rows = []
        requests = []
        for chunk, end in zip(chunks, batch.starts[1:].tolist()):
            sequence = self.sequences[chunk.seq_slot]
            for from_end in reversed(range(chunk.num_samples)):
                rows.append(end - 1 - from_end)
                position = sequence.length - from_end
                init = sequence.init
                requests.append(
                    SampleRequest(init.sampling, position, init.prompt_len, sequence.history, chunk.allowed)
                )
        if not rows:
            return list
        logits = self.backend.logits(hidden if len(rows) == len(hidden) else hidden[to_device(rows, hidden)])
        return queue_samples(logits, requests, downloads)


def _verified(chunks: list[Chunk], tokens: list[Token]) -> list[list[Token]]:
    """Each chunk's samples, up to the first that differs from its draft."""
    remaining = iter(tokens)
    sampled = []
    for chunk in chunks:
        samples = [next(remaining) for _ in range(chunk.num_samples)]
        drafts = chunk.tokens[len(chunk.tokens) - chunk.num_samples + 1 :]
        num_accepted = next((i for i, draft in enumerate(drafts) if draft != samples[i].id), len(drafts))
        sampled.append(samples[: num_accepted + 1])
    return sampled


def _queue_finite_rows(chunks: list[Chunk], hidden: Tensor, downloads: Downloads) -> np.ndarray | None:
    """None where all rows are sampled, since the sampler sees their logits."""
    if all(chunk.num_samples == len(chunk.tokens) for chunk in chunks):
        return None
    return downloads.add(hidden.isfinite().all(1))


def _not_finite(finite_rows: np.ndarray | None, batch: Batch) -> list[int]:
    """The prompt chunks with NaN or infinity in a row. Their blocks must not reach the prefix cache."""
    if finite_rows is None:
        return []
    return np.flatnonzero(~np.logical_and.reduceat(finite_rows, batch.starts[:-1])).tolist()


def _to_wire(values: Tensor, downloads: Downloads) -> np.ndarray:
    return downloads.add(values.view(torch.uint16) if values.dtype == torch.bfloat16 else values)


def _receive(previous: Output, device: torch.device) -> dict[str, Tensor]:
    """What the previous hop has carried, and its "hidden"."""
    assert previous.hidden is not None
    received = {}
    for name, wire in {"hidden": previous.hidden, **(previous.carried or {})}.items():
        values = torch.from_numpy(wire.copy() if device.type == "cpu" else wire)  # a backend may work in place
        received[name] = upload(values.view(torch.bfloat16) if values.dtype == torch.uint16 else values, device)
    return received
