"""The blocks that mix positions, by kind. Each takes [T, hidden] and the staged step."""

from typing import Any

import torch
from torch import Tensor

from shards.cache import PagedCache, RecurrentCache
from shards.cuda import attention, recurrence
from shards.cuda.norms import rms_norm
from shards.cuda.rotary import Rotation, rotate
from shards.cuda.staging import Staged
from shards.cuda.weights import Linear, demand_silu, norm_of, plain
from shards.errors import NoKernel


def _demand_narrow(width: int) -> None:
    if width > attention.MAX_WIDTH:
        raise NoKernel(f"its heads are wider than {attention.MAX_WIDTH}")


class Attention:
    """Grouped-query attention, with optional query and key norms, output gate, window and sinks."""

    def __init__(self, module: Any, cache: PagedCache, centred: bool) -> None:
        _demand_narrow(module.head_dim)
        self.qkv, self.out = Linear(module.q_proj, module.k_proj, module.v_proj), Linear(module.o_proj)
        self.width, self.heads = module.head_dim, module.o_proj.in_features // module.head_dim
        self.cache, self.geometry = cache, attention.geometry_of(cache, self.heads)
        self.scale, self.sinks = float(module.scaling), getattr(module, "sinks", None)
        self.clip = getattr(module.config, "clip_qkv", None)
        norms = [norm_of(module.q_norm, centred), norm_of(module.k_norm, centred)] if hasattr(module, "q_norm") else []
        # A norm over one head is applied as the head is turned. One over all heads needs a pass of its own.
        fused = bool(norms) and len(norms[0].weight) == self.width and self.clip is None
        self.early_norms = [] if fused else norms
        self.rotation = Rotation(norms[0], norms[1]) if fused else Rotation()

    def __call__(self, x: Tensor, step: Staged) -> Tensor:
        q, k, v = self.qkv(x).split(self.qkv.sizes, 1)
        if self.early_norms:
            q, k = rms_norm(q, self.early_norms[0]), rms_norm(k, self.early_norms[1])
        if self.clip is not None:
            q, k, v = (part.clamp(-self.clip, self.clip) for part in (q, k, v))
        q = q.view(len(q), self.heads, -1)
        q, gate = q[..., : self.width], q[..., self.width :]  # in some families a gate follows each head's query
        q = rotate(q, k, v, self.rotation, self.cache, step)
        mixed = attention.attend(q, self.cache, self.geometry, step, self.scale, self.sinks)
        if gate.numel():
            mixed *= gate.sigmoid()
        return self.out(mixed.flatten(1))


class LatentAttention:
    """MLA, absorbed: queries move into the latent's space, so keys and values are never expanded."""

    def __init__(self, module: Any, cache: PagedCache) -> None:
        self.rank, self.nope, self.heads = module.kv_lora_rank, module.qk_nope_head_dim, module.num_heads
        _demand_narrow(self.rank)
        direct = module.q_proj is not None
        self.down = Linear(module.q_proj if direct else module.q_a_proj, module.kv_a_proj_with_mqa)
        self.query = None if direct else (norm_of(module.q_a_layernorm), Linear(module.q_b_proj))
        self.rotation = Rotation(None, norm_of(module.kv_a_layernorm), self.rank, bool(module.config.rope_interleave))
        up = plain(module.kv_b_proj).view(self.heads, -1, self.rank)
        self.to_keys, self.to_values = up[:, : self.nope], up[:, self.nope :]  # [heads, width, rank]
        self.out, self.scale = Linear(module.o_proj), float(module.scaling)
        self.cache, self.geometry = cache, attention.geometry_of(cache, self.heads)

    def __call__(self, x: Tensor, step: Staged) -> Tensor:
        q, latent = self.down(x).split(self.down.sizes, 1)
        if self.query:
            norm, up = self.query
            q = up(rms_norm(q, norm))
        q = q.view(len(q), self.heads, -1)
        tails = rotate(q[..., self.nope :], latent, None, self.rotation, self.cache, step)
        absorbed = torch.bmm(q[..., : self.nope].transpose(0, 1), self.to_keys).transpose(0, 1)
        mixed = attention.attend(absorbed, self.cache, self.geometry, step, self.scale, tails=tails)
        return self.out(torch.bmm(mixed.transpose(0, 1), self.to_values.mT).transpose(0, 1).flatten(1))


class DeltaNet:
    """GatedDeltaNet, with its projections apart (Qwen3.5) or grouped per key head (Qwen3-Next)."""

    def __init__(self, module: Any, cache: RecurrentCache) -> None:
        demand_silu(module.activation)
        keys, values, heads = module.key_dim, module.value_dim, module.num_v_heads
        self.sizes = [2 * keys + values, values, 2 * heads]  # q, k and v; z; b and a
        self.columns: Tensor | None = None  # that bring the projection into this order
        if hasattr(module, "in_proj_qkvz"):
            self.project = Linear(module.in_proj_qkvz, module.in_proj_ba)
            qkvz = _ungroup(module.num_k_heads, keys, keys, values, values)
            ba = len(qkvz) + _ungroup(module.num_k_heads, heads, heads)
            self.columns = torch.cat([qkvz, ba]).to(cache.state.device)
        else:
            self.project = Linear(module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
        self.taps, self.log_rates, self.biases = module.conv1d.weight, module.A_log, module.dt_bias
        self.norm, self.out, self.cache = norm_of(module.norm), Linear(module.out_proj), cache

    def __call__(self, x: Tensor, step: Staged) -> Tensor:
        projected = self.project(x)
        if self.columns is not None:
            projected = projected.index_select(1, self.columns)
        qkv, z, gates = projected.split(self.sizes, 1)
        qkv = recurrence.convolve(qkv, self.taps, self.cache.conv, step)
        mixed = recurrence.delta_rule(qkv, gates, self.log_rates, self.biases, self.cache.state, step)
        return self.out(rms_norm(mixed, self.norm, gate=z))


def _ungroup(groups: int, *sizes: int) -> Tensor:
    """The columns of one part after another, where the parts take turns within each group."""
    parts = torch.arange(sum(sizes)).view(groups, -1).split([size // groups for size in sizes], 1)
    return torch.cat([part.flatten() for part in parts])
