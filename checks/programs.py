"""Finds and runs the outside programs."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def missing(reason):
    """Ends a check that lacks what it needs. By hand it skips. Under .ci/run it fails, or CI would stay green."""
    if os.environ.get("LAPSTRAKE_CHECKS_REQUIRED"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(*names):
    """The path of the first of these that is installed."""
    folders = [str(ROOT / ".tools/bin"), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
    for name in names:
        if path := shutil.which(name, path=os.pathsep.join(folders)):
            return path
    missing(f"{names[0]} is not installed: see docs/contributing.md")


def run(*command, timeout=240, **options):
    """Returns what it printed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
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
