"""Which part of which GPU each shard gets, and what is refused."""

import itertools
from collections import Counter

import pytest
import ray

from lapstrake.commands.machine import Machine
from lapstrake.placement.cluster import Cluster, Demand, Node, read_cluster
from lapstrake.placement.gpu_shares import demand_of, most_replicas, place
from lapstrake.placement.packing import WHOLE, pack, why_unplaceable, why_unsure
from lapstrake.settings import Settings, ShardSettings
from shards.protocol.errors import SetupError
from shards.runtime.gpus import Card
from shards.runtime.memory import GIB, Needs

AUTO, CPU, CUDA = {}, {"device": "cpu"}, {"device": "cuda"}
FULL = [Demand("other", copies=2, gpus=0.5)]


def named(*shards):
    return [ShardSettings(layers="0", name=f"s{index}", **shard) for index, shard in enumerate(shards)]


def cluster_of(*gpus, **fields):
    """A node for each count, labelled with its number."""
    nodes = [Node({"GPU": count, "CPU": 4}, {"number": str(number)}) for number, count in enumerate(gpus)]
    return Cluster(nodes, **fields)


def on(number):
    return {"label_selector": {"number": str(number)}}


def refusal(shards, cluster):
    shards = named(*shards)
    demands = [demand_of(shard, gpus) for shard, (gpus, _) in zip(shards, place(shards, cluster))]
    return why_unplaceable(demands, cluster.taken, cluster.nodes)


@pytest.mark.parametrize(
    ("shards", "cluster", "shares"),
    [
        ([AUTO, AUTO], cluster_of(1), [0.5, 0.5]),
        ([AUTO, AUTO], cluster_of(4), [1, 1]),
        ([AUTO] * 3, cluster_of(1), [0.3333] * 3),
        ([AUTO, CPU, AUTO, AUTO], cluster_of(2), [1, 0, 0.5, 0.5]),
        ([AUTO, {"num_gpus": 0.5}], cluster_of(1), [0.5, 0.5]),
        ([{"num_gpus": 0.6}, CUDA], cluster_of(1), [0.6, 0.4]),
        ([AUTO] * 9, cluster_of(8), [1] * 7 + [0.5] * 2),
        ([AUTO] * 3, cluster_of(1, 1), [0.5] * 3),  # Serve would spread two halves, and leave no whole card
        ([on(0), on(0), on(1)], cluster_of(1, 1), [0.5, 0.5, 1]),
        ([AUTO], cluster_of(1, taken=[Demand("other", gpus=0.75)]), [0.25]),
        ([{"replicas": 2}, AUTO], cluster_of(1), [0.3333] * 2),
        ([AUTO], cluster_of(2, twins=3), [0.5]),
    ],
)
def test_shares_that_fit(shards, cluster, shares):
    assert [gpus for gpus, _ in place(named(*shards), cluster)] == shares
    assert refusal(shards, cluster) is None


@pytest.mark.parametrize(
    ("shards", "cluster", "reason"),
    [
        ([AUTO], cluster_of(0), "Ray finds no GPU"),
        ([{"num_gpus": 0.5}], cluster_of(0, can_grow=False), "Ray finds no GPU"),
        ([AUTO], cluster_of(1, taken=FULL), "have taken the GPUs"),
        ([{"num_gpus": 0.75}] * 2, cluster_of(1, can_grow=False), "have taken the GPUs"),
        ([CUDA | {"num_gpus": 1}, AUTO], cluster_of(1), "have taken the GPUs"),
        ([on(1)], cluster_of(1, 0), "have no GPU"),
        ([on(1)], cluster_of(1, 0, managed=True), "have no GPU"),
    ],
)
def test_auto_takes_the_cpu_and_says_why(shards, cluster, reason):
    last = place(named(*shards), cluster)[-1]
    assert last.gpus == 0 and reason in last.why_cpu
    assert refusal(shards, cluster) is None


@pytest.mark.parametrize(
    ("shard", "cluster", "share"),
    [
        (CUDA, cluster_of(0), 1),
        ({"num_gpus": 0.5}, cluster_of(0), 0.5),
        (on(7), cluster_of(1), 1),
        (AUTO, cluster_of(1, taken=FULL, managed=True), 1),
        ({"replicas": 2, "max_replicas_per_node": 1}, cluster_of(1), 1),
    ],
)
def test_a_shard_waits_for_its_gpu_where_nodes_may_join(shard, cluster, share):
    assert place(named(shard), cluster)[0].gpus == share


