"""Computes the multi-token-prediction head, on any backend.

At position i it joins the model's hidden state with the token at i + 1, runs its one layer over its own cache, and
predicts the token at i + 2. Its output can stand in for the model's next hidden state, which chains further drafts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from shards.backends.base import Backend
from shards.backends.batch import Batch
from shards.backends.pinned import Downloads, to_device
from shards.model.cache import OverwrittenLayout
from shards.model.draft_head import DraftHead
from shards.model.layer_range import LayerRange
from shards.model.range_cache import Cache
from shards.model.spec import NormSpec

LAYERS = range(1)  # the head's, as its own backend and cache number them
Kernel = Callable[[Tensor], Tensor]


class Predictor:
    def __init__(self, head: DraftHead, cache: Cache, backend: Backend, model_backend: Backend) -> None:
        self.head = head
        self.cache = cache
        self.backend = backend
        self._embed = model_backend.embed
        self._width: int = head.config.text.hidden_size
        self._derive()

    def refresh(self) -> None:
        """After a weight update."""
        self.backend.refresh()
        self._derive()

    def _derive(self) -> None:
        head = self.head
        self._mixer = self.backend.mixers_only()
        self._project = {name: self.backend.linear(each) for name, each in head.join.items() if name.endswith("proj")}
        enorm, hnorm = (head.join[name].get_parameter("weight") for name in ("enorm", "hnorm"))
        self._enorm = self._norm(enorm)
        self._hnorm = self._norm(hnorm)
        self._both_norms = self._norm(torch.cat([enorm, hnorm]))
        self._final_norms: dict[LayerRange, Kernel] = {
            each: self._norm(each.final_norm.weight) for each in (head.model, head) if head.streams == 1
        }

    def _norm(self, weight: Tensor) -> Kernel:
        """RMSNorm over each run of `hidden` columns."""
        config = self.head.config
        offset = 1.0 if config.family.centred_norm else 0.0
        return self.backend.norm(NormSpec(weight, config.text.rms_norm_eps, offset, self._width))

    def state_of(self, source: LayerRange, hidden: Tensor) -> Tensor:
        """What the head reads of the last layer's output, the model's or its own.

        That is the state after the final norm. But a head with several streams reads them before they are merged.
        """
        if self.head.streams > 1:
            return hidden
        if source.streams > 1:
            hidden = hidden.float().view(len(hidden), source.streams, -1).mean(1)
        return self._final_norms[source](hidden)

    def fill(self, states: Tensor, batch: Batch) -> None:
        """Only writes the cache, which depends on nothing after the attention block."""
        self._run(self._mixer, states, batch)

    def run(self, states: Tensor, batch: Batch) -> Tensor:
        """`batch.tokens` are those that follow the states. Returns what `backend.logits` and `state_of` take."""
        return self._run(self.backend, states, batch)

    def _run(self, backend: Backend, states: Tensor, batch: Batch) -> Tensor:
        unforced = np.full((1, len(states), self.head.config.top_k), -1, np.int64)
        unread = Downloads(self.head.device)  # nothing needs the head's experts, so nothing waits for them
        return backend.run(LAYERS, self._join(states, batch.tokens), batch, unforced, lambda: None, unread)

    def _join(self, states: Tensor, tokens: np.ndarray) -> Tensor:
        embedded = self._embed(tokens)[:, : self._width]
        if self.head.streams == 1:
            return self._project["eh_proj"](self._both_norms(torch.cat([embedded, states], 1)))
        from_token = self._project["e_proj"](self._enorm(embedded))
        from_streams = self._project["h_proj"](self._hnorm(states).view(-1, self._width))
        return (from_streams.view(len(states), -1, self._width) + from_token[:, None]).flatten(1)

    @contextmanager
    def guessing(self, slots: np.ndarray) -> Iterator[None]:
        """Undoes what is run inside it to these state slots. Keys and values need no undoing: they are overwritten."""
        parts = self.cache.parts[0]
        tensors = [
            tensor
            for name, layout in self.cache.layouts[0].parts.items()
            if isinstance(layout, OverwrittenLayout)
            for tensor in layout.tensors(parts[name])
        ]
        saved = [tensor[to_device(slots, tensor)] for tensor in tensors]
        yield
        for tensor, values in zip(tensors, saved):
            tensor[to_device(slots, tensor)] = values
