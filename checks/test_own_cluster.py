"""`lapstrake serve` on a user's own machine, watched from inside a network namespace with no way out."""

import sys

import pytest

from checks.sealed import run_sealed

# Serves until it is ready, on a machine where Ray finds TPUs.
SERVE = """
import subprocess, sys

launcher = '''
from lapstrake import cli, own_cluster
own_cluster.prepare()
from ray._private.accelerators import TPUAcceleratorManager
TPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: 4)
raise SystemExit(cli.main())
'''
command = [sys.executable, "-c", launcher, "serve", *sys.argv[1:]]
with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
    for line in process.stdout:
        print(line, end="")
        if "is ready at" in line:
            process.terminate()
sys.exit(process.returncode)
"""


@pytest.fixture(scope="module")
def served(checkpoint, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    args = f"{{model: {checkpoint('granitemoe')}, backend: transformers}}"
    config.write_text(f"applications: [{{import_path: 'lapstrake:build', args: {args}}}]")
    return home, run_sealed([sys.executable, "-c", SERVE, "--config", config], home)


def test_it_asks_no_address_beyond_this_machine(served):
    _, seen = served
    assert "is ready at" in seen["output"]
    assert seen["requests"] == []
    assert seen["other_attempts"] == 0


def test_it_adds_nothing_to_the_home_folder_but_rays_own_token(served):
    home, _ = served
    assert [str(path.relative_to(home)) for path in home.rglob("*") if path.is_file()] == [".ray/auth_token"]
