"""Internal: the CUDA backend. Dense products go to torch, everything else to Triton kernels."""
