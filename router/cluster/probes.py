"""Asks the shards of a route what became of a step, and tests the links between them."""

import asyncio
from itertools import pairwise
from typing import NamedTuple

from router.cluster.workers import WorkerError
from router.scheduling.routes import Chain
from router.scheduling.shard_state import ShardState
from shards.protocol.heartbeat import Heartbeat
from shards.protocol.timeouts import wait_for_ticks


class Findings(NamedTuple):
    heartbeats: dict[ShardState, Heartbeat]  # of the shards that answered
    broken_links: list[tuple[ShardState, ShardState]]


async def examine(chain: Chain, timeout: float, test_links: bool) -> Findings:
    heartbeats = await _ping_all(chain, timeout)
    if not test_links or len(heartbeats) < len(chain):
        return Findings(heartbeats, [])
    links = [link for link in pairwise(chain) if heartbeats[link[0]].node_id != heartbeats[link[1]].node_id]
    working = await asyncio.gather(*(link_works(*link, timeout) for link in links))
    # Again, since a link also fails when one of its ends has just died.
    return Findings(await _ping_all(chain, timeout), [link for link, works in zip(links, working) if not works])


async def link_works(sender: ShardState, receiver: ShardState, timeout: float) -> bool:
    """A ping would show only the links to the router."""
    try:
        await wait_for_ticks(sender.worker.probe(receiver.worker), timeout)
    except (WorkerError, TimeoutError):
        return False
    return True


async def _ping_all(chain: Chain, timeout: float) -> dict[ShardState, Heartbeat]:
    async def ping(shard: ShardState) -> Heartbeat | None:
        try:
            return await wait_for_ticks(shard.worker.ping(), timeout)
        except (WorkerError, TimeoutError):
            return None

    heartbeats = await asyncio.gather(*map(ping, chain))
    return {shard: heartbeat for shard, heartbeat in zip(chain, heartbeats) if heartbeat}
