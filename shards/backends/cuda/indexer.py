"""Compressors, which fill a cache with pooled entries, and the indexers that choose among those."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.cuda import pooling
from shards.backends.cuda.input_buffers import DeviceBatch, Needs
from shards.backends.cuda.replay import StateInputs
from shards.backends.cuda.rotary import rotate
from shards.backends.cuda.sparse_attention import Entries, score_entries
from shards.backends.cuda.weights import Linear, norm_of
from shards.backends.tuned import Caches, entries_of, slots_of
from shards.model.spec import CompressorSpec, IndexerSpec
from shards.protocol.messages import cdiv

MAX_SCORES = 1 << 25  # that are held at a time


class Compressor:
    def __init__(self, spec: CompressorSpec, caches: Caches, name: str, needs: Needs) -> None:
        self.spec = spec
        self.project = Linear(*spec.projections)
        self.entries = Entries(entries_of(caches, name)[:, None], None, group=spec.group)
        self.tails = slots_of(caches, f"{name}_tail") if spec.group > 1 else None
        if self.tails is not None:
            self.inputs = StateInputs(self.tails.shape[2], self.tails.dtype, needs)
        self.norm = norm_of(spec.norm) if spec.norm else None
        needs.sparse_rings.add(0)

    def store(self, normed: Tensor, batch: DeviceBatch) -> Tensor:
        """Writes the entries that this step finishes. Returns the projection's columns that come before the keys."""
        spec = self.spec
        projected = self.project(normed)
        first = projected.shape[1] - spec.input_width
        keys = projected[:, first:]
        if norm := spec.layer_norm:
            raw = keys[:, : spec.width]
            raw.copy_(F.layer_norm(raw.float(), [spec.width], norm.weight.float(), norm.bias.float(), norm.eps))
        if self.tails is not None:
            if spec.rotary and self.tails.shape[2] > keys.shape[1]:  # transformers keeps each key's rotary tables
                cos, sin = batch.rope(spec.rotary.name)
                keys = torch.cat([keys, cos, cos, sin, sin], 1)
            keys = pooling.pool(self.inputs.extend(keys, batch).contiguous(), self.tails, spec, batch)
        if spec.rotary:
            cos, sin = batch.rope(spec.rotary.name, before=spec.group - 1)
            keys = rotate(keys, spec.width, spec.rotary, cos, sin, self.norm)
        pooling.store_entries(keys, self.entries.keys, spec.group, batch)
        return projected[:, :first]


class Indexer:
    def __init__(self, spec: IndexerSpec, caches: Caches, needs: Needs) -> None:
        self.spec = spec
        self.keys = Compressor(spec.keys, caches, "index", needs)
        self.q_up = Linear(spec.q_up) if spec.q_up else None
        self.q_norm = norm_of(spec.q_norm) if spec.q_norm else None
        self.head_weights = Linear(spec.head_weights) if spec.head_weights else None

    def __call__(self, normed: Tensor, low_rank: Tensor, batch: DeviceBatch) -> Tensor:
        """int32 [T, 1 or KV heads, k]: what each token attends to, or -1."""
        spec = self.spec
        group = spec.keys.group
        q = self.keys.store(normed, batch)
        if self.q_up:
            q = self.q_up(low_rank)
        if rotary := spec.keys.rotary:
            q = rotate(q, spec.keys.width, rotary, *batch.rope(rotary.name), self.q_norm)
        weights = self.head_weights(normed) if self.head_weights else None  # positive factors would change no choice

        block = spec.block or 1
        count = max(1, cdiv(batch.context // group, block)) * block
        step = max(1, MAX_SCORES // (count * (spec.num_heads if spec.block else 1)))
        picks = []
        for first in range(0, len(q), step):
            tokens = range(first, min(first + step, len(q)))
            scores = score_entries(q, weights, self.keys.entries, tokens, count, bool(spec.block), batch)
            if spec.block:
                scores = self._block_scores(scores, batch.positions[first : tokens.stop])
            picks.append(scores.topk(min(spec.budget, scores.shape[2]), sorted=False).indices.int())
        return self._positions(torch.cat(picks), batch.positions[:, None, None] + 1)

    def _block_scores(self, scores: Tensor, positions: Tensor) -> Tensor:
        spec = self.spec
        best = scores.unflatten(2, (-1, spec.block)).amax(3)
        distance = positions[:, None, None] // spec.block - torch.arange(best.shape[2], device=best.device)
        return best.masked_fill_((distance >= 0) & (distance < spec.local_blocks), torch.inf)

    def _positions(self, picks: Tensor, lengths: Tensor) -> Tensor:
        """What the picked entries or blocks stand for. A token that sees too few has also picked some unseen ones."""
        spec = self.spec
        group = spec.keys.group
        span = (spec.block or group) if spec.as_positions else 1
        offsets = torch.arange(span, dtype=torch.int32, device=picks.device)
        chosen = (picks[..., None] * span + offsets).flatten(2)
        ends = lengths if spec.block else lengths // group * span
        chosen.masked_fill_(chosen >= ends, -1)
        if not spec.tail:
            return chosen
        tail = ends + offsets[:-1]
        return torch.cat([chosen, tail.masked_fill_(tail >= lengths, -1)], 2)
