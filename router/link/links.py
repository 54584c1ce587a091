"""A link: one end of an ordered connection between a front end and the router.

A link never mends. After any fault both sides drop it, and the front end submits its requests again over a new one.
"""

import asyncio
from abc import ABC, abstractmethod

from shards.protocol.sockets import LocalSockets


class Mailbox:
    """A queue whose reader takes all that has arrived, so that one who falls behind works in larger batches."""

    def __init__(self) -> None:
        self.is_closed = False
        self._messages: list[bytes] = []
        self._news = asyncio.Event()

    def put(self, message: bytes) -> None:
        if not self.is_closed:
            self._messages.append(message)
            self._news.set()

    async def take(self) -> list[bytes]:
        """Empty only once it is closed."""
        while not (self._messages or self.is_closed):
            self._news.clear()
            await self._news.wait()
        messages, self._messages = self._messages, []
        return messages

    def close(self) -> None:
        self.is_closed = True
        self._news.set()


class Link(ABC):
    def __init__(self) -> None:
        self.inbox = Mailbox()

    @abstractmethod
    def send(self, message: bytes) -> None:
        """Returns at once. On a closed link it does nothing."""

    def close(self) -> None:
        self.inbox.close()


class SocketLink(Link):
    """For two processes of one node. Each end listens, and then connects to the other."""

    def __init__(self) -> None:
        super().__init__()
        self._sockets = LocalSockets(self.inbox.put, on_disconnect=lambda address: self.inbox.close())
        self._peer = ""

    async def listen(self) -> str:
        """Returns its address."""
        await self._sockets.listen()
        return self._sockets.address

    async def connect(self, address: str) -> bool:
        self._peer = address
        return await self._sockets.connect(address)

    def send(self, message: bytes) -> None:
        if self._sockets.is_connected(self._peer):
            self._sockets.send(self._peer, message)

    def close(self) -> None:
        super().close()
        self._sockets.close()


class QueuedLink(Link):
    """An end whose messages wait in `outbox` for an actor call to carry them. Ray authenticates those."""

    def __init__(self) -> None:
        super().__init__()
        self.outbox = Mailbox()

    def send(self, message: bytes) -> None:
        self.outbox.put(message)

    def close(self) -> None:
        super().close()
        self.outbox.close()
