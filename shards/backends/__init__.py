"""Internal: what computes the layers: transformers' own code, or the tuned CPU or CUDA kernels."""