@pytest.mark.parametrize(
    ("shards", "cluster", "cause"),
    [
        ([CUDA], cluster_of(0), "s0 asks for a GPU"),
        ([CUDA | {"num_gpus": 0.6}] * 3, cluster_of(2), "do not fit on 2 GPUs"),  # though they add up to less
        ([CUDA], cluster_of(1, taken=FULL), "other applications (2 x 0.5 for other)"),
        ([on(7)], cluster_of(0), "(number=7)"),
        ([{"label_selector": {"number": "!in(0,1)"}}], cluster_of(0, 0), "No node has the labels"),
        ([{"num_cpus": 5}], cluster_of(0, 0), "5 of `CPU`, and no node has more than 4"),
        ([{"num_cpus": 3}] * 2, cluster_of(0), "6 of `CPU` together"),
        ([{"resources": {"disk": 1}}], cluster_of(0), "`disk`"),
        ([{"accelerator_type": "H100"}], cluster_of(1), "accelerator_type:H100"),
        ([{"replicas": 2, "max_replicas_per_node": 1}], cluster_of(0), "leaves room for 1"),
    ],
)
def test_what_cannot_be_placed_has_its_cause(shards, cluster, cause):
    assert cause in refusal(shards, cluster)


@pytest.mark.parametrize("gpus", [(1,), (2,), (3,), (1, 1), (1, 2)])
@pytest.mark.parametrize("sized", [[], [0.5], [0.3], [0.7]])
def test_chosen_shares_fit_in_whatever_order_serve_starts_them(sized, gpus):
    cluster = cluster_of(*gpus)
    for copies in ([1], [1, 1], [1, 1, 1], [2, 2], [1, 2, 2]):
        shards = named(*({"replicas": count} for count in copies), *({"num_gpus": share} for share in sized))
        shares = [share for shard, (share, _) in zip(shards, place(shards, cluster)) for _ in range(shard.replicas)]
        assert all(shares)
        for order in set(itertools.permutations(shares)):
            assert pack([Demand("s", gpus=share) for share in order], cluster.nodes)[0] == 0, order


def test_ray_fills_a_nodes_cards_as_the_packing_expects(site):
    """By first fit, the third share would go to the first card. Ray only counts these GPUs: none need exist."""

    @ray.remote(num_cpus=0, label_selector={"cards": "two"})
    class Holder:
        def card(self):
            return ray.get_gpu_ids()[0]

    shares, holders, used = [0.3, 0.8, 0.15], [], Counter()
    node = site.cluster.add_node(num_cpus=0, num_gpus=2, labels={"cards": "two"}, object_store_memory=100 << 20)
    try:
        cluster = read_cluster(None, [])
        for share in shares:
            holders.append(Holder.options(num_gpus=share).remote())
            used[ray.get(holders[-1].card.remote())] += round(share * WHOLE)
    finally:
        site.cluster.remove_node(node)
    assert cluster.can_grow
    _, left = pack([Demand("s", gpus=share) for share in shares], [n for n in cluster.nodes if "cards" in n.labels])
    assert sorted(left) == sorted(WHOLE - parts for parts in used.values())


def test_given_shares_that_fit_only_in_some_orders_are_told():
    nodes = cluster_of(2).nodes
    uneven = [Demand("large", copies=2, gpus=0.6), Demand("small", copies=2, gpus=0.4)]
    assert why_unplaceable(uneven, [], nodes) is None
    assert "in a good order" in why_unsure(uneven, [], nodes)
    assert why_unsure([Demand("even", copies=4, gpus=0.5)], [], nodes) is None


@pytest.mark.parametrize(("share", "gpus", "room"), [(1, 1, 1), (1, 3, 3), (0.25, 1, 4), (1, 8, 4)])
def test_an_autoscaled_shard_grows_as_far_as_there_is_room(share, gpus, room):
    assert most_replicas(Demand("s", gpus=share), 4, [], cluster_of(gpus)) == room


def admit(shards, need_gib, cards_gib, why_no_gpu=""):
    machine = Machine([Card("card", size * GIB) for size in cards_gib], why_no_gpu, free_bytes=64 * GIB)
    return machine.admit(Settings(model="m"), named(*shards), [Needs(int(need_gib * GIB), 0, 0)] * len(shards))


def test_check_judges_a_shard_against_single_cards():
    assert admit([CUDA], 20, [24, 24]) == [(1, "")]
    with pytest.raises(SetupError, match=r"fits no GPU here.*need 30\.00 GiB"):
        admit([CUDA], 30, [24, 24])


def test_check_foresees_the_cpu():
    assert all("its 0.5 of the GPU has room for 0.80" in why for _, why in admit([AUTO, AUTO], 1.6, [4]))
    assert admit([AUTO], 1, [], "the driver is old") == [(0, "the driver is old")]
    with pytest.raises(SetupError, match="asks for a GPU, but the driver is old"):
        admit([CUDA], 1, [], "the driver is old")
    with pytest.raises(SetupError, match=r"need 70\.0 GiB of memory \(they run on the CPU, since its weights"):
        admit([AUTO], 70, [24])
