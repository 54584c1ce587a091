"""Unix sockets between the processes of one node. A small step takes them, since an actor call costs milliseconds.

They are abstract sockets, which leave no file behind, and both ends refuse a process of another user.
"""

import asyncio
import os
import pickle
import socket
import struct
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

LENGTH, CREDENTIALS = struct.Struct("<Q"), struct.Struct("3i")  # the latter: pid, uid, gid


class Envelope(NamedTuple):
    """A step on its way along a route and back to the router."""

    id: int
    hops: list[tuple[str, bytes]]  # each remaining hop's address and its pickled `Step`
    reply_to: str
    outcome: bytes | BaseException | None = None  # the previous hop's pickled `Output`


class _Connection(asyncio.Protocol):
    def __init__(self, receive: Callable[[Envelope], None], closed: Callable[[], None] = lambda: None) -> None:
        self.receive = receive
        self.closed = closed
        self.data = bytearray()

    def connection_made(self, transport: Any) -> None:
        self.trusted = _same_user(transport.get_extra_info("socket"))
        if not self.trusted:
            transport.abort()

    def data_received(self, data: bytes) -> None:
        if not self.trusted:
            return
        self.data += data
        while len(self.data) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self.data)[0]
            if len(self.data) < end:
                return
            envelope = pickle.loads(self.data[LENGTH.size : end])
            del self.data[:end]
            self.receive(envelope)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed()


def _same_user(connection: Any) -> bool:
    _, user, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return user == os.geteuid()


class LocalSockets:
    """One process's address, and its connections to others. It belongs to one event loop, which it never blocks."""

    def __init__(self, receive: Callable[[Envelope], None], broken: Callable[[str], None] = lambda _: None) -> None:
        """`broken` hears the address of a connection that has closed."""
        self.receive = receive
        self.broken = broken
        self.address = ""  # stays empty where the system has no abstract sockets
        self.open: dict[str, asyncio.WriteTransport] = {}
        self._server: asyncio.Server | None = None
        self._connecting = asyncio.Lock()

    async def listen(self) -> None:
        if sys.platform == "linux":
            listener = socket.socket(socket.AF_UNIX)
            address = f"\0lapstrake-{uuid.uuid4().hex}"
            listener.bind(address)
            loop = asyncio.get_running_loop()
            self._server = await loop.create_unix_server(lambda: _Connection(self.receive), sock=listener)
            self.address = address

    async def connect(self, address: str) -> bool:
        """Whether anyone listens there. An address on another machine is simply not found."""

        def closed() -> None:
            self.open.pop(address, None)
            self.broken(address)

        async with self._connecting:
            if address and self.address and address not in self.open:
                connection = socket.socket(socket.AF_UNIX)
                connection.setblocking(False)
                if connection.connect_ex(address) or not _same_user(connection):
                    connection.close()
                    return False
                loop = asyncio.get_running_loop()
                protocol = _Connection(self.receive, closed)
                transport, _ = await loop.create_unix_connection(lambda: protocol, sock=connection)
                if not transport.is_closing():
                    self.open[address] = transport
        return address in self.open

    def send(self, address: str, envelope: Envelope) -> None:
        data = pickle.dumps(envelope, -1)
        self.open[address].write(LENGTH.pack(len(data)) + data)

    def close(self) -> None:
        for each in filter(None, (self._server, *self.open.values())):
            each.close()
