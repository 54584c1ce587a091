"""A real OTLP receiver on loopback: otel-tui, which is the OpenTelemetry Collector with a terminal for its output."""

import fcntl
import os
import pty
import re
import socket
import struct
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress

from checks.programs import program
from tests.ports import free_port
from tests.serving import until

ESCAPES = re.compile(r"\x1b\[[0-9;?>]*[a-zA-Z]|\x1b\(B")


class Receiver:
    def __init__(self, terminal):
        self.http_port, self.grpc_port = free_port(), free_port()
        self._terminal = terminal
        self._drawn = b""
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with suppress(OSError):  # the program has ended
            while data := os.read(self._terminal, 1 << 16):
                self._drawn += data

    def listens(self):
        with socket.socket() as http, socket.socket() as grpc:
            return not (
                http.connect_ex(("127.0.0.1", self.http_port)) or grpc.connect_ex(("127.0.0.1", self.grpc_port))
            )

    def wait_for(self, text):
        """Returns all that it has drawn, without spaces, which a terminal may skip."""

        def drawn():
            return ESCAPES.sub("", self._drawn.decode(errors="replace")).replace(" ", "")

        until(lambda: text.replace(" ", "") in drawn(), seconds=60)
        return drawn()

    def spans_of_first_trace(self, trace_id):
        """The names of the root's children, from the trace's timeline."""
        self.wait_for(trace_id)
        os.write(self._terminal, b"\r")
        drawn = self.wait_for("Toggle folding the child spans")
        first_frame = drawn.partition("Togglefoldingthechildspans")[0]
        return re.findall(r"[├└]─*([a-z]+)[0-9][0-9.]*[µnm]?s", first_frame)


@contextmanager
def receiver():
    binary = program("otel-tui")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 240, 0, 0))
    found = Receiver(ours)
    ports = f"--http={found.http_port}", f"--grpc={found.grpc_port}"
    command = "setsid", "--ctty", binary, "--host=127.0.0.1", *ports, "--disable-internal-metrics"
    with subprocess.Popen(
        command,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env={"TERM": "xterm", "LANG": "C.UTF-8", "PATH": os.defpath},
    ) as process:
        os.close(theirs)
        try:
            until(lambda: process.poll() is not None or found.listens())
            yield found
        finally:
            process.kill()
    os.close(ours)
