"""Causal attention over all positions or over a window, one request at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.batch import Batch
from shards.model.cache import PagedCache
from shards.model.hf import Module
from shards.model.parts import softmax_of
from shards.protocol.messages import BLOCK, cdiv

MAX_SCORES = 1 << 26  # in one call of torch's attention, which may hold them all


def write_pages(pages: Tensor, ring: int, batch: Batch, new: Tensor) -> None:
    """Stores the step's keys or values [1, heads, T, width]."""
    _, token_pages = batch.pages(ring)
    offsets = batch.positions % BLOCK
    pages[torch.from_numpy(token_pages), :, torch.from_numpy(offsets)] = new[0].transpose(0, 1)


def _read_pages(pages: Tensor, table: np.ndarray, first: int, end: int) -> Tensor:
    """Positions first:end of one request, as [1, heads, end - first, width]."""
    page_ids = torch.from_numpy(table[first // BLOCK : cdiv(end, BLOCK)])
    gathered = pages[page_ids].transpose(0, 1).flatten(1, 2)
    skip = first % BLOCK
    return gathered[None, :, skip : skip + end - first]


def exchange_latent(cache: PagedCache, batch: Batch, latent: Tensor) -> Tensor:
    """Stores the step's MLA latents, and returns those of all positions, one request after another."""
    write_pages(cache.keys, 0, batch, latent)
    lengths = [length for _, length in batch.segments()]
    return torch.cat([_read_pages(cache.keys, table, 0, length) for table, length in zip(batch.blocks, lengths)], 2)


def attend_expanded(batch: Batch, module: Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """MLA's attention, over the keys and values that transformers expanded from `exchange_latent`'s result."""
    lengths = [length for _, length in batch.segments()]
    outputs = []
    for (rows, _), keys, values in zip(batch.segments(), k.split(lengths, 2), v.split(lengths, 2)):
        outputs.append(_attention(module, q[:, :, rows], keys, values, window=0))
    return torch.cat(outputs, 1)


def _quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., width] -> int8 codes, and float32 scales [..., 1]. A row that is not finite passes that on to its scale."""
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / scales).nan_to_num(0, 0, 0).round().to(torch.int8), scales


def attend_paged(cache: PagedCache, batch: Batch, module: Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    for part, (pages, new) in enumerate([(cache.keys, k), (cache.values, v)]):
        if cache.scales is not None:
            new, scales = _quantized(new)
            write_pages(cache.scales[:, :, part, :, None], cache.ring, batch, scales)
        write_pages(pages, cache.ring, batch, new)
    return attend_stored(cache, batch, module, q, k, v)


def attend_stored(cache: PagedCache, batch: Batch, module: Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Over the cache alone, which holds the step's keys and values already."""
    tables, _ = batch.pages(cache.ring)
    outputs = []
    for table, (rows, length) in zip(tables, batch.segments()):
        first = 0
        if cache.window:
            first = max(0, int(batch.positions[rows.start]) + 1 - cache.window)
        keys = _read_pages(cache.keys, table, first, length)
        values = _read_pages(cache.values, table, first, length)
        if cache.scales is not None:
            key_scales, value_scales = _read_pages(cache.scales.mT, table, first, length).split(1, -1)
            keys = (keys * key_scales).to(q.dtype)
            values = (values * value_scales).to(q.dtype)
        outputs.append(_attention(module, q[:, :, rows], keys, values, cache.window))
    return torch.cat(outputs, 1)


def _attention(module: Module, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Causal attention of the last n positions: q [1, heads, n, width] -> [1, n, heads, width]."""
    heads = q.shape[1]
    n = q.shape[2]
    length = k.shape[2]
    if n > 1 and heads * n * length > MAX_SCORES:
        half = n // 2
        early = _attention(module, q[:, :, :-half], k[:, :, :-half], v[:, :, :-half], window)
        late = _attention(module, q[:, :, -half:], k, v, window)
        return torch.cat([early, late], 1)
    age = torch.arange(length - n, length, device=q.device)[:, None] - torch.arange(length, device=q.device)
    mask = (age >= 0) & (age < (window or length))
    scale, sinks = softmax_of(module)
    if sinks is not None:  # a sink is one more key, with a fixed score and a value of zero
        bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf).expand(1, heads, n, length)
        mask = torch.cat([bias, sinks.view(1, heads, 1, 1).expand(1, heads, n, 1)], -1)
        k = F.pad(k, (0, 0, 0, 1))
        v = F.pad(v, (0, 0, 0, 1))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)
