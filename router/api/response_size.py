"""Bounds the memory of one response: its Python objects, and its JSON, which Serve buffers for a slow reader.

Plain text and logprobs of generated tokens are not counted, since the model makes them slowly.
"""

from collections.abc import Sequence

from router.api.input_processor import GenerationParams
from router.errors import RequestError
from router.model_info import ModelInfo
from router.scheduling.request import Request

# Bytes, as Python objects and as JSON together.
ALTERNATIVE_BYTES = 160
PROMPT_LOGPROB_BYTES = 250
KEPT_ID_BYTES = 10
ECHOED_ID_BYTES = 7


class ResponseSize:
    """Refuses up front a response that is certain to be too large, and counts the others as they grow."""

    def __init__(self, per_prompt: Sequence[GenerationParams], model: ModelInfo, limit: int) -> None:
        self._limit = limit
        self.bytes = 0
        self.error: RequestError | None = None  # once it has been raised
        self._per_token: list[int] = []  # by choice
        certain_bytes = 0
        for params in per_prompt:
            for _ in range(params.fields.n):
                # The first choice's routed experts are exempt: the context bounds them, and a trainer needs them all.
                row_bytes = params.row_bytes if self._per_token else 0
                num_alternatives = (params.sampling.logprobs or 0) + len(params.sampling.logprob_ids)
                per_token = num_alternatives * ALTERNATIVE_BYTES + row_bytes
                self._per_token.append(per_token)
                self.bytes += _prompt_bytes(params) + row_bytes * max(0, len(params.tokens) - params.rows_from)
                least_tokens = params.max_tokens if params.fields.ignore_eos else params.sampling.min_tokens
                certain_bytes += per_token * least_tokens
                if _keeps_every_id(params):
                    certain_bytes += params.max_tokens * model.vocab_size * KEPT_ID_BYTES
        self._counted = [0] * len(self._per_token)  # generated tokens, by choice
        self._check(self.bytes + certain_bytes)

    def count(self, index: int, request: Request) -> None:
        """Adds a choice's new tokens."""
        if self._per_token[index] or request.sampling.report_kept:
            new = request.output_tokens[self._counted[index] :]
            self._counted[index] += len(new)
            self.bytes += len(new) * self._per_token[index]
            self.bytes += sum(len(token.kept) for token in new if token.kept is not None) * KEPT_ID_BYTES
            self._check(self.bytes)

    def _check(self, size: int) -> None:
        if size > self._limit:
            self.error = RequestError(
                f"The answer would take more than {self._limit >> 20} MiB, the server's `max_answer_mib`. "
                "Ask for fewer choices, logprobs, kept ids or routed experts in one call."
            )
            raise self.error


def _prompt_bytes(params: GenerationParams) -> int:
    size = len(params.echo)
    if params.returns_prompt:
        size += len(params.tokens) * ECHOED_ID_BYTES
    if params.prompt_logprobs_from is not None:
        num_prompt_logprobs = max(0, len(params.tokens) - params.prompt_logprobs_from)
        sampling = params.sampling
        num_alternatives = max(sampling.logprobs or 0, sampling.prompt_logprobs or 0) + len(sampling.logprob_ids)
        size += num_prompt_logprobs * (PROMPT_LOGPROB_BYTES + num_alternatives * ALTERNATIVE_BYTES)
    return size


def _keeps_every_id(params: GenerationParams) -> bool:
    sampling = params.sampling
    cuts = sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p > 0 or not sampling.temperature
    return sampling.report_kept and not cuts and params.grammar is None
