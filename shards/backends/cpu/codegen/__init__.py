"""Internal: the kernels' inner loops, written as LLVM IR."""
