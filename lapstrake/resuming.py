"""A client's side of a resumable stream, without the I/O: it reads events, and says when to send the request again."""

import time

DONE = b"[DONE]"  # the last event of a stream
RESUME_SECONDS = 60.0  # for which a broken stream is tried again; the default of the server's `resume_timeout_s`
MAX_RESENDS = 2  # of a request that broke before its first event
RETRY_SECONDS = 0.25


class ResumingReader:
    """Follows one request through all its connections."""

    def __init__(self) -> None:
        self.last_id = ""
        self._lines: list[bytes] = []  # of the event that is arriving
        self._partial_line = bytearray()
        self._broken_at: float | None = None  # since the last event
        self._num_resends = 0

    @property
    def headers(self) -> dict[str, str]:
        return {"Last-Event-ID": self.last_id} if self.last_id else {}

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that the chunk completes. An event that is cut off does not count as seen."""
        events = []
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = bytes(self._partial_line + end).removesuffix(b"\r")
            self._partial_line.clear()
            if line:
                self._lines.append(line)
            elif data := self._end_event():
                events.append(data)
        self._partial_line += rest
        return events

    def _end_event(self) -> bytes:
        fields = [line.partition(b":") for line in self._lines]
        self._lines = []
        for name, _, value in fields:
            if name == b"id":
                self.last_id = value.strip().decode("latin-1")
                self._broken_at = None
        return b"\n".join(value.strip() for name, _, value in fields if name == b"data")

    def may_retry(self, *, was_connected: bool) -> bool:
        """After a connection has failed. A server that was never reached is not tried again."""
        self._lines = []
        self._partial_line.clear()
        if self.last_id:
            self._broken_at = self._broken_at or time.monotonic()
            return time.monotonic() < self._broken_at + RESUME_SECONDS
        self._num_resends += 1
        return was_connected and self._num_resends <= MAX_RESENDS


def is_from_a_proxy(status: int, body: bytes) -> bool:
    """Whether a response says that a front end has died under the request. Lapstrake's own errors are JSON."""
    return status in (500, 502, 503) and not body.startswith(b'{"error"')
