"""Passes a tuple of arrays to a kernel as one Numba StructRef.

Numba types and unboxes each field of a plain tuple on every call from Python. A StructRef crosses as one pointer.
"""

from numba import types
from numba.experimental import structref

from shards.backends.cpu.jit import kernel


@structref.register
class StructRefType(types.StructRef):
    pass


class StructRef(structref.StructRefProxy):
    """Kernels read the field `value`. The StructRef keeps the arrays in that field alive."""


structref.define_proxy(StructRef, StructRefType, ["value"])


@kernel()
def struct_ref(value: object) -> StructRef:
    return StructRef(value)
