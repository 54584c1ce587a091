"""The blocks that mix positions, by kind. Each takes the normed [T, hidden]."""

import torch
from torch import Tensor

from shards.backends.cuda import attention, recurrence
from shards.backends.cuda.input_buffers import DeviceBatch
from shards.backends.cuda.norms import BlockOutput, rms_norm
from shards.backends.cuda.rotary import RopeOptions, rotate_and_cache
from shards.backends.cuda.weights import Linear, norm_of
from shards.model.cache import PagedCache, RecurrentCache
from shards.model.spec import AttentionSpec, DeltaNetSpec, MlaSpec
from shards.protocol.errors import NoKernel


def _require_head_fits(width: int) -> None:
    if width > attention.MAX_WIDTH:
        raise NoKernel(f"its heads are wider than {attention.MAX_WIDTH}")


class Attention:
    def __init__(self, spec: AttentionSpec, cache: PagedCache) -> None:
        _require_head_fits(spec.head_dim)
        self.spec = spec
        self.cache = cache
        self.geometry = attention.geometry_of(cache, spec.num_heads)
        self.qkv = Linear(spec.q, spec.k, spec.v)
        self.out = Linear(spec.out)
        norms = [norm_of(norm) for norm in spec.qk_norms or ()]
        # A norm over one head is fused into the rotary kernel. A norm over all heads needs a pass of its own.
        fused = bool(norms) and len(norms[0].weight) == spec.head_dim and spec.clip is None
        self.unfused_norms = [] if fused else norms
        self.rope = RopeOptions(
            query_norm=norms[0] if fused else None,
            key_norm=norms[1] if fused else None,
            interleaved=spec.rope == "interleaved",
            rotary=spec.rope != "none",
        )

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        spec = self.spec
        q, k, v = self.qkv(x).split(self.qkv.sizes, 1)
        if self.unfused_norms:
            q = rms_norm(q, self.unfused_norms[0])
            k = rms_norm(k, self.unfused_norms[1])
        if spec.clip is not None:
            q, k, v = (part.clamp(-spec.clip, spec.clip) for part in (q, k, v))
        heads = q.view(len(q), spec.num_heads, -1)
        q = rotate_and_cache(heads[..., : spec.head_dim], k, v, self.rope, self.cache, batch)
        mixed = attention.attend(q, self.cache, self.geometry, batch, spec.scale, spec.sinks)
        if spec.gated:
            mixed *= heads[..., spec.head_dim :].sigmoid()
        return BlockOutput(self.out(mixed.flatten(1)))


class LatentAttention:
    """MLA with weight absorption: queries move into the latent's space, so keys and values are never expanded."""

    def __init__(self, spec: MlaSpec, cache: PagedCache) -> None:
        _require_head_fits(spec.rank)
        self.spec = spec
        self.cache = cache
        self.geometry = attention.geometry_of(cache, spec.num_heads)
        self.down = Linear(spec.q, spec.kv_down)
        self.q_up = (norm_of(spec.q_up[0]), Linear(spec.q_up[1])) if spec.q_up else None
        self.rope = RopeOptions(key_norm=norm_of(spec.kv_norm), key_rope_start=spec.rank, interleaved=spec.interleaved)
        kv_up = spec.kv_up.view(spec.num_heads, -1, spec.rank)
        self.k_up = kv_up[:, : spec.nope_dim]  # [heads, width, rank]
        self.v_up = kv_up[:, spec.nope_dim :]
        self.out = Linear(spec.out)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        spec = self.spec
        q, latent = self.down(x).split(self.down.sizes, 1)
        if self.q_up:
            norm, up = self.q_up
            q = up(rms_norm(q, norm))
        q = q.view(len(q), spec.num_heads, -1)
        q_rope = rotate_and_cache(q[..., spec.nope_dim :], latent, None, self.rope, self.cache, batch)
        absorbed = torch.bmm(q[..., : spec.nope_dim].transpose(0, 1), self.k_up).transpose(0, 1)
        mixed = attention.attend(absorbed, self.cache, self.geometry, batch, spec.scale, q_rope=q_rope)
        values = torch.bmm(mixed.transpose(0, 1), self.v_up.mT).transpose(0, 1)
        return BlockOutput(self.out(values.flatten(1)))


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, cache: RecurrentCache) -> None:
        self.spec = spec
        self.cache = cache
        self.project = Linear(*spec.projections)
        self.order = None if spec.order is None else torch.from_numpy(spec.order).to(cache.state.device)
        self.sizes = [spec.qkv_dim, spec.value_dim, 2 * spec.num_value_heads]  # qkv; z; b and a
        self.norm = norm_of(spec.norm)
        self.out = Linear(spec.out)

    def __call__(self, x: Tensor, batch: DeviceBatch, ids: Tensor) -> BlockOutput:
        spec = self.spec
        projected = self.project(x)
        if self.order is not None:
            projected = projected.index_select(1, self.order)
        qkv, z, gates = projected.split(self.sizes, 1)
        qkv = recurrence.convolve(qkv, spec.conv_weight, self.cache.conv, batch)
        mixed = recurrence.delta_rule(qkv, gates, spec.a_log, spec.dt_bias, self.cache.state, batch)
        return BlockOutput(self.out(rms_norm(mixed, self.norm, gate=z)))
