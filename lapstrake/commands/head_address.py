"""The address of a Ray cluster's head, as `serve --accept-joins` and `join` take it."""

import ipaddress
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from shards.protocol.errors import SetupError

RAY_PORT = 6379


class HeadAddress(NamedTuple):
    host: str
    port: int

    @classmethod
    def read(cls, typed: str) -> "HeadAddress":
        text = typed.strip()
        with suppress(ValueError):
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.netloc == text and parts.port != 0 and not set(text) & set("@ "):
                return cls(parts.hostname, parts.port or RAY_PORT)
        raise SetupError(f"The address {typed!r} is not understood: write it as in 10.0.0.1 or 10.0.0.1:{RAY_PORT}.")

    @property
    def is_remote_ip(self) -> bool:
        """Whether it is an IP address that another machine could call."""
        try:
            ip = ipaddress.ip_address(self.host)
        except ValueError:
            return False
        return not (ip.is_loopback or ip.is_unspecified)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
