"""Finds and runs the outside programs."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def program(name):
    path = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    return path or pytest.skip(f"{name} is not installed: run .ci/tools")


def run(*command, **options):
    """Returns what it printed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def running(log, *command):
    """Yields a function that is true while the server lives, and otherwise fails with its log."""
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=log.parent)

    def alive():
        assert process.poll() is None, log.read_text()[-3000:]
        return True

    try:
        yield alive
    finally:
        process.kill()
        process.wait()
