"""Internal: what the router and the shards share. It loads neither torch nor Ray."""
