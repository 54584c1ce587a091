"""Lapstrake's public face: the names below, `lapstrake.client`, and the command line.

All other modules, and the packages `router` and `shards`, are internal.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lapstrake.graph import build, build_shard
    from lapstrake.llm import LLM
    from lapstrake.routing_replay import replay
    from lapstrake.weight_sender import WeightSender

__all__ = ["LLM", "WeightSender", "build", "build_shard", "replay"]
_MODULES = {
    "LLM": "llm",
    "WeightSender": "weight_sender",
    "build": "graph",
    "build_shard": "graph",
    "replay": "routing_replay",
}


def __getattr__(name: str) -> object:
    """Imports each on first use, so that `lapstrake.client` loads neither Ray nor torch."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"lapstrake.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'lapstrake' has no attribute {name!r}")
