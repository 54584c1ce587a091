"""One reply's place in its grammar. Masks are computed on the router's loop, so their cost is watched."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from router.errors import RequestError

# CPU time. A mask's honest cost follows the vocabulary, and is a third of this at worst.
LEAST_ALLOWANCE = 0.015
ALLOWANCE_PER_ID = 0.3e-6
MAX_DEBT = 0.25  # by which a reply may run over its allowances
STEP_SHARE = 0.03  # for all masks of one call in one step
REST_SECONDS = 0.1


@dataclass
class Effort:
    """What the choices of one call have spent on masks since any of them last got a token."""

    seconds: float = 0.0
    last_at: float = 0.0


class Constraint:
    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_ids: list[int], param: str, effort: Effort) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._param = param
        self._effort = effort
        self._debt = 0.0

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab_size, self._eos_ids, self._param, self._effort)

    def ready(self) -> bool:
        """False once its call has had its share of this step. The choice then takes a later one."""
        if self._effort.seconds >= STEP_SHARE and time.monotonic() > self._effort.last_at + REST_SECONDS:
            self._effort.seconds = 0.0
        return self._effort.seconds < STEP_SHARE

    def mask(self) -> np.ndarray:
        """The tokens that may come next: token t is bit t % 32 of word t // 32."""
        with self._charged():
            return self.unwatched_mask()

    def unwatched_mask(self) -> np.ndarray:
        """For the first one, which is computed off the loop."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: (self._vocab_size + 31) // 32].copy()
        may_end = self._matcher.is_accepting()
        for token in self._eos_ids:  # llguidance would allow one that is also ordinary text
            bit = np.uint32(1 << token % 32)
            words[token // 32] = words[token // 32] | bit if may_end else words[token // 32] & ~bit
        if self._matcher.is_error() or not words.any():
            raise self._failure()
        return words.view(np.int32)

    def advance(self, token: int) -> None:
        if token in self._eos_ids and self._matcher.is_accepting():
            return
        with self._charged():
            if not self._matcher.consume_token(token):
                raise self._failure()
        self._effort.seconds = 0.0

    @contextmanager
    def _charged(self) -> Iterator[None]:
        """A leaky bucket: one slow token passes, and a grammar that is slow at every token does not."""
        began = time.thread_time()
        try:
            yield
        finally:
            seconds = time.thread_time() - began
            self._effort.seconds += seconds
            self._effort.last_at = time.monotonic()
        allowance = max(LEAST_ALLOWANCE, ALLOWANCE_PER_ID * self._vocab_size)
        self._debt = max(0.0, self._debt + seconds - allowance / 2)  # half for the mask, half for the token
        if self._debt > MAX_DEBT:
            message = f"The grammar of {self._param} takes too long for each token: simplify it."
            raise RequestError(message, self._param)

    def _failure(self) -> RequestError:
        # llguidance's own message quotes the text so far.
        reason = self._matcher.stop_reason()
        message = f"The grammar of {self._param} could not be followed further ({reason}): simplify it."
        return RequestError(message, self._param)
