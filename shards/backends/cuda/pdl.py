"""From Hopper on, a kernel may be set up while the one before it still runs."""

from functools import cache

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@cache
def pdl_enabled() -> bool:
    """The `launch_pdl` option, for kernels that begin with `take_turn`."""
    return bool(cuda_capability_geq(9, 0))


@triton.jit
def pdl_wait() -> None:
    """Waits for the kernels before this one. No memory may be touched earlier."""
    if cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()
