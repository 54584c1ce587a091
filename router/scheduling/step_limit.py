"""The most tokens that a shard takes in one step: halved when a step fails, and doubled again as time passes."""

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 3600.0
BACK_OFF = 4  # each failed attempt to grow costs its requests a recomputation, so a lasting limit is tried ever less


class StepLimit:
    def __init__(self, configured: int) -> None:
        self.configured = configured
        self.reset()

    def reset(self) -> None:
        self.tokens = self.configured
        self._failed_tokens = 0  # the size of the last step that failed, until one as large succeeds
        self._wait = FIRST_WAIT_SECONDS
        self._changed_at = 0.0
        self._has_grown = False  # since that failure

    def shrink(self, failed_tokens: int, now: float) -> None:
        if self._failed_tokens and self._has_grown:
            self._wait = min(BACK_OFF * self._wait, LONGEST_WAIT_SECONDS)
        self.tokens = min(self.tokens, max(1, failed_tokens // 2))
        self._failed_tokens = failed_tokens
        self._changed_at = now
        self._has_grown = False

    def succeeded(self, tokens: int) -> None:
        if tokens >= self._failed_tokens:
            self._failed_tokens = 0
            self._wait = FIRST_WAIT_SECONDS

    def grow(self, now: float) -> None:
        if self.tokens < self.configured and now - self._changed_at >= self._wait:
            self.tokens = min(2 * self.tokens, self.configured)
            self._changed_at = now
            self._has_grown = True
