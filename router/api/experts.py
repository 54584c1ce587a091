"""Routed experts on the wire: positions [start, P + C - 1), as SGLang's int32 bytes or vLLM's .npy file."""

import io
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from router.api.long_json import Long, in_base64
from router.errors import RequestError
from router.json_types import Json
from router.model_info import ModelInfo
from router.scheduling.request import Request

SGLANG_START = "routed_experts_start_len"
VLLM_START = "routed_experts_prompt_start"
SGLANG_DTYPE = np.dtype("<i4")
BLOCK_BYTES = 96 << 10  # read and encoded at a time


def resolve_start(model: ModelInfo, offset: int, prompt_len: int, param: str) -> int:
    """The first position to return. `param` is the field that holds `offset`; SGLang's -1 is the prompt's last."""
    if not model.num_experts:
        param = "return_routed_experts" if param == SGLANG_START else param
        raise RequestError(f"`{param}` cannot be served: {model.name} is a dense model.", param)
    lowest = -1 if param == SGLANG_START else 0
    if not lowest <= offset <= prompt_len:
        raise RequestError(f"`{param}` must be from {lowest} to the prompt's length, {prompt_len}.", param)
    return prompt_len - 1 if offset < 0 else offset


def vllm_dtype(model: ModelInfo) -> np.dtype:
    return np.dtype("u1" if model.num_experts <= 256 else "<u2")


def wire_bytes(model: ModelInfo, dtype: np.dtype) -> int:
    """The size of one position's routed experts, in base64."""
    return model.num_layers * model.top_k * dtype.itemsize * 4 // 3


class ExpertWriter:
    def __init__(self, model: ModelInfo, count_bytes: Callable[[int, int], None]) -> None:
        """`count_bytes` is called with the bytes sent, and the bytes that the start offset saved."""
        self.model = model
        self.count_bytes = count_bytes

    def sglang(self, request: Request, start: int) -> Json:
        shape = self._shape(request, start)
        if shape is None:
            return {}
        return {
            "routed_experts": in_base64(self._blocks(request, start, shape, SGLANG_DTYPE)),
            "routed_experts_shape": list(shape),
            "routed_experts_start_len": start,
        }

    def vllm(self, request: Request, start: int) -> Long | None:
        shape = self._shape(request, start)
        if shape is None:
            return None
        dtype = vllm_dtype(self.model)
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        return in_base64(chain([header.getvalue()], self._blocks(request, start, shape, dtype)))

    def _shape(self, request: Request, start: int) -> tuple[int, int, int] | None:
        """(positions, layers, top_k), or None for a request that was aborted before its prompt was computed."""
        end = len(request.tokens) - 1
        if not request.output_tokens and request.routed_experts.length < end:
            return None
        if start < end:
            request.routed_experts.read(end - 1, end)  # a missing row raises now, before any of these is sent
        return max(0, end - start), self.model.num_layers, self.model.top_k

    def _blocks(self, request: Request, start: int, shape: tuple[int, int, int], dtype: np.dtype) -> Iterator[bytes]:
        count, layers, top_k = shape
        row_bytes = layers * top_k * dtype.itemsize
        self.count_bytes(count * row_bytes, min(start, len(request.tokens) - 1) * row_bytes)
        step = max(1, BLOCK_BYTES // row_bytes)
        for first in range(start, start + count, step):
            yield request.routed_experts.read(first, min(first + step, start + count)).astype(dtype).tobytes()
