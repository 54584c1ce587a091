"""The links between the processes of a node, over real sockets."""

import asyncio
import os
import pickle
import socket
import sys

import pytest

from shards.actor.compute_thread import ComputeThread
from shards.protocol.sockets import LENGTH, Envelope, LocalSockets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets are Linux's")


async def listening():
    envelopes, broken = asyncio.Queue(), asyncio.Queue()
    links = LocalSockets(envelopes.put_nowait, broken.put_nowait)
    await links.listen()
    return links, envelopes, broken


def test_parcels_of_any_size_arrive_whole_and_in_order():
    async def main():
        (one, _, _), (other, envelopes, _) = await listening(), await listening()
        assert not await one.connect(other.address + "x") and not await one.connect("")
        assert await one.connect(other.address)
        sent = [Envelope(at, [], "", os.urandom(size)) for at, size in enumerate([0, 5, 3_000_000, 1, 70_000])]
        for envelope in sent:
            one.send(other.address, envelope)
        assert [await envelopes.get() for _ in sent] == sent

    asyncio.run(main())


def test_a_closed_end_is_reported():
    async def main():
        links, _, broken = await listening()
        with socket.socket(socket.AF_UNIX) as other:
            other.bind(address := links.address + "-other")
            other.listen()
            assert await links.connect(address)
        assert await broken.get() == address and not links.open

    asyncio.run(main())


def test_another_user_is_neither_heard_nor_called(monkeypatch):
    async def main():
        links, envelopes, _ = await listening()
        monkeypatch.setattr(os, "geteuid", lambda own=os.geteuid(): own + 1)  # noqa: B008
        assert not await links.connect(links.address)
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(links.address)
            data = pickle.dumps(Envelope(1, [], ""))
            stranger.sendall(LENGTH.pack(len(data)) + data)
            stranger.setblocking(False)
            with pytest.raises(ConnectionResetError):
                await asyncio.get_running_loop().sock_recv(stranger, 1)
        assert envelopes.empty()

    asyncio.run(main())


class Unpicklable(Exception):
    def __init__(self, two, arguments):
        super().__init__("odd")


def append(step, previous):
    if step == b"raise":
        raise MemoryError
    if step == b"odd":
        raise Unpicklable(1, 2)
    return (previous or b"") + step


def test_a_parcel_passes_each_hop_or_comes_home_with_the_error():
    first, second = (ComputeThread(append).links.address for _ in range(2))

    async def trip(*hops):
        home, envelopes, _ = await listening()
        await home.connect(first)
        home.send(first, Envelope(7, list(hops), home.address))
        envelope = await envelopes.get()
        assert envelope.id == 7
        return envelope.outcome

    assert asyncio.run(trip((first, b"a"), (second, b"b"))) == b"ab"
    assert isinstance(asyncio.run(trip((first, b"raise"), (second, b"b"))), MemoryError)
    assert "Unpicklable" in str(asyncio.run(trip((first, b"a"), (second, b"odd"))))
    assert isinstance(asyncio.run(trip((first, b"a"), (second + "x", b"b"))), ConnectionError)
