"""Drafts with the checkpoint's head after each step of the last hop, and keeps the head's cache up to date.

That cache shares the model's block numbers, so the prefix cache and the prefix store carry it along. While no drafts
are wanted, hidden states wait in a buffer until their block is full, and the head costs one attention pass a block.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from shards.backends.batch import Batch, block_table
from shards.backends.pinned import to_device
from shards.protocol.messages import BLOCK, NOT_FINITE, Chunk, Sampling, SequenceInit, Token
from shards.runtime.history import History
from shards.runtime.logit_processors import SampleRequest
from shards.runtime.predictor import LAYERS, Predictor
from shards.runtime.sampling import sample

ONE_PASS_TOKENS = 5  # of more, all but the last take a pass of their own, which reads no experts


class Sequence(Protocol):
    """What the runner remembers of a request."""

    init: SequenceInit
    history: History
    blocks: np.ndarray


@dataclass
class Backlog:
    """The positions of a request that the model has computed and the head has not. All lie in one block."""

    sampling: Sampling  # the request's, without what only reports
    position: int
    tokens: list[int] = field(default_factory=list)  # the one after each position


class Segment(NamedTuple):
    """Consecutive positions of one request, for the head to compute."""

    chunk: Chunk
    sequence: Sequence
    position: int
    tokens: list[int]  # the one after each position
    hidden: Tensor  # the last layer's output at each

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    def split(self, position: int) -> tuple["Segment", "Segment"]:
        rows = position - self.position
        before = self._replace(tokens=self.tokens[:rows], hidden=self.hidden[:rows])
        return before, self._replace(position=position, tokens=self.tokens[rows:], hidden=self.hidden[rows:])


class Drafter:
    def __init__(self, predictor: Predictor, seq_slots: int, max_step_tokens: int) -> None:
        self.predictor = predictor
        self._seq_slots = seq_slots
        self._max_step_tokens = max_step_tokens
        self._backlogs: dict[int, Backlog] = {}  # by sequence slot
        self._waiting = torch.empty(0)  # [seq_slots * BLOCK, streams * hidden]: the backlogs' hidden states

    def step(
        self, chunks: list[Chunk], sequences: Mapping[int, Sequence], hidden: Tensor, sampled: list[list[Token]]
    ) -> list[list[int]]:
        """`hidden` is the last layer's output. Returns, for each chunk, drafts of what follows its sampled tokens."""
        if not len(self._waiting):
            self._waiting = hidden.new_empty((self._seq_slots * BLOCK, hidden.shape[1]))
        to_fill = []
        to_draft = []
        rows: list[int] = []  # of `hidden`, that are to wait
        places: list[int] = []  # for them in the buffer
        end_row = 0
        for chunk, samples in zip(chunks, sampled):
            first_row, end_row = end_row, end_row + len(chunk.tokens)
            sequence = sequences[chunk.seq_slot]
            backlog = self._backlog(chunk, sequence)
            tokens = _following(chunk, samples)
            backlog.tokens += tokens
            end = chunk.position + len(tokens)
            boundary = end // BLOCK * BLOCK
            is_drafting = chunk.num_drafts and samples and samples[-1].id != NOT_FINITE
            if is_drafting or boundary > backlog.position:
                segment = self._segment(chunk, sequence, backlog, hidden[first_row : first_row + len(tokens)])
                before, after = segment.split(_drafting_from(segment) if is_drafting else boundary)
                to_fill += [before] if before.tokens else []
                to_draft += [after] if is_drafting else []
                backlog.position = end if is_drafting else boundary
                backlog.tokens = [] if is_drafting else after.tokens
            for position in range(max(backlog.position, chunk.position), end):
                rows.append(first_row + position - chunk.position)
                places.append(chunk.seq_slot * BLOCK + position % BLOCK)

        for segments in _passes(to_fill, self._max_step_tokens):
            self.predictor.fill(self._model_states(segments), _batch(segments))
            self._take_snapshots(segments)
        drafts = self._draft(to_draft) if to_draft else {}
        if len(rows) == 1:  # a single stream, to which index arrays would add much
            self._waiting[places[0]] = hidden[rows[0]]
        elif rows:
            self._waiting[to_device(places, hidden)] = hidden[to_device(rows, hidden)]
        return [drafts.get(chunk.seq_slot, []) for chunk in chunks]

    def _backlog(self, chunk: Chunk, sequence: Sequence) -> Backlog:
        if init := chunk.init:
            sampling = replace(init.sampling, logprobs=None, report_kept=False)
            self._backlogs[chunk.seq_slot] = Backlog(sampling, chunk.position)
            if init.state >= 0:
                self.predictor.cache.copy_state(LAYERS, init.restore, init.state)
        backlog = self._backlogs[chunk.seq_slot]
        if backlog.position + len(backlog.tokens) != chunk.position:  # the router took back an accepted token
            del backlog.tokens[max(0, chunk.position - backlog.position) :]
            backlog.position = chunk.position - len(backlog.tokens)
        return backlog

    def _segment(self, chunk: Chunk, sequence: Sequence, backlog: Backlog, hidden: Tensor) -> Segment:
        """The whole backlog, which ends with the chunk's rows."""
        if num_waiting := chunk.position - backlog.position:
            first = chunk.seq_slot * BLOCK + backlog.position % BLOCK
            hidden = torch.cat([self._waiting[first : first + num_waiting], hidden])
        return Segment(chunk, sequence, backlog.position, backlog.tokens, hidden)

    def _model_states(self, segments: list[Segment]) -> Tensor:
        return self.predictor.state_of(self.predictor.head.model, _hidden(segments))

    def _take_snapshots(self, segments: list[Segment]) -> None:
        for segment in segments:
            if segment.end == _snapshot_at(segment.chunk):
                self.predictor.cache.copy_state(LAYERS, segment.sequence.init.state, segment.chunk.save)

    def _draft(self, segments: list[Segment]) -> dict[int, list[int]]:
        """By sequence slot. The first draft follows from the model's hidden states, and each other from the head's."""
        predictor = self.predictor
        batch = _batch(segments)
        hidden = predictor.run(self._model_states(segments), batch)
        self._take_snapshots(segments)
        if len(hidden) > len(segments):
            hidden = hidden[to_device(batch.starts[1:] - 1, hidden)]
        drafts: dict[int, list[int]] = {each.chunk.seq_slot: [] for each in segments}
        with predictor.guessing(batch.states):
            for depth in count(1):
                tokens = sample(predictor.backend.logits(hidden), [self._sample_request(each) for each in segments])
                going_on = []
                for row, (segment, token) in enumerate(zip(segments, tokens)):
                    if token.id == NOT_FINITE:
                        continue
                    drafts[segment.chunk.seq_slot].append(token.id)
                    if depth < segment.chunk.num_drafts and segment.end < len(segment.sequence.blocks) * BLOCK:
                        guess = segment._replace(position=segment.end, tokens=[token.id], hidden=hidden[row : row + 1])
                        going_on.append(guess)
                if not going_on:
                    break
                segments = going_on
                states = predictor.state_of(predictor.head, _hidden(segments))
                hidden = predictor.run(states, _batch(segments))
        return drafts

    def _sample_request(self, segment: Segment) -> SampleRequest:
        """With the penalties and the random number that the model will use, so equal logits give an equal token."""
        sampling = self._backlogs[segment.chunk.seq_slot].sampling
        sequence = segment.sequence
        if sampling.needs_history:  # the next chunk writes over these
            sequence.history.write(segment.end, segment.tokens[-1:])
        return SampleRequest(sampling, segment.end + 1, sequence.init.prompt_len, sequence.history)


