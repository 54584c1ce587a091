"""The errors of a shard."""

from shards.protocol.messages import Span


class SetupError(ValueError):
    """A setting, model or checkpoint cannot be served. The message is one sentence that says what to change."""


class StaleStep(RuntimeError):
    """A step was cancelled, or does not continue what the shard has computed. It changed nothing."""


class StepError(RuntimeError):
    """A hop raised. An error passes down the rest of its route, so it says which hop it came from."""

    def __init__(self, span: Span, kind: str, message: str) -> None:
        super().__init__(span, kind, message)  # what pickle rebuilds it from
        self.span = span
        self.kind = kind
        self.message = message

    @classmethod
    def of(cls, error: Exception, span: Span) -> "StepError":
        message = str(error)
        out_of_memory = isinstance(error, MemoryError) or "out of memory" in message or "allocate memory" in message
        return cls(span, "MemoryError" if out_of_memory else type(error).__name__, message)

    @property
    def out_of_memory(self) -> bool:
        return self.kind == "MemoryError"

    def __str__(self) -> str:
        return f"{self.kind} in layers {self.span}: {self.message}"


class NoKernel(Exception):
    """A block has a shape or a feature that a backend's kernels lack, so transformers' own runs."""
