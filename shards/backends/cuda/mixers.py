"""Attention and MLA, as blocks. Each takes the normed [T, hidden]. With an indexer, a token reads only its choice."""

import torch
from torch import Tensor

from shards.backends.cuda import attention, expanded_mla
from shards.backends.cuda.indexer import Compressor, Indexer
from shards.backends.cuda.input_buffers import DeviceBatch, Needs
from shards.backends.cuda.norms import BlockOutput, rms_norm
from shards.backends.cuda.rotary import RopeOptions, rotate, rotate_and_cache
from shards.backends.cuda.sparse_attention import Entries, Softmax, attend_chosen
from shards.backends.cuda.weights import Linear, norm_of
from shards.backends.tuned import Caches
from shards.model.cache import PagedCache
from shards.model.spec import AttentionSpec, CompressedAttentionSpec, MlaSpec
from shards.protocol.errors import NoKernel


def _require_head_fits(width: int) -> None:
    if width > attention.MAX_WIDTH:
        raise NoKernel(f"its heads are wider than {attention.MAX_WIDTH}")


class Attention:
    def __init__(self, spec: AttentionSpec, cache: PagedCache, caches: Caches, needs: Needs) -> None:
        _require_head_fits(spec.head_dim)
        self.spec = spec
        self.cache = cache
        self.qkv = Linear(*spec.projections)
        self.out = Linear(spec.out)
        norms = [norm_of(norm) for norm in spec.qk_norms or ()]
        # A norm over one head is fused into the rotary kernel. A norm over all heads needs a pass of its own.
        fused = bool(norms) and len(norms[0].weight) == spec.head_dim and spec.clip is None
        self.unfused_norms = [] if fused else norms
        self.v_norm = norm_of(spec.v_norm) if spec.v_norm else None
        self.rope = RopeOptions(spec.rotary, *(norms if fused else ()))
        self.indexer = Indexer(spec.indexer, caches, needs) if spec.indexer else None
        self.geometry = attention.geometry_of(cache, spec.num_heads)
        if not self.indexer:
            needs.geometries.add(self.geometry)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        spec = self.spec
        q, *kv = self.qkv(x).split(self.qkv.sizes, 1)
        k = kv[0]
        v = rms_norm(kv[-1], self.v_norm) if self.v_norm else kv[-1]
        if self.unfused_norms:
            q = rms_norm(q, self.unfused_norms[0])
            k = rms_norm(k, self.unfused_norms[1])
        if spec.clip is not None:
            q, k, v = (part.clamp(-spec.clip, spec.clip) for part in (q, k, v))
        heads = q.view(len(q), spec.num_heads, -1)
        q = rotate_and_cache(heads[..., : spec.head_dim], k, v, self.rope, self.cache, batch)
        if self.indexer:
            entries = Entries(self.cache.keys, self.cache.values)
            mixed = attend_chosen(q, entries, self.indexer(x, x, batch), batch, spec.scale).out
        else:
            mixed = attention.attend(q, self.cache, self.geometry, batch, spec.scale, spec.sinks)
        if spec.gated:
            mixed *= heads[..., spec.head_dim :].sigmoid()
        return BlockOutput(self.out(mixed.flatten(1)))


