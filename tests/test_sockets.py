"""The local sockets between the processes of a node, and the compute thread that serves them."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest

from shards.actor.compute_thread import ComputeThread
from shards.protocol.envelope import Envelope, decode, encode
from shards.protocol.sockets import LocalSockets

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets are Linux's"),
    pytest.mark.timeout(120),
]

WORKER = """
import sys
from shards.actor.compute_thread import ComputeThread
print(ComputeThread(lambda step, previous, leads: (step, step)).address, flush=True)
sys.stdin.read()
"""


class Endpoint(LocalSockets):
    def __init__(self):
        self.envelopes = asyncio.Queue()
        self.disconnects = asyncio.Queue()
        super().__init__(lambda message: self.envelopes.put_nowait(decode(message)), self.disconnects.put_nowait)

    def send(self, address, envelope):
        super().send(address, encode(envelope))


@asynccontextmanager
async def listening():
    endpoint = Endpoint()
    await endpoint.listen()
    try:
        yield endpoint
    finally:
        endpoint.close()


@pytest.fixture
def worker():
    """Another process, and its address."""
    with subprocess.Popen([sys.executable, "-c", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process, process.stdout.readline().decode().strip()
        process.kill()


def test_envelopes_of_any_size_arrive_whole_and_in_order():
    sizes = [0, 5, 3_000_000, 1, 70_000, *range(3000)]  # more of them than ZeroMQ queues by default
    sent = [Envelope(index, [], "", os.urandom(size)) for index, size in enumerate(sizes)]

    async def main():
        async with listening() as sender, listening() as receiver:
            assert await sender.connect(receiver.address)
            for envelope in sent:  # the receiver shares this loop, so a send that waited for it would hang
                sender.send(receiver.address, envelope)
            assert [await receiver.envelopes.get() for _ in sent] == sent

    asyncio.run(main())


def test_an_address_where_nobody_listens_is_not_found():
    async def main():
        async with listening() as endpoint:
            absent = endpoint.address + "x"
            assert await asyncio.gather(*map(endpoint.connect, [absent, absent, ""])) == [False] * 3
            assert not endpoint.is_connected(absent)
            assert endpoint.disconnects.empty()

    asyncio.run(main())


def test_a_listening_socket_has_no_file(worker):
    _, address = worker
    with open("/proc/net/unix") as table:
        paths = [line.split()[-1] for line in table if address in line]
    assert paths == [f"@{address}"]  # the kernel's mark for an abstract socket


def test_a_killed_process_is_reported(worker):
    process, address = worker

    async def main():
        async with listening() as router:
            assert await router.connect(address)
            process.kill()
            process.wait()
            router.send(address, Envelope(1, [], ""))  # before the loop has heard of the death
            assert await router.disconnects.get() == address
            assert not router.is_connected(address)
            assert not await router.connect(address)

    asyncio.run(main())


def test_another_user_is_not_called(monkeypatch):
    async def main():
        async with listening() as caller, listening() as listener:
            other_user = os.geteuid() + 1
            monkeypatch.setattr(os, "geteuid", lambda: other_user)
            assert not await caller.connect(listener.address)

    asyncio.run(main())


def test_another_user_is_not_heard(monkeypatch):
    async def main():
        other_user = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other_user)
        async with listening() as listener:
            monkeypatch.undo()
            async with listening() as stranger:
                if await stranger.connect(listener.address):  # the listener may have hung up already
                    stranger.send(listener.address, Envelope(1, [], ""))
                    assert await stranger.disconnects.get() == listener.address
            assert listener.envelopes.empty()

    asyncio.run(main())


class Unpicklable(Exception):
    def __init__(self, two, arguments):
        super().__init__("odd")


def append(step, previous, leads):
    if step == b"raise":
        raise MemoryError
    if step == b"odd":
        raise Unpicklable(1, 2)
    return (previous or b"") + step, step.upper() if leads else b""


def trip(*hops):
    """The output of a step along these hops, or its error."""

    async def main():
        async with listening() as router:
            first, _ = hops[0]
            assert await router.connect(first)
            router.send(first, Envelope(7, list(hops), router.address))
            return await router.envelopes.get()

    envelope = asyncio.run(main())
    assert envelope.step_id == 7
    return pickle.loads(envelope.error) if envelope.error else envelope.output


def test_an_envelope_passes_each_hop_or_returns_with_the_error():
    first = ComputeThread(append).address
    second = ComputeThread(append).address
    assert trip((first, b"a"), (second, b"b")) == b"ab"
    assert isinstance(trip((first, b"raise"), (second, b"b")), MemoryError)
    assert "Unpicklable" in str(trip((first, b"a"), (second, b"odd")))
    assert isinstance(trip((first, b"a"), (second + "x", b"b")), ConnectionError)


@pytest.mark.parametrize("num_hops", [1, 2])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_follower_starts_from_its_leaders_feedback_whichever_reaches_the_last_hop_first(num_hops, is_early):
    addresses = [ComputeThread(append).address for _ in range(num_hops)]

    async def main():
        async with listening() as router, listening() as other_router:
            for address in addresses:
                assert await router.connect(address) and await other_router.connect(address)
            other = Envelope(1, [(each, b"x") for each in addresses], other_router.address, leads=True)
            other_router.send(addresses[0], other)
            await other_router.envelopes.get()  # the same id, from which nothing may follow
            follower = Envelope(2, [(each, b"b") for each in addresses], router.address, follows=1)
            if is_early:
                router.send(addresses[-1], follower)
            router.send(addresses[0], Envelope(1, [(each, b"a") for each in addresses], router.address, leads=True))
            leader = await router.envelopes.get()
            if not is_early:
                router.send(addresses[-1], follower)
            return leader.output, (await router.envelopes.get()).output

    assert asyncio.run(main()) == (b"a" * num_hops, b"A" + b"b" * num_hops)


def test_steps_and_calls_run_on_one_thread():
    def thread_id(*_):
        return b"%d" % threading.get_ident()

    thread = ComputeThread(lambda *_: (thread_id(), b""))
    assert trip((thread.address, b"")) == thread.call(thread_id) != thread_id()


def test_waiting_envelopes_do_not_starve_other_work():
    async def main():
        order = []
        loop = asyncio.get_running_loop()
        done = asyncio.Event()

        def on_message(message):
            envelope = decode(message)
            order.append(envelope.step_id)
            loop.call_soon(order.append, "other")
            if envelope.step_id == 99:
                done.set()

        receiver = LocalSockets(on_message)
        await receiver.listen()
        async with listening() as sender:
            await sender.connect(receiver.address)
            for step_id in range(100):
                sender.send(receiver.address, Envelope(step_id, [], ""))
            await done.wait()
        receiver.close()
        assert order.index("other") < 5

    asyncio.run(main())
