"""How front ends find a service's routers, which are Ray actors named "<service>/<incarnation>"."""

import os
from dataclasses import dataclass, field

from router.link.messages import Process

ROUTER_NAMESPACE = "lapstrake-routers"


@dataclass(frozen=True)
class Keys:
    """From the router's environment, so that all front ends check the same."""

    api: str = field(default="", repr=False)
    admin: str = field(default="", repr=False)

    @classmethod
    def of_environment(cls) -> "Keys":
        return cls(*(os.environ.get(f"LAPSTRAKE_{role}_KEY", "").strip() for role in ("API", "ADMIN")))

    def or_else(self, others: "Keys") -> "Keys":
        return Keys(self.api or others.api, self.admin or others.admin)


@dataclass(frozen=True)
class RouterInfo:
    process: Process
    model_digest: str  # of the settings on which it and a front end must agree
    epoch: str  # empty while it stands by
    keys: Keys
    num_requests: int
