"""Sparse attention: each token gathers the keys that were chosen for it, and reads no others.

transformers' modules would mask the whole context instead. So their indexers' choices are kept here, and the modules
get empty tensors in their place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.eager.attention import write_pages
from shards.backends.eager.indexing import call_in_pieces, joined
from shards.model.cache import LayerCache, PagedCache, PooledCache
from shards.model.hf import Module
from shards.model.parts import softmax_of
from shards.protocol.messages import BLOCK

MAX_GATHERED = 1 << 23  # elements of keys at a time


class Gathered(NamedTuple):
    keys: Tensor  # [n, kv heads, k, width]
    values: Tensor
    valid: Tensor  # bool [n, kv heads or 1, k]


class SparseAttention:
    """One layer in one step. Its methods replace those of transformers' modules."""

    def __init__(self, cache: PagedCache, parts: dict[str, LayerCache], batch: Batch) -> None:
        self.cache = cache
        self.parts = parts
        self.batch = batch
        device = cache.keys.device
        self.positions = torch.from_numpy(batch.positions).to(device)
        self.owners = torch.from_numpy(batch.owners()).to(device)
        self.nothing = torch.empty((1, len(self.positions), 0), dtype=torch.int32, device=device)
        self.chosen: Tensor | None = None  # [T, kv heads or 1, k], where it is not the carried "indices"
        self._compressed_choices: list[Tensor] = []

    # Choosing.

    def choose_tokens(self, forward: Callable[..., Tensor], /, *args: object, **kwargs: Any) -> Tensor:
        choices = call_in_pieces(forward, self.parts, self.batch, args, kwargs)
        self.batch.carried["indices"] = joined([choice[0] for choice in choices])
        return self.nothing

    def choose_blocks(
        self, forward: Callable[..., Any], size: int, /, *args: object, **kwargs: Any
    ) -> tuple[None, None]:
        """MiniMax M3 chooses blocks of `size` positions, for each head of the keys."""
        choices = call_in_pieces(forward, self.parts, self.batch, args, kwargs)
        blocks = joined([choice[0].transpose(0, 1) for choice, _ in choices])
        positions = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2)
        self.chosen = positions.masked_fill(positions > self.positions[:, None, None], -1)
        return None, None

    def compress(self, forward: Callable[..., Any], /, *args: object, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """DeepSeek V4's compressor. Without an indexer, a token reads every group that is complete."""
        outputs = call_in_pieces(forward, self.parts, self.batch, args, kwargs)
        no_entries, _ = outputs[0]
        pool = self.parts["compressed"]
        assert isinstance(pool, PooledCache)
        if self._compressed_choices:
            self.chosen = joined(self._compressed_choices[-len(outputs) :])[:, None]  # replayed drafts came first
        else:
            complete = (self.positions[:, None] + 1) // pool.group
            groups = torch.arange(int(complete.max()), device=complete.device)
            self.chosen = torch.where(groups < complete, groups, -1)[:, None]
        return no_entries, self.nothing.bool()

    def choose_compressed(self, forward: Callable[..., Tensor], /, *args: object, **kwargs: Any) -> Tensor:
        """The indexer inside that compressor, which calls it for each piece."""
        choice = forward(*args, **kwargs)
        self._compressed_choices.append(choice[0])
        return choice[..., :0]

    # Attending. q is [1, heads, T, width], and the result [1, T, heads, value width].

    def attend_grouped(self, module: Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        write_pages(self.cache.keys, 0, self.batch, k)
        write_pages(self.cache.values, 0, self.batch, v)
        return self._attend_chosen(module, q[0].transpose(0, 1))[None].to(q.dtype)

    def attend_latent(self, module: Module, q: Tensor, latent: Tensor, _: Tensor) -> Tensor:
        """MLA in its absorbed form: the queries are projected to the latents, which are never expanded."""
        if "mixer" in self.parts:  # else they are an earlier layer's
            write_pages(self.cache.keys, 0, self.batch, latent)
        nope_dim = module.qk_nope_head_dim
        up = module.kv_b_proj.weight.float().unflatten(0, (module.num_heads, -1))  # [heads, nope + value, rank]
        queries = q[0].float()
        absorbed = torch.cat([queries[..., :nope_dim] @ up[:, :nope_dim], queries[..., nope_dim:]], -1)
        mixed = self._attend_chosen(module, absorbed.transpose(0, 1))
        return (mixed.transpose(0, 1) @ up[:, nope_dim:].mT).transpose(0, 1)[None].to(q.dtype)

    def attend_compressed(self, window: int, module: Module, q: Tensor, kv: Tensor, _: Tensor) -> Tensor:
        """One softmax over a window of positions and the chosen compressed entries."""
        write_pages(self.cache.keys, self.cache.ring, self.batch, kv)
        ages = torch.arange(min(window, int(self.positions.max()) + 1), device=q.device)
        recent = (self.positions[:, None] - ages)[:, None]
        groups = self.chosen

        def gather(rows: slice) -> Gathered:
            near = self._gather(rows, recent[rows])
            if groups is None:
                return near
            far, valid = self._gather_compressed(rows, groups[rows])
            keys = torch.cat([near.keys, far], 2)
            return Gathered(keys, keys, torch.cat([near.valid, valid], 2))

        count = recent.shape[-1] + (0 if groups is None else groups.shape[-1])
        return self._attend(module, q[0].transpose(0, 1), count, gather)[None].to(q.dtype)

    def _attend_chosen(self, module: Module, q: Tensor) -> Tensor:
        chosen = self.batch.carried["indices"][:, None] if self.chosen is None else self.chosen
        return self._attend(module, q, chosen.shape[-1], lambda rows: self._gather(rows, chosen[rows]))

    def _attend(self, module: Module, q: Tensor, count: int, gather: Callable[[slice], Gathered]) -> Tensor:
        """[T, heads, width] -> float32 [T, heads, value width], where each token has up to `count` keys."""
        scale, sinks = softmax_of(module)
        _, kv_heads, _, width = self.cache.keys.shape
        size = max(1, MAX_GATHERED // (count * kv_heads * width))
        outputs = []
        for first in range(0, len(q), size):
            rows = slice(first, first + size)
            keys, values, valid = gather(rows)
            scores = q[rows].float().unflatten(1, (kv_heads, -1)) @ keys.float().mT * scale
            scores = scores.masked_fill(~valid[:, :, None], -torch.inf)
            if sinks is not None:  # one more key, with a fixed score and a value of zero
                sink = sinks.float().view(1, kv_heads, -1, 1).expand(len(scores), -1, -1, -1)
                scores = torch.cat([scores, sink], -1)
            outputs.append((scores.softmax(-1)[..., :count] @ values.float()).flatten(1, 2))
        return torch.cat(outputs)

    def _pages(self, rows: slice, positions: Tensor, ring: int) -> Tensor:
        table = torch.from_numpy(self.batch.pages(ring)[0]).to(positions.device)
        return table[self.owners[rows, None, None], positions // BLOCK]

    def _gather(self, rows: slice, positions: Tensor) -> Gathered:
        """A negative position reads the token's own, which is finite if the request is, and gets no weight."""
        cache = self.cache
        valid = positions >= 0
        positions = torch.where(valid, positions, self.positions[rows, None, None])
        heads = torch.arange(cache.keys.shape[1], device=positions.device)[:, None]
        place = self._pages(rows, positions, cache.ring), heads, positions % BLOCK
        keys = cache.keys[place]
        in_keys = cache.values.data_ptr() == cache.keys.data_ptr()
        return Gathered(keys, keys[..., : cache.values.shape[-1]] if in_keys else cache.values[place], valid)

    def _gather_compressed(self, rows: slice, groups: Tensor) -> tuple[Tensor, Tensor]:
        pool = self.parts["compressed"]
        assert isinstance(pool, PooledCache)
        valid = groups >= 0
        ends = ((groups.long() + 1) * pool.group - 1).clamp(min=0)
        entries = pool.entries[self._pages(rows, ends, 0), ends % BLOCK // pool.group]
        return entries.masked_fill(~valid[..., None], 0), valid  # another request may have left NaN there
