"""Routed experts on the wire: positions [start, P + C - 1), as SGLang's int32 bytes or vLLM's .npy file."""

import base64
import io
from typing import Any

import numpy as np

from router.card import ModelCard
from router.errors import RequestError
from router.metrics import Metrics
from router.request import Request


class ExpertWriter:
    def __init__(self, card: ModelCard, metrics: Metrics) -> None:
        self.card, self.metrics = card, metrics

    def start(self, offset: int, prompt_len: int, param: str) -> int:
        """Checks and resolves an offset."""
        if not self.card.num_experts:
            param = "return_routed_experts" if param == "routed_experts_start_len" else param
            raise RequestError(f"`{param}` cannot be served: {self.card.name} is a dense model.", param)
        lowest = -1 if param == "routed_experts_start_len" else 0
        if not lowest <= offset <= prompt_len:
            raise RequestError(f"`{param}` must be from {lowest} to the prompt's length, {prompt_len}.", param)
        return prompt_len - 1 if offset < 0 else offset

    def sglang(self, request: Request, start: int) -> dict[str, Any]:
        if (rows := self._rows(request, start, "<i4")) is None:
            return {}
        return {
            "routed_experts": encode(rows.tobytes()),
            "routed_experts_shape": list(rows.shape),
            "routed_experts_start_len": start,
        }

    def vllm(self, request: Request, start: int) -> str | None:
        if (rows := self._rows(request, start, "u1" if self.card.num_experts <= 256 else "<u2")) is None:
            return None
        file = io.BytesIO()
        np.save(file, rows)
        return encode(file.getvalue())

    def _rows(self, request: Request, start: int, dtype: str) -> np.ndarray | None:
        """None for a request that was aborted before its prompt was computed."""
        end, shape = len(request.tokens) - 1, (self.card.num_layers, self.card.top_k)
        if not request.made and request.rows.length < end:
            return None
        rows = request.rows.read(start, end).astype(dtype) if start < end else np.empty((0, *shape), dtype)
        self.metrics.expert_bytes_sent.inc(rows.nbytes)
        self.metrics.expert_bytes_saved.inc(min(start, end) * shape[0] * shape[1] * rows.itemsize)
        return rows


def encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
