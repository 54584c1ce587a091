"""Text for a terminal: tables, ranges as bars, progress, and escaping of untrusted text."""

import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from shards.protocol.messages import Span, cdiv

BAR_WIDTH = 48
PROGRESS_BAR = re.compile(r"(.*?) +[0-9]+%\|")  # of shards/checkpoint/progress.py
COLOUR = re.compile("\x1b\\[[0-9;]*m")
# C0 and C1 controls, the marks that reorder a line, and halves of surrogate pairs, which cannot be printed.
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: object, keep: str = "") -> str:
    """Spells out every control character but those in `keep`, and whatever the terminal's encoding lacks."""
    shown = CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def bar(span: Span, num_layers: int) -> str:
    columns_per_layer = BAR_WIDTH // num_layers
    width = num_layers * columns_per_layer if columns_per_layer else BAR_WIDTH
    first = span.first * width // num_layers
    end = cdiv((span.last + 1) * width, num_layers)
    held, rest = "█·" if escape_controls("█·") == "█·" else "#."
    return "".join(held if first <= column < end else rest for column in range(width))


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[escape_controls(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells]


class ProgressLines:
    """At a terminal each bar keeps one line, which is drawn again. Anywhere else every state gets a line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._bars: dict[str, str] = {}  # those that end the output so far, by their label

    def show(self, line: str) -> None:
        match = PROGRESS_BAR.match(line)
        if match and self._stream.isatty():
            back = f"\x1b[{len(self._bars)}A" if self._bars else ""
            self._bars[match[1]] = COLOUR.sub("", line)[: shutil.get_terminal_size().columns - 1]
            text = back + "".join(f"{each}\x1b[K\n" for each in self._bars.values())
        else:
            self._bars = {}
            text = line + "\n"
        with suppress(OSError):  # a closed terminal must not stop the service
            self._stream.write(text)
            self._stream.flush()
