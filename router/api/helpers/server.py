"""The fork server. It loads the model's tokenizer once, and forks a helper with limits of its own for each job.

So a helper starts in milliseconds, its memory goes back when it ends, and its death costs no reload.
"""

import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing import connection, get_context
from multiprocessing.process import BaseProcess
from typing import Generic, NamedTuple, Protocol, TypeVar

import psutil

from router.errors import RequestError

Result = TypeVar("Result")

MAX_RESULT_BYTES = 96 << 20
STUCK_SECONDS = 900  # wall-clock time, for a helper that is blocked and uses no CPU time
OUT_OF_MEMORY = 77  # an exit code


class Context(Protocol):
    """What the fork server loads once, and every job gets as its first argument."""

    def warm_up(self) -> None: ...


class Job(NamedTuple, Generic[Result]):
    """Calls `work(context, *args, data)`, where `data` is the bytes that follow the job on its socket."""

    work: Callable[..., Result]
    args: tuple[object, ...]
    cpu_seconds: float
    memory_bytes: int  # on top of what the fork server holds


class Bug(NamedTuple):
    """An exception that is not the sender's fault. Its message stays behind, since it could quote a prompt."""

    name: str
    trace: str


def main() -> None:
    """The arguments are the control socket's descriptor and the modules to import. The context comes on stdin."""
    control = socket.socket(fileno=int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # transformers then takes torch for absent, and does not import it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    gc.disable()  # a helper frees everything by ending
    context = pickle.load(sys.stdin.buffer)
    context.warm_up()
    for module in sys.argv[2:]:
        importlib.import_module(module)
    try:
        control.sendall(b"ready")
        _serve(control, context)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # the fork server leads the helpers' process group


def _serve(control: socket.socket, context: Context) -> None:
    """Forks a helper for each job, until the other end of `control` closes, as it does however the front end dies."""
    running: dict[int, tuple[BaseProcess, socket.socket]] = {}  # by sentinel
    while True:
        for ready in connection.wait([control, *running]):
            if isinstance(ready, int):
                _report_exit(*running.pop(ready))
                continue
            message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not message:
                return
            channel, status = (socket.socket(fileno=each) for each in descriptors)
            with channel:
                helper = get_context("fork").Process(target=_run_helper, args=(context, channel, control))
                helper.start()
            running[helper.sentinel] = helper, status


def _report_exit(helper: BaseProcess, status: socket.socket) -> None:
    helper.join()
    with status:
        status.sendall(b"%d" % (helper.exitcode or 0))
    helper.close()


def _run_helper(context: Context, channel: socket.socket, control: socket.socket) -> None:
    """One helper's whole life."""
    control.close()
    with channel.makefile("rb") as stream:
        job: Job = pickle.load(stream)
        _apply_limits(job)
        try:
            result = pickle.dumps(_outcome(context, job, stream.read()), pickle.HIGHEST_PROTOCOL)
        except MemoryError:
            os._exit(OUT_OF_MEMORY)
    if len(result) > MAX_RESULT_BYTES:
        os._exit(OUT_OF_MEMORY)
    channel.sendall(result)


def _apply_limits(job: Job) -> None:
    """Both signals end the process at once, also inside native code. The time is CPU time: load does not count."""
    ceiling = psutil.Process().memory_info().data + job.memory_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, job.cpu_seconds)
    signal.alarm(STUCK_SECONDS)


def _outcome(context: Context, job: Job, data: bytes) -> object:
    try:
        return job.work(context, *job.args, data)
    except RequestError as error:
        return error
    except MemoryError:
        raise
    except Exception as error:
        return Bug(type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
