"""Lapstrake's public face: `build` and `build_shard` for Ray Serve, `lapstrake.client`, and the command line.

All other modules, and the packages `router` and `shards`, are internal.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lapstrake.graph import build, build_shard

__all__ = ["build", "build_shard"]


def __getattr__(name: str) -> object:
    """Imports the builders on first use, so that `lapstrake.client` loads neither Ray nor torch."""
    if name in __all__:
        from lapstrake import graph

        return getattr(graph, name)
    raise AttributeError(f"module 'lapstrake' has no attribute {name!r}")
