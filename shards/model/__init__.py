"""Internal: a layer range, with its weights, its caches and the description of its layers."""
