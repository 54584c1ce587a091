"""ZeroMQ sockets between the processes of one node. An actor call costs milliseconds, so small steps take these,
and so does the link between a front end and the router.

Each process has one PULL socket, and a PUSH socket for each process that it sends to. The endpoints are Linux's
abstract Unix sockets, which leave no file behind. Those have no permissions either, and messages are pickles, so both
ends refuse a process of another user.
"""

import asyncio
import os
import socket
import struct
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

import zmq
from zmq.utils.monitor import parse_monitor_message

PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
READABLE = zmq.POLLIN.value


class LocalSockets:
    """One process's address, and its connections to others. It belongs to one event loop, which it never blocks."""

    def __init__(
        self, on_message: Callable[[bytes], None], on_disconnect: Callable[[str], None] = lambda address: None
    ) -> None:
        self.address = ""  # empty while it does not listen, and on a system without abstract sockets
        self._on_message = on_message
        self._on_disconnect = on_disconnect
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.HANDSHAKE_IVL, 0)  # no deadline: the watchdog judges a stopped process
        self._inbox: _Reader | None = None
        self._connections: dict[str, _Connection] = {}  # by address

    async def listen(self) -> None:
        if sys.platform != "linux":
            return
        self.address = f"lapstrake-{uuid.uuid4().hex}"
        pull = self._context.socket(zmq.PULL)
        pull.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        pull.bind(_endpoint(self.address))
        self._inbox = _Reader(pull, pull.recv, self._on_message)

    async def connect(self, address: str) -> bool:
        """Whether a process of this user listens there. An address on another machine is not found."""
        if not (address and self.address):
            return False
        if address not in self._connections:
            self._connections[address] = _Connection(self._context, address, partial(self._drop, address))
        await self._connections[address].settled.wait()
        return self.is_connected(address)

    def is_connected(self, address: str) -> bool:
        return address in self._connections and self._connections[address].settled.is_set()

    def send(self, address: str, message: bytes) -> None:
        """The address must be connected."""
        with suppress(zmq.Again):  # the peer has just died, and `on_disconnect` follows
            self._connections[address].push.send(message, zmq.NOBLOCK)

    def close(self) -> None:
        self.address = ""
        while self._connections:
            _, connection = self._connections.popitem()
            connection.close()
        if self._inbox:
            self._inbox.close()
            self._inbox = None
        self._context.term()

    def _drop(self, address: str) -> None:
        was_connected = self.is_connected(address)
        self._connections.pop(address).close()
        if was_connected:
            self._on_disconnect(address)


class _Connection:
    """A PUSH socket, and the socket monitor that says when its peer is there and when it is gone."""

    def __init__(self, context: zmq.Context, address: str, on_lost: Callable[[], None]) -> None:
        self.settled = asyncio.Event()  # it has connected, or has been closed
        self._on_lost = on_lost
        self.push = context.socket(zmq.PUSH)
        self.push.setsockopt(zmq.RECONNECT_IVL, -1)  # never: anyone can bind a dead process's address
        self.push.setsockopt(zmq.SNDHWM, 0)  # no limit: the scheduler bounds the steps in flight
        events = zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED  # CLOSED: nobody listens
        monitor = self.push.get_monitor_socket(events, f"inproc://{uuid.uuid4().hex}")
        self._monitor = _Reader(monitor, monitor.recv_multipart, self._on_event)
        self.push.connect(_endpoint(address))

    def close(self) -> None:
        self.push.disable_monitor()  # first: ZeroMQ's I/O thread would block on an event for a closed monitor
        self._monitor.close()
        self.push.close()
        self.settled.set()

    def _on_event(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)
        if event["event"] == zmq.EVENT_CONNECTED and _is_same_user(descriptor=event["value"]):
            self.settled.set()
        else:
            self._on_lost()


class _Reader:
    """Calls back with each message of a socket, one for each turn of the event loop, so that other work gets in.

    zmq.asyncio makes a future for each message, which doubled the CPU time of a trip through three hops (1 ms to 2).
    """

    def __init__(self, source: zmq.Socket, receive: Callable[[], object], on_message: Callable[..., None]) -> None:
        self._source = source
        self._receive = receive
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(source.fileno(), self._read)
        self._loop.call_soon(self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._source.fileno())
        self._source.close()

    def _read(self) -> None:
        if self._source.closed or not self._has_message():
            return
        message = self._receive()
        if self._has_message():  # the descriptor is edge-triggered: it does not signal these again
            self._loop.call_soon(self._read)
        self._on_message(message)

    def _has_message(self) -> bool:
        return bool(cast(int, self._source.getsockopt(zmq.EVENTS)) & READABLE)


def _endpoint(address: str) -> str:
    return f"ipc://@{address}"


def _is_same_user(descriptor: int) -> bool:
    """ZeroMQ filters those who connect by their user, but not those who listen."""
    try:
        with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
            credentials = duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size)
    except OSError:  # the connection has closed again
        return False
    _, user, _ = PEER_CREDENTIALS.unpack(credentials)
    return user == os.geteuid()
