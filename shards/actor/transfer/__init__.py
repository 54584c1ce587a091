"""Weights that a trainer broadcasts: one process receives them, and each node stages its shards' share as files."""