class LatentAttention:
    """MLA. With weight absorption, queries move into the latent's space. Long prompts expand the latents instead."""

    def __init__(self, spec: MlaSpec, cache: PagedCache, caches: Caches, needs: Needs) -> None:
        _require_head_fits(spec.rank)
        self.spec = spec
        self.cache = cache
        self.down = Linear(spec.q, spec.kv_down)
        self.q_up = (norm_of(spec.q_up[0]), Linear(spec.q_up[1])) if spec.q_up else None
        self.rope = RopeOptions(spec.rotary, key_norm=norm_of(spec.kv_norm))
        kv_up = spec.kv_up.view(spec.num_heads, -1, spec.rank)
        self.k_up = kv_up[:, : spec.nope_dim]  # [heads, width, rank]
        self.v_up = kv_up[:, spec.nope_dim :]
        self.out = Linear(spec.out)
        self.indexer = Indexer(spec.indexer, caches, needs) if spec.indexer else None
        self.geometry = attention.geometry_of(cache, spec.num_heads)
        if spec.reuses_indices:
            needs.indices = True
            needs.sparse_rings.add(0)
        elif not self.indexer:
            self.geometry = expanded_mla.with_expansion(self.geometry, spec)
            needs.geometries.add(self.geometry)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        spec = self.spec
        q, latent = self.down(x).split(self.down.sizes, 1)
        low_rank = q
        if self.q_up:
            norm, up = self.q_up
            low_rank = rms_norm(q, norm)
            q = up(low_rank)
        q = q.view(len(q), spec.num_heads, -1)
        q_rope = rotate_and_cache(q[..., spec.nope_dim :], latent, None, self.rope, self.cache, batch)
        if self.indexer:
            batch.indices = self.indexer(x, low_rank, batch)[:, 0]
        expansion = batch.expansion_plan(self.geometry)
        if expansion and not batch.split_plans(self.geometry):  # it serves every request
            values = q.new_empty((len(q), *self.v_up.shape[:2]))
        else:
            values = self._attend_absorbed(q, q_rope, batch).contiguous()
        if expansion:
            expanded_mla.attend_prompts(q, q_rope, self.cache.keys, spec, expansion, batch, values)
        return BlockOutput(self.out(values.flatten(1)))

    def _attend_absorbed(self, q: Tensor, q_rope: Tensor, batch: DeviceBatch) -> Tensor:
        """[T, heads, value width]"""
        spec = self.spec
        absorbed = torch.bmm(q[..., : spec.nope_dim].transpose(0, 1), self.k_up).transpose(0, 1)
        if self.indexer or spec.reuses_indices:
            assert batch.indices is not None
            queries = torch.cat([absorbed, q_rope], -1)
            entries = Entries(self.cache.keys, None, spec.rope_dim)
            mixed = attend_chosen(queries, entries, batch.indices[:, None], batch, spec.scale).out
        else:
            mixed = attention.attend(absorbed, self.cache, self.geometry, batch, spec.scale, q_rope=q_rope)
        return torch.bmm(mixed.transpose(0, 1), self.v_up.mT).transpose(0, 1)


class CompressedAttention:
    def __init__(self, spec: CompressedAttentionSpec, cache: PagedCache, caches: Caches, needs: Needs) -> None:
        _require_head_fits(spec.head_dim)
        self.spec = spec
        self.cache = cache
        self.down = Linear(spec.q, spec.kv)
        self.q_norm = norm_of(spec.q_up[0])
        self.q_up = Linear(spec.q_up[1])
        self.rope = RopeOptions(spec.rotary, norm_of(spec.head_norm), norm_of(spec.kv_norm))
        self.out_groups = spec.out_groups.unflatten(0, (spec.num_groups, -1)).mT
        self.out = Linear(spec.out)
        self.compressor = Compressor(spec.compressor, caches, "compressed", needs) if spec.compressor else None
        self.indexer = Indexer(spec.indexer, caches, needs) if spec.indexer else None
        needs.sparse_rings.add(cache.ring)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        spec = self.spec
        tokens = len(x)
        q, kv = self.down(x).split(self.down.sizes, 1)
        low_rank = rms_norm(q, self.q_norm)
        q = rotate_and_cache(
            self.q_up(low_rank).view(tokens, spec.num_heads, -1), kv, None, self.rope, self.cache, batch
        )

        def latest(count: int, ends: Tensor) -> Tensor:
            return ends[:, None, None] - torch.arange(1, count + 1, dtype=torch.int32, device=x.device)

        sinks = Softmax(torch.zeros_like(q), spec.sinks.float().repeat(tokens, 1))  # first scores that have no value
        window = Entries(self.cache.keys, None, ring=self.cache.ring)
        softmax = attend_chosen(q, window, latest(spec.window, batch.positions + 1), batch, spec.scale, sinks)
        if compressor := self.compressor:
            compressor.store(x, batch)
            group = compressor.spec.group
            if self.indexer:
                chosen = self.indexer(x, low_rank, batch)
            else:
                chosen = latest(max(1, batch.context // group), (batch.positions + 1) // group)
            softmax = attend_chosen(q, compressor.entries, chosen, batch, spec.scale, softmax)
        cos, sin = batch.rope(spec.rotary.name)
        mixed = rotate(softmax.out.flatten(1), spec.head_dim, spec.rotary, cos, -sin)  # values were rotated as keys
        by_groups = torch.bmm(mixed.view(tokens, spec.num_groups, -1).transpose(0, 1), self.out_groups)
        return BlockOutput(self.out(by_groups.transpose(0, 1).flatten(1)))
