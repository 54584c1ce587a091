"""The limits and timeouts that can change while a service runs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Limits:
    """The settings of the same names."""

    max_queued_requests: int
    max_answer_mib: int
    max_expert_series: int
    recovery_timeout_s: float
    resume_timeout_s: float
    hang_timeout_s: float


class Quota(NamedTuple):
    """A key's name and its limits, as the keys file has them. None is no limit."""

    key: str = "anonymous"
    max_running_requests: int | None = None
    tokens_per_minute: int | None = None


NO_QUOTA = Quota()


@dataclass(frozen=True)
class Overrides:
    """One deployment's `user_config`. A wrong one changes nothing, and leaves its `error`."""

    values: dict[str, Any] = field(default_factory=dict)  # fields of `Limits`
    error: str | None = None
