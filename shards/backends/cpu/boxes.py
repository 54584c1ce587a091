"""Python hands a kernel a box at once, where it would inspect and convert each field of a tuple in every call."""

from typing import Any

from numba import types
from numba.experimental import structref

from shards.backends.cpu.jit import kernel


@structref.register
class BoxType(types.StructRef):
    pass


class Box(structref.StructRefProxy):
    """Kernels read its `value`. It keeps the arrays in there alive."""


structref.define_proxy(Box, BoxType, ["value"])


@kernel()
def box(value: Any) -> Box:
    return Box(value)
