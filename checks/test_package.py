"""The package as a user installs it: outside the checkout, and run from a folder with a router.py of their own."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from checks.programs import ROOT, missing, program
from tests.cases import sample
from tests.ports import free_port
from tests.serving import Server, until

PACKAGES = ("lapstrake", "router", "shards")
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RAY_ADDRESS", "LAPSTRAKE_API_KEY")
}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """An environment for each way to install, both from the working tree."""
    git = program("git")
    if not (ROOT / ".git").exists():
        missing("this is no git checkout")
    folder = tmp_path_factory.mktemp("package")
    source = folder / "source"
    for name in run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for command in ("init", "add .", "-c user.name=check -c user.email=check@localhost commit --no-gpg-sign -m copy"):
        run(git, *command.split(), cwd=source)
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "wheel", *offline, source, cwd=folder)
    for way, target in (("wheel", next(folder.glob("*.whl"))), ("git", f"git+{source.as_uri()}")):
        venv.create(folder / way, symlinks=True)
        # This lends the dependencies. The .pth files among them are not run, so the editable checkout stays out.
        (site_packages(folder / way) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        run(folder / way / "bin/python", "-m", "pip", "install", *offline, "--ignore-installed", target, cwd=folder)
    shutil.rmtree(source)
    return {way: folder / way for way in ("wheel", "git")}


@pytest.fixture
def home(tmp_path, checkpoint):
    for name in PACKAGES[1:]:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')\n")
    shutil.copytree(checkpoint("granitemoe"), tmp_path / "tiny")
    return tmp_path


def write_config(home, port, *shards):
    args = {"model": "tiny", "backend": "transformers", "shards": list(shards)}
    app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": args}
    (home / "own.yaml").write_text(yaml.safe_dump({"http_options": {"port": port}, "applications": [app]}))


def session(leader):
    """Its live processes, orphans included."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextmanager
def serving(install, home, *arguments):
    with (home / "out").open("w") as out, (home / "err").open("w") as err:
        process = subprocess.Popen(
            [install / "bin/lapstrake", "serve", *arguments],
            cwd=home, env=ENVIRONMENT, stdout=out, stderr=err, start_new_session=True,
        )  # fmt: skip
    try:
        yield process
    finally:
        for left in session(process):
            with suppress(psutil.Error):
                left.kill()
        process.wait()
        print((home / "out").read_text(), (home / "err").read_text())


def test_both_ways_install_every_file_and_only_those_can_be_imported(installs):
    def contents(root):
        paths = (path for name in PACKAGES for path in (root / name).rglob("*") if path.is_file())
        return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}

    for install in installs.values():
        assert contents(site_packages(install)) == contents(ROOT)
        code = f"import sys; print(*(__import__(name).__file__ for name in {PACKAGES}), *sys.path, *sys.meta_path)"
        told = run(install / "bin/python", "-c", code, cwd=install).split()
        assert all(Path(file).is_relative_to(install) for file in told[:3])
        assert not [word for word in told if "editable" in word or word == str(ROOT)]


@pytest.mark.parametrize("way", sample(["wheel", "git"], ["wheel"]))
def test_it_serves_and_leaves_nothing_behind(installs, home, way):
    port = free_port()
    write_config(home, port, {"layers": "0-7"})
    arguments = f"tiny --layers 0-7 --port {port}" if way == "wheel" else "--config own.yaml"
    with serving(installs[way], home, *arguments.split()) as process:
        ready = f"ready at http://127.0.0.1:{port}"
        until(lambda: process.poll() is not None or ready in (home / "out").read_text(), 500)
        assert process.poll() is None
        server = Server(f"http://127.0.0.1:{port}")
        answer = server.call("/v1/completions", {"model": "tiny", "prompt": "a", "max_tokens": 4, "ignore_eos": True})
        assert answer["usage"]["completion_tokens"] == 4
        assert "<canvas" in server.call("/")
        workers = [psutil.Process(shard["pid"]) for shard in server.shards().values()]
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(workers) == 1 and set(workers) <= set(family) <= set(session(process))
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0
        until(lambda: not session(process))


def test_a_failed_deployment_ends_with_one_sentence(installs, home):
    write_config(home, free_port(), {"layers": "0-7", "cpu_affinity": [9999]})
    with serving(installs["wheel"], home, "--no-check", "--config", "own.yaml") as process:
        assert process.wait(500) == 1
        until(lambda: not session(process))
    progress = re.compile("runs on the CPU|takes .* of a GPU|to be scheduled")
    said = [line for line in (home / "err").read_text().splitlines() if not progress.search(line)]
    assert said == ["lapstrake: The shard layers-0-7 cannot be pinned to cores [9999]: change `cpu_affinity`."]
