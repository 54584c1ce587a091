"""A missing program skips a check by hand, and fails CI."""

import os
import shutil
import subprocess

import pytest

from checks.programs import ROOT, program


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_what_a_missing_program_does_to_a_check(monkeypatch, required, outcome):
    monkeypatch.setenv("LAPSTRAKE_CHECKS_REQUIRED", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no-such-program") as raised:
        program("no-such-program")
    assert raised.type is outcome


@pytest.mark.parametrize(("tools", "make", "passes"), [(0, 0, True), (1, 0, False), (0, 1, False)])
def test_ci_fails_with_its_tools_or_its_checks(tmp_path, tools, make, passes):
    """The real .ci/run, around stand-ins for .ci/tools and make that end with the given statuses."""
    (tmp_path / ".ci").mkdir()
    shutil.copy(ROOT / ".ci/run", tmp_path / ".ci")
    (tmp_path / ".ci/tools").write_text(f"exit {tools}")
    script = f'case "$*" in *check-deploy*) echo "required=$LAPSTRAKE_CHECKS_REQUIRED"; exit {make};; esac'
    (tmp_path / "make").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "make").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    done = subprocess.run(["bash", tmp_path / ".ci/run"], env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == passes
    assert ("required=1" in done.stdout) == (tools == 0)
