"""Makes each compiled kernel call its own copies of the kernels inside it. This uses Numba's private parts.

Numba links a callee into each caller and optimises it again there, which may reassociate its sums once more. The JIT
then binds all callers to whichever copy it met first. So a process that compiled the kernels would round differently
from one that loaded them from the kernel cache, and a request that moved between the two could change.
"""

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen


class SelfContainedLibrary(JITCodeLibrary):
    def _finalize_specific(self) -> None:
        """Generates the machine code. The copies are private only meanwhile, so that later callers link as usual."""
        copies = [function for function in self._final_module.functions if function.linkage == Linkage.linkonce_odr]
        for function in copies:
            function.linkage = Linkage.internal
        super()._finalize_specific()
        for function in copies:
            function.linkage = Linkage.linkonce_odr


def link_kernels_apart() -> None:
    JITCPUCodegen._library_class = SelfContainedLibrary
