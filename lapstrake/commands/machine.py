"""Predicts where shards would run on this machine, and whether they fit. It imports torch."""

from collections.abc import Sequence

from lapstrake.placement.cluster import Cluster, Demand, Node
from lapstrake.placement.gpu_shares import GpuShare, demand_of, place
from lapstrake.placement.packing import why_unplaceable
from lapstrake.settings import ModelSettings, ShardSettings
from shards.protocol.errors import SetupError
from shards.runtime.gpus import Card
from shards.runtime.memory import GIB, Needs, gpu_budget, why_too_large

LOCAL_SETTINGS = {"layers", "name", "replicas", "device", "num_gpus"}  # labels and other Ray resources are unknown here


class Machine:
    def __init__(self, cards: Sequence[Card], why_no_gpu: str, free_bytes: int) -> None:
        """`why_no_gpu` is why `device: auto` passes over all cards, or empty."""
        self._cards = cards
        self._why_no_gpu = why_no_gpu
        self._free_bytes = free_bytes
        self._taken: list[Demand] = []
        self._needed_bytes = 0

    def admit(self, settings: ModelSettings, shards: Sequence[ShardSettings], needs: Sequence[Needs]) -> list[GpuShare]:
        """Adds one application."""
        shards = [ShardSettings(**{name: getattr(shard, name) for name in LOCAL_SETTINGS}) for shard in shards]
        for shard in shards:
            if shard.device == "cuda" and not self._cards:
                raise SetupError(
                    f"The shard {shard.name} asks for a GPU, but {self._why_no_gpu}: "
                    "change that, or set `device: auto`."
                )
        cluster = Cluster([Node({"GPU": len(self._cards)})], can_grow=False, taken=self._taken)
        shares = place(shards, cluster)
        demands = [demand_of(shard, gpus) for shard, (gpus, _) in zip(shards, shares)]
        if cause := why_unplaceable(demands, cluster.taken, cluster.nodes):
            raise SetupError(cause)
        self._taken = [*self._taken, *demands]

        shares = [self._check_gpu(settings, *each) for each in zip(shards, shares, needs)]
        for shard, (gpus, _), need in zip(shards, shares, needs):
            self._needed_bytes += shard.least_replicas * (need.on_host if gpus else need.total)
        if self._needed_bytes >= self._free_bytes:
            why_cpu = next((f" (they run on the CPU, since {why})" for _, why in shares if why), "")
            has_host_experts = any(gpus and need.on_host for (gpus, _), need in zip(shares, needs))
            smaller = "a smaller number for `experts`" if has_host_experts else "a smaller `cache_gib`"
            raise SetupError(
                f"The shards need {self._needed_bytes / GIB:.1f} GiB of memory{why_cpu}, and this machine has "
                f"{self._free_bytes / GIB:.1f} GiB free: use less overlap, {smaller}, or more machines."
            )
        return shares

    def _check_gpu(self, settings: ModelSettings, shard: ShardSettings, planned: GpuShare, need: Needs) -> GpuShare:
        """The `planned` share, or the CPU if the shard will find no usable GPU or too little memory on it."""
        if shard.device == "auto" and self._why_no_gpu:
            return GpuShare(0, self._why_no_gpu)
        if not planned.gpus:
            return planned
        most_free = max(card.free_bytes for card in self._cards)
        budget = gpu_budget(most_free * planned.gpus, settings.gpu_memory_utilization)
        reason = why_too_large(settings.options(shard, "cuda", planned.gpus), need, budget)
        if reason and shard.device == "cuda":
            raise SetupError(
                f"The shard {shard.name} fits no GPU here, since {reason}: "
                "give it fewer layers or a smaller `cache_gib`, or set `device: auto`."
            )
        return GpuShare(0, reason) if reason else planned
