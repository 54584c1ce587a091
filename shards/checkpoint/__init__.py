"""Internal: reading checkpoints. Nothing here writes to one."""
