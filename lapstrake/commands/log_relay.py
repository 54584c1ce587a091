"""Relays the output of `serve run`. During the start only progress passes: retries' tracebacks bury the cause."""

import re
import sys
import threading
from collections import deque
from collections.abc import Iterable

from lapstrake.commands.terminal import ProgressLines

HELD_LINES = 2000
LAST_LINES_SECONDS = 2.0
PROGRESS = re.compile(
    r"\(Worker pid=|-- The (shard \S+ (runs on|takes|has room)|service waits|GPU shares)|to be scheduled|next try is in"
)


def setup_error_in(messages: str) -> str | None:
    """Our own sentence, from among the tracebacks that Serve reports of a failed start."""
    found = re.findall(r"(?:Setup|Download)Error: (.+)", messages)
    return found[-1] if found else None


class LogRelay:
    def __init__(self, lines: Iterable[bytes]) -> None:
        self.starting = True
        self._held: deque[str] = deque(maxlen=HELD_LINES)
        self._output = ProgressLines(sys.stderr)
        self._reader = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            text = line.decode(errors="backslashreplace").removesuffix("\n")
            if self.starting and not PROGRESS.search(text):
                self._held.append(text)
            else:
                self._output.show(text)

    def show_held(self) -> None:
        self._reader.join(LAST_LINES_SECONDS)
        while self._held:
            self._output.show(self._held.popleft())
