"""Internal: a shard's Serve replica and its worker. This is the shards' only Ray code."""
