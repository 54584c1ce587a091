"""Internal: a loaded shard, which runs steps and samples. It needs no Ray."""
