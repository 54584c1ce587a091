"""Helper processes: their limits, their failures and their end."""

import asyncio
import io
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from router.api.helpers.pool import ForkServer, Lane
from router.api.helpers.server import Job
from router.errors import RequestError
from tests import helper_jobs as jobs


@pytest.fixture(scope="module")
def server():
    server = ForkServer(jobs.Bare())
    yield server
    server.close()


def run(server, work, *args, seconds=60.0, mib=64, data=b""):
    job = Job(work, args, seconds, mib << 20)
    return asyncio.run(Lane(server, width=1).run(job, "The work", "field", io.BytesIO(data)))


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.mark.parametrize(
    ("work", "args", "limits", "cause"),
    [
        (jobs.spin, (), {"seconds": 0.1}, "0.1 s of CPU time"),
        (jobs.allocate, (100 << 20,), {}, "64 MiB of memory"),
        (jobs.echo, (), {"mib": 8, "data": bytes(30 << 20)}, "8 MiB of memory"),
        (jobs.answer_with, (100 << 20,), {"mib": 1024}, "memory"),
        (jobs.die, (signal.SIGSEGV,), {}, "stack"),
        (jobs.die, (signal.SIGKILL,), {}, "code -9"),
    ],
)
def test_an_overrun_or_a_crash_is_a_400_and_the_next_job_runs(server, work, args, limits, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        run(server, work, *args, **limits)
    assert (caught.value.status, caught.value.param) == (400, "field")
    assert run(server, jobs.echo, data=b"ab" * 10**6) == b"ab" * 10**6


def test_waiting_is_not_cpu_time(server):
    assert run(server, jobs.sleep, 0.5, seconds=0.25) == "awake"


def test_a_bug_is_a_500_that_quotes_nothing(server, caplog):
    with pytest.raises(RequestError, match="KeyError") as caught:
        run(server, jobs.fail, data=b"secret")
    assert caught.value.status == 500 and "helper_jobs.py" in caplog.text and "secret" not in caplog.text


def test_a_full_lane_holds_up_no_other(server):
    run(server, jobs.echo)

    async def scene():
        stuck = asyncio.create_task(Lane(server, width=1).run(Job(jobs.sleep, (600,), 60, 1 << 20), "Sleeping"))
        (helper,) = await asyncio.to_thread(until, psutil.Process(server.process.pid).children)
        assert await Lane(server, width=1).run(Job(jobs.echo, (), 60, 1 << 20), "Echoing") == b""
        assert not stuck.done()
        helper.kill()
        await asyncio.gather(stuck, return_exceptions=True)

    asyncio.run(scene())


def test_a_dead_fork_server_is_started_again(server):
    run(server, jobs.echo)
    server.process.kill()
    server.process.wait()
    assert run(server, jobs.echo, data=b"a") == b"a"


ROUTER = """
import asyncio
from router.api.helpers.pool import ForkServer, Lane
from router.api.helpers.server import Job
from tests import helper_jobs as jobs
asyncio.run(Lane(ForkServer(jobs.Bare()), 1).run(Job(jobs.sleep, (600,), 60, 1 << 20), "Sleeping"))
"""


def test_helpers_die_with_the_router():
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    with subprocess.Popen([sys.executable, "-c", ROUTER], cwd=Path(__file__).parent.parent) as router:
        try:
            until(lambda: len(psutil.Process(router.pid).children(recursive=True)) == 2)
            family = psutil.Process(router.pid).children(recursive=True)
        finally:
            router.kill()
    until(lambda: not any(map(alive, family)))
