"""The front end's side of the helpers: it starts the fork server, sends it jobs, and says why one failed."""

import asyncio
import logging
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from router.api.helpers.server import OUT_OF_MEMORY, Bug, Context, Job, Result
from router.errors import RequestError

log = logging.getLogger("lapstrake")
COMMAND = [sys.executable, "-P", "-c", "from router.api.helpers.server import main; main()"]
# A process that forks must have no threads.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",  # a crash is expected, and its trace would fill the log
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


class ForkServer:
    """Starts with the first job, and again after its death. Threads may share it."""

    def __init__(self, context: Context, preload: Sequence[str] = ()) -> None:
        """Each job gets a copy of `context`. The fork server first calls its `warm_up()`, and imports `preload`."""
        self._preload = preload
        self._context = pickle.dumps(context)  # at start-up, since pickling holds the GIL for long
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self.process: subprocess.Popen[bytes] | None = None

    def submit(self, channel: socket.socket, status: socket.socket) -> None:
        """A new helper gets `channel`. Its exit code is written to `status`."""
        with self._lock:
            if self._control is None or self.process is None or self.process.poll() is not None:
                self._control = self._start()
            socket.send_fds(self._control, [b"j"], [channel.fileno(), status.fileno()])

    def _start(self) -> socket.socket:
        self.close()
        control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno()), *self._preload],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        assert self.process.stdin
        with self.process.stdin as stdin:
            stdin.write(self._context)
        if not control.recv(16):
            control.close()
            raise ConnectionError("The fork server ended as it started")
        return control

    def close(self) -> None:
        if self._control:
            self._control.close()
            self._control = None
        if self.process:
            self.process.wait()


class Lane:
    """A queue of jobs of one kind, of which `width` run at once. It never waits for another lane."""

    def __init__(self, server: ForkServer, width: int) -> None:
        self._server = server
        self._threads = ThreadPoolExecutor(width, "helper")

    async def run(
        self, job: Job[Result], activity: str, param: str | None = None, data: IO[bytes] | None = None
    ) -> Result:
        """The job's result. `activity` begins a failure's message. Cancelling does not stop a job that has begun."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, job, activity, param, data)

    def _run(self, job: Job[Result], activity: str, param: str | None, data: IO[bytes] | None) -> Result:
        try:
            exit_code, reply = self._exchange(job, data)
        except OSError as error:
            log.error("No helper process could run: %s", error)
            raise RequestError("The server's helper process is not running: try again shortly.", status=503) from None
        if exit_code:
            raise RequestError(f"{activity} {_cause(exit_code, job)}.", param)
        outcome = pickle.loads(reply)
        if isinstance(outcome, Bug):
            log.error("Unexpected %s in a helper process\n%s", outcome.name, outcome.trace)
            raise RequestError(f"The server failed with {outcome.name}: see its log.", status=500)
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _exchange(self, job: Job, data: IO[bytes] | None) -> tuple[int, bytes]:
        channel, their_channel = socket.socketpair()
        status, their_status = socket.socketpair()
        with channel, status:
            with their_channel, their_status:
                self._server.submit(their_channel, their_status)
            reply = b""
            try:
                with suppress(ConnectionError), channel.makefile("rwb") as stream:  # the exit code says why
                    pickle.dump(job, stream)
                    if data:
                        shutil.copyfileobj(data, stream, 1 << 20)
                    stream.flush()
                    channel.shutdown(socket.SHUT_WR)
                    reply = stream.read()
            finally:
                channel.close()
                exit_code = status.recv(16)
        if not exit_code:
            raise ConnectionError("The fork server died")
        return int(exit_code), reply


def _cause(exit_code: int, job: Job) -> str:
    if exit_code == -signal.SIGPROF:
        return f"takes more than {job.cpu_seconds:.3g} s of CPU time"
    if exit_code in (OUT_OF_MEMORY, -signal.SIGABRT):  # Rust aborts when it cannot allocate
        return f"takes more than {job.memory_bytes >> 20} MiB of memory"
    if exit_code == -signal.SIGSEGV:
        return "overflows the stack: it is nested too deeply"
    return f"ended its helper process with the code {exit_code}"
