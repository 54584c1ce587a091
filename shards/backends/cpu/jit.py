"""How kernels are compiled: for the host's vector width, and once."""

from collections.abc import Callable
from typing import Any

import numba

from shards.backends.cpu.kernel_cache import CPU_NAME, FEATURES, own_cache

LANES = 16 if "+avx512f" in FEATURES else 8  # of float32. LLVM splits a vector that is wider than the host's.
# The one instruction that is asked for by name. AMD's runs at twice the float32 rate, but Intel's at half of it.
BFLOAT_PAIRS = "+avx512bf16" in FEATURES and CPU_NAME.startswith("znver")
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
