"""Lapstrake's Serve applications with toy workers, which import no torch and so start several times sooner."""

from unittest import mock

from lapstrake import graph
from lapstrake.settings import Settings
from tests.workers import Toy


def build(args):
    return graph.assemble(Settings.read(args), Toy, args)


def build_shard(args):
    with mock.patch.object(graph, "Worker", Toy):
        return graph.build_shard(args)
