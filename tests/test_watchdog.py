"""A router that is stuck ends, and one that is only busy does not."""

import subprocess
import sys
from pathlib import Path

ROUTER = """
import asyncio, time
from router.frontend.watchdog import watch

async def main():
    watch(asyncio.get_running_loop(), stuck_seconds=1)
    for _ in range(150):  # a backlog that outlasts the limit
        time.sleep(0.01)
        await asyncio.sleep(0)
    print("served", flush=True)
    time.sleep(60)

asyncio.run(main())
"""


def test_a_busy_loop_lives_and_a_stuck_one_ends_with_its_stack():
    router = subprocess.run(
        [sys.executable, "-c", ROUTER], cwd=Path(__file__).parent.parent, capture_output=True, text=True
    )
    assert (router.stdout, router.returncode) == ("served\n", 1)
    assert "stuck for 1 s" in router.stderr and "in main" in router.stderr
