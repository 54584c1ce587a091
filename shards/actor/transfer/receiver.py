"""The process in which a worker takes part in a trainer's groups, and the worker's handle on it.

It is a process of its own since a collective cannot be interrupted, and Gloo and NCCL abort on some of a peer's faults.
"""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import msgspec

from shards.protocol.errors import SetupError
from shards.protocol.trainers import Bucket, Group

REMEMBERED_CALLS = 64


class Join(msgspec.Struct, tag=True):
    group: Group


class Leave(msgspec.Struct, tag=True):
    name: str


class Receive(msgspec.Struct, tag=True):
    bucket: Bucket
    folder: str


Command = Join | Leave | Receive  # each is a line of JSON. So is its reply: an error's text, or null


class Receiver:
    """For any thread. Commands run one at a time, and a failure ends the process with all its groups."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._groups: set[str] = set()
        self._running: Command | None = None
        self._turn = threading.Lock()
        self._calls: dict[str, Future[None]] = {}

    def join(self, call_id: str, group: Group) -> None:
        def work() -> None:
            self._interrupt(group.name)
            with self._turn:
                self._run(Join(group), f"The group {group.name!r} at {group.address}:{group.port} was not joined")
                self._groups.add(group.name)

        self._once(call_id, work)

    def leave(self, name: str) -> None:
        self._interrupt(name)
        with self._turn:
            if self._groups == {name}:
                self._stop()
            elif name in self._groups:
                self._groups.remove(name)
                self._run(Leave(name), f"The group {name!r} was not left in order")

    def receive(self, call_id: str, bucket: Bucket, folder: Path) -> None:
        def work() -> None:
            with self._turn:
                if bucket.group not in self._groups:
                    raise SetupError(f"The service is in no group named {bucket.group!r}: make the group first.")
                self._run(Receive(bucket, str(folder)), "The broadcast failed")

        self._once(call_id, work)

    def _once(self, call_id: str, work: Callable[[], None]) -> None:
        """A call is sent again when the router dies in it, but the trainer broadcasts only once."""
        future: Future[None] = Future()
        first = self._calls.setdefault(call_id, future)
        if first is future:
            for old in list(self._calls)[:-REMEMBERED_CALLS]:
                self._calls.pop(old, None)
            try:
                work()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
        first.result()

    def _interrupt(self, name: str) -> None:
        """A new trainer need not wait for the timeout of one that hangs. A trainer's several groups join in turn."""
        running = self._running
        process = self._process
        is_stale = isinstance(running, Receive) or (isinstance(running, Join) and running.group.name == name)
        if is_stale and process:
            process.kill()

    def _run(self, command: Command, failure: str) -> None:
        if self._process and self._process.poll() is not None:
            self._stop()
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        self._running = command
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(command) + b"\n")
            process.stdin.flush()
        reply = process.stdout.readline()
        self._running = None
        error = msgspec.json.decode(reply) if reply else "the receiving process has ended"
        if error:
            self._stop()
            raise SetupError(f"{failure} ({error}). The service has left all groups: make them again.")

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(BrokenPipeError):
                self._process.communicate()
        self._process = None
        self._groups.clear()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )


def _read_commands(commands: "queue.SimpleQueue[bytes]") -> None:
    for line in sys.stdin.buffer:
        commands.put(line)
    os._exit(0)  # the worker is gone


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Gloo and NCCL print
    commands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(commands,), daemon=True).start()
    from shards.actor.transfer.receiving import Groups  # torch, which the worker's import of this module must not load

    groups = Groups()
    while True:
        cause = None
        try:
            match msgspec.json.decode(commands.get(), type=Command):
                case Join(group):
                    groups.join(group)
                case Leave(name):
                    groups.leave(name)
                case Receive(bucket, folder):
                    groups.receive(bucket, Path(folder))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
        replies.write(msgspec.json.encode(cause) + b"\n")


if __name__ == "__main__":
    main()
