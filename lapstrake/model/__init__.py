"""Internal: what the router reads from a checkpoint."""
