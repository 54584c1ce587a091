"""Internal: the prefix store, which keeps cache blocks in a folder or a Redis server. It loads no torch."""
