"""The on-disk cache of compiled kernels. The shards on a machine share it, and compile under one file lock."""

import ast
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numba
from filelock import FileLock
from llvmlite import binding
from numba.core import caching, event

CPU_NAME = numba.config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = binding.get_host_cpu_features().flatten() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
PACKAGE = Path(__file__).parent


def _cache_folder() -> str:
    """Named after the CPU. Each source file has a folder of its own in it: see `Locator`."""
    target = CPU_NAME, FEATURES, numba.__version__
    digest = hashlib.sha256(repr(target).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or os.path.join(home, "lapstrake")
    folder = os.path.join(root, f"kernels-{digest[:12]}")
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return tempfile.mkdtemp(prefix="lapstrake-kernels-")
    return folder


FOLDER = _cache_folder()


@cache
def _with_imports(source: Path) -> frozenset[Path]:
    """The file, and the files of this package that it imports, directly or not. All do so with `from`."""
    found = {source}
    for statement in ast.parse(source.read_bytes()).body:
        if isinstance(statement, ast.ImportFrom) and str(statement.module).startswith(__package__):
            module = PACKAGE.joinpath(*str(statement.module).removeprefix(__package__).split("."))
            modules = [module / alias.name for alias in statement.names] if module.is_dir() else [module]
            found.update(*(_with_imports(each.with_suffix(".py")) for each in modules))
    return frozenset(found)


class Locator(caching.UserProvidedCacheLocator):
    """Names a file's folder after all that its kernels are compiled from, since Numba notices its own changes only.

    The package's path is left out, or each install would compile the same kernels again.
    """

    @classmethod
    @cache
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        source = Path(py_file)
        # `struct_ref` is compiled for the tuples of the modules that import it.
        sources = PACKAGE.rglob("*.py") if source.stem == "struct_refs" else _with_imports(source)
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
        return f"{source.stem}-{digest[:12]}"


@contextmanager
def own_cache() -> Iterator[None]:
    """Functions that Numba decorates in this context are cached in FOLDER. Other users of Numba keep their settings."""
    config = numba.config
    previous = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR = FOLDER
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator"
    try:
        yield
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = previous


class _CompilerFileLock(event.Listener):
    """Extends Numba's compiler lock, under which a kernel is looked up, compiled and saved, to all processes.

    Two processes that saved different signatures of a function at once would pick the same file name for both,
    and later run the wrong code.
    """

    def __init__(self) -> None:
        self.lock = FileLock(os.path.join(FOLDER, "lock"))

    def on_start(self, _: event.Event) -> None:
        self.lock.acquire()

    def on_end(self, _: event.Event) -> None:
        self.lock.release()


event.register("numba:compiler_lock", _CompilerFileLock())
