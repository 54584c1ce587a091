"""`lapstrake serve` on one machine and `lapstrake join` on another. It must run in namespaces of its own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from checks.machines import HEAD, add_machine, become_head
from tests import oracle
from tests.serving import Server, until

PROMPT = oracle.prompt(20, 0)


class Command:
    """A `lapstrake` command, with a home folder for each machine."""

    def __init__(self, home, inside, *arguments):
        home.mkdir(exist_ok=True)
        self.log = home / "output"
        command = [*inside, sys.executable, "-m", "lapstrake.cli", *map(str, arguments)]
        environment = os.environ | {"HOME": str(home), "RAY_TMPDIR": str(home)}
        with self.log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, cwd=home, env=environment)

    def says(self, words):
        """Waits for them, and returns all that it has said."""
        until(lambda: self.process.poll() is not None or words in self.log.read_text())
        assert words in self.log.read_text(), self.log.read_text()
        return self.log.read_text()


def rays_processes():
    """Of all machines, since they share the check's process namespace."""
    living = (each.info for each in psutil.process_iter(["name", "status"]) if each.info["status"] != "zombie")
    return [each["name"] for each in living if each["name"].startswith(("ray", "gcs"))]


def main(folder, scratch):
    become_head()
    _, inside = add_machine("second", 1)
    first, second = scratch / "first", scratch / "second"
    ranges = ["--layers", "0-4", "--layers", "3-7"]
    flags = ["--backend", "transformers", "--served-model-name", "tiny", "--dtype", "float32", "--no-check"]
    serve = Command(first, [], "serve", folder, *ranges, *flags, "--accept-joins", HEAD)
    serve.says(f"lapstrake join {HEAD}:6379")
    server = Server("http://127.0.0.1:8000")
    before = {name: shard["pid"] for name, shard in server.shards().items()}

    (second / ".ray").mkdir(parents=True)
    (second / ".ray/auth_token").write_text("0" * 64)
    said = Command(second, inside, "join", HEAD).says("wants its token")
    print(said)
    assert "Traceback" not in said

    shutil.copy(first / ".ray/auth_token", second / ".ray/auth_token")
    join = Command(second, inside, "join", HEAD)
    said = join.says("Every layer has a second copy.")
    print(said)
    assert "second-cpu0 takes layers 0-7, of which 0-2, 5-7 had one copy." in said
    assert before.items() < {name: shard["pid"] for name, shard in server.shards().items()}.items()

    # With the first machine's own shards stopped, only the new one can answer.
    for pid in before.values():
        os.kill(pid, signal.SIGKILL)
    body = {"model": "tiny", "prompt": PROMPT, "temperature": 0, "max_tokens": 4, "return_token_ids": True}
    (choice,) = server.call("/v1/completions", body | {"ignore_eos": True})["choices"]
    assert choice["token_ids"] == oracle.greedy(folder, PROMPT, 4).tokens
    assert server.metric("shard_step_seconds_count", shard="second-cpu0") > 0

    server.wait_for(3)
    assert len({shard["node_id"] for name, shard in server.shards().items() if name in before}) == 1
    join.process.send_signal(signal.SIGINT)
    join.says("This machine has left.")
    assert join.process.wait(120) == 0
    until(lambda: server.shards().keys() == before.keys())

    again = Command(second, inside, "join", HEAD, "--layers", "5-7")
    again.says("second-cpu0 takes layers 5-7")
    again.says("has joined")
    serve.process.terminate()
    again.says("This machine has lost the cluster")
    assert again.process.wait(120) == 1
    assert serve.process.wait(120) == 0
    until(lambda: not rays_processes(), 120)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:  # a short path, since Ray's sockets lie in it
        main(sys.argv[1], Path(scratch))
