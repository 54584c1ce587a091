"""Lapstrake's Serve applications with toy workers, which import no torch and so start several times sooner."""

from unittest import mock

from lapstrake import graph, router_replica
from lapstrake.settings import Settings
from shards.actor import deployment
from tests.workers import Toy

DRAIN_SECONDS = 4  # an endless stream uses all of it up


class HastyRouter(router_replica.RouterReplica):
    async def __del__(self):
        with mock.patch.object(router_replica, "DRAIN_SECONDS", DRAIN_SECONDS):
            await super().__del__()


class HastyShard(deployment.ShardReplica):
    async def __del__(self):
        with mock.patch.object(deployment, "DRAIN_SECONDS", DRAIN_SECONDS):
            await super().__del__()


def build(args):
    with mock.patch.multiple(graph, RouterReplica=HastyRouter, ShardReplica=HastyShard):
        return graph.assemble(Settings.read(args), Toy, args)


def build_shard(args):
    with mock.patch.object(graph, "Worker", Toy):
        return graph.build_shard(args)
