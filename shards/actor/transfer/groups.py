"""Process groups that stand apart from torch's default one. Every use of torch.distributed's private parts is here."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import GroupName, _new_process_group_helper, _world

TIMEOUT = timedelta(minutes=10)  # for all ranks to join, and for each broadcast
INTERFACE = "GLOO_SOCKET_IFNAME"


@contextmanager
def loopback_if(host: str) -> Iterator[None]:
    """If `host` is on loopback, so is a Gloo group that is made inside. By itself it listens on the machine's address.

    An unknown name raises at once, where a store would go on trying it.
    """
    addresses = [ipaddress.ip_address(address[0]) for *_, address in socket.getaddrinfo(host, None)]
    is_ours = INTERFACE not in os.environ and all(address.is_loopback for address in addresses)
    if is_ours:
        os.environ[INTERFACE] = "lo"
    try:
        yield
    finally:
        if is_ours:
            del os.environ[INTERFACE]


class TorchGroup:
    """The group that SGLang, slime and miles make, with the same keys in the store."""

    def __init__(self, store: dist.Store, name: str, rank: int, world_size: int, backend: str) -> None:
        """Returns once all ranks have joined."""
        self.device = torch.device("cuda" if backend == "nccl" else "cpu")
        self._group, _ = _new_process_group_helper(
            group_size=world_size,
            group_rank=rank,
            global_ranks_in_group=[],
            backend=dist.Backend(backend),
            store=dist.PrefixStore(name, store),
            group_name=GroupName(name),
            timeout=TIMEOUT,
        )
        _world.pg_group_ranks[self._group] = {each: each for each in range(world_size)}

    def broadcast(self, data: Tensor) -> None:
        """From rank 0, in place. Both backends move bytes, so the two ends need not agree on a dtype."""
        self._group.broadcast(data, 0).wait(TIMEOUT)

    def close(self) -> None:
        dist.destroy_process_group(self._group)
