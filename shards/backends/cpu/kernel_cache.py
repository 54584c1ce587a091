"""Where compiled kernels are kept. Shards on a machine share them, and take turns to compile."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from llvmlite import binding
from numba.core import caching, event

CPU_NAME = numba.config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = binding.get_host_cpu_features().flatten() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES


def _folder() -> str:
    """Named after the CPU and all the kernel sources, since Numba notices changes to a function's own file only."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    target = CPU_NAME, FEATURES, numba.__version__
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or os.path.join(home, "lapstrake")
    folder = os.path.join(root, f"kernels-{hashlib.sha256(sources + repr(target).encode()).hexdigest()[:12]}")
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return tempfile.mkdtemp(prefix="lapstrake-kernels-")
    return folder


FOLDER = _folder()


class Locator(caching.UserProvidedCacheLocator):
    """Numba would add the package's path, so that each install compiled the same kernels again."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return ""


@contextmanager
def own_cache() -> Iterator[None]:
    """For the functions that are decorated meanwhile."""
    config = numba.config
    theirs = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR = FOLDER
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator"
    try:
        yield
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = theirs


class _Turns(event.Listener):
    """Extends Numba's lock, under which it looks a kernel up, compiles it and saves it, to all processes.

    Two that saved different signatures of a function at once would give both the same file, and later run wrong code.
    """

    def __init__(self) -> None:
        self.lock = FileLock(os.path.join(FOLDER, "lock"))

    def on_start(self, _: Any) -> None:
        self.lock.acquire()

    def on_end(self, _: Any) -> None:
        self.lock.release()


event.register("numba:compiler_lock", _Turns())
