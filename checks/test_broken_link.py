"""Requests get around a broken link between two healthy shards, and take it again once it is mended."""

import os
import subprocess
import sys

import pytest

from checks.programs import ROOT, missing, program, run


@pytest.mark.exhaustive  # tests/test_engine.py cuts a link between toy workers
def test_a_link_is_cut_and_mended(checkpoint):
    # The process namespace ends all three nodes with the check, however it ends.
    unshare = [program("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, program("ip"), "link", "add", "type", "veth"], capture_output=True).returncode:
        missing("this machine allows no network namespace with a virtual cable")
    program("nsenter")
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or Ray would use only loopback
    scenario = [sys.executable, "-m", "checks.broken_link", checkpoint("mixtral")]
    run(*unshare, *scenario, cwd=ROOT, env=environment, timeout=550)
