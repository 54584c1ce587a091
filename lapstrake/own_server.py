"""A service for one program: `lapstrake serve` in a child process, on loopback, with a key of its own.

The child keeps Ray's settings and threads out of the program, and ends with it, even if that is killed.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import yaml

from lapstrake.commands.remote import Remote
from router.json_types import Json
from shards.protocol.errors import SetupError

POLL_SECONDS = 0.5
STOP_SECONDS = 60
ERROR_PREFIX = "lapstrake: "


class OwnServer:
    def __init__(self, settings: Json) -> None:
        """Returns when it serves. `settings` are the `args` of a Serve config."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.key = secrets.token_urlsafe()
        folder = tempfile.TemporaryDirectory(prefix="lapstrake-")
        config = Path(folder.name, "serve_config.yaml")
        app = {"name": "lapstrake", "import_path": "lapstrake:build", "args": settings}
        config.write_text(yaml.safe_dump({"applications": [app]}))
        self._log = Path(folder.name, "log")
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, f"--config={config}", f"--port={port}", "--address=local"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"LAPSTRAKE_API_KEY": self.key, "LAPSTRAKE_ADMIN_KEY": self.key},
                start_new_session=True,  # Ctrl-C is for the program, which then stops it in order
            )
        self.close = weakref.finalize(self, _stop, self._child, folder)
        try:
            self._await_route()
        except BaseException:
            self.close()
            raise

    def _await_route(self) -> None:
        remote = Remote(self.url, direct=True)
        remote.key = self.key
        while self._child.poll() is None:
            time.sleep(POLL_SECONDS)
            with suppress(SetupError), ThreadPoolExecutor(1) as thread:  # this one may have an event loop
                if not thread.submit(remote.status).result()["missing_layers"]:
                    return
        lines = self._log.read_text(errors="replace").splitlines()
        causes = [line.removeprefix(ERROR_PREFIX) for line in lines if line.startswith(ERROR_PREFIX)]
        is_whole = causes and " above" not in causes[-1]
        raise SetupError(causes[-1] if is_whole else "\n".join(["The service did not start:", *lines[-40:]]))


def _stop(child: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str]) -> None:
    child.terminate()
    try:
        child.communicate(timeout=STOP_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    folder.cleanup()


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from lapstrake.cli import main

    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.exit(main(["serve", *sys.argv[1:]]))
