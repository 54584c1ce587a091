"""The service's state, as the HTTP API reports it."""

from router.cluster.member import Member
from router.cluster.membership import Membership
from router.json_types import Json
from router.scheduling.routes import Route

SHARD_FIELDS = (
    "device",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "backend",
    "fallbacks",
    "lost_kernels",
    "has_draft_head",
    "weight_bytes",
    "host_weight_bytes",
    "host_expert_layers",
    "cache_bytes",
)


class Status:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._scheduler = membership.scheduler
        self._admission = membership.admission

    @property
    def num_running(self) -> int:
        return len(self._admission.running)

    @property
    def num_waiting(self) -> int:
        return len(self._admission.waiting)

    def next_route(self) -> list[Json]:
        return _hops(self._admission.next_route() or ())

    def shards(self) -> list[Json]:
        entries = [_shard(member) for member in self._membership.members.values() if member.heartbeat]
        return sorted(entries, key=lambda entry: (entry["layers"], entry["shard"]))

    def overview(self) -> Json:
        """All that the status page and `lapstrake status` show."""
        routes = self._admission.running_by_route
        layers = self._membership.expert_layers()
        return {
            "weight_version": self._membership.weights.version,
            "paused": self._scheduler.paused,
            "running": self.num_running,
            "waiting": self.num_waiting,
            "missing_layers": self._admission.missing(),
            "layers_without_spare": self._admission.missing(2),
            "shards": self.shards(),
            "next_route": self.next_route(),
            "routes": [{"nodes": _hops(route), "running": len(running)} for route, running in routes.items()],
            "incidents": [incident._asdict() for incident in self._scheduler.journal.incidents.recent],
            "experts": {"layers": layers, "tokens": self._scheduler.metrics.expert_tokens[layers].tolist()},
        }


def _hops(route: Route) -> list[Json]:
    return [
        {"shard": shard.name, "layers": shard.layers, "start_layer": span.first, "end_layer": span.last}
        for shard, span in route
    ]


def _shard(member: Member) -> Json:
    """A worker that is still loading has told only who it is."""
    heartbeat = member.heartbeat
    shard = member.shard
    assert heartbeat
    return {
        "shard": (shard or heartbeat).name,
        "layers": heartbeat.layers,
        "state": member.state,
        "node_id": heartbeat.node_id,
        "pid": heartbeat.pid,
        **{name: getattr(member.info, name, None) for name in SHARD_FIELDS},
        "cache_used": shard.cache_used if shard else 0.0,
        "running": shard.running if shard else 0,
        "linked": bool(shard and shard.address),
        "reason": member.reason,
    }
