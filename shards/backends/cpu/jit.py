"""How Numba compiles the kernels: for the host's vector width, into the shared kernel cache."""

import platform
from collections.abc import Callable

import numba
from llvmlite import binding
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

from shards.backends.cpu.kernel_cache import CPU_NAME, FEATURES, own_cache
from shards.backends.cpu.linking import link_kernels_apart

link_kernels_apart()

SUM_OF_BYTES = """
define i32 @sum(<16 x i8> %bytes) {
  %words = sext <16 x i8> %bytes to <16 x i32>
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %words)
  ret i32 %sum
}
"""


def _compiles_to_sdot() -> bool:
    """LLVM does not list `dotprod` among a host's features, but infers it from the CPU's name. So ask its compiler."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(CPU_NAME, FEATURES)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(SUM_OF_BYTES))


IS_ARM = platform.machine() in ("aarch64", "arm64")
IS_AMD = CPU_NAME.startswith("znver")
IS_ZEN5_OR_LATER = IS_AMD and int(CPU_NAME.removeprefix("znver")) >= 5
LANES = 16 if "+avx512f" in FEATURES else 8  # of float32. LLVM splits a vector that is wider than the host's.
# Whether to use VDPBF16PS. AMD runs it at twice the float32 rate, but Intel at half of that rate.
USE_BFLOAT16_DOT = IS_AMD and "+avx512bf16" in FEATURES and "+avx512vbmi" in FEATURES  # VBMI decodes FP8 for it
USE_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES.split(",")  # VPDPWSSD
USE_SDOT = _compiles_to_sdot() if IS_ARM else "+dotprod" in FEATURES  # tests name the feature to run its layout on x86
MIN_PARALLEL_SIZE = 1 << 15  # elements; below this, waking threads costs more than it saves
# Only explicit `prange` loops run in parallel: Numba's automatic parallelisation is off.
PRANGE_ONLY = {
    "prange": True,
    "comprehension": False,
    "reduction": False,
    "inplace_binop": False,
    "setitem": False,
    "numpy": False,
    "stencil": False,
    "fusion": False,
}


def kernel(parallel: bool = False, inline: bool = False, borrows: bool = False) -> Callable[[Callable], Dispatcher]:
    """`numba.njit`, cached. Sums may be reassociated to vectorise them, but NaN and infinity keep their meaning.

    A kernel that `borrows` its arrays can neither allocate nor return one. In exchange it counts no references, which
    are atomic operations on cache lines that all threads share.
    """

    def compile_lazily(function: Callable) -> Dispatcher:
        with own_cache():
            return numba.njit(
                function,
                cache=True,
                nogil=True,
                error_model="numpy",
                fastmath={"reassoc", "contract", "nsz"},
                parallel=dict(PRANGE_ONLY) if parallel else False,  # Numba empties the dict that it is given
                forceinline=inline,
                no_cfunc_wrapper=True,
                _nrt=not borrows,
            )

    return compile_lazily


def use_threads(wanted: int) -> int:
    """For the calling thread's parallel kernels. Returns how many they get.

    Call it before any kernel. It starts Numba's threads, without which a cached caller of a parallel kernel may crash.
    """
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads


def c_function(function: Callable, variant: str, signature: Signature) -> CFunc:
    """Compiles `function` now, so that kernels can call it by its address. `variant` names its cache files."""
    function.__qualname__ = f"{function.__name__}_{variant}"
    with own_cache():
        return numba.cfunc(signature, cache=True)(function)


@kernel(inline=True)
def cdiv(a: int, b: int) -> int:
    """Ceiling division, for use inside kernels."""
    return -(-a // b)
