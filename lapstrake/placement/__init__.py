"""Internal: whether Ray can place the shards, and each one's share of a GPU."""