def _num_certain(chunk: Chunk) -> int:
    """Its tokens that are not drafts."""
    return len(chunk.tokens) - max(0, chunk.num_samples - 1)


def _snapshot_at(chunk: Chunk) -> int | None:
    return chunk.position + _num_certain(chunk) if chunk.save >= 0 else None


def _following(chunk: Chunk, samples: list[Token]) -> list[int]:
    """The token after each accepted position. Any will do after an output that is not finite: its request ends."""
    last = [token.id for token in samples] if chunk.num_samples else [chunk.next_token]
    return chunk.tokens[1 : _num_certain(chunk)] + [max(0, token) for token in last]


def _drafting_from(segment: Segment) -> int:
    """The first position of the pass that drafts. The earlier ones only fill the cache."""
    snapshot_at = _snapshot_at(segment.chunk)
    if snapshot_at is not None and snapshot_at < segment.end:
        return snapshot_at
    is_short = len(segment.tokens) <= min(ONE_PASS_TOKENS, len(segment.chunk.tokens))
    return segment.position if is_short else segment.end - 1


def _passes(segments: list[Segment], max_tokens: int) -> Iterator[list[Segment]]:
    """Backlogs can add up to more than a step, for which rings and buffers are sized."""
    taken: list[Segment] = []
    room = max_tokens
    for segment in segments:
        while len(segment.tokens) >= room:
            part, segment = segment.split(segment.position + room)
            yield [*taken, part]
            taken = []
            room = max_tokens
        if segment.tokens:
            taken.append(segment)
            room -= len(segment.tokens)
    if taken:
        yield taken


def _hidden(segments: list[Segment]) -> Tensor:
    return segments[0].hidden if len(segments) == 1 else torch.cat([each.hidden for each in segments])


def _batch(segments: list[Segment]) -> Batch:
    return Batch(
        positions=np.concatenate([np.arange(each.position, each.end) for each in segments]),
        starts=np.cumsum([0, *(len(each.tokens) for each in segments)]),
        blocks=block_table([each.sequence.blocks for each in segments]),
        states=np.array([each.sequence.init.state for each in segments]),
        tokens=np.array([token for each in segments for token in each.tokens], np.int64),
    )
