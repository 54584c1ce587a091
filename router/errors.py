"""The error that a client gets to see."""


class RequestError(Exception):
    """The message names the cause, and never quotes a prompt or a key."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message, self.param, self.status = message, param, status
