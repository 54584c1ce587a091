"""The reference backend: transformers' own layers on a packed batch, over our cache. It runs on any device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shards.backends.batch import Batch
from shards.backends.eager.packing import Arguments, ngram_by_request, packed, replaced
from shards.backends.pinned import Downloads, upload
from shards.checkpoint.formats import QuantizedWeight
from shards.model import hf
from shards.model.hf import Module
from shards.model.layer_range import LayerRange
from shards.model.parts import (
    child_of,
    expert_matrices_of,
    experts_of,
    feed_forward_of,
    in_host_memory,
    mixer_of,
    ngram_of,
    router_logits,
    router_of,
    routing_of,
)
from shards.model.range_cache import Cache
from shards.model.spec import LinearSpec, NormSpec

RouterOutput = tuple[Tensor, Tensor, Tensor]  # logits [T, experts], and the chosen weights and ids [T, top_k]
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

    def linear(self, module: Module) -> Callable[[Tensor], Tensor]:
        return lambda x: module(x.to(self.model.dtype))

    def norm(self, spec: NormSpec) -> Callable[[Tensor], Tensor]:
        weight = spec.weight.float().view(-1, spec.width) + spec.offset

        def run(x: Tensor) -> Tensor:
            groups = x.float().reshape(len(x), -1, spec.width)
            return (F.rms_norm(groups, (spec.width,), eps=spec.eps) * weight).flatten(1)

        return run

    def mixers_only(self) -> "ReferenceBackend":
        return self

    def embed(self, tokens: np.ndarray) -> Tensor:
        model = self.model
        embedded = model.embedding(upload(torch.from_numpy(tokens), model.device)) * model.embedding_scale
        return embedded.repeat(1, model.streams)

    def logits(self, hidden: Tensor) -> Tensor:
        model = self.model
        x = self._as_streams(hidden.to(model.dtype))
        for module in filter(None, (model.stream_merger, model.final_norm)):
            x = module(x)
        head = model.module.lm_head
        logits = head(x[0].to(getattr(head.weight, "dtype", model.dtype))).float() / model.logit_divisor
        return torch.tanh(logits / model.logit_cap) * model.logit_cap if model.logit_cap else logits

    def run(
        self,
        layers: range,
        hidden: Tensor,
        batch: Batch,
        experts: np.ndarray,
        progress: Callable[[], None],
        downloads: Downloads | None = None,
    ) -> Tensor:
        hidden = hidden.to(self.model.device, self.model.dtype)
        for index, ids in zip(layers, experts):
            hidden = self.run_layer(index, hidden, batch, ids)
            progress()
        return hidden

    def run_layer(
        self, index: int, x: Tensor, batch: Batch, ids: np.ndarray, run_experts: RunExperts | None = None
    ) -> Tensor:
        """One whole layer on [T, streams * hidden]. A tuned backend may lend it a kernel for the experts."""
        x = x.to(self.model.dtype)
        inputs = self._positions(index, x, batch) | self._token_inputs(index, x, batch)
        with (
            packed(self.model, self.cache, index, batch) as arguments,
            self._forced_and_recorded(index, ids, run_experts),
        ):
            return _first(self.model.layers[index](self._as_streams(x), **inputs, **arguments))[0].flatten(1)

    def run_mixer(self, index: int, x: Tensor, batch: Batch) -> Tensor:
        """A layer's mixer alone, on [T, hidden], for a tuned backend that has no kernel for it."""
        mixer: Module = mixer_of(self.model.layers[index])
        x = x.to(self.model.dtype)
        with packed(self.model, self.cache, index, batch) as arguments:
            return _first(mixer(x[None], **self._positions(index, x, batch), **arguments))[0]

    def run_ngram(self, index: int, x: Tensor, batch: Batch) -> Tensor:
        """What a layer's n-gram embedding adds to [T, streams * hidden]."""
        ngram: Module = ngram_of(self.model.layers[index])
        return ngram_by_request(ngram.forward, self.cache.parts[index], batch, x.to(self.model.dtype)[None])[0]

    def run_feed_forward(self, index: int, x: Tensor, ids: np.ndarray, run_experts: RunExperts | None) -> Tensor:
        """A layer's mixture of experts or dense MLP alone."""
        block: Module = feed_forward_of(self.model.layers[index])
        with self._forced_and_recorded(index, ids, run_experts):
            return _first(block(x.to(self.model.dtype)[None]))[0]

    def route(self, index: int, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A layer's router logits [T, experts] and choices [T, top_k]. Its experts, the slow part, do not run."""

        def stop(router: Module, inputs: tuple[Tensor, ...], output: RouterOutput) -> None:
            logits, _, chosen = output
            raise _StopAfterRouter(router_logits(router, logits), chosen)

        unset = np.full((1, len(hidden), self.model.config.top_k), -1)
        router: Module = router_of(feed_forward_of(self.model.layers[index]))
        try:
            with router.register_forward_hook(stop):
                self.run(range(index, index + 1), hidden, batch, unset, lambda: None)
        except _StopAfterRouter as routed:
            return routed.args[0], routed.args[1]
        raise RuntimeError(f"Layer {index} did not call its router")

    def _as_streams(self, x: Tensor) -> Tensor:
        """[T, streams * hidden] as the family's layers take it. All but Qwen4 give the streams an axis."""
        return x.unflatten(1, (self.model.streams, -1))[None] if self.model.config.option("hc_mult") else x[None]

    def _positions(self, index: int, x: Tensor, batch: Batch) -> Arguments:
        """The positions and their rotary tables, which the layers of one step share."""
        name = self.model.config.rope_name(index)
        if name not in batch.ropes:
            positions = torch.from_numpy(batch.positions).to(x.device)[None]
            rotary = child_of(self.body, "rotary_emb")
            tables = None
            if rotary is not None:
                tables = rotary(x, positions, name) if name else rotary(x, positions)
            if name in ("main", "compress"):  # DeepSeek V4's attention picks its own
                tables = {name: tables}
            batch.ropes[name] = {"position_ids": positions, "position_embeddings": tables}
        return batch.ropes[name]

    def _token_inputs(self, index: int, x: Tensor, batch: Batch) -> Arguments:
        """What a layer takes from the token ids: DeepSeek V4's experts, or a small Gemma's embedding of its own."""
        config = self.model.config
        if config.family.scoring == "sqrt_softplus":
            return {"input_ids": torch.from_numpy(batch.tokens).to(x.device)[None]}
        if not config.option("hidden_size_per_layer_input"):
            return {}
        if index == 0:
            embedded = self.body.get_per_layer_inputs(torch.from_numpy(batch.tokens).to(x.device))
            batch.carried["layer_inputs"] = self.body.project_per_layer_inputs(x, embedded)
        return {"per_layer_input": batch.carried["layer_inputs"][None, :, index]}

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
            forced_weights = routing_of(block, self.model.config.family).weights(router_logits(router, logits), chosen)
            return logits, torch.where(forced >= 0, forced_weights.to(weights.dtype), weights), chosen

        def record_and_run(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            ids[:] = chosen.cpu().numpy()
            return run(x, chosen, weights)

        with ExitStack() as patches:
            if (ids >= 0).any():
                patches.enter_context(router.register_forward_hook(force))
            patches.enter_context(replaced(experts, "forward", record_and_run))
            yield


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _own_forward(experts: Module) -> RunExperts:
    quantized = any(isinstance(linear.weight, QuantizedWeight) for linear in expert_matrices_of(experts))
    forward = partial(_quantized_experts, experts) if quantized else experts.forward
    return partial(on_host, forward) if in_host_memory(experts) else forward


def on_host(run_experts: RunExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Runs experts that are in host memory, for tokens on any device."""
    return run_experts(x.cpu(), ids.cpu(), weights.cpu()).to(x.device)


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
