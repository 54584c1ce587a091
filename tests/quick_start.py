"""Lapstrake's Serve applications, with processes that import no torch and so start several times sooner."""

import sys
from unittest import mock

from lapstrake import graph
from lapstrake.ingress import Router
from lapstrake.settings import Settings
from tests.workers import Toy


class TorchlessRouter(Router):
    """The router needs transformers only for the tokenizer, and transformers imports torch only where it finds it."""

    async def __init__(self, settings, shards):
        sys.modules["torch"] = None
        await super().__init__(settings, shards)


def assemble(settings, worker_class, args=None):
    with mock.patch.object(graph, "Router", TorchlessRouter):
        return graph.assemble(settings, worker_class, args)


def build(args):
    """`lapstrake.build`, with toy workers."""
    return assemble(Settings.read(args), Toy, args)


def build_shard(args):
    """`lapstrake.build_shard`, with a toy worker."""
    with mock.patch.object(graph, "Worker", Toy):
        return graph.build_shard(args)
