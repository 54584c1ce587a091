"""Internal: the layer range, its caches and kernels, and the worker that serves it."""
