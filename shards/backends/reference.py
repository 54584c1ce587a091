"""The reference backend: transformers' own layers on a packed batch, over our cache. It runs on any device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.batch import Batch
from shards.checkpoint.formats import QuantizedWeight
from shards.model import hf
from shards.model.cache import Cache, LatentLayout, PagedCache, RecurrentCache
from shards.model.hf import Module
from shards.model.layer_range import LayerRange
from shards.model.parts import (
    expert_matrices_of,
    experts_of,
    feed_forward_of,
    mixer_of,
    router_of,
    routing_of,
    softmax_of,
)
from shards.model.spec import LinearSpec
from shards.protocol.messages import BLOCK, cdiv

MAX_SCORES = 1 << 26  # in one call of torch's attention, which may hold them all

RouterOutput = tuple[Tensor, Tensor, Tensor]  # logits [T, experts], and the chosen weights and ids [T, top_k]
Rope = tuple[Tensor, Tensor] | Tensor  # cos and sin, or both as complex numbers
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]  # x [T, hidden], ids and weights [T, top_k] -> [T, hidden]


class _StopAfterRouter(Exception):
    """Leaves a layer early. Its arguments are the router's logits and choices."""


class ReferenceBackend:
    name = "transformers"
    fallbacks: tuple[str, ...] = ()

    def __init__(self, model: LayerRange, cache: Cache) -> None:
        self.model = model
        self.cache = cache
        self.body = model.module.model

    def refresh(self) -> None:
        """Nothing is derived from the weights here."""

    def embed(self, tokens: np.ndarray) -> Tensor:
        return self.body.embed_tokens(torch.from_numpy(tokens).to(self.model.device)) * self.model.embedding_scale

    def logits(self, hidden: Tensor) -> Tensor:
        normed = self.body.norm(hidden.to(self.model.dtype))
        return self.model.module.lm_head(normed).float() / self.model.logit_divisor

    def run(
        self, layers: range, hidden: Tensor, batch: Batch, experts: np.ndarray, progress: Callable[[], None]
    ) -> Tensor:
        hidden = hidden.to(self.model.device, self.model.dtype)
        rope = self._rope(hidden, batch)
        for index, ids in zip(layers, experts):
            hidden = self.run_layer(index, hidden, batch, ids, rope=rope)
            progress()
        return hidden

    def run_layer(
        self,
        index: int,
        x: Tensor,
        batch: Batch,
        ids: np.ndarray,
        run_experts: RunExperts | None = None,
        rope: Rope | None = None,
    ) -> Tensor:
        """One whole layer on [T, hidden]. A tuned backend may lend it a kernel for the experts."""
        x = x.to(self.model.dtype)
        if rope is None:
            rope = self._rope(x, batch)
        with self._packed_batch(index, batch) as arguments, self._forced_and_recorded(index, ids, run_experts):
            return self.model.layers[index](x[None], position_embeddings=rope, **arguments)[0]

    def run_mixer(self, index: int, x: Tensor, batch: Batch) -> Tensor:
        """A layer's attention or GatedDeltaNet alone, for a tuned backend that has no kernel for it."""
        mixer = mixer_of(self.model.layers[index])
        x = x.to(self.model.dtype)
        with self._packed_batch(index, batch) as arguments:
            return _first(mixer(x[None], position_embeddings=self._rope(x, batch), **arguments))[0]

    def run_feed_forward(self, index: int, x: Tensor, ids: np.ndarray, run_experts: RunExperts | None) -> Tensor:
        """A layer's mixture of experts or dense MLP alone."""
        block = feed_forward_of(self.model.layers[index])
        with self._forced_and_recorded(index, ids, run_experts):
            return _first(block(x.to(self.model.dtype)[None]))[0]

    def route(self, index: int, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A layer's router logits [T, experts] and choices [T, top_k]. Its experts, the slow part, do not run."""

        def stop(router: Module, inputs: tuple[Tensor, ...], output: RouterOutput) -> None:
            logits, _, chosen = output
            raise _StopAfterRouter(logits, chosen)

        unset = np.full((1, len(hidden), self.model.config.top_k), -1)
        router: Module = router_of(feed_forward_of(self.model.layers[index]))
        try:
            with router.register_forward_hook(stop):
                self.run(range(index, index + 1), hidden, batch, unset, lambda: None)
        except _StopAfterRouter as routed:
            return routed.args[0], routed.args[1]
        raise RuntimeError(f"Layer {index} did not call its router")

    def _rope(self, hidden: Tensor, batch: Batch) -> Rope:
        return self.body.rotary_emb(hidden, torch.from_numpy(batch.positions).to(hidden.device)[None])

    @contextmanager
    def _packed_batch(self, index: int, batch: Batch) -> Iterator[dict[str, object]]:
        """Yields the arguments that make the layer's mixer treat one row of tokens as several requests."""
        mixer = mixer_of(self.model.layers[index])
        cache = self.cache.layers[index]
        if isinstance(cache, RecurrentCache):
            with _forward_replaced(mixer, partial(_recur_by_request, mixer.forward, cache, batch)):
                yield {"attention_mask": None}
        elif isinstance(self.cache.layouts[index], LatentLayout):
            store = hf.LatentStore(partial(_exchange_latent, cache, batch))
            yield {"attention_mask": None, "cache": store, "attend": partial(_attend_expanded, batch)}
        else:
            yield {"attention_mask": None, "attend": partial(_attend_paged, cache, batch)}

    @contextmanager
    def _forced_and_recorded(self, index: int, ids: np.ndarray, run_experts: RunExperts | None) -> Iterator[None]:
        """Forces the router to choose the rows of `ids` that are not -1, and writes its choices to the others."""
        block = feed_forward_of(self.model.layers[index])
        router = router_of(block)
        if router is None:
            yield
            return
        experts: Module = experts_of(block)
        run = run_experts or _own_forward(experts)

        def force(router: Module, inputs: tuple[Tensor, ...], output: RouterOutput) -> RouterOutput:
            logits, weights, chosen = output
            forced = torch.from_numpy(ids).to(chosen.device)
            chosen = torch.where(forced >= 0, forced, chosen)
            forced_weights = routing_of(block, self.model.config.family).weights(logits, chosen)
            return logits, torch.where(forced >= 0, forced_weights.to(weights.dtype), weights), chosen

        def record_and_run(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            ids[:] = chosen.cpu().numpy()
            return run(x, chosen, weights)

        with ExitStack() as patches:
            if (ids >= 0).any():
                patches.enter_context(router.register_forward_hook(force))
            patches.enter_context(_forward_replaced(experts, record_and_run))
            yield


@contextmanager
def _forward_replaced(module: Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    module.forward = forward  # an instance attribute, which hides the class's method
    try:
        yield
    finally:
        del module.forward


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _recur_by_request(
    forward: Callable[..., Tensor], cache: RecurrentCache, batch: Batch, /, hidden_states: Tensor, **_: object
) -> Tensor:
    """Runs GatedDeltaNet on one request at a time, over that request's state slot."""
    outputs = []
    for slot, (rows, _length) in zip(batch.states.tolist(), batch.segments()):
        store = hf.RecurrentStore(cache.conv[slot], cache.state[slot])
        outputs.append(forward(hidden_states[:, rows], cache=store))
    return torch.cat(outputs, 1)


def _write_pages(pages: Tensor, ring: int, batch: Batch, new: Tensor) -> None:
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


def _exchange_latent(cache: PagedCache, batch: Batch, latent: Tensor) -> Tensor:
    """Stores the step's MLA latents, and returns those of all positions, one request after another."""
    _write_pages(cache.keys, 0, batch, latent)
    lengths = [length for _, length in batch.segments()]
    return torch.cat([_read_pages(cache.keys, table, 0, length) for table, length in zip(batch.blocks, lengths)], 2)


def _attend_expanded(batch: Batch, module: Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """MLA's attention, over the keys and values that transformers expanded from `_exchange_latent`'s result."""
    lengths = [length for _, length in batch.segments()]
    outputs = []
    for (rows, _), keys, values in zip(batch.segments(), k.split(lengths, 2), v.split(lengths, 2)):
        outputs.append(_attention(module, q[:, :, rows], keys, values, window=0))
    return torch.cat(outputs, 1)


def _attend_paged(cache: PagedCache, batch: Batch, module: Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    _write_pages(cache.keys, cache.ring, batch, k)
    _write_pages(cache.values, cache.ring, batch, v)
    tables, _ = batch.pages(cache.ring)
    outputs = []
    for table, (rows, length) in zip(tables, batch.segments()):
        first = 0
        if cache.window:
            first = max(0, int(batch.positions[rows.start]) + 1 - cache.window)
        keys = _read_pages(cache.keys, table, first, length)
        values = _read_pages(cache.values, table, first, length)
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


def _own_forward(experts: Module) -> RunExperts:
    quantized = any(isinstance(linear.weight, QuantizedWeight) for linear in expert_matrices_of(experts))
    return partial(_quantized_experts, experts) if quantized else experts.forward


def _quantized_experts(experts: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """transformers' expert loop, dequantising one expert at a time."""

    def project(linear: LinearSpec, expert: int, inputs: Tensor) -> Tensor:
        stack = linear.matrix
        matrix = stack.dequantize(expert).to(x.dtype) if isinstance(stack, QuantizedWeight) else stack[expert]
        return F.linear(inputs, matrix, None if linear.bias is None else linear.bias[expert])

    gate_up, down = expert_matrices_of(experts)
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, ranks = torch.where(ids == expert)
        inner = hf.activate(experts, project(gate_up, expert, x[rows]))
        weighted = project(down, expert, inner) * weights[rows, ranks, None]
        out.index_add_(0, rows, weighted.to(x.dtype))
    return out
