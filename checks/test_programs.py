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


@pytest.mark.parametrize("failing", [None, "tools", "test", "lint", "check-deploy"])
def test_ci_fails_with_any_of_its_parts(tmp_path, failing):
    """The real .ci/run, around stand-ins for .ci/tools and make."""
    (tmp_path / ".ci").mkdir()
    shutil.copy(ROOT / ".ci/run", tmp_path / ".ci")
    (tmp_path / ".ci/tools").write_text(f"exit {int(failing == 'tools')}")
    script = f'for goal; do echo "$goal required=$LAPSTRAKE_CHECKS_REQUIRED"; [ $goal != {failing} ] || exit 1; done'
    (tmp_path / "make").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "make").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    done = subprocess.run(["bash", tmp_path / ".ci/run"], env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == (failing is None)
    assert failing or "check-deploy required=1" in done.stdout
