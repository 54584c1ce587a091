"""Internal: the tuned CPU backend."""
