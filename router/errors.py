"""The error that a client gets to see."""


class RequestError(Exception):
    """The message names the cause, and never quotes a prompt or a key."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, *, retry_after: int = 1) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.retry_after = retry_after  # seconds, for a 429 or a 503


class ContextExceeded(RequestError):
    """A prompt does not fit."""


def context_exceeded(detail: str, max_tokens: int, param: str) -> RequestError:
    """LiteLLM and LangChain recognise an overlong prompt by these two phrases, and then trim or summarise it."""
    return ContextExceeded(
        f"This model's maximum context length is {max_tokens} tokens, but {detail} (context_length_exceeded).", param
    )


def queue_full() -> RequestError:
    return RequestError("The queue is full: try again shortly.", status=429)
