"""Ports for servers on loopback."""

from lapstrake.own_cluster import free_ports

# Above Ray's own, and below those that the kernel hands out: one of those could be taken before its server starts.
PORTS = range(30000, 32768)


def free_port():
    return next(free_ports(PORTS))
