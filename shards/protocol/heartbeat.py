"""What a worker says of itself every second."""

from typing import NamedTuple

from shards.protocol.messages import Span
from shards.protocol.trainers import Transfer


class Pause(NamedTuple):
    """Whether a trainer has paused generation. Workers and front ends keep it, and a new router takes the latest."""

    serial: int = 0  # counts changes
    is_held: bool = False
    transfer: Transfer = Transfer()


class Heartbeat(NamedTuple):
    """A worker's answer to a ping. It comes at once, whatever the worker is doing."""

    name: str
    layers: Span
    node_id: str
    pid: int
    settings_digest: str  # digest of the model settings under which it was built, or last accepted by a router
    loaded: bool = False
    stalled: bool = False  # a step or a load has stopped making progress
    activity: str = ""  # while it loads, the latest line of its log
    draining: bool = False
    epoch: str = ""  # of the router that it obeys
    router_alive: bool = False  # it has just heard from that router
    oldest_recent_step: int | None = None  # the lowest id that it is running, or ran within the hang timeout
    running: int = 0  # as the router last said
    demand: float = 0.0  # running requests and its share of the waiting ones: what autoscaling follows
    pause: Pause = Pause()
    hang_timeout_s: float | None = None  # the router's, where `user_config` has changed it
