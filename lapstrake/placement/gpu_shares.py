"""Decides each shard's share of a GPU. Whether torch can use that GPU is found out later, by the shard on its node."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lapstrake.placement.cluster import Cluster, Demand
from lapstrake.placement.packing import WHOLE, pack, suits, unplaced_by_order, why_unplaceable
from lapstrake.settings import Autoscaling, ShardSettings

LEAST_SHARE = 0.01  # a smaller remainder of a card counts as none


class GpuShare(NamedTuple):
    gpus: float  # 0 is the CPU
    why_cpu: str = ""  # a clause, where `device: auto` did not get a GPU


def demand_of(shard: ShardSettings, gpus: float) -> Demand:
    options = shard.actor_options() | {"num_gpus": gpus, "accelerator_type": shard.accelerator_type}
    return Demand.of_actor(str(shard.name), options, shard.least_replicas, shard.max_replicas_per_node)


def place(shards: Sequence[ShardSettings], cluster: Cluster) -> list[GpuShare]:
    """A share for each shard. Twin applications compute the same shares, so each takes the least that any would get."""
    places = _place_all([*shards] * cluster.twins, cluster)
    return [min(places[index :: len(shards)]) for index in range(len(shards))]


def _place_all(shards: Sequence[ShardSettings], cluster: Cluster) -> list[GpuShare]:
    """Shards with `num_gpus` come first, and the others divide what is left."""
    places: dict[int, GpuShare] = {}
    dividing: list[int] = []
    fixed: list[Demand] = []
    order = sorted(range(len(shards)), key=lambda index: (not shards[index].num_gpus, shards[index].device == "auto"))
    for index in order:
        shard = shards[index]
        if shard.device == "cpu":
            places[index] = GpuShare(0)
        elif shard.device == "auto" and (reason := _why_no_gpu(shard, fixed, cluster)):
            places[index] = GpuShare(0, reason)
        elif shard.num_gpus or not _has_room(shard, fixed, cluster):  # the latter waits for a GPU, or is refused
            places[index] = GpuShare(shard.num_gpus or 1.0)
            fixed.append(demand_of(shard, shard.num_gpus or 1.0))
        else:
            dividing.append(index)
    dividing.sort()
    # Leftovers stay free where a shard may add replicas.
    widen = not any(isinstance(shard.replicas, Autoscaling) for shard in shards)
    shares = _divide([shards[index] for index in dividing], fixed, cluster, widen)
    places |= {index: GpuShare(share) for index, share in zip(dividing, shares)}
    return [places[index] for index in range(len(shards))]


def most_replicas(demand: Demand, wanted: int, others: Sequence[Demand], cluster: Cluster) -> int:
    """How many copies of an autoscaled shard fit, up to `wanted`, while the others stay at their least."""
    copies = demand.copies
    while copies < wanted:
        if why_unplaceable([*others, replace(demand, copies=copies + 1)], cluster.taken, cluster.nodes):
            break
        copies += 1
    return copies


def _why_no_gpu(shard: ShardSettings, fixed: Sequence[Demand], cluster: Cluster) -> str | None:
    """None where a shard with `device: auto` has a GPU, or should wait for one."""
    if shard.num_gpus and cluster.can_grow:
        return None
    if not cluster.gpus:
        return "Ray finds no GPU"
    eligible_nodes = [node for node in cluster.nodes if suits(node, demand_of(shard, 0))]
    if cluster.can_grow and not eligible_nodes:
        return None  # its node has not joined yet, and is presumably like the others
    has_gpu = any(node.resources.get("GPU") for node in eligible_nodes)
    if cluster.managed and (has_gpu or not shard.label_selector):
        return None
    if not has_gpu:
        return "the nodes that it asks for have no GPU"
    return None if _has_room(shard, fixed, cluster) else "other shards or applications have taken the GPUs"


def _has_room(shard: ShardSettings, fixed: Sequence[Demand], cluster: Cluster) -> bool:
    demand = demand_of(shard, shard.num_gpus or LEAST_SHARE)
    if not shard.num_gpus:
        demand = replace(demand, copies=1)
    return not all(unplaced_by_order([demand], [*cluster.taken, *fixed], cluster.nodes))


def _divide(shards: Sequence[ShardSettings], fixed: Sequence[Demand], cluster: Cluster, widen: bool) -> list[float]:
    """The largest equal share that fits in every order tried. With `widen`, shards then take the cards left idle."""
    if not shards:
        return []

    def unplaced(shares: Sequence[float]) -> Iterator[int]:
        return unplaced_by_order([*fixed, *map(demand_of, shards, shares)], cluster.taken, cluster.nodes)

    def fit(shares: Sequence[float]) -> bool:
        return all(count <= unavoidable for count in unplaced(shares))

    _, remainders = pack(sorted([*cluster.taken, *fixed], key=lambda demand: -demand.gpus), cluster.nodes)
    remainders = [remainder for remainder in {WHOLE, *remainders} if remainder >= LEAST_SHARE * WHOLE]
    most_parts = sum(shard.least_replicas for shard in shards) + len(fixed)
    sizes = {math.floor(remainder / parts) / WHOLE for remainder in remainders for parts in range(1, most_parts + 1)}
    candidates = sorted(sizes - {0}, reverse=True)

    unavoidable = max(unplaced([candidates[-1]] * len(shards)))  # copies that wait for a node whatever their size
    shares = [next(share for share in candidates if fit([share] * len(shards)))] * len(shards)
    if not widen:
        return shares
    for index in range(len(shards)):
        wider = [*shares[:index], 1.0, *shares[index + 1 :]]
        if wider != shares and fit(wider):
            shares = wider
    return shares
