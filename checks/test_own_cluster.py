"""`lapstrake serve` on a user's own machine, watched from inside a network namespace with no way out."""

import sys

import pytest
import yaml

from checks.programs import ROOT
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

# Python runs this at the start of every process. Ray's raylet gives this agent 15 seconds.
SLOW_AGENT = """
import pathlib, sys, time

if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv):
    pathlib.Path(__file__).with_name("delayed").touch()
    time.sleep(20)
"""


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")
    (folder / "sitecustomize.py").write_text((ROOT / "tests/startup/sitecustomize.py").read_text() + SLOW_AGENT)
    return folder


@pytest.fixture(scope="module")
def served(checkpoint, hooks, tmp_path_factory):
    """A service and a spare, on a busy machine where Ray counts a GPU that torch cannot use."""
    model = {"model": str(checkpoint("granitemoe")), "backend": "transformers"}
    service = {"name": "lapstrake", "import_path": "lapstrake:build"}
    service["args"] = model | {"shards": [{"layers": "0-7", "num_gpus": 0.75}]}
    spare = {"name": "a-spare", "import_path": "lapstrake:build_shard", "route_prefix": None}
    spare["args"] = model | {"shards": [{"layers": "4-7"}]}
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(yaml.safe_dump({"applications": [spare, service]}))
    environment = {
        "PYTHONPATH": f"{ROOT}:{hooks}",
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}',
        "CUDA_VISIBLE_DEVICES": "99",
        "RAY_SERVE_SLOW_STARTUP_WARNING_S": "0",  # Serve then finds every start slow
        "RAY_SERVE_SLOW_STARTUP_WARNING_PERIOD_S": "0",
    }
    home = tmp_path_factory.mktemp("home")
    return home, run_sealed([sys.executable, "-c", SERVE, "--config", config], home, environment)


def test_the_watch_sees_a_request(tmp_path):
    code = "import urllib.request\ntry: urllib.request.urlopen('http://127.0.0.2/seen')\nexcept OSError: pass"
    assert run_sealed([sys.executable, "-c", code], tmp_path)["requests"] == ["GET http://127.0.0.2/seen HTTP/1.1"]


def test_it_asks_no_address_beyond_this_machine(served):
    _, seen = served
    assert "is ready at" in seen["output"]
    assert seen["requests"] == []
    assert seen["other_attempts"] == 0


def test_it_adds_nothing_to_the_home_folder_but_rays_own_token(served):
    home, _ = served
    assert [str(path.relative_to(home)) for path in home.rglob("*") if path.is_file()] == [".ray/auth_token"]


def test_it_waits_for_a_slow_start(served, hooks):
    output = served[1]["output"]
    assert (hooks / "delayed").exists()
    assert output.index("to be scheduled") < output.index("is ready at")


def test_a_spare_takes_what_the_service_leaves_of_the_gpu(served):
    output = served[1]["output"]
    assert "The shard layers-0-7 takes 0.75 of a GPU." in output
    assert "The shard layers-4-7 takes 0.25 of a GPU." in output


def test_shards_start_on_the_cpu_where_torch_cannot_use_their_gpu(served):
    output = served[1]["output"]
    assert "layers-0-7 will run on the CPU, since torch" in output  # from `check`
    for name in ("layers-0-7", "layers-4-7"):
        assert f"The shard {name} runs on the CPU, since torch" in output


@pytest.mark.exhaustive  # tests/test_placement.py has the causes, and checks/test_package.py a failed start
def test_a_placement_that_this_machine_can_never_meet_is_refused(checkpoint, tmp_path):
    args = {"model": str(checkpoint("granitemoe")), "shards": [{"layers": "0-7", "label_selector": {"rack": "b"}}]}
    (tmp_path / "serve.yaml").write_text(
        yaml.safe_dump({"applications": [{"import_path": "lapstrake:build", "args": args}]})
    )
    with pytest.raises(AssertionError, match=r"lapstrake: No node has the labels that layers-0-7 asks for \(rack=b\)"):
        run_sealed([sys.executable, "-m", "lapstrake.cli", "serve", "--no-check", "--config", "serve.yaml"], tmp_path)
