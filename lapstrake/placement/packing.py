"""Whether Ray can place some demands on some nodes, and why not."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lapstrake.placement.cluster import Demand, Node

WHOLE = 10_000  # Ray counts a GPU in so many parts
SHUFFLES = 100


def suits(node: Node, demand: Demand) -> bool:
    """Whether the node has the labels and resources for one replica. GPUs are left to `pack`."""
    enough = all(node.resources.get(resource, 0) >= amount for resource, amount in demand.resources.items())
    return enough and node.matches(demand.selector)


def pack(demands: Sequence[Demand], nodes: Sequence[Node]) -> tuple[int, list[int]]:
    """Hands out GPUs in the given order, as Ray does for Serve: spread over nodes, and by best fit within a node.

    Returns the number of copies that found no room, and the parts of each card that are left.
    """
    cards = [[WHOLE] * int(node.resources.get("GPU", 0)) for node in nodes]
    load = [0] * len(nodes)
    unplaced = 0
    for demand in (demand for demand in demands if demand.gpus):
        wanted = min(WHOLE, round(demand.gpus * WHOLE))
        eligible_nodes = [index for index, node in enumerate(nodes) if suits(node, demand)]
        placed: Counter[int] = Counter()
        for _ in range(demand.copies * max(1, int(demand.gpus))):  # another application may take several GPUs
            options = [
                (load[node_index], node_index, left, card)
                for node_index in eligible_nodes
                if placed[node_index] != demand.max_per_node
                for card, left in enumerate(cards[node_index])
                if left >= wanted
            ]
            if not options:
                unplaced += 1
                continue
            _, node_index, _, card = min(options)
            cards[node_index][card] -= wanted
            load[node_index] += 1
            placed[node_index] += 1
    return unplaced, [left for node in cards for left in node]


def unplaced_by_order(demands: Sequence[Demand], taken: Sequence[Demand], nodes: Sequence[Node]) -> Iterator[int]:
    """The copies that find no GPU, for each of many orders: Serve promises none."""
    earlier = sorted(taken, key=lambda demand: -demand.gpus)
    already, _ = pack(earlier, nodes)  # the other applications' unplaced copies are not ours to count
    for order in _orders(demands):
        unplaced, _ = pack([*earlier, *order], nodes)
        yield unplaced - already


def _orders(demands: Sequence[Demand]) -> Iterator[list[Demand]]:
    """Largest first, which packs best; smallest first, which fragments the cards; then seeded shuffles."""
    singles: list[Demand] = []
    for demand in sorted(demands, key=lambda demand: -demand.gpus):
        singles += [demand] if demand.max_per_node else [replace(demand, copies=1)] * demand.copies
    yield singles
    yield singles[::-1]
    rng = random.Random(0)
    for _ in range(SHUFFLES):
        yield rng.sample(singles, len(singles))


def why_unplaceable(demands: Sequence[Demand], taken: Sequence[Demand], nodes: Sequence[Node]) -> str | None:
    """A sentence on why these nodes cannot hold `demands` beside `taken`, or None."""
    for demand in demands:
        if cause := _why_no_node(demand, nodes):
            return cause
    for resource in sorted({resource for demand in demands for resource in demand.resources}):
        asked = sum(demand.copies * demand.resources.get(resource, 0) for demand in (*demands, *taken))
        total = sum(node.resources.get(resource, 0) for node in nodes)
        if round(asked, 4) > total:
            return f"The deployments ask for {asked:g} of `{resource}` together, and Ray has {total:g}: lower them."
    if all(unplaced_by_order(demands, taken, nodes)):
        gpus = sum(node.resources.get("GPU", 0) for node in nodes)
        beside = f" beside those of other applications ({_shares(taken)})" if _shares(taken) else ""
        plural = "" if gpus == 1 else "s"
        return (
            f"The GPU shares ({_shares(demands)}) do not fit on {gpus:g} GPU{plural}{beside}: "
            "lower `num_gpus` or `replicas`, or set `device: auto`."
        )
    return None


def why_unsure(demands: Sequence[Demand], taken: Sequence[Demand], nodes: Sequence[Node]) -> str | None:
    """For demands that can be placed: a sentence if that depends on the order in which Serve starts them."""
    if not any(unplaced_by_order(demands, taken, nodes)):
        return None
    return (
        f"The GPU shares ({_shares(demands)}) fit only if Serve starts them in a good order. "
        "If a shard stays pending, make them equal, or leave out `num_gpus`."
    )


def _why_no_node(demand: Demand, nodes: Sequence[Node]) -> str | None:
    labelled = [node for node in nodes if node.matches(demand.selector)]
    if not labelled:
        labels = ", ".join(f"{key}={value}" for key, value in demand.selector.items())
        return f"No node has the labels that {demand.name} asks for ({labels}): change `label_selector`."
    for resource, amount in demand.resources.items():
        most = max(node.resources.get(resource, 0) for node in labelled)
        if not most:
            return f"{demand.name} asks for `{resource}`, which no node has for it: correct that, or leave it out."
        if amount > most:
            return f"{demand.name} asks for {amount:g} of `{resource}`, and no node has more than {most:g}: lower it."
    if demand.gpus and not any(node.resources.get("GPU") for node in labelled):
        return f"{demand.name} asks for a GPU, and Ray finds none for it: set `device: auto`."
    if demand.max_per_node and demand.copies > demand.max_per_node * len(labelled):
        return (
            f"{demand.name} has {demand.copies} replicas, and `max_replicas_per_node` leaves room for "
            f"{demand.max_per_node * len(labelled)}: raise it, or lower `replicas`."
        )
    return None


def _shares(demands: Sequence[Demand]) -> str:
    return ", ".join(f"{each.copies} x {each.gpus:g} for {each.name}" for each in demands if each.gpus and each.copies)
