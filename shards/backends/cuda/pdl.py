"""Programmatic dependent launch (PDL): from Hopper on, a kernel's launch overlaps the end of the kernel before it."""

from functools import cache

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@cache
def pdl_enabled() -> bool:
    """The `launch_pdl` option, for kernels that begin with `pdl_wait`."""
    return bool(cuda_capability_geq(9, 0))


@triton.jit
def pdl_wait() -> None:
    """Waits for the preceding kernels, then lets the next one launch. No memory may be touched before this call."""
    if cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()
