"""How kernels are compiled: for the host's vector width, and once, into a cache that outlives the process."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

FEATURES = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = binding.get_host_cpu_features().flatten()
# float32 lanes in a vector. LLVM splits a vector that is wider than the host's, so either value is right anywhere.
LANES = int(os.environ.get("LAPSTRAKE_VECTOR_LANES") or (16 if "+avx512f" in FEATURES else 8))
BFLOAT_PAIRS = LANES == 16 and "+avx512bf16" in FEATURES  # the one instruction that is asked for by name
PARALLEL_FROM = 1 << 15  # elements; below this, waking threads costs more than it saves


def _cache_folder() -> str:
    """Named after all the kernel sources, since Numba notices changes to a function's own file only."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or os.path.join(home, "lapstrake")
    folder = os.path.join(root, f"kernels-{hashlib.sha256(sources).hexdigest()[:12]}-{LANES}")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return tempfile.mkdtemp(prefix="lapstrake-kernels-")
    return folder


CACHE_FOLDER = _cache_folder()


@contextmanager
def _own_cache() -> Iterator[None]:
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    try:
        yield
    finally:
        numba.config.CACHE_DIR = theirs


def kernel(parallel: bool = False, inline: bool = False) -> Callable[[Callable], Any]:
    """Sums may be reordered to vectorise them, but NaN and infinity keep their meaning."""

    def compile_lazily(function: Callable) -> Any:
        with _own_cache():
            return numba.njit(
                function, cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"},
                parallel=parallel and {"prange": True} | dict.fromkeys(_AUTOMATIC, False), forceinline=inline,
                no_cfunc_wrapper=True,
            )  # fmt: skip

    return compile_lazily


def native(function: Any, variant: str, signature: Any) -> Any:
    """Compiles it now, with an address. Each variant has cache files of its own, so that processes do not race."""
    function.__qualname__ = f"{function.__name__}_{variant}"
    with _own_cache():
        return numba.cfunc(signature, cache=True)(function)


_AUTOMATIC = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")
