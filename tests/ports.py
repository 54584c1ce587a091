"""Ports for servers on loopback."""

import random
import socket
from contextlib import suppress

# Above Ray's own, and below those that the kernel hands out: one of those could be taken before its server starts.
PORTS = range(30000, 32768)


def free_port():
    for port in random.SystemRandom().sample(PORTS, 100):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            return port
    raise OSError("No port is free")
