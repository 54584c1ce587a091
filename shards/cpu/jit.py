"""How kernels are compiled: for the host's vector width, and once."""

import os
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding

from shards.cpu.kernel_cache import own_cache

FEATURES = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = binding.get_host_cpu_features().flatten()
# float32 lanes in a vector. LLVM splits a vector that is wider than the host's, so either value is right anywhere.
LANES = int(os.environ.get("LAPSTRAKE_VECTOR_LANES") or (16 if "+avx512f" in FEATURES else 8))
BFLOAT_PAIRS = LANES == 16 and "+avx512bf16" in FEATURES  # the one instruction that is asked for by name
PARALLEL_FROM = 1 << 15  # elements; below this, waking threads costs more than it saves


def kernel(parallel: bool = False, inline: bool = False) -> Callable[[Callable], Any]:
    """Sums may be reordered to vectorise them, but NaN and infinity keep their meaning."""

    def compile_lazily(function: Callable) -> Any:
        with own_cache():
            return numba.njit(
                function, cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"},
                parallel=parallel and {"prange": True} | dict.fromkeys(_AUTOMATIC, False), forceinline=inline,
                no_cfunc_wrapper=True,
            )  # fmt: skip

    return compile_lazily


def native(function: Any, variant: str, signature: Any) -> Any:
    """Compiles it now, with an address. The variant names its cache files."""
    function.__qualname__ = f"{function.__name__}_{variant}"
    with own_cache():
        return numba.cfunc(signature, cache=True)(function)


_AUTOMATIC = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")
